//! Reads the settings from environment variables.

use std::ffi::OsString;
use std::iter;
use std::sync::Once;

use super::table::{PREFIX, SETTINGS};
use super::{Config, Source};
use crate::error::Result;

impl Config {
    /// The defaults, changed by whatever `lookup` gives for a variable's name.
    pub(super) fn from_lookup(lookup: impl Fn(&'static str) -> Option<OsString>) -> Result<Self> {
        let mut config = Self::new();
        for (setting, source) in SETTINGS.iter().zip(&mut config.sources) {
            let mut names = iter::once(setting.name).chain(setting.fallback);
            let Some((name, value)) = names.find_map(|name| Some((name, lookup(name)?))) else {
                continue;
            };
            let Some(text) = value.to_str() else {
                return Err(setting.refuse(&format!("{name} (not UTF-8)"), value));
            };
            (setting.parse)(text.trim(), &mut config.values)
                .ok_or_else(|| setting.refuse(name, text))?;
            *source = Source::Variable(name);
        }
        Ok(config)
    }
}

pub(super) fn warn_of_unknown_names() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        for (name, _) in std::env::vars_os() {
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
    // Jaro-Winkler favours a common start, so a name that was cut short finds its setting.
    let likeness =
        |known: &str| strsim::jaro_winkler(&upper[PREFIX.len()..], &known[PREFIX.len()..]);
    let nearest = known().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    Some(format!(
        "{name} is not a fabwire setting and is ignored. Did you mean {nearest}?"
    ))
}
