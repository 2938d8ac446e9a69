//! Engines on separate hosts, whose cables can be pulled. Needs root: `scripts/dev test-netns`.
//!
//! The main role owns the network and passes handles on. Each host is a peer role.

#[path = "../support/comms.rs"]
mod comms;
#[path = "../support/netns.rs"]
mod netns;
#[path = "../support/processes.rs"]
mod processes;
#[path = "../support/traffic.rs"]
mod traffic;

mod causes;
mod closing;
mod liveness;
mod memory_safety;

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use fabwire::{Engine, Error, ErrorKind, Handle, Listener, Receiver, Sender};

use netns::Network;
use processes::{Line, PATIENCE, Peer, roles};
use traffic::*;

const EAGER_ON: usize = 8192;
const EAGER_OFF: usize = 0;

/// More than the sockets' buffers hold, so that a write is under way when the cable is pulled.
const HUGE: usize = 32 << 20;

struct Hosts {
    // The processes end before their network does.
    peers: Vec<Peer>,
    network: Network,
}

impl Hosts {
    fn start(count: usize) -> Self {
        Self::start_on(Network::new(count), count)
    }

    fn start_on(network: Network, count: usize) -> Self {
        let spawn = |host| Peer::spawn_with(|binary| network.command(host, binary));
        let peers = (0..count).map(spawn).collect();
        Self { peers, network }
    }

    /// As [`Hosts::start`], and tells each host its number.
    fn start_numbered(count: usize) -> Self {
        let hosts = Self::start(count);
        for (host, peer) in hosts.peers.iter().enumerate() {
            peer.say(host);
        }
        hosts
    }

    /// Passes a handle from the host that listens to the host that connects.
    fn pass_handle(&self, from: usize, to: usize) {
        comms::pass_handle(&self.peers[from], &self.peers[to]);
    }

    /// Serves one [`Neighbour::meet`] on each of two hosts.
    fn introduce(&self, first: usize, second: usize) {
        for (from, to) in [(first, second), (second, first)] {
            self.pass_handle(from, to);
            self.peers[to].say(self.peers[from].pid());
            self.peers[to].say(self.network.address(from));
        }
    }

    /// Waits until every host is at `step`, changes the network, and lets them go on.
    fn at(&self, step: &str, change: impl FnOnce(&Network)) {
        for peer in &self.peers {
            assert_eq!(peer.hear::<String>(), step);
        }
        change(&self.network);
        self.peers.iter().for_each(|peer| peer.say(step));
    }
}

/// A channel in each direction with another host, and who that is.
struct Neighbour {
    engine: Engine,
    sender: Sender,
    receiver: Receiver,
    listener: Listener,
    handle: Handle,
    pid: u32,
    address: Ipv4Addr,
}

impl Neighbour {
    fn meet(engine: &Engine, line: &Line) -> Self {
        let listener = engine.listen().unwrap();
        line.say(listener.handle());
        let handle = line.hear();
        Self {
            engine: engine.clone(),
            sender: engine.connect(&handle).unwrap().wait(PATIENCE).unwrap(),
            receiver: listener.wait(PATIENCE).unwrap(),
            listener,
            handle,
            pid: line.hear(),
            address: line.hear(),
        }
    }

    /// Sends and receives each size. `meanwhile` runs when all are posted.
    fn exchange(&self, sizes: &[usize], meanwhile: impl FnOnce()) {
        let receives = post_all(&self.engine, &self.receiver, sizes);
        let sends = start_all(&self.engine, &self.sender, sizes);
        meanwhile();
        finish_all(sends);
        check_all(receives, sizes);
    }

    #[track_caller]
    fn assert_named_by(&self, error: &Error) {
        assert_lost(error, self.pid);
        let address = format!("{}:", self.address);
        assert!(error.to_string().contains(&address), "{error}");
    }
}

fn open_host(eager_max_size: usize, peer_timeout: impl Into<Option<Duration>>) -> Engine {
    let config = config().devices(netns::INTERFACE);
    let config = config.eager_max_size(eager_max_size);
    open_with(config.peer_timeout(peer_timeout.into()))
}

