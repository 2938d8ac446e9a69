//! Changes this process's variables before libfabric reads them. Only a program can do that for
//! itself, and only before it starts a thread.

use std::env;

use crate::config::{misread_variables, variable};
use crate::fabric::{Variable, fork_safety, universe_size};

/// Makes libfabric read its variables as they were meant, lets verbs start on a device with short
/// queues, and lets EFA survive the forks that start our workers.
///
/// `note` gets each change that the user should know of.
///
/// # Safety
/// No other thread has been started.
pub unsafe fn prepare_libfabric(note: impl Fn(&str)) {
    // SAFETY: the caller's promise.
    let set = |name: &str, value: Option<&str>| unsafe {
        match value {
            Some(value) => env::set_var(name, value),
            None => env::remove_var(name),
        }
    };
    for misread in misread_variables() {
        let action = match &misread.meant {
            Some(value) => format!("using {value:?}"),
            None => "unsetting it".into(),
        };
        note(&format!("{misread}; {action}"));
        set(&misread.name, misread.meant.as_deref());
    }
    let is_unset = |it: &Variable| variable(it.name).is_none();
    if let Some(it) = fork_safety().filter(is_unset) {
        set(it.name, Some(it.value));
    }
    if let Some(it) = universe_size().filter(is_unset) {
        let (name, value, without) = (it.name, it.value, it.without);
        note(&format!("using {name}={value}, since otherwise {without}"));
        set(name, Some(value));
    }
}
