//! Keeps `FABWIRE_STATS_FILE` up to date, from a thread of its own: only that thread waits for the
//! disk.
//!
//! The locks are the standard library's, which keep no global state that a fork could leave half
//! changed.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, process};

use super::destination::Destination;
use super::file::{State, StatsFile};
use super::snapshot::Snapshot;
use crate::config::Values;
use crate::error::{Error, ErrorKind, Result};
use crate::per_process::PerProcess;

/// The longest that a caller waits for the first file, or the last.
const PATIENCE: Duration = Duration::from_secs(2);

/// One recorder for each file name that was asked for. A forked child starts over, and so counts
/// only the engines that it opens itself.
static RECORDERS: PerProcess<Mutex<Vec<Arc<Recorder>>>> = PerProcess::new();

/// Takes an engine's snapshot, unless a call on the engine is stuck.
pub(crate) type Source = Arc<dyn Fn() -> Option<Snapshot> + Send + Sync>;

/// The stats file is kept up to date while any recording of it exists.
pub(crate) struct Recording {
    recorder: Arc<Recorder>,
    engine: Option<Arc<Watched>>,
    pid: u32,
}

struct Watched {
    source: Source,
    latest: Mutex<Snapshot>,
}

struct Recorder {
    pattern: PathBuf,
    books: Mutex<Books>,
    changed: Condvar,
    /// Only the recorder's thread uses this.
    output: Mutex<(Destination, StatsFile)>,
}

#[derive(Default)]
struct Books {
    /// The provider, eager limit and interval that the file states are those of the latest
    /// recording.
    provider: String,
    eager_max_size: usize,
    interval: Duration,
    recordings: usize,
    engines: Vec<Arc<Watched>>,
    closed: Snapshot,
    is_exiting: bool,
    has_thread: bool,
    /// How many writes callers have asked for, and how many of those have been tried.
    asked: u64,
    answered: u64,
    /// When the write that is under way began.
    writing_since: Option<Instant>,
    /// The error of the last write, and whether anybody has been told.
    failure: Option<(Error, bool)>,
    /// How many callers wait to report the outcome of a write themselves.
    reporters: usize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Recording {
    /// Starts recording, if the settings name a file. The first recording of a file writes it at
    /// once, and gives the error if the path is bad. The recorder goes on trying all the same.
    pub fn start(provider: &str, values: &Values) -> Result<Option<(Self, Result<()>)>> {
        let Some(pattern) = &values.stats_file else {
            return Ok(None);
        };
        let recorder = Recorder::of(pattern)?;
        let mut books = lock(&recorder.books);
        books.provider = provider.into();
        (books.eager_max_size, books.interval) = (values.eager_max_size, values.stats_interval);
        if !books.has_thread {
            let theirs = recorder.clone();
            crate::thread::spawn("fabwire-stats", move || theirs.run()).map_err(|cause| {
                let message = format!("cannot start the stats thread: {cause}; see `ulimit -u`");
                Error::new(ErrorKind::Exhausted, message)
            })?;
            books.has_thread = true;
        }
        books.recordings += 1;
        let is_first = books.recordings == 1;
        drop(books);
        let outcome = if is_first {
            recorder.write_first()
        } else {
            Ok(())
        };
        let (engine, pid) = (None, process::id());
        let recording = Self {
            recorder,
            engine,
            pid,
        };
        Ok(Some((recording, outcome)))
    }

    /// Adds an engine to the file. Drop the recording once the engine has closed.
    pub fn watch(&mut self, source: Source) {
        let latest = Mutex::default();
        let engine = Arc::new(Watched { source, latest });
        lock(&self.recorder.books).engines.push(engine.clone());
        self.engine = Some(engine);
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if self.pid != process::id() {
            // In a forked child, a thread that is not there may own any of the locks.
            return mem::forget((self.recorder.clone(), self.engine.take()));
        }
        let last = self.engine.as_ref().map(|it| (it, it.snapshot()));
        let mut books = lock(&self.recorder.books);
        books.recordings -= 1;
        // The file is written at once after the last engine, since no later chance is sure: NCCL
        // has no finalize before v11, and Python's workers skip exit hooks.
        let mut is_last = books.recordings == 0;
        if let Some((engine, mut snapshot)) = last {
            books.engines.retain(|other| !Arc::ptr_eq(other, engine));
            snapshot.end();
            books.closed += snapshot;
            is_last |= books.engines.is_empty();
        }
        if is_last {
            self.recorder.write_now(books);
        }
    }
}

impl Watched {
    fn snapshot(&self) -> Snapshot {
        let fresh = (self.source)();
        let mut latest = lock(&self.latest);
        if let Some(mut fresh) = fresh {
            // A snapshot is taken in slices, and misses a channel that ends between two of them.
            fresh.counters.sent.keep_up_with(&latest.counters.sent);
            (fresh.counters.received).keep_up_with(&latest.counters.received);
            *latest = fresh;
        }
        latest.clone()
    }
}

impl Recorder {
    fn of(pattern: &Path) -> Result<Arc<Self>> {
        let mut recorders = lock(RECORDERS.get());
        if let Some(known) = recorders.iter().find(|it| it.pattern == pattern) {
            return Ok(known.clone());
        }
        static HAS_EXIT_HOOK: AtomicBool = AtomicBool::new(false);
        if !HAS_EXIT_HOOK.swap(true, Ordering::Relaxed) {
            // SAFETY: the hook is a plain function of a library that is never unloaded.
            unsafe { libc::atexit(write_at_exit) };
        }
        let file = StatsFile::of_this_process()?;
        let recorder = Arc::new(Self {
            pattern: pattern.into(),
            books: Mutex::default(),
            changed: Condvar::new(),
            output: Mutex::new((Destination::new(pattern, &file), file)),
        });
        recorders.push(recorder.clone());
        Ok(recorder)
    }

