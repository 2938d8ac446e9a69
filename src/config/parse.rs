//! Readers of the values that settings take. Each gives `None` for text that it does not allow.

use std::net::Ipv6Addr;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{DEFAULT_EAGER_MAX_SIZE, MAX_EAGER_SIZE};
#[cfg(feature = "cli")]
use crate::error::{Error, ErrorKind, Result};

pub(super) const EAGER_SIZES: &str = "a size of at most 1 MiB, such as `8192`, `8k`, `8KiB` or \
                                      `8 KB`; `on` for the default; `0`, `off` or `-1` to turn eager off";

const ON: &[&str] = &["on", "true", "yes", "enable", "enabled"];
const OFF: &[&str] = &["off", "false", "no", "never", "none", "disable", "disabled"];
const ENDLESS: &[&str] = &["inf", "infinite", "infinity", "forever", "-1"];

const TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(24 * 60 * 60);

/// Reads a size in bytes. `8k`, `8KiB` and `8 KB` are all 8192.
#[cfg(feature = "cli")]
pub fn parse_size(text: &str) -> Result<usize> {
    size(text).ok_or_else(|| refuse(text, "a whole size such as `8192`, `8k` or `4MiB`"))
}

/// Reads an eager limit as `FABWIRE_EAGER_MAX_SIZE` takes it.
#[cfg(feature = "cli")]
pub fn parse_eager_max_size(text: &str) -> Result<usize> {
    eager_max_size(text).ok_or_else(|| refuse(text, EAGER_SIZES))
}

/// Reads a time. A bare number counts seconds.
#[cfg(feature = "cli")]
pub fn parse_duration(text: &str) -> Result<Duration> {
    duration(text).ok_or_else(|| refuse(text, "a time such as `30` (seconds), `500ms` or `2m`"))
}

/// Reads a time, or `never`, which is [`Duration::MAX`].
#[cfg(feature = "cli")]
pub fn parse_timeout(text: &str) -> Result<Duration> {
    match is_endless(text) {
        true => Ok(Duration::MAX),
        false => parse_duration(text),
    }
}

#[cfg(feature = "cli")]
fn refuse(text: &str, allowed: &str) -> Error {
    let message = format!("{text:?} is not allowed: give {allowed}");
    Error::new(ErrorKind::Config, message)
}

/// Every unit is binary, and fractions are refused: the limit is exact, so nothing is rounded.
fn size(text: &str) -> Option<usize> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    let (number, unit) = text.split_at(digits);
    let scale = match unit.trim_start() {
        "" | "b" | "byte" | "bytes" => 1,
        "k" | "kb" | "ki" | "kib" => 1 << 10,
        "m" | "mb" | "mi" | "mib" => 1 << 20,
        "g" | "gb" | "gi" | "gib" => 1 << 30,
        _ => return None,
    };
    number.parse::<usize>().ok()?.checked_mul(scale)
}

pub(super) fn eager_max_size(text: &str) -> Option<usize> {
    if is_one_of(text, OFF) || text.trim() == "-1" {
        return Some(0);
    }
    if is_one_of(text, ON) || is_auto(text) {
        return Some(DEFAULT_EAGER_MAX_SIZE);
    }
    size(text).filter(|&size| size <= MAX_EAGER_SIZE)
}

fn duration(text: &str) -> Option<Duration> {
    let text = text.trim().to_ascii_lowercase();
    let is_bare = text.chars().all(|c| c.is_ascii_digit() || c == '.');
    match is_bare {
        true => Duration::try_from_secs_f64(text.parse().ok()?).ok(),
        false => humantime::parse_duration(&text).ok(),
    }
}

pub(super) fn interval(text: &str) -> Option<Duration> {
    duration(text).filter(|time| TIMEOUTS.contains(time))
}

/// `Some(None)` is never.
pub(super) fn timeout(text: &str, default: Duration) -> Option<Option<Duration>> {
    if is_endless(text) {
        return Some(None);
    }
    if is_one_of(text, ON) {
        return Some(Some(default));
    }
    match duration(text)? {
        Duration::ZERO => Some(None),
        time => TIMEOUTS.contains(&time).then_some(Some(time)),
    }
}

fn is_endless(timeout: &str) -> bool {
    is_one_of(timeout, OFF) || is_one_of(timeout, ENDLESS)
}

pub(super) fn switch(text: &str) -> Option<bool> {
    let on = is_one_of(text, ON) || is_one_of(text, &["1", "always"]);
    (on || is_one_of(text, OFF) || text == "0").then_some(on)
}

/// Whether the text asks for the default.
pub(super) fn is_auto(text: &str) -> bool {
    is_one_of(text, &["auto", "automatic", "default"])
}

pub(super) fn provider(text: &str) -> Option<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-;".contains(c);
    filled(text).filter(|name| name.chars().all(is_plain))
}

pub(super) fn host_and_port(text: &str) -> Option<String> {
    let (host, port) = text.rsplit_once(':')?;
    // A join waits for a name to resolve, so text that can never be a name must be refused here.
    let is_name =
        !host.is_empty() && !host.contains(|c: char| c.is_whitespace() || ":/[".contains(c));
    let unscoped = host.trim_matches(['[', ']']).split('%').next()?;
    let is_host = is_name || unscoped.parse::<Ipv6Addr>().is_ok();
    (is_host && port.parse::<u16>().is_ok()).then(|| text.to_owned())
}

pub(super) fn filled(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

fn is_one_of(text: &str, words: &[&str]) -> bool {
    words.iter().any(|w| text.trim().eq_ignore_ascii_case(w))
}
