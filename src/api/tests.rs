//! The public API, with its lock and its thread, on the simulated fabric.

use std::ptr;
use std::time::{Duration, Instant};

use super::{Engine, Receiver, Region, Sender};
use crate::engine::raw::{self, Caller};
use crate::fabric::simulated::{Memory, Network, Profile, Simulated, Weather};
use crate::{Access, Config, ErrorKind, MemoryKind};

const WAIT: Duration = Duration::from_secs(30);
const LIMIT: usize = 8192;

impl Engine {
    /// Opens host number `host` of a simulated network.
    pub(crate) fn simulated(network: &Network, host: usize, caller: Caller, limit: usize) -> Self {
        let config = Config::default().eager_max_size(limit);
        let rails = vec![(Simulated::open(network, host).into(), "nic".into())];
        Self {
            raw: raw::Engine::open(caller, rails, config.values().unwrap()).unwrap(),
            devices: [].into(),
        }
    }
}

fn pair(network: &Network, limit: usize) -> ([Engine; 2], Sender, Receiver) {
    let engines = [0, 1].map(|host| Engine::simulated(network, host, Caller::Program, limit));
    let (sender, receiver) = connect(&engines[0], &engines[1]);
    (engines, sender, receiver)
}

fn connect(from: &Engine, to: &Engine) -> (Sender, Receiver) {
    let listener = to.listen().unwrap();
    let mut connecting = from.connect(&listener.handle()).unwrap();
    let sender = connecting.wait(WAIT).unwrap();
    (sender, listener.wait(WAIT).unwrap())
}

fn register(engine: &Engine, memory: &Memory) -> Region {
    let start = ptr::with_exposed_provenance_mut(memory.address());
    let (kind, access) = (MemoryKind::Cuda, Access::SendAndReceive);
    // SAFETY: `Memory` panics, and leaks, rather than be freed while it is registered.
    unsafe { engine.register_foreign(start, memory.len(), kind, access) }.unwrap()
}

#[test]
fn device_memory_goes_eagerly_up_to_the_limit_and_by_rendezvous_at_limit_0() {
    for profile in [Profile::efa, Profile::efa_direct, Profile::verbs] {
        for (limit, len) in [(LIMIT, 1), (LIMIT, LIMIT), (LIMIT, LIMIT + 1), (0, 1)] {
            let network = Network::new(1, profile(), Weather::CALM);
            let [source, target] = [(); 2].map(|()| Memory::new(&network, len, true));
            let bytes = Vec::from_iter((0..len).map(|index| 1 + (index % 251) as u8));
            source.write(0, &bytes);
            let (engines, sender, receiver) = pair(&network, limit);
            let regions = [(0, &source), (1, &target)].map(|(n, it)| register(&engines[n], it));
            let [from, to] = [0, 1].map(|side| regions[side].slice(0..len).unwrap());

            let mut send = Some(sender.send(from, len, 7).unwrap());
            if let Some(mut eager) = send.take_if(|_| len <= limit) {
                eager.wait(WAIT).unwrap();
            }
            let message = receiver.recv(to, 7).unwrap().wait(WAIT).unwrap();
            send.map(|mut rendezvous| rendezvous.wait(WAIT).unwrap());
            let flush = engines[1].flush(&[to]).unwrap();
            flush.expect("device memory needs one").wait(WAIT).unwrap();
            assert!(message.len == len && target.read(0..len) == bytes);
            assert_eq!(sender.stats().eager_messages, u64::from(len <= limit));
        }
    }
}

#[test]
fn an_engine_stays_open_for_the_providers_quiet_time_after_its_goodbye() {
    const QUIET: Duration = Duration::from_millis(100);
    let mut profile = Profile::verbs();
    profile.capabilities.quiet_before_close = QUIET;
    let network = Network::new(1, profile, Weather::CALM);
    let (engines, _sender, _receiver) = pair(&network, 0);
    let start = Instant::now();
    engines[0].close();
    assert!(engines[0].is_closed() && start.elapsed() >= QUIET);
}

#[test]
fn an_empty_registration_carries_an_empty_message() {
    let network = Network::new(1, Profile::efa(), Weather::CALM);
    let (engines, sender, receiver) = pair(&network, 0);
    let mut receive = receiver.recv(engines[1].alloc(0).unwrap(), 0).unwrap();
    let mut send = sender.send(engines[0].alloc(0).unwrap(), 0, 0).unwrap();
    assert_eq!(receive.wait(WAIT).unwrap().len, 0);
    assert!(send.wait(WAIT).unwrap().is_empty());
}

#[test]
fn a_panic_under_the_lock_closes_the_engine_and_fails_every_request() {
    let network = Network::new(1, Profile::efa(), Weather::CALM);
    // Any engine's poll moves the simulated network, so a second engine could meet the bug instead.
    let engine = Engine::simulated(&network, 0, Caller::Program, LIMIT);
    let (sender, _receiver) = connect(&engine, &engine);
    let buffer = |len| engine.alloc(len).unwrap();
    let mut open = sender.send(buffer(LIMIT + 1), LIMIT + 1, 0).unwrap();
    network.tamper(|_, packet| assert!(packet.len() < 1000, "a bug"));
    let last = buffer(2000);
    // If the progress thread meets the bug, the first wait does not panic, and takes the error.
    let first_wait = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        drop(sender.send(last, 2000, 1));
        open.wait(WAIT)
    }));
    let error = first_wait.unwrap_or_else(|_| open.wait(WAIT)).unwrap_err();
    assert!(error.kind() == ErrorKind::Closed && error.to_string().contains("a bug in fabwire"));
    assert!(engine.is_closed());
}
