//! Sizes and figures as the reports write them.

/// A size in the largest binary unit that divides it, so that `--sizes` reads it back exactly.
pub fn size(bytes: usize) -> String {
    let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
    let divides = |&(scale, _): &(usize, &str)| bytes > 0 && bytes.is_multiple_of(scale);
    let (scale, unit) = units.into_iter().find(divides).unwrap_or((1, "B"));
    format!("{} {unit}", bytes / scale)
}

/// A figure with at least three significant digits, down to thousandths.
pub fn figure(value: f64) -> String {
    let decimals = match value {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        0.9995.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}

/// A ratio, to the hundredth while that is of interest.
pub fn ratio(value: f64) -> String {
    match value {
        0.095..9.995 => format!("{value:.2}"),
        _ => figure(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_exact() {
        let shown = [0, 1023, 8192, 8193, 4 << 20].map(size);
        assert_eq!(shown, ["0 B", "1023 B", "8 KiB", "8193 B", "4 MiB"]);
    }

    #[test]
    fn figures_keep_three_digits() {
        let shown = [0.0, 0.0421, 5.678, 9.999, 56.78, 5678.9].map(figure);
        assert_eq!(shown, ["0", "0.042", "5.68", "10.0", "56.8", "5679"]);
    }
}