    /// Writes the file for the first time, and gives the error. A disk that is slow or full is only
    /// worth a warning.
    fn write_first(&self) -> Result<()> {
        lock(&self.books).reporters += 1;
        let is_tried = self.write_now(lock(&self.books));
        let mut books = lock(&self.books);
        books.reporters -= 1;
        let failure = books.failure.as_mut().filter(|_| is_tried);
        let failure = failure.map(|(error, is_told)| {
            *is_told = true;
            error.clone()
        });
        drop(books);
        match failure {
            Some(error) if error.kind() == ErrorKind::Exhausted => log::warn!("{error}"),
            Some(error) => return Err(error),
            None => {}
        }
        Ok(())
    }

    /// Has the thread write the file, and tells whether it has tried within [`PATIENCE`]. The time
    /// that a stuck write has taken counts against all later callers too.
    fn write_now(&self, mut books: MutexGuard<'_, Books>) -> bool {
        if !books.has_thread {
            return false;
        }
        books.asked += 1;
        let asked = books.asked;
        let spent = books.writing_since.map(|since| since.elapsed());
        let patience = PATIENCE.saturating_sub(spent.unwrap_or_default());
        self.changed.notify_all();
        let waited = (self.changed).wait_timeout_while(books, patience, |it| it.answered < asked);
        let is_tried = !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out();
        if !is_tried && !patience.is_zero() {
            let pattern = self.pattern.display();
            log::warn!("FABWIRE_STATS_FILE {pattern} is late: its disk is slow");
        }
        is_tried
    }

    fn run(&self) {
        let mut books = lock(&self.books);
        loop {
            let interval = books.interval;
            let waited =
                (self.changed).wait_timeout_while(books, interval, |it| it.asked == it.answered);
            books = waited.unwrap_or_else(PoisonError::into_inner).0;
            let asked = books.asked;
            books.writing_since = Some(Instant::now());
            // A logger may panic, and the callers must still get their answer.
            let write = std::panic::AssertUnwindSafe(|| self.write(books));
            drop(std::panic::catch_unwind(write));
            books = lock(&self.books);
            (books.answered, books.writing_since) = (asked, None);
            self.changed.notify_all();
            if books.asked == asked && (books.recordings == 0 || books.is_exiting) {
                return books.has_thread = false;
            }
        }
    }

    fn write(&self, books: MutexGuard<'_, Books>) {
        let (destination, file) = &mut *lock(&self.output);
        let was = file.state;
        file.state = match books.recordings {
            _ if books.is_exiting => State::Exited,
            0 => State::Closed,
            _ => State::Running,
        };
        file.provider.clone_from(&books.provider);
        file.eager_max_size = books.eager_max_size as u64;
        let (mut sum, engines, interval) =
            (books.closed.clone(), books.engines.clone(), books.interval);
        drop(books);

        engines.into_iter().for_each(|it| sum += it.snapshot());
        file.update(sum, interval);
        let outcome = destination.write(file);

        let mut books = lock(&self.books);
        let earlier = books.failure.take();
        let Err(error) = outcome else {
            drop(books);
            if earlier.is_some() || was != file.state {
                log::info!("wrote {}", destination.path().display());
            }
            return;
        };
        let was_told = earlier.is_some_and(|(it, is_told)| is_told && it.kind() == error.kind());
        let tells = !was_told && books.reporters == 0;
        books.failure = Some((error.clone(), was_told || tells));
        drop(books);
        if tells {
            log::warn!("{error}");
        }
    }
}

extern "C" fn write_at_exit() {
    drop(std::panic::catch_unwind(|| {
        let recorders = lock_at_exit(RECORDERS.get()).map(|it| it.clone());
        for recorder in recorders.into_iter().flatten() {
            if let Some(mut books) = lock_at_exit(&recorder.books) {
                books.is_exiting = true;
                recorder.write_now(books);
            }
        }
    }));
}

/// Takes a lock, waiting for a bounded time: a signal handler may call `exit` on the thread that
/// holds the lock.
fn lock_at_exit<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    let start = Instant::now();
    loop {
        match mutex.try_lock() {
            Err(_) if start.elapsed() < PATIENCE => std::thread::yield_now(),
            outcome => return outcome.ok(),
        }
    }
}
