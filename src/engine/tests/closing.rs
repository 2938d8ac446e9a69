//! Closing channels, registrations and engines with requests under way.

use std::time::Duration;

use super::cluster::{Channel, Cluster, Options, TICK};
use super::requests::{Request, device, host};
use super::{LARGE, LIMIT, assert_error, on_every_provider};
use crate::engine::closing::closed;
use crate::error::ErrorKind;
use crate::fabric::simulated::{Profile, Weather};
use crate::protocol::Caller;
use crate::protocol::close::Wait;

const HUGE: usize = 1 << 20;

/// Runs `interrupt` after each number of rounds of a large transfer, given its send and receive.
fn at_every_stage(interrupt: impl Fn(&mut Cluster, Channel, Request, Request)) {
    on_every_provider(&[0, LIMIT], |cluster, bystander, _| {
        for rounds in (0..).step_by(3) {
            let channel = cluster.connect(0, 1);
            let receive = cluster.recv(channel, host(LARGE));
            let send = cluster.send(channel, 0, host(LARGE));
            (0..rounds).for_each(|_| _ = cluster.poll());
            if cluster.test(receive).is_some() {
                break;
            }
            interrupt(cluster, channel, send, receive);
            cluster.settle();
            assert!(cluster.is_freed(send) && cluster.is_freed(receive));
        }
        cluster.exchange(bystander, host(LARGE), host(LARGE));
        assert_eq!(cluster.now, Duration::ZERO, "something needed a timer");
    });
}

#[test]
fn a_receive_buffer_may_be_freed_right_after_its_deregistration() {
    at_every_stage(|cluster, _, _, receive| cluster.abort(receive));
}

#[test]
fn a_send_buffer_may_be_freed_right_after_its_deregistration() {
    at_every_stage(|cluster, _, send, _| cluster.abort(send));
}

#[test]
fn closing_either_end_ends_the_requests_of_both() {
    at_every_stage(|cluster, channel, _, _| cluster.close_sender(0, channel.sender));
    at_every_stage(|cluster, channel, _, _| cluster.close_receiver(1, channel.receiver));
}

#[test]
fn a_send_after_the_receive_was_aborted_fails_and_writes_nothing() {
    on_every_provider(&[0, LIMIT], |cluster, channel, _| {
        let receive = cluster.recv(channel, host(LARGE));
        cluster.settle();
        cluster.abort(receive);
        let outcome = cluster.try_send(channel, 0, host(LARGE));
        let outcome = outcome.and_then(|send| cluster.wait(send));
        assert_error(outcome.err(), ErrorKind::PeerClosed, &["host1"]);
        cluster.close(channel);
        cluster.settle();
        (0..2).for_each(|host| cluster.assert_empty(host));
    });
}

#[test]
fn a_writer_that_is_cut_off_may_cost_the_engine_but_never_the_memory() {
    on_every_provider(&[0], |cluster, channel, _| {
        let keys_fence = cluster
            .core(1)
            .network
            .rails
            .capabilities
            .deregistration_fences;
        let receive = cluster.recv(channel, host(HUGE));
        cluster.settle();
        cluster.send(channel, 0, host(HUGE));
        cluster.core(0).poll();
        cluster.network.cut(0, 1, None);
        cluster.abort(receive);
        assert!(cluster.is_closed(1) != keys_fence && cluster.now <= Duration::from_secs(2));
        cluster.network.mend();
        cluster.run_for(Duration::from_secs(2));
        assert_error(
            cluster.try_send(channel, 0, host(1)).err(),
            ErrorKind::PeerLost,
            &["host1"],
        );
    });
}

#[test]
fn a_writer_that_is_provably_dead_does_not_cost_the_engine() {
    let (mut cluster, channel) = Cluster::pair(Profile::tcp(), Options::limit(0));
    let receive = cluster.recv(channel, host(HUGE));
    cluster.settle();
    cluster.send(channel, 0, host(HUGE));
    cluster.kill(0);
    cluster.abort(receive);
    let newcomer = cluster.open(Options::limit(0));
    let channel = cluster.connect(newcomer, 1);
    cluster.exchange(channel, host(LARGE), host(LARGE));
}

#[test]
fn a_source_stays_registered_until_the_nic_has_failed_its_write_to_a_dead_peer() {
    let (mut cluster, channel) = Cluster::pair(Profile::efa_direct(), Options::limit(0));
    (0..8).for_each(|_| _ = cluster.recv(channel, host(LARGE)));
    cluster.settle();
    cluster.network.set_weather(Weather {
        queue_capacity: 1,
        ..Weather::CALM
    });
    cluster.kill(1);
    let sends = [(); 8].map(|()| cluster.send(channel, 0, host(LARGE)));
    while !cluster.core(0).peers.table[channel.sender.peer].is_over() {
        cluster.poll();
    }
    // The clock ticks between the first write's failure and those of the rest.
    cluster.core(0).tick(TICK);
    cluster.core(0).run_timers();
    assert!(cluster.core(0).network.in_flight > 1);
    // The simulator panics if a region is deregistered under an operation.
    sends.into_iter().for_each(|send| cluster.abort(send));
    assert!(!cluster.is_closed(0));
}