fn traffic_crosses(limit: usize) {
    roles(
        || {
            let hosts = Hosts::start(2);
            hosts.introduce(0, 1);
            hosts.at("done", |_| {});
        },
        |line| {
            let other = Neighbour::meet(&open_host(limit, PATIENCE), &line);
            other.exchange(&edge_sizes(limit), || {});
            other.exchange(&[LARGE, 0, HUGE, 1], || {});
            let sent = other.sender.stats();
            assert_eq!(sent.eager_messages + sent.rendezvous_messages, 11);
            assert_eq!(sent.eager_messages > 0, limit > 0, "{sent:?}");
            line.meet("done");
        },
    );
}

fn flap_is_survived(limit: usize) {
    /// Several heartbeats are missed, and the kernel gives up on the neighbour's address.
    const FLAP: Duration = Duration::from_secs(4);
    roles(
        || {
            let hosts = Hosts::start(2);
            hosts.introduce(0, 1);
            hosts.at("under way", |network| network.unplug(1));
            hosts.at("waited", |network| network.plug_in(1));
            hosts.at("connected again", |_| {});
            hosts.at("done", |_| {});
        },
        |line| {
            let engine = open_host(limit, PATIENCE / 2);
            let other = Neighbour::meet(&engine, &line);
            other.exchange(&[1, HUGE, 0, HUGE, 100], || {
                line.meet("under way");
                let mut incoming = receive(&engine, &other.receiver, 100, 7);
                let outgoing = send(&engine, &other.sender, 0, 100, 7);
                let mut connecting = engine.connect(&other.handle).unwrap();
                let error = incoming.wait(FLAP).expect_err("the link is down");
                assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");

                line.meet("waited");
                check(&done(incoming), 0, 100);
                done(outgoing);
                let _sender = connecting.wait(PATIENCE).unwrap();
                let _receiver = other.listener.wait(PATIENCE).unwrap();
                line.meet("connected again");
            });
            line.meet("done");
            assert_eq!(warnings_with(&format!("pid {}", other.pid)), 0);
        },
    );
}

/// Host 0 talks to hosts 1 and 2, and host 1 is cut off.
fn cut_is_reported(limit: usize) {
    const TIMEOUT: Duration = Duration::from_secs(3);
    roles(
        || {
            let hosts = Hosts::start_numbered(3);
            hosts.introduce(0, 1);
            hosts.introduce(0, 2);
            hosts.at("connected", |network| network.unplug(1));
            hosts.at("reported", |_| {});
            hosts.at("done", |_| {});
        },
        |line| {
            let host: usize = line.hear();
            let engine = open_host(limit, TIMEOUT);
            let lost = (host != 2).then(|| Neighbour::meet(&engine, &line));
            let kept = (host != 1).then(|| Neighbour::meet(&engine, &line));
            if let Some(lost) = &lost {
                let mut receiving = receive(&engine, &lost.receiver, HUGE, 0);
                line.meet("connected");
                let cut = Instant::now();
                let mut sending = send(&engine, &lost.sender, 0, HUGE, 0);
                let connected = engine.connect(&lost.handle).unwrap().wait(PATIENCE);
                lost.assert_named_by(&connected.unwrap_err());
                lost.assert_named_by(&failure(&mut receiving));
                lost.assert_named_by(&failure(&mut sending));
                // The timeout, and as much again for a busy machine.
                assert!(cut.elapsed() < 2 * TIMEOUT, "{:?}", cut.elapsed());
                let later = lost.sender.send(blank(&engine, 1), 1, 0);
                lost.assert_named_by(&later.unwrap_err().error);
            } else {
                line.meet("connected");
            }
            line.meet("reported");
            if let Some(kept) = &kept {
                kept.exchange(&[1, LARGE, 0], || {});
            }
            line.meet("done");
        },
    );
}

#[test]
fn traffic_crosses_with_eager_on() {
    traffic_crosses(EAGER_ON);
}

#[test]
fn traffic_crosses_with_eager_off() {
    traffic_crosses(EAGER_OFF);
}

#[test]
fn a_short_flap_is_survived_with_eager_on() {
    flap_is_survived(EAGER_ON);
}

#[test]
fn a_short_flap_is_survived_with_eager_off() {
    flap_is_survived(EAGER_OFF);
}

#[test]
fn a_lasting_cut_names_the_peer_and_spares_the_others_with_eager_on() {
    cut_is_reported(EAGER_ON);
}

#[test]
fn a_lasting_cut_names_the_peer_and_spares_the_others_with_eager_off() {
    cut_is_reported(EAGER_OFF);
}
