//! Sends the plugin's messages, and the `log` records of the rest of the crate, to NCCL's logger.

use std::collections::VecDeque;
use std::ffi::{CString, c_int, c_ulong};
use std::fmt::Display;

use crossbeam::atomic::AtomicCell;
use parking_lot::Mutex;

use super::abi::{LOG_INFO, LOG_WARN, Logger, SUBSYSTEM_ALL, SUBSYSTEM_INIT, SUBSYSTEM_NET};
use crate::per_process::PerProcess;

/// NCCL's logger. It is kept without a lock, which a fork could leave held.
static LOGGER: AtomicCell<Option<Logger>> = AtomicCell::new(None);

/// The engine's latest warnings, so that the plugin does not log the same failure again. The engine
/// logs most failures when they happen, but not all: a peer that is lost while its channels are
/// idle is no failure until someone uses them.
static FORWARDED: PerProcess<Mutex<VecDeque<String>>> = PerProcess::new();
const REMEMBERED: usize = 64;

struct Forward;

impl log::Log for Forward {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.level() <= log::Level::Info
    }

    fn log(&self, record: &log::Record) {
        match record.level() {
            log::Level::Error | log::Level::Warn => {
                warn(record.args());
                let mut forwarded = FORWARDED.get().lock();
                forwarded.truncate(REMEMBERED - 1);
                forwarded.push_front(record.args().to_string());
            }
            log::Level::Info => info(record.args()),
            log::Level::Debug | log::Level::Trace => {}
        }
    }

    fn flush(&self) {}
}

/// Uses `logger` from now on. A program that links the crate keeps its own `log` logger.
pub(super) fn install(logger: Option<Logger>) {
    LOGGER.store(logger);
    if log::set_logger(&Forward).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}

pub(super) fn engine_logged(text: &str) -> bool {
    FORWARDED.get().lock().iter().any(|warning| warning == text)
}

pub(super) fn warn(text: impl Display) {
    // NCCL filters warnings by subsystem too, and its default leaves NET out.
    emit(LOG_WARN, SUBSYSTEM_ALL, &text);
}

pub(super) fn info(text: impl Display) {
    emit(LOG_INFO, SUBSYSTEM_INIT | SUBSYSTEM_NET, &text);
}

fn emit(level: c_int, subsystems: c_ulong, text: &dyn Display) {
    let Some(logger) = LOGGER.load() else { return };
    let text = format!("NET/fabwire: {text}").replace('\0', "\\0");
    let text = CString::new(text).unwrap_or_default();
    let (file, format) = (c"fabwire".as_ptr(), c"%s".as_ptr());
    // SAFETY: the format takes exactly one C string, and the logger is for any thread.
    unsafe { logger(level, subsystems, file, 0, format, text.as_ptr()) };
}
