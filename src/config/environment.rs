//! Reads the settings from environment variables.

use std::ffi::OsString;
use std::sync::Once;
use std::{fmt, iter};

use super::table::{PREFIX, SETTINGS};
use super::{Config, Source, parse};
use crate::error::Result;

/// An environment variable's value, unless it is empty. Launch scripts and container manifests
/// write `NAME=$UNSET` or `NAME=` to mean "not set".
pub fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(is_filled)
}

fn is_filled(value: &OsString) -> bool {
    value
        .to_str()
        .is_none_or(|text| !unwrapped(text).is_empty())
}

/// `text` without the spaces, line ending and quotes around it. A file of variables leaves those
/// in if it was saved on Windows, or is read by `docker --env-file`.
pub(crate) fn unwrapped(text: &str) -> &str {
    let text = text.trim();
    let within = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    within('"').or(within('\'')).map_or(text, str::trim)
}

/// A variable of libfabric's that is empty, or has spaces or quotes around its value. libfabric
/// takes those literally: an empty `FI_PROVIDER` hides every provider.
#[derive(Debug)]
pub struct Misread {
    /// The variable's name.
    pub name: String,
    given: String,
    /// The value that libfabric should see. `None` is unset.
    pub meant: Option<String>,
}

impl fmt::Display for Misread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, given, .. } = self;
        match self.meant {
            Some(_) => write!(
                f,
                "libfabric reads {name}={given:?} with its spaces or quotes"
            ),
            None => write!(f, "libfabric does not take the empty {name} as unset"),
        }
    }
}

/// The `FI_*` variables that libfabric would not read as they were meant.
pub fn misread_variables() -> Vec<Misread> {
    let misread = std::env::vars_os().filter_map(|(name, value)| {
        let name = name.into_string().ok().filter(|it| it.starts_with("FI_"))?;
        let given = value.into_string().ok()?;
        let meant = parse::filled(unwrapped(&given));
        (meant.as_ref() != Some(&given)).then_some(Misread { name, given, meant })
    });
    misread.collect()
}

impl Config {
    /// The defaults, changed by whatever `lookup` gives for a variable's name.
    pub(super) fn from_lookup(lookup: impl Fn(&'static str) -> Option<OsString>) -> Result<Self> {
        let mut config = Self::new();
        for (setting, source) in SETTINGS.iter().zip(&mut config.sources) {
            let mut names = iter::once(setting.name).chain(setting.fallback);
            let filled = |name| Some((name, lookup(name).filter(is_filled)?));
            let Some((name, value)) = names.find_map(filled) else {
                continue;
            };
            let Some(text) = value.to_str() else {
                return Err(setting.refuse(&format!("{name} (not UTF-8)"), value));
            };
            // A token keeps its quotes, so that it stays equal to one that a program sets.
            let meant = match setting.secret {
                true => text.trim(),
                false => unwrapped(text),
            };
            if setting.is_free_text || !parse::is_auto(meant) {
                (setting.parse)(meant, &mut config.values)
                    .ok_or_else(|| setting.refuse(name, text))?;
            }
            *source = Source::Variable(name);
        }
        Ok(config)
    }
}

pub(super) fn warn_of_unknown_names() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        for (name, _) in std::env::vars_os().filter(|(_, value)| is_filled(value)) {
            if let Some(warning) = warning_for(&name.to_string_lossy()) {
                log::warn!("{warning}");
            }
        }
    });
}

/// What to say about a variable that looks like ours but is not.
pub(super) fn warning_for(name: &str) -> Option<String> {
    let known = || SETTINGS.iter().map(|setting| setting.name);
    let upper = name.to_ascii_uppercase();
    if !upper.starts_with(PREFIX) || known().any(|known| known == name) {
        return None;
    }
    let given = &upper[PREFIX.len()..];
    // Jaro-Winkler favours a common start, so a name that was cut short finds its setting.
    let likeness = |known: &str| strsim::jaro_winkler(given, &known[PREFIX.len()..]);
    let near = known().filter(|known| is_near(given, &known[PREFIX.len()..]));
    let advice = match near.max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) => format!("Did you mean {nearest}?"),
        None => "`fabwire info` lists the settings".into(),
    };
    Some(format!(
        "{name} is not a fabwire setting and is ignored. {advice}"
    ))
}

/// Whether `given` is `known` misspelt, with words left out, added or reordered, or with the
/// same first word. Both are without the prefix.
fn is_near(given: &str, known: &str) -> bool {
    let is_misspelling = |a: &str, b: &str| {
        let slips = (a.len().max(b.len()) / 4).min(2);
        strsim::damerau_levenshtein(a, b) <= slips
    };
    let has_words_of = |name: &str, other: &str| {
        let is_in_name = |word| name.split('_').any(|own| is_misspelling(own, word));
        other.split('_').all(is_in_name)
    };
    is_misspelling(given, known)
        || has_words_of(known, given)
        || has_words_of(given, known)
        || given.split('_').next() == known.split('_').next()
}
