//! Jobs that have a list of members.

use std::time::Instant;

use super::*;
use crate::ErrorKind::{Bootstrap, MembershipChanged, PeerLost, TimedOut};
use crate::bootstrap::Member;
use crate::bootstrap::members::Change;
use crate::bootstrap::registry::{Outbox, Registry};
use crate::bootstrap::wire::{Identity, Reply, Request};

fn members(list: &str) -> Vec<Member> {
    list.split(' ').map(|text| text.parse().unwrap()).collect()
}

fn job_of(list: &str) -> (Server, Job) {
    let (server, config) = serve();
    let job = Job::new("job", &config);
    job.set_members(&members(list)).unwrap();
    (server, job)
}

fn join_as(job: &Job, names: &str) -> Vec<Worker> {
    together(names.split(' '), |name| {
        job.clone().member(name).join().unwrap()
    })
}

fn seats(workers: &[Worker]) -> Vec<(usize, usize, u64)> {
    let seat = |it: &Worker| (it.rank(), it.world_size(), it.rendezvous_id());
    workers.iter().map(seat).collect()
}

#[test]
fn ranks_follow_the_list_and_the_first_id_is_one() {
    for (list, names) in [
        ("host-b host-a", "host-b host-a"),
        ("first=host second=host", "first second"),
        ("first=host-b second=host-a", "host-b host-a"),
    ] {
        let (_server, job) = job_of(list);
        assert_eq!(seats(&join_as(&job, names)), [(0, 2, 1), (1, 2, 1)]);
    }
}

#[test]
fn each_change_raises_the_id_and_nothing_else_does() {
    let (_server, config) = serve();
    let job = Job::new("job", &config);
    let outcomes = [
        job.members(),
        job.set_members(&members("a b")),
        job.set_members(&members("a b")),
        job.add_member(Member::named("c", "a")),
        job.remove_member("b"),
        job.set_members(&[]),
        job.set_members(&members("b a")),
    ];
    let ids = outcomes.clone().map(|it| it.unwrap().rendezvous_id);
    assert_eq!(ids, [0, 1, 1, 2, 3, 4, 5]);
    assert_eq!(outcomes[4].clone().unwrap().members, members("a c=a"));
}

#[test]
fn a_refused_change_changes_nothing() {
    let (_server, job) = job_of("a=host b=host");
    let before = job.members().unwrap();
    assert_fails(job.add_member(Member::new("a")), Bootstrap, "listed twice");
    assert_fails(job.set_members(&members("c c")), Bootstrap, "NAME=HOST");
    assert_fails(job.add_member(Member::new("")), Bootstrap, "1 to 255 bytes");
    assert_fails(job.remove_member("c"), Bootstrap, "unknown member \"c\"");
    assert_fails(job.remove_member("host"), Bootstrap, "several members");
    assert_fails("a=".parse::<Member>(), Bootstrap, "a member's host");
    assert_eq!(job.members().unwrap(), before);
}

#[test]
fn white_space_around_a_member_is_ignored() {
    let typed = [" a\r", "b = host"].map(|text| text.parse::<Member>().unwrap());
    assert_eq!(typed[..], members("a b=host"));
}

#[test]
fn strangers_and_wrong_sizes_are_refused_and_the_absent_are_named() {
    let (_server, job) = job_of("a b=host c");
    let stranger = job.clone().member("d").join();
    assert_fails(stranger, Bootstrap, "the members are a, b=host, c");
    let listless = job.clone().named("other").member("a").join();
    assert_fails(listless, Bootstrap, "has no members");
    assert_fails(job.join(), Bootstrap, "size of 1, but the job has 3");
    let early = job.member("a").timeout(BRIEF).join();
    assert_fails(early, TimedOut, "missing ranks: 1 (b=host), 2 (c)");
}

#[test]
fn workers_with_an_old_id_are_told_so_and_rejoin() {
    let (_server, job) = job_of("a b");
    let mut workers = join_as(&job, "a b");
    thread::scope(|scope| {
        scope.spawn(|| job.set_members(&members("c b a")).unwrap());
        assert_fails(workers[0].barrier(), MembershipChanged, "id is now 2");
    });
    assert_fails(workers[1].check(), MembershipChanged, "id is now 2");

    let newcomer = thread::spawn(move || join_as(&job, "c"));
    together(&mut workers, |worker| worker.rejoin().unwrap());
    workers.extend(newcomer.join().unwrap());
    assert_eq!(seats(&workers), [(2, 3, 2), (1, 3, 2), (0, 3, 2)]);
    together(&workers, |worker| worker.barrier().unwrap());
}

#[test]
fn survivors_go_on_once_the_dead_member_is_removed() {
    let (_server, job) = job_of("a b c");
    let mut workers = join_as(&job, "a b c");
    workers.remove(0);
    assert_fails(workers[0].barrier(), PeerLost, "rank 0 (a)");
    thread::scope(|scope| {
        scope.spawn(|| job.remove_member("a").unwrap());
        together(&mut workers, |worker| worker.rejoin().unwrap());
    });
    assert_eq!(seats(&workers), [(0, 2, 2), (1, 2, 2)]);

    job.remove_member("b").unwrap();
    assert_fails(workers[0].rejoin(), Bootstrap, "unknown member \"b\"");
}

/// The order of joins and changes cannot be fixed from outside, so this drives the registry.
#[test]
fn those_who_wait_are_seated_or_refused_by_the_new_list() {
    let mut registry = Registry::new("job");
    let mut handle = |client, request| {
        let mut outbox = Outbox::new();
        registry.handle_request(client, request, Instant::now(), &mut outbox);
        outbox
    };
    let join = |name: &str| Request::Join {
        identity: Identity::Member { name: name.into() },
        timeout: Duration::MAX,
    };
    handle(0, Request::Change(Change::Set(members("a b c"))));
    assert!(handle(1, join("a")).is_empty() && handle(2, join("b")).is_empty());

    let replies = handle(0, Request::Change(Change::Set(members("b"))));
    let reply_to = |client| &replies.iter().find(|(to, _)| *to == [client]).unwrap().1;
    assert!(matches!(reply_to(1), Reply::Failed(error) if error.kind() == Bootstrap));
    assert!(
        matches!(reply_to(2), Reply::Joined(seat) if (seat.rank, seat.rendezvous_id) == (0, 2))
    );
}
