//! The writing of the stats file, on disks and paths that are good and bad.

use std::ffi::c_int;
use std::fs;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use fabwire::internal::{State, StatsFile};
use fabwire::{Engine, ErrorKind};

use crate::processes::{alone, roles, until};
use crate::traffic::*;
use crate::{SHORT, assert_holds, comms, launch};

/// What this program's disk does: 0 to work, [`STUCK`], or an `errno`.
static DISK: AtomicI32 = AtomicI32::new(0);
static SYNCS: AtomicUsize = AtomicUsize::new(0);
const STUCK: c_int = -1;

/// Takes the place of libc's for the library that is linked into this program.
#[unsafe(no_mangle)]
extern "C" fn fdatasync(_: c_int) -> c_int {
    SYNCS.fetch_add(1, SeqCst);
    until("the disk moves", || DISK.load(SeqCst) != STUCK);
    let errno = DISK.load(SeqCst);
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = errno };
    -c_int::from(errno != 0)
}

fn await_syncs(count: usize) {
    let end = SYNCS.load(SeqCst) + count;
    until("the file is written", || SYNCS.load(SeqCst) >= end);
}

#[test]
fn a_rust_program_keeps_one_file_for_its_engines_until_the_last_closes() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("job.json");
        let read = || StatsFile::read(&path).unwrap();
        let config = config().stats_file(&path).stats_interval(SHORT).rails(2);
        let (from, to) = (open_with(config.clone()), open_with(config));
        assert_eq!(
            (read().state, read().pid),
            (State::Running, std::process::id())
        );

        let (sender, receiver) = channel(&from, &to);
        until("the file shows a rate", || {
            let request = receive(&to, &receiver, LARGE, 0);
            done(send(&from, &sender, 1, LARGE, 0));
            check(&done(request), 1, LARGE);
            read().recent.sent.bytes > 0
        });
        let sent = sender.stats().rendezvous_bytes;
        drop((sender, receiver, from, to));
        let file = read();
        assert_eq!(
            (file.state, file.counters.sent.rendezvous_bytes),
            (State::Closed, sent)
        );
        assert_eq!(
            (file.peers.len(), &file.peers[0].name.process),
            (1, &file.process)
        );
        assert_eq!(
            (file.peers[0].sent.bytes, file.peers[0].received.bytes),
            (sent, sent)
        );
        let on_rails = Vec::from_iter(file.rails.iter().map(|rail| rail.counts.bytes));
        assert!(
            on_rails.len() == 2 && on_rails.iter().all(|&bytes| bytes >= sent / 3),
            "{on_rails:?}"
        );
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    });
}

#[test]
fn an_engine_that_closes_in_the_background_writes_its_last_file_there() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("job.json");
        let engine = open_with(config().stats_file(&path));
        drop(engine.wait_set::<u32>());
        DISK.store(STUCK, SeqCst);
        drop(engine);
        assert_eq!(warnings_with("its disk is slow"), 0);
        DISK.store(0, SeqCst);
        until("the file says so", || {
            StatsFile::read(&path).unwrap().state == State::Closed
        });
    });
}

#[test]
fn a_stuck_disk_holds_up_no_message_no_heartbeat_and_no_close() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        DISK.store(STUCK, SeqCst);
        let config = config().peer_timeout(Some(Duration::from_secs(2)));
        let from = open_with(config.clone().stats_file(folder.path().join("job.json")));
        let to = open_with(config);
        assert_eq!(warnings_with("its disk is slow"), 1);

        let (sender, receiver) = channel(&from, &to);
        let mut request = receive(&to, &receiver, 8, 0);
        // Without heartbeats, the peer timeout would end this wait.
        let error = request.wait(Duration::from_secs(3)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
        done(send(&from, &sender, 1, 8, 0));
        check(&done(request), 1, 8);
        from.close();
        assert_eq!(SYNCS.load(SeqCst), 1);

        DISK.store(0, SeqCst);
        until("the last file is written", || {
            let file = StatsFile::read(&folder.path().join("job.json"));
            file.is_ok_and(|file| file.counters.sent.eager_messages == 1)
        });
    });
}

#[test]
fn a_full_disk_gets_one_warning_and_leaves_the_last_file_until_there_is_room() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("job.json");
        let written_at = || StatsFile::read(&path).map(|file| file.written_at_millis);
        DISK.store(libc::ENOSPC, SeqCst);
        let _engine = open_with(config().stats_file(&path).stats_interval(SHORT));
        await_syncs(3);
        assert_eq!(warnings_with("No space left on device"), 1);

        DISK.store(0, SeqCst);
        until("there is a file", || written_at().is_ok());
        DISK.store(libc::ENOSPC, SeqCst);
        await_syncs(1);
        let last = written_at().unwrap();
        await_syncs(3);
        assert_eq!(
            (written_at().unwrap(), warnings_with("No space")),
            (last, 2)
        );
    });
}

#[test]
fn a_bad_path_fails_a_rust_engine_and_is_a_warning_of_the_plugins_init() {
    roles(
        || {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("absent/job.json");
            for _ in 0..2 {
                let error = Engine::open(&config().stats_file(&path)).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Config);
                assert_holds(&error.to_string(), &["absent/job.json", "No such file"]);
            }
            let rank = launch(0, &path, &[("FABWIRE_STATS_INTERVAL", "100ms")]);
            rank.meet("warned");
            fs::create_dir(path.parent().unwrap()).unwrap();
            until("the plugin writes its file", || path.exists());
            rank.meet("written");
            drop(rank);
        },
        |line| {
            let _net = comms::init();
            assert_holds(
                &comms::warnings().latest,
                &["FABWIRE_STATS_FILE", "absent/job.json"],
            );
            line.meet("warned");
            line.meet("written");
        },
    );
}

#[test]
fn ranks_that_are_given_one_name_each_keep_a_file_and_say_so() {
    roles(
        || {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("job.json");
            let ranks = [0, 1, 2].map(|rank| launch(rank, &path, &[]));
            ranks.iter().for_each(|rank| rank.meet("open"));
            let warnings: usize = ranks.iter().map(|rank| rank.hear::<usize>()).sum();
            drop(ranks);
            let files = fs::read_dir(folder.path()).unwrap();
            let read = |path: &_| StatsFile::read(path).unwrap().rank.unwrap();
            let mut found = Vec::from_iter(files.map(|file| read(&file.unwrap().path())));
            found.sort();
            assert_eq!((found, warnings), (vec![0, 1, 2], 2));
        },
        |line| {
            let engine = open();
            line.meet("open");
            engine.close();
            line.say(warnings_with("job.json belongs to the process on"));
        },
    );
}
