//! The simulation is as unkind and as strict as the engine's tests assume.

use std::os::fd::AsRawFd;
use std::ptr::NonNull;

use super::*;
use crate::fabric::{
    Completion, Context, Fabric, Local, MemoryKind, Operation, PeerAddress, Posted, Registration,
    Remote, Rights, Signal,
};

const LEN: usize = 256;

/// An endpoint that talks to itself, from the first half of its memory to the second.
struct Bench {
    endpoint: Simulated,
    peer: PeerAddress,
    registration: Registration,
    memory: Memory,
    contexts: Vec<Context>,
}

impl Bench {
    fn new(profile: Profile, max_delay: u64) -> Self {
        let weather = Weather {
            max_delay,
            ..Weather::CALM
        };
        let network = Network::new(1, profile, weather);
        let mut endpoint = Simulated::open(&network, 0);
        let memory = Memory::new(&network, 2 * LEN, false);
        memory.write(0, &[7; LEN]);
        let (kind, access) = (MemoryKind::Host, Rights::Target);
        // SAFETY: the memory is dropped after the endpoint.
        let registration = unsafe { endpoint.register(memory.address(), 2 * LEN, kind, access) };
        let address = endpoint.address().to_vec();
        Self {
            peer: endpoint.insert(&address).unwrap(),
            registration: registration.unwrap(),
            endpoint,
            memory,
            contexts: (0..16).map(|_| Context::default()).collect(),
        }
    }

    fn local(&self, offset: usize, len: usize) -> Local {
        Local {
            address: self.memory.address() + offset,
            len,
            descriptor: self.registration.descriptor,
        }
    }

    fn context(&mut self, index: usize) -> NonNull<Context> {
        NonNull::new(self.contexts.as_mut_ptr().wrapping_add(index)).unwrap()
    }

    fn post(&mut self, operation: Operation<'_>) {
        // SAFETY: the contexts and the memory are dropped after the endpoint.
        let posted = unsafe { self.endpoint.post(operation) };
        assert_eq!(posted.unwrap(), Posted::Yes);
    }

    fn receive(&mut self, index: usize, len: usize) {
        let (buffer, context) = (self.local(LEN + index, len), self.context(index));
        self.post(Operation::Receive { buffer, context });
    }

    fn write(&mut self, target_offset: usize) {
        let target = Remote {
            address: self.registration.remote_base + target_offset as u64,
            key: self.registration.key,
        };
        let write = Operation::Write {
            to: self.peer,
            parts: &[(self.local(0, LEN), target)],
            signal: Signal::Data(9),
            context: self.context(0),
        };
        self.post(write);
    }

    fn drain(&mut self) -> Vec<Completion> {
        let mut completions = Vec::new();
        (0..1000).for_each(|_| self.endpoint.poll(&mut completions));
        completions
    }
}

#[test]
fn packets_overtake_each_other() {
    let mut bench = Bench::new(Profile::efa(), 10);
    for index in 0..16 {
        bench.receive(index, 1);
        let (to, packet) = (bench.peer, &[index as u8]);
        bench.post(Operation::Inject { to, packet });
    }
    assert_eq!(bench.drain().len(), 16);
    let mut arrived = bench.memory.read(LEN..LEN + 16);
    assert!(!arrived.is_sorted());
    arrived.sort_unstable();
    assert!(arrived.into_iter().eq(0..16));
}

#[test]
fn a_write_reads_its_source_after_the_post() {
    let mut bench = Bench::new(Profile::tcp(), 10);
    bench.write(LEN);
    bench.memory.write(0, &[8; LEN]);
    assert!(bench.memory.is_in_use(0..LEN));
    bench.drain();
    assert_eq!(bench.memory.read(LEN..2 * LEN), [8; LEN]);
}

#[test]
fn a_deregistration_does_not_stop_a_write() {
    let mut bench = Bench::new(Profile::tcp(), 10);
    let (start, kind) = (bench.memory.address() + LEN, MemoryKind::Host);
    // SAFETY: the memory is dropped after the endpoint.
    let target = unsafe { (bench.endpoint).register(start, LEN, kind, Rights::Target) };
    let target = target.unwrap();
    bench.registration.key = target.key;
    bench.write(0);
    bench.endpoint.deregister(target).unwrap();
    bench.drain();
    assert_eq!(bench.memory.read(LEN..2 * LEN), [7; LEN]);
}

#[test]
fn on_efa_direct_a_write_waits_for_a_receive_and_uses_it_up() {
    let mut bench = Bench::new(Profile::efa_direct(), 0);
    bench.write(LEN);
    assert!(matches!(bench.drain()[..], [Completion::Done { .. }]));
    bench.receive(1, 1);
    let expected = (9, LEN, Some(bench.context(1)));
    assert!(matches!(bench.drain()[..],
        [Completion::Written { data, len, consumed }] if (data, len, consumed) == expected));
}

#[test]
fn the_cpu_cannot_read_device_memory() {
    let memory = Memory::new(&Network::new(1, Profile::efa(), Weather::CALM), LEN, true);
    let (_reader, writer) = std::io::pipe().unwrap();
    // SAFETY: the kernel checks the address, and reports the fault as an error.
    let written = unsafe { libc::write(writer.as_raw_fd(), memory.address() as *const _, 1) };
    let error = std::io::Error::last_os_error();
    assert_eq!((written, error.raw_os_error()), (-1, Some(libc::EFAULT)));
}

#[test]
#[should_panic = "an empty buffer was posted"]
fn an_empty_receive_is_caught() {
    Bench::new(Profile::efa(), 0).receive(0, 0);
}

#[test]
#[should_panic = "is outside its registration"]
fn a_buffer_past_its_registration_is_caught() {
    Bench::new(Profile::efa(), 0).receive(1, LEN);
}

#[test]
#[should_panic = "is in no live registration"]
fn a_write_past_its_target_is_caught() {
    Bench::new(Profile::verbs(), 0).write(LEN + 1);
}

#[test]
#[should_panic = "a context was posted twice"]
fn a_shared_context_is_caught() {
    let mut bench = Bench::new(Profile::efa(), 0);
    (0..2).for_each(|_| bench.receive(0, 1));
}

#[test]
#[should_panic = "a posted context was touched"]
fn a_touched_context_is_caught() {
    let mut bench = Bench::new(Profile::efa(), 0);
    bench.write(LEN);
    bench.contexts[0].0[7] = 0;
    bench.drain();
}

#[test]
#[should_panic = "removed under an operation"]
fn a_peer_removed_too_early_is_caught() {
    let mut bench = Bench::new(Profile::efa(), 0);
    bench.write(LEN);
    bench.endpoint.remove(bench.peer).unwrap();
}
