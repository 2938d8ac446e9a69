//! Stands in for NCCL's logger: keeps a plugin's warnings, and prints what `NCCL_DEBUG` asks for.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::{LazyLock, Once};

use fabwire::internal::abi::{LOG_INFO, LOG_WARN, Logger};
use parking_lot::Mutex;

unsafe extern "C" {
    fn fabwire_set_log_sink(sink: unsafe extern "C" fn(c_int, *const c_char));
    fn fabwire_log(_: c_int, _: c_ulong, _: *const c_char, _: c_int, _: *const c_char, ...);
}

/// The warnings that this process's plugins have logged.
#[derive(Clone)]
pub struct Warnings {
    pub count: usize,
    pub latest: String,
}

static WARNINGS: Mutex<Warnings> = Mutex::new(Warnings {
    count: 0,
    latest: String::new(),
});

/// The most detailed level that is printed.
static PRINTED: LazyLock<c_int> = LazyLock::new(|| {
    let level = env::var("NCCL_DEBUG").unwrap_or_default();
    match level.to_ascii_uppercase().as_str() {
        "WARN" => LOG_WARN,
        "INFO" => LOG_INFO,
        "TRACE" => c_int::MAX,
        _ => 0,
    }
});

pub fn warnings() -> Warnings {
    WARNINGS.lock().clone()
}

/// The function to give to a plugin's `init`.
pub(super) fn logger() -> Logger {
    static SINK: Once = Once::new();
    // SAFETY: this is the only write, and it comes before the logger is handed out.
    SINK.call_once(|| unsafe { fabwire_set_log_sink(sink) });
    fabwire_log
}

/// # Safety
/// `text` is a C string.
unsafe extern "C" fn sink(level: c_int, text: *const c_char) {
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    if level <= *PRINTED {
        eprintln!("{text}");
    }
    if level == LOG_WARN {
        let mut warnings = WARNINGS.lock();
        warnings.count += 1;
        warnings.latest = text.trim().into();
    }
}
