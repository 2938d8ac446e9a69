//! A seeded, strict imitation of libfabric, on which tests run the real engine.
//!
//! It has no clock and no thread: things move when an endpoint is polled. The same seed and
//! the same calls give the same run.

mod either;
mod endpoint;
mod memory;
mod port;
mod profile;
mod tests;
mod transfer;

use std::sync::Arc;

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};

pub(crate) use either::Either;
pub(crate) use endpoint::Simulated;
pub(crate) use memory::Memory;
pub(crate) use port::Usage;
pub(crate) use profile::{Fault, Profile, Weather};
use transfer::{Fate, Kind, Transfer};

/// Sees each packet as it leaves the given host, and may change it.
type Tamper = Box<dyn FnMut(usize, &mut Vec<u8>) + Send>;

struct State {
    rng: Rng,
    profile: Profile,
    weather: Weather,
    ports: Vec<port::Port>,
    transfers: Vec<Transfer>,
    apertures: Vec<memory::Aperture>,
    /// Pairs of ports between which nothing moves, the lower one first.
    cuts: Vec<(usize, usize)>,
    /// Ports whose connections to another are refused, each with that other port.
    firewalls: Vec<(usize, usize)>,
    /// The faults that are armed, each with the host that it will strike.
    faults: Vec<(usize, Fault)>,
    tamper: Option<Tamper>,
    /// Whether packets have been forged. Bad keys and sizes are then errors, not the engine's bugs.
    forged: bool,
    last_descriptor: usize,
    /// How often any endpoint has been polled.
    step: u64,
    changes: u64,
}

impl State {
    /// Whether this fault was armed for the port's host. If so, it is used up.
    fn strikes(&mut self, port: usize, fault: Fault) -> bool {
        let wanted = (self.ports[port].host, fault);
        let position = self.faults.iter().position(|&armed| armed == wanted);
        position.map(|at| self.faults.swap_remove(at)).is_some()
    }

    /// A host's ports, in the order in which they were opened.
    fn ports_of(&self, host: usize) -> Vec<usize> {
        let ports = 0..self.ports.len();
        ports.filter(|&p| self.ports[p].host == host).collect()
    }
}

/// The wires between simulated endpoints, and a test's controls over them.
#[derive(Clone)]
pub(crate) struct Network(Arc<Mutex<State>>);

impl Network {
    pub fn new(seed: u64, profile: Profile, weather: Weather) -> Self {
        Self(Arc::new(Mutex::new(State {
            rng: Rng::with_seed(seed),
            profile,
            weather,
            ports: Vec::new(),
            transfers: Vec::new(),
            apertures: Vec::new(),
            cuts: Vec::new(),
            firewalls: Vec::new(),
            faults: Vec::new(),
            tamper: None,
            forged: false,
            last_descriptor: 0,
            step: 0,
            changes: 0,
        })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    pub fn set_weather(&self, weather: Weather) {
        self.state().weather = weather;
    }

    /// Goes up whenever something moves or is merely delayed. If it stands still while every
    /// endpoint is polled, only time can bring news.
    pub fn changes(&self) -> u64 {
        self.state().changes
    }

    /// One entry for each of the host's endpoints.
    pub fn usage(&self, host: usize) -> Vec<Usage> {
        let state = self.state();
        let ports = state.ports.iter().filter(|port| port.host == host);
        let usage = ports.map(|port| Usage {
            registrations: port.regions.len(),
            peers: port.peer_count(),
            ..port.usage
        });
        usage.collect()
    }

    pub fn arm(&self, host: usize, fault: Fault) {
        self.state().faults.push((host, fault));
    }

    /// Refuses every later post of a host, so that closing its engine looks like its death.
    pub fn mute(&self, host: usize) {
        let mut state = self.state();
        for port in state.ports_of(host) {
            state.ports[port].muted = true;
        }
    }

    /// Holds back all that goes between two hosts, on one rail or on all, until `mend`.
    pub fn cut(&self, first: usize, second: usize, rail: Option<usize>) {
        let mut state = self.state();
        let pairs = std::iter::zip(state.ports_of(first), state.ports_of(second));
        for (index, (a, b)) in pairs.enumerate() {
            if rail.is_none_or(|rail| rail == index) {
                state.cuts.push((a.min(b), a.max(b)));
            }
        }
    }

    /// Resets the connections between two hosts, and refuses those that `from` opens, until
    /// `mend`. The other host lives, and is not told.
    pub fn reject(&self, from: usize, to: usize) {
        let mut state = self.state();
        state.forged = true;
        for (near, far) in std::iter::zip(state.ports_of(from), state.ports_of(to)) {
            state.firewalls.push((near, far));
            let between =
                |it: &&mut Transfer| [(near, far), (far, near)].contains(&(it.from, it.to));
            state
                .transfers
                .iter_mut()
                .filter(between)
                .for_each(Transfer::refuse);
        }
    }

    pub fn mend(&self) {
        let mut state = self.state();
        state.cuts.clear();
        state.firewalls.clear();
    }

    /// Shows every later packet to `tamper`, with the host that sent it.
    pub fn tamper(&self, tamper: impl FnMut(usize, &mut Vec<u8>) + Send + 'static) {
        let mut state = self.state();
        state.tamper = Some(Box::new(tamper));
        state.forged = true;
    }

    /// Delivers a packet that no endpoint sent to a host's first endpoint.
    pub fn forge(&self, host: usize, packet: &[u8]) {
        let mut state = self.state();
        let port = state.ports_of(host)[0];
        state.forged = true;
        state.transfers.push(Transfer {
            from: port,
            to: port,
            kind: Kind::Packet,
            fate: Fate::Arrives,
            len: packet.len(),
            context: None,
            unread: Vec::new(),
            loaded: vec![(None, packet.to_vec())],
            due: 0,
        });
    }
}
