//! An error states what was seen, and names the real cause.

use std::time::Duration;

use fabwire::{Device, Engine, Error, ErrorKind, Receiver, Sender};

use crate::netns::{INTERFACE, Network, PASS_RESETS, RESET};
use crate::processes::{BOUND, Line, PATIENCE, exit, roles};
use crate::traffic::*;
use crate::{EAGER_ON, Hosts, Neighbour, open_host};

const TIMEOUT: Duration = Duration::from_secs(3);

const SECOND_INTERFACE: &str = "eth1";
const SECOND_SUBNET: &str = "198.51.100.";

/// Host 1 listens, the network changes, and host 0 tries to connect.
fn conduct_failing_connect(hosts: &Hosts, change: impl FnOnce(&Network)) {
    hosts.pass_handle(1, 0);
    hosts.at("listening", change);
    hosts.at("failed", |_| {});
}

/// The hosts' side of [`conduct_failing_connect`]. Host 0 gives its error to `check`.
fn fail_to_connect(host: usize, engine: &Engine, line: &Line, check: impl FnOnce(&Error)) {
    if host == 1 {
        let listener = engine.listen().unwrap();
        line.say(listener.handle());
        line.meet("listening");
        return line.meet("failed");
    }
    let handle = line.hear();
    line.meet("listening");
    let connected = engine.connect(&handle).and_then(|mut it| it.wait(PATIENCE));
    let error = connected.unwrap_err();
    assert_ne!(error.kind(), ErrorKind::TimedOut, "{error}");
    check(&error);
    line.meet("failed");
}

#[track_caller]
fn assert_mentions(error: &Error, word: &str) {
    assert!(error.to_string().contains(word), "no {word:?} in: {error}");
}

#[test]
fn a_refused_connection_may_be_a_firewall() {
    roles(
        || {
            conduct_failing_connect(&Hosts::start_numbered(2), |network| {
                network.set_firewall(1, &["tcp flags == syn reject with tcp reset"]);
            });
        },
        |line| {
            let (host, engine) = (line.hear(), open_host(EAGER_ON, TIMEOUT));
            fail_to_connect(host, &engine, &line, |it| assert_mentions(it, "firewall"));
        },
    );
}

#[test]
fn a_known_peer_that_refuses_connections_may_be_behind_a_firewall() {
    roles(
        || {
            let hosts = Hosts::start_numbered(2);
            hosts.pass_handle(0, 1);
            hosts.at("connected", |network| {
                network.set_firewall(0, &[PASS_RESETS, "meta l4proto tcp drop"]);
                network.set_firewall(1, &[PASS_RESETS, RESET]);
            });
            hosts.at("failed", |_| {});
        },
        |line| {
            if line.hear::<usize>() == 1 {
                let _sender = connect(&open_host(EAGER_ON, None), &line);
                line.meet("connected");
                line.meet("failed");
                exit();
            }
            let engine = open_host(EAGER_ON, PATIENCE / 2);
            let receiver = accept(&engine, &line);
            let mut request = receive(&engine, &receiver, 8, 0);
            line.meet("connected");
            assert_mentions(&failure(&mut request), "firewall");
            line.meet("failed");
        },
    );
}

#[test]
fn the_loopback_address_of_another_host_is_called_that() {
    roles(
        || conduct_failing_connect(&Hosts::start_numbered(2), |_| {}),
        |line| {
            let host = line.hear();
            let name = format!("host{host}");
            // SAFETY: `name` has that length, and changes only in this thread's new namespace.
            unsafe {
                assert_eq!(libc::unshare(libc::CLONE_NEWUTS), 0);
                assert_eq!(libc::sethostname(name.as_ptr().cast(), name.len()), 0);
            }
            let engine = open_with(config().devices("=lo").peer_timeout(Some(TIMEOUT)));
            fail_to_connect(host, &engine, &line, |it| assert_mentions(it, "loopback"));
        },
    );
}

fn hosts_with_two_rails() -> Hosts {
    let network = Network::new(2);
    network.add_cable(SECOND_INTERFACE, SECOND_SUBNET);
    Hosts::start_on(network, 2)
}

fn open_two_rails() -> Engine {
    let config = config().peer_timeout(Some(TIMEOUT));
    let find = |name| {
        Device::discover(&config.clone().devices(name))
            .unwrap()
            .remove(0)
    };
    Engine::open_on(&[INTERFACE, SECOND_INTERFACE].map(find), &config).unwrap()
}

/// The links stay up, as when a switch drops the packets.
fn cut_second_rail(network: &Network) {
    let rule = format!("iif {SECOND_INTERFACE} drop");
    (0..2).for_each(|host| network.set_firewall(host, &[&rule]));
}

/// Each host tells its error. One may only learn, over the first rail, that the other has given up.
fn assert_second_rail_is_named(hosts: &Hosts) {
    let errors = Vec::from_iter(hosts.peers.iter().map(|peer| peer.hear::<String>()));
    let names_it = |it: &String| it.contains(SECOND_INTERFACE) || it.contains(SECOND_SUBNET);
    assert!(errors.iter().any(names_it), "no dead rail in {errors:?}");
    hosts.at("failed", |_| {});
}

/// Both hosts run this. A connection may need only one rail, but a long message takes them all.
fn tell_error(engine: &Engine, line: &Line, ends: fabwire::Result<(Sender, Receiver)>) {
    let received = ends.and_then(|(sender, receiver)| {
        let _sending = sender.send(blank(engine, LARGE), LARGE, 0)?;
        outcome(receiver.recv(blank(engine, LARGE), 0))
    });
    line.say(received.unwrap_err());
    line.meet("failed");
}

#[test]
fn a_rail_that_never_worked_is_named() {
    roles(
        || {
            let hosts = hosts_with_two_rails();
            cut_second_rail(&hosts.network);
            hosts.pass_handle(0, 1);
            hosts.pass_handle(1, 0);
            assert_second_rail_is_named(&hosts);
        },
        |line| {
            let engine = open_two_rails();
            let listener = engine.listen().unwrap();
            line.say(listener.handle());
            let sender = engine.connect(&line.hear()).unwrap().wait(PATIENCE);
            let ends = sender.and_then(|sender| Ok((sender, listener.wait(BOUND)?)));
            tell_error(&engine, &line, ends);
        },
    );
}

#[test]
fn a_rail_that_dies_is_named() {
    roles(
        || {
            let hosts = hosts_with_two_rails();
            hosts.introduce(0, 1);
            hosts.at("working", cut_second_rail);
            assert_second_rail_is_named(&hosts);
        },
        |line| {
            let engine = open_two_rails();
            let other = Neighbour::meet(&engine, &line);
            other.exchange(&[LARGE], || {});
            line.meet("working");
            tell_error(&engine, &line, Ok((other.sender, other.receiver)));
        },
    );
}
