//! Jobs whose workers state their rank and the world size.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

use super::*;
use crate::ErrorKind::{Bootstrap, PeerLost, TimedOut};
use crate::bootstrap::Member;
use crate::bootstrap::wire::{MAX_GATHERED, MAX_VALUE};

#[test]
fn the_world_size_is_one_unless_stated_and_then_needs_no_server() {
    let (_server, served) = serve();
    for config in [Config::new(), served] {
        let mut worker = Job::new("job", &config).join().unwrap();
        for _ in 0..2 {
            let seat = (worker.rank(), worker.world_size(), worker.rendezvous_id());
            assert_eq!(seat, (0, 1, 1));
            assert_eq!(worker.all_gather(b"me").unwrap(), [b"me"]);
            worker.rejoin().unwrap();
        }
    }
    let several = Job::new("job", &Config::new()).rank(0, 2).join();
    assert_fails(several, Bootstrap, "set FABWIRE_BOOTSTRAP");
}

#[test]
fn an_all_gather_gives_values_of_any_length_in_rank_order() {
    let (_server, config) = serve();
    let values = [0, 1, MAX_VALUE, 70_000].map(|len| vec![len as u8; len]);
    together(join_all("job", &config, 4), |worker| {
        for _ in 0..3 {
            assert!(worker.all_gather(&values[worker.rank()]).unwrap() == values);
        }
    });
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_entered() {
    let (_server, config) = serve();
    let entered = AtomicUsize::new(0);
    together(join_all("job", &config, 16), |worker| {
        for round in 1..=20 {
            entered.fetch_add(1, Ordering::SeqCst);
            worker.barrier().unwrap();
            assert!(entered.load(Ordering::SeqCst) >= round * 16);
        }
    });
}

#[test]
fn jobs_on_one_server_do_not_see_each_other() {
    let (_server, config) = serve();
    let jobs = [("left", 2), ("right", 3)];
    let mut workers = together(jobs, |(name, size)| {
        together(join_all(name, &config, size), |worker| {
            let values = worker.all_gather(name.as_bytes()).unwrap();
            assert_eq!(values, vec![name.as_bytes(); size]);
            worker
        })
    });
    workers.pop();
    together(&workers[0], |worker| worker.barrier().unwrap());
}

#[test]
fn a_join_that_times_out_names_the_missing_ranks() {
    let (_server, config) = serve();
    let job = Job::new("job", &config).timeout(BRIEF);
    let few = job.clone().rank(2, 4).join();
    assert_fails(few, TimedOut, "1 of 4 workers; missing ranks: 0, 1, 3");
    assert_fails(job.rank(0, 1000).join(), TimedOut, "31, 32 and 967 more");
}

/// Starts both joins, and returns the outcome of the one that ends first.
fn first_outcome(jobs: [Job; 2], latecomer: impl FnOnce(&Job) -> Job) -> Result<Worker> {
    let (sender, outcomes) = mpsc::channel();
    thread::scope(|scope| {
        for (index, job) in jobs.iter().enumerate() {
            let sender = sender.clone();
            scope.spawn(move || sender.send((index, job.join())).unwrap());
        }
        let (index, first) = outcomes.recv().unwrap();
        // The other one was not disturbed, and still completes its job.
        latecomer(&jobs[1 - index]).join().unwrap();
        outcomes.recv().unwrap().1.unwrap();
        first
    })
}

#[test]
fn a_duplicate_rank_is_refused_while_joining_and_afterwards() {
    let (_server, config) = serve();
    let twin = Job::new("joining", &config).rank(0, 2);
    let outcome = first_outcome([twin.clone(), twin], |job| job.clone().rank(1, 2));
    assert_fails(outcome, Bootstrap, "duplicate rank 0");

    let workers = join_all("joined", &config, 2);
    let outcome = Job::new("joined", &config).rank(1, 2).join();
    assert_fails(outcome, Bootstrap, "duplicate rank 1");
    together(workers, |worker| worker.barrier().unwrap());
}

#[test]
fn a_disagreeing_world_size_is_refused_with_both_sizes() {
    let (_server, config) = serve();
    let _workers = join_all("job", &config, 2);
    let outcome = Job::new("job", &config).rank(2, 3).join();
    assert_fails(outcome, Bootstrap, "world size of 3, but the job has 2");
}

#[test]
fn impossible_jobs_are_refused_without_a_server() {
    let job = Job::new("job", &Config::new());
    assert_fails(job.clone().rank(2, 2).join(), Bootstrap, "no rank 2");
    assert_fails(job.clone().rank(0, 0).join(), Bootstrap, "1 to 4096, not 0");
    assert_fails(job.named("my job").join(), Bootstrap, "no spaces");
    let any_port = Job::new("job", &Config::new().bootstrap("127.0.0.1:0"));
    assert_fails(any_port.join(), Bootstrap, "real port");
    let portless = Job::new("job", &Config::new().bootstrap("localhost"));
    assert_fails(portless.join(), ErrorKind::Config, "HOST:PORT");
}

#[test]
fn a_worker_that_leaves_fails_the_others_until_all_join_again() {
    let (_server, config) = serve();
    let mut workers = join_all("job", &config, 3);
    workers.pop();
    together(&workers, |worker| {
        assert_fails(worker.barrier(), PeerLost, "rank 2 at 127.0.0.1 has left");
        assert_fails(worker.check(), PeerLost, "rank 2");
    });
    thread::scope(|scope| {
        let successor = Job::new("job", &config).rank(2, 3);
        scope.spawn(move || successor.join().unwrap().barrier().unwrap());
        together(&mut workers, |worker| {
            worker.rejoin().unwrap();
            worker.barrier().unwrap();
        });
    });
}

#[test]
fn a_server_that_stops_fails_its_workers() {
    let (server, config) = serve();
    let workers = join_all("job", &config, 2);
    thread::scope(|scope| {
        scope.spawn(|| drop(server));
        assert_fails(workers[0].barrier(), PeerLost, "lost the bootstrap server");
    });
}

#[test]
fn the_last_replies_are_delivered_when_the_host_stops_at_once() {
    let (server, config) = serve();
    let mut hosts: Vec<_> = (0..8).map(|_| None).collect();
    hosts[0] = Some(server);
    let workers = join_all("job", &config, 8).into_iter().zip(hosts);
    together(workers, |(worker, host)| {
        assert_eq!(worker.all_gather(&vec![7; MAX_VALUE]).unwrap().len(), 8);
        drop(host);
    });
}

#[test]
fn a_barrier_that_meets_an_all_gather_fails_both() {
    let (_server, config) = serve();
    together(join_all("job", &config, 2), |worker| {
        let outcome = match worker.rank() {
            0 => worker.barrier(),
            _ => worker.all_gather(b"").map(drop),
        };
        assert_fails(
            outcome,
            Bootstrap,
            "rank 1 is in an all-gather while rank 0",
        );
    });
}

#[test]
fn values_over_the_limits_are_refused() {
    let (_server, config) = serve();
    let value = vec![0; MAX_VALUE + 1];
    let workers = join_all("job", &config, MAX_GATHERED / MAX_VALUE + 1);
    assert_fails(workers[0].all_gather(&value), Bootstrap, "at most 1048576");
    together(&workers, |worker| {
        assert_fails(worker.all_gather(&value[1..]), Bootstrap, "add up to more");
    });
}

#[test]
fn a_job_with_stated_ranks_cannot_be_given_members() {
    let (_server, config) = serve();
    let job = Job::new("job", &config);
    let worker = job.join().unwrap();
    assert_fails(job.add_member(Member::new("a")), Bootstrap, "own ranks");
    worker.check().unwrap();
}