#[test]
fn completed_sends_are_delivered_after_their_engine_has_closed() {
    on_every_provider(&[LIMIT], |cluster, channel, _| {
        let waiting = cluster.recv(channel, host(LARGE).tagged(1));
        let sends = [host(LARGE).tagged(1), host(0), host(8), host(LIMIT)];
        for send in sends.map(|shape| cluster.send(channel, 0, shape)) {
            cluster.wait(send).unwrap();
        }
        cluster.shut_down(0);
        assert_eq!(cluster.now, Duration::ZERO);
        cluster.run_for(Duration::from_secs(3));
        cluster.expect(waiting, 0, LARGE);
        for len in [0, 8, LIMIT] {
            let receive = cluster.recv(channel, host(LIMIT));
            cluster.expect(receive, 0, len);
        }
        let refusal = cluster.try_recv(channel, &[host(1)]).err();
        assert_error(refusal, ErrorKind::PeerClosed, &["host0"]);
    });
}

#[test]
fn a_message_on_its_way_into_device_memory_outlives_its_sender() {
    let (mut cluster, channel) = Cluster::pair(Profile::efa(), Options::limit(LIMIT));
    cluster.network.set_weather(Weather::CALM);
    let send = cluster.send(channel, 0, host(8));
    cluster.wait(send).unwrap();
    cluster.network.cut(1, 1, None);
    let receive = cluster.recv(channel, device(8));
    cluster.shut_down(0);
    cluster.network.mend();
    cluster.expect(receive, 0, 8);
}

#[test]
fn closing_an_engine_fails_its_requests_and_frees_their_memory() {
    on_every_provider(&[0, LIMIT], |cluster, forth, _| {
        let back = cluster.connect(1, 0);
        let here = [
            cluster.send(forth, 0, host(LARGE)),
            cluster.recv(back, host(LARGE)),
        ];
        let there = cluster.recv(forth, host(8).tagged(1));
        cluster.settle();
        cluster.shut_down(0);
        for request in here {
            assert_error(cluster.wait(request).err(), ErrorKind::Closed, &["closed"]);
            assert!(cluster.is_freed(request));
        }
        assert_error(cluster.wait(there).err(), ErrorKind::PeerClosed, &["host0"]);
        assert!(cluster.is_freed(there) && cluster.now.is_zero());
    });
}

#[test]
fn a_goodbye_that_the_provider_has_put_off_still_goes_after_the_peers_has_come() {
    let (mut cluster, channel) = Cluster::pair(Profile::tcp(), Options::limit(LIMIT));
    cluster.close(channel);
    cluster.settle();
    cluster.network.set_weather(Weather::CALM);
    cluster.core(1).begin_shutdown(&closed());
    cluster.network.set_weather(Weather {
        later_percent: 100,
        ..Weather::CALM
    });
    cluster.core(0).begin_shutdown(&closed());
    (0..8).for_each(|_| _ = cluster.poll());
    cluster.network.set_weather(Weather::CALM);
    cluster.settle();
    (0..2).for_each(|host| assert_eq!(cluster.core(host).shutdown_wait(), Wait::Over));
}

#[test]
fn a_close_needs_the_quiet_time_until_the_answer_to_a_goodbye_is_long_past() {
    const QUIET: Duration = Duration::from_millis(100);
    let mut profile = Profile::verbs();
    profile.capabilities.quiet_before_close = QUIET;
    for (seconds, needed) in [(0, QUIET), (2, Duration::ZERO)] {
        let (mut cluster, _) = Cluster::pair(profile.clone(), Options::limit(LIMIT));
        cluster.shut_down(0);
        cluster.run_for(Duration::from_secs(seconds));
        cluster.core(1).begin_shutdown(&closed());
        assert_eq!(cluster.core(1).shutdown_wait(), Wait::Over);
        assert_eq!(cluster.core(1).say_last_goodbyes(), needed);
    }
}

/// A panic may leave a receive whose buffer is not among the posted ones.
#[test]
fn closing_the_endpoints_fails_a_receive_that_was_left_half_way() {
    let (mut cluster, Channel { receiver, .. }) = Cluster::pair(Profile::tcp(), Options::limit(0));
    let core = cluster.core(1);
    let channels = &mut core.peers.table[receiver.peer].channels;
    let opened = channels.receivers[receiver.entry].open(1, &core.common);
    let (index, _) = opened.unwrap();
    core.close_endpoints(&closed());
    let outcome = cluster.receiver(1, receiver).requests.get(index).outcome();
    assert_error(outcome.err(), ErrorKind::Closed, &["closed"]);
}

