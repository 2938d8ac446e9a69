//! Lists of device names in the syntax of `NCCL_SOCKET_IFNAME`.

/// `[^][=]name[,name...]`: `^` turns the whole list into exclusions, and `=` makes every name
/// exact instead of a prefix. A name may end in `:PORT`, as in `NCCL_IB_HCA`.
#[derive(Debug)]
pub(crate) struct DeviceFilter<'a> {
    excludes: bool,
    exact: bool,
    entries: Vec<(&'a str, Option<u32>)>,
}

impl<'a> DeviceFilter<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let strip = |text: &'a str, mark| match text.trim_start().strip_prefix(mark) {
            Some(rest) => (true, rest),
            None => (false, text),
        };
        let (excludes, text) = strip(text, '^');
        let (exact, text) = strip(text, '=');
        let entries = text.split(',').map(str::trim).filter(|e| !e.is_empty());
        let entries: Vec<_> = entries.map(parse_entry).collect::<Option<_>>()?;
        (!entries.is_empty()).then_some(Self {
            excludes,
            exact,
            entries,
        })
    }

    /// Whether the list says what to use, rather than what to avoid.
    pub fn includes(&self) -> bool {
        !self.excludes
    }

    /// Whether this port of this device may be used.
    pub fn admits(&self, name: &str, port: u32) -> bool {
        let listed = self.entries.iter().any(|&(wanted, wanted_port)| {
            let fits = name == wanted || !self.exact && name.starts_with(wanted);
            fits && wanted_port.is_none_or(|wanted| wanted == port)
        });
        listed != self.excludes
    }
}

fn parse_entry(entry: &str) -> Option<(&str, Option<u32>)> {
    let (name, port) = match entry.split_once(':') {
        Some((name, port)) => (name, Some(port.parse().ok()?)),
        None => (entry, None),
    };
    // A mark in the middle of the list would silently match nothing.
    let is_stray = |c: char| c.is_whitespace() || "^=*".contains(c);
    (!name.is_empty() && !name.contains(is_stray)).then_some((name, port))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(list: &str) -> Vec<&'static str> {
        let filter = DeviceFilter::parse(list).unwrap();
        let names = ["eth1", "eth10", "ib0", "docker0"].into_iter();
        names.filter(|name| filter.admits(name, 1)).collect()
    }

    #[test]
    fn lists_read_as_nccl_reads_them() {
        assert_eq!(admitted("eth"), ["eth1", "eth10"]);
        assert_eq!(admitted("eth1, ib,"), ["eth1", "eth10", "ib0"]);
        assert_eq!(admitted("=eth1,ib"), ["eth1"]);
        assert_eq!(admitted("^docker,eth1"), ["ib0"]);
        assert_eq!(admitted("^=eth1,docker"), ["eth10", "ib0", "docker0"]);
        assert_eq!(admitted("ib0:1,eth:2"), ["ib0"]);
    }

    #[test]
    fn lists_that_could_match_nothing_are_refused() {
        for list in [
            "", "^", "=,", "eth,^ib", "=^eth", "eth*", "a b", "ib0:x", ":1",
        ] {
            assert!(DeviceFilter::parse(list).is_none(), "{list:?}");
        }
    }
}
