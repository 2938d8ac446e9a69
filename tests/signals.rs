//! The library in processes that are signalled, paused and forked.

#[path = "support/processes.rs"]
mod processes;

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, ptr, thread};

use fabwire::bootstrap::{Job, Server, Worker};
use fabwire::{Config, Engine, ErrorKind};
use processes::{Line, PATIENCE, Peer, alone, pair, until};

/// The shortest that the bootstrap takes.
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
/// Far more than the sockets' buffers hold, so that a paused reader closes its window.
const LARGEST_VALUE: usize = 1 << 20;

/// The value of `field` for each of this process's threads whose name starts with "fabwire".
fn status_of_our_threads(field: &str) -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let statuses = tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
    let ours = statuses.filter(|status| status.starts_with("Name:\tfabwire"));
    let value = |status: String| Some(status.split_once(field)?.1.lines().next()?.trim().into());
    ours.filter_map(value).collect()
}

#[test]
fn no_thread_of_the_library_takes_the_programs_signals() {
    alone(|| {
        let _engine = Engine::open(&Config::new().devices("=lo")).unwrap();
        let _server = Server::start(&Config::new()).unwrap();
        until("both threads have named themselves", || {
            status_of_our_threads("SigBlk:").len() == 2
        });
        for mask in status_of_our_threads("SigBlk:") {
            let mask = u64::from_str_radix(&mask, 16).unwrap();
            for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGCHLD] {
                assert_ne!(mask & 1 << (signal - 1), 0, "signal {signal} in {mask:x}");
            }
        }
    });
}

/// Runs `body` while another thread interrupts it again and again, as a profiler's timer does.
fn under_signals<T>(body: impl FnOnce() -> T) -> T {
    extern "C" fn ignore(_: libc::c_int) {}
    // SAFETY: the handler does nothing, and an action of zeroes is valid.
    let target = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ignore as extern "C" fn(_) as libc::sighandler_t;
        assert_eq!(libc::sigaction(libc::SIGUSR2, &action, ptr::null_mut()), 0);
        libc::pthread_self()
    };
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            until("the interrupted call returns", || {
                // SAFETY: the target outlives this scope.
                unsafe { libc::pthread_kill(target, libc::SIGUSR2) };
                is_done.load(Ordering::Relaxed)
            });
        });
        let outcome = body();
        is_done.store(true, Ordering::Relaxed);
        outcome
    })
}

#[test]
fn a_join_times_out_under_a_stream_of_signals() {
    alone(|| {
        let server = Server::start(&Config::new()).unwrap();
        let mute = TcpListener::bind("127.0.0.1:0").unwrap();
        for (address, words) in [
            (server.address(), "missing ranks: 1"),
            (mute.local_addr().unwrap(), "it does not answer"),
        ] {
            let job = Job::new("job", &Config::new().bootstrap(&address.to_string()));
            let job = job.rank(0, 2).timeout(Duration::from_millis(100));
            let error = under_signals(|| job.join()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
            assert!(error.to_string().contains(words), "{error}");
        }
    });
}

fn impatient() -> Config {
    Config::new().peer_timeout(Some(PEER_TIMEOUT))
}

fn join(address: &str, rank: usize) -> Worker {
    let job = Job::new("job", &impatient().bootstrap(address));
    job.rank(rank, 2).join().unwrap()
}

fn gather(worker: &Worker) {
    let values = worker.all_gather(&vec![7; LARGEST_VALUE]).unwrap();
    assert!(values.iter().all(|value| value.len() == LARGEST_VALUE));
}

/// Runs `body` on this thread while `peer` stays stopped for three times the peer timeout.
fn while_paused(peer: &Peer, body: impl FnOnce()) {
    peer.stop();
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(3 * PEER_TIMEOUT);
            peer.resume();
        });
        body();
    });
}

/// Gathers, and says on `line` when the value is sent and the call sleeps for the result.
fn gather_and_tell(worker: &Worker, line: &Line) {
    // SAFETY: it takes no argument.
    let stat = format!("/proc/self/task/{}/stat", unsafe { libc::gettid() });
    let is_asleep = || fs::read_to_string(&stat).unwrap().contains(") S ");
    thread::scope(|scope| {
        scope.spawn(|| {
            until("the all-gather waits", is_asleep);
            line.say("waiting");
        });
        worker.all_gather(b"small").unwrap();
    });
}

#[test]
fn a_worker_that_is_paused_before_it_reads_a_large_result_is_not_dead() {
    let main = |peer: &mut Peer| {
        let server = Server::start(&impatient()).unwrap();
        peer.say(server.address());
        let worker = join(&server.address().to_string(), 0);
        peer.hear::<String>();
        while_paused(peer, || {
            worker.all_gather(&vec![7; LARGEST_VALUE]).unwrap();
            worker.barrier().unwrap();
        });
    };
    pair(main, |line| {
        let worker = join(&line.hear::<String>(), 1);
        gather_and_tell(&worker, line);
        worker.barrier().unwrap();
    });
}

#[test]
fn a_server_that_is_paused_before_it_reads_a_large_value_is_not_dead() {
    let main = |peer: &mut Peer| {
        let worker = join(&peer.hear::<String>(), 1);
        peer.meet("joined");
        while_paused(peer, || gather(&worker));
        peer.meet("gathered");
    };
    pair(main, |line| {
        let server = Server::start(&impatient()).unwrap();
        line.say(server.address());
        let worker = join(&server.address().to_string(), 0);
        line.meet("joined");
        gather(&worker);
        line.meet("gathered");
    });
}

#[cfg(feature = "cli")]
#[test]
fn a_forked_child_writes_its_own_stats_file_while_its_parent_polls() {
    use fabwire::internal::abi::{Code, HANDLE_LEN};
    use fabwire::internal::{StatsFile, linked_table};

    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let table = linked_table(8).unwrap();
        // SAFETY: no other thread reads the environment yet.
        unsafe {
            std::env::set_var("FABWIRE_DEVICES", "=lo");
            std::env::set_var("FABWIRE_STATS_FILE", folder.path().join("%p"));
        }
        let init_and_listen = || {
            let (mut handle, mut listener) = ([0u8; HANDLE_LEN], ptr::null_mut());
            // SAFETY: the calls follow the contract of version 8.
            unsafe {
                assert_eq!((table.init.v6)(None), Code::SUCCESS);
                let code = (table.listen.v6)(0, handle.as_mut_ptr().cast(), &mut listener);
                assert_eq!(code, Code::SUCCESS);
            }
            listener
        };
        let (listener, accept) = (init_and_listen().expose_provenance(), table.accept);
        thread::spawn(move || {
            let listener = ptr::with_exposed_provenance_mut(listener);
            loop {
                // SAFETY: the listener is never closed, and nobody connects to it.
                unsafe { (accept.v7)(listener, &mut ptr::null_mut(), ptr::null_mut()) };
            }
        });
        for _ in 0..5 {
            let mut status = -1;
            // SAFETY: the child uses only what it opens itself, and ends without returning.
            let child = unsafe {
                let child = libc::fork();
                if child == 0 {
                    libc::alarm(PATIENCE.as_secs() as u32);
                    libc::exit((table.close_listen)(init_and_listen()).0);
                }
                libc::waitpid(child, &mut status, 0)
            };
            assert_eq!(status, 0);
            let file = StatsFile::read(&folder.path().join(child.to_string())).unwrap();
            assert_eq!(file.pid, child as u32);
        }
    });
}