#[test]
fn a_stopped_peer_delays_an_abort_for_a_bounded_time_even_with_no_timeout() {
    let options = Options {
        timeout: None,
        ..Options::limit(LIMIT)
    };
    let (mut cluster, channel) = Cluster::pair(Profile::tcp(), options);
    cluster.hosts[1].stopped = true;
    cluster.send(channel, 0, host(8));
    cluster.send(channel, 1, host(LARGE));
    let bound = Duration::from_secs(2);
    assert!((Duration::from_secs(1)..=bound).contains(&cluster.drop_sender(0, channel.sender)));
    cluster.shut_down(0);
    assert!(cluster.now <= bound);
}

/// Options with a peer timeout that outlasts every pause here.
fn patient() -> Options {
    Options {
        timeout: Some(Duration::from_secs(30)),
        ..Options::limit(LIMIT)
    }
}

/// Pauses host 1, and completes a send to it that it so cannot confirm.
fn send_to_paused_receiver(cluster: &mut Cluster, channel: Channel) {
    cluster.network.set_weather(Weather::CALM);
    cluster.hosts[1].stopped = true;
    let send = cluster.send(channel, 0, host(8));
    cluster.wait(send).unwrap();
}

/// A sender on tcp with a completed send that its paused receiver has not confirmed.
fn with_paused_receiver() -> (Cluster, Channel) {
    let (mut cluster, channel) = Cluster::pair(Profile::tcp(), patient());
    cluster.settle();
    send_to_paused_receiver(&mut cluster, channel);
    (cluster, channel)
}

#[test]
fn an_orderly_close_waits_for_a_paused_receiver() {
    let (mut cluster, channel) = with_paused_receiver();
    let closed = cluster.core(0).close_sender(channel.sender);
    cluster.run_for(Duration::from_secs(10));
    assert_eq!(cluster.core(0).sender_wait(closed), Wait::Patient);
    cluster.hosts[1].stopped = false;
    cluster.run_until(TICK, |it| it.core(0).sender_wait(closed) == Wait::Over);
    cluster.core(0).stop_waiting_for(closed);
    cluster.shut_down(0);
    let receive = cluster.recv(channel, host(8));
    cluster.expect(receive, 0, 8);
    assert_eq!(cluster.warnings(0), [""; 0]);
}

#[test]
fn a_close_with_a_request_open_is_quick_and_warns_of_what_may_be_lost() {
    let (mut cluster, channel) = with_paused_receiver();
    cluster.send(channel, 1, host(LARGE));
    assert!(cluster.drop_sender(0, channel.sender) <= Duration::from_secs(2));
    let warnings = cluster.warnings(0);
    assert!(matches!(&warnings[..], [it] if it.contains("may not have arrived")));
}

#[test]
fn under_nccl_alone_a_request_on_another_channel_makes_a_close_an_abort() {
    type Opening = fn(&mut Cluster, [Channel; 2]);
    let nothing: Opening = |_, _| ();
    let send: Opening = |cluster, [forth, _]| _ = cluster.send(forth, 0, host(LARGE));
    let receive: Opening = |cluster, [_, back]| _ = cluster.recv(back, host(LARGE));
    for (caller, open, wait) in [
        (Caller::Nccl, nothing, Wait::Patient),
        (Caller::Nccl, send, Wait::Over),
        (Caller::Nccl, receive, Wait::Over),
        (Caller::Program, send, Wait::Patient),
        (Caller::Program, receive, Wait::Patient),
    ] {
        let options = Options {
            caller,
            ..patient()
        };
        let (mut cluster, channel) = Cluster::pair(Profile::tcp(), options);
        let bystander = cluster.open(options);
        let others = [cluster.connect(0, bystander), cluster.connect(bystander, 0)];
        open(&mut cluster, others);
        cluster.settle();
        send_to_paused_receiver(&mut cluster, channel);
        let closed = cluster.core(0).close_sender(channel.sender);
        cluster.run_for(Duration::from_secs(2));
        assert_eq!(cluster.core(0).sender_wait(closed), wait);
    }
}

#[test]
fn only_a_recent_error_elsewhere_makes_a_close_an_abort() {
    for (age, wait) in [(0, Wait::Over), (100, Wait::Patient)] {
        let (mut cluster, channel) = Cluster::pair(Profile::tcp(), patient());
        let failing = cluster.connect(1, 0);
        let too_short = cluster.recv(failing, host(1));
        cluster.send(failing, 0, host(2));
        cluster.wait(too_short).unwrap_err();
        cluster.run_for(Duration::from_secs(age));
        send_to_paused_receiver(&mut cluster, channel);
        let closed = cluster.core(0).close_sender(channel.sender);
        cluster.run_for(Duration::from_secs(2));
        assert_eq!(cluster.core(0).sender_wait(closed), wait);
    }
}
