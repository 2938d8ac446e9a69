//! Adds up the counters of the process's engines, and keeps `FABWIRE_STATS_FILE` up to date.

use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::failure::guard;
use super::logger;
use super::per_process::PerProcess;
use super::stats_file::StatsFile;
use crate::config::Values;
use crate::stats::Profile;
use crate::{Engine, EngineStats};

/// `None` while no stats file was asked for. A forked child starts over, and so counts only the
/// engines that it opens itself.
static LEDGER: PerProcess<Mutex<Option<Ledger>>> = PerProcess::new();

#[derive(Default)]
struct Ledger {
    pattern: PathBuf,
    provider: String,
    eager_max_size: usize,
    open: Vec<Arc<Engine>>,
    closed: Totals,
    written: Option<StatsFile>,
}

#[derive(Clone, Default)]
struct Totals {
    counters: EngineStats,
    profile: Profile,
}

impl Totals {
    fn add(&mut self, engine: &Engine) {
        self.counters += engine.stats();
        if let Some(profile) = engine.raw.profile() {
            for (total, class) in self.profile.classes.iter_mut().zip(profile.classes) {
                *total += class;
            }
        }
    }
}

impl Ledger {
    fn write(&mut self) {
        let mut totals = self.closed.clone();
        self.open.iter().for_each(|engine| totals.add(engine));
        let Totals { counters, profile } = totals;
        let file = StatsFile::new(&self.provider, self.eager_max_size, counters, &profile);
        if self.written.as_ref() != Some(&file) {
            match file.write(&self.pattern) {
                Ok(path) => logger::info(format_args!("wrote {}", path.display())),
                Err(error) => logger::warn(error),
            }
            self.written = Some(file);
        }
    }
}

/// An engine that counts towards the stats file. Dropping it closes the engine.
pub(super) struct CountedEngine(Arc<Engine>);

impl CountedEngine {
    pub fn new(engine: Engine) -> Self {
        let engine = Arc::new(engine);
        if let Some(ledger) = &mut *LEDGER.get().lock() {
            ledger.open.push(engine.clone());
        }
        Self(engine)
    }
}

impl Deref for CountedEngine {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl Drop for CountedEngine {
    fn drop(&mut self) {
        self.0.close();
        // An engine that a forked child inherited is not in the child's list.
        if let Some(ledger) = &mut *LEDGER.get().lock()
            && let Some(index) = ledger.open.iter().position(|it| Arc::ptr_eq(it, &self.0))
        {
            ledger.open.swap_remove(index);
            ledger.closed.add(&self.0);
            // The older versions have no finalize, and Python's workers skip exit hooks.
            if ledger.open.is_empty() {
                ledger.write();
            }
        }
    }
}

/// Starts the accounts if the settings name a file. The latest settings describe it.
pub(super) fn configure(provider: &str, values: &Values) {
    let Some(pattern) = &values.stats_file else {
        return;
    };
    let mut ledger = LEDGER.get().lock();
    let ledger = ledger.get_or_insert_default();
    if ledger.pattern != *pattern {
        (ledger.pattern, ledger.written) = (pattern.clone(), None);
    }
    (ledger.provider, ledger.eager_max_size) = (provider.into(), values.eager_max_size);
    static HAS_EXIT_HOOK: AtomicBool = AtomicBool::new(false);
    if !HAS_EXIT_HOOK.swap(true, Ordering::Relaxed) {
        // SAFETY: the hook is a plain function of a library that is never unloaded.
        unsafe { libc::atexit(write_at_exit) };
    }
}

/// Writes the file, if there is one and it is out of date.
pub(super) fn write() {
    if let Some(ledger) = &mut *LEDGER.get().lock() {
        ledger.write();
    }
}

extern "C" fn write_at_exit() {
    guard(|| {
        // The waits are bounded, since a signal handler may call exit on a lock's holder.
        if let Some(mut ledger) = LEDGER.get().try_lock_for(Duration::from_secs(2))
            && let Some(ledger) = &mut *ledger
            && ledger.open.iter().all(|engine| engine.raw.is_reachable())
        {
            ledger.write();
        }
        Ok(())
    });
}
