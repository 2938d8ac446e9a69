//! Changes this process's variables before libfabric reads them. Only a program can do that for
//! itself, and only before it starts a thread.

use std::env;

use fabwire::internal::{Variable, fork_safety, misread_variables, universe_size, variable};

use crate::complain;

/// Makes libfabric read its variables as they were meant, lets verbs start on a device with short
/// queues, and lets EFA survive the forks that start our workers.
pub fn prepare_libfabric() {
    for misread in misread_variables() {
        let action = match &misread.meant {
            Some(value) => format!("using {value:?}"),
            None => "unsetting it".into(),
        };
        note_change(&format!("{misread}; {action}"));
        set(&misread.name, misread.meant.as_deref());
    }
    let is_unset = |it: &Variable| variable(it.name).is_none();
    if let Some(it) = fork_safety().filter(is_unset) {
        set(it.name, Some(it.value));
    }
    if let Some(it) = universe_size().filter(is_unset) {
        let (name, value, without) = (it.name, it.value, it.without);
        note_change(&format!("using {name}={value}, since otherwise {without}"));
        set(name, Some(value));
    }
}

fn note_change(change: &str) {
    let message = format!("{change}. Other programs need that too, and `fabwire run` does it");
    complain("note", message);
}

fn set(name: &str, value: Option<&str>) {
    // SAFETY: no other thread has been started.
    unsafe {
        match value {
            Some(value) => env::set_var(name, value),
            None => env::remove_var(name),
        }
    }
}
