//! Real endpoints of the providers that every host has, talking within one process.

use std::ptr::NonNull;
use std::time::{Duration, Instant};

use super::*;
use crate::{Config, ErrorKind};

const PROVIDERS: [&str; 3] = ["tcp", "tcp;ofi_rxm", "shm"];
const LEN: usize = 1 << 20;

pub(super) fn device(provider: &str) -> Device {
    let config = Config::new().provider(provider).devices("=lo");
    Device::discover(&config).unwrap().remove(0)
}

/// An endpoint with registered memory, which is declared later and so outlives it.
struct Side {
    endpoint: Endpoint,
    memory: Vec<u8>,
    contexts: Box<[Context; 2]>,
    registration: Registration,
    completions: Vec<Completion>,
}

impl Side {
    fn open(device: &Device) -> Self {
        let (mut endpoint, mut memory) = (Endpoint::open(device).unwrap(), vec![0; LEN]);
        let (start, rights) = (memory.as_mut_ptr() as usize, Rights::Target);
        // SAFETY: the memory outlives the endpoint.
        let registration = unsafe { endpoint.register(start, LEN, MemoryKind::Host, rights) };
        Self {
            endpoint,
            memory,
            contexts: Box::default(),
            registration: registration.unwrap(),
            completions: Vec::new(),
        }
    }

    fn local(&mut self, offset: usize, len: usize) -> Local {
        let address = self.memory[offset..offset + len].as_mut_ptr() as usize;
        let descriptor = self.registration.descriptor;
        Local {
            address,
            len,
            descriptor,
        }
    }

    fn remote(&self, offset: u64) -> Remote {
        let (address, key) = (
            self.registration.remote_base + offset,
            self.registration.key,
        );
        Remote { address, key }
    }

    fn context(&mut self, index: usize) -> NonNull<Context> {
        NonNull::from(&mut self.contexts[index])
    }

    fn try_post(&mut self, operation: Operation) -> bool {
        self.poll();
        // SAFETY: operations use this side's memory and contexts, one each at a time.
        unsafe { self.endpoint.post(operation) }.is_ok_and(|posted| posted == Posted::Yes)
    }

    fn poll(&mut self) {
        self.endpoint.poll(&mut self.completions);
    }
}

fn until(what: &str, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(30), "{what}");
        std::thread::yield_now();
    }
}

struct Pair {
    near: Side,
    far: Side,
    to: PeerAddress,
}

impl Pair {
    fn open(provider: &str) -> Self {
        let device = device(provider);
        let (mut near, mut far) = (Side::open(&device), Side::open(&device));
        near.memory.fill_with(|| fastrand::u8(1..));
        let to = near.endpoint.insert(far.endpoint.address()).unwrap();
        far.endpoint.insert(near.endpoint.address()).unwrap();
        Self { near, far, to }
    }

    /// Posts on the near side, and waits for so many completions on each.
    fn run(&mut self, operation: Operation, near: usize, far: usize) -> Option<Completion> {
        until("the post", || {
            self.far.poll();
            self.near.try_post(operation)
        });
        until("the completions", || {
            self.near.poll();
            self.far.poll();
            self.near.completions.len() >= near && self.far.completions.len() >= far
        });
        assert_eq!(
            (self.near.completions.len(), self.far.completions.len()),
            (near, far)
        );
        for completion in self.near.completions.drain(..) {
            assert!(
                matches!(completion, Completion::Done { .. }),
                "{completion:?}"
            );
        }
        self.far.completions.pop()
    }

    fn send(&mut self, len: usize) {
        self.far.memory.fill(0);
        let (buffer, posted) = (self.far.local(0, len + 1), self.far.context(0));
        assert!(self.far.try_post(Operation::Receive {
            buffer,
            context: posted
        }));
        let (to, packet, context) = (self.to, self.near.local(0, len), self.near.context(0));
        let arrival = self.run(
            Operation::Send {
                payload: None,
                to,
                packet,
                context,
            },
            1,
            1,
        );
        assert!(
            matches!(arrival, Some(Completion::Done { context, len: got }) if context == posted && got == len)
        );
        assert!(self.far.memory[..len] == self.near.memory[..len]);
    }

    fn suspect(&self, refusing: bool) -> Suspect {
        Suspect {
            address: self.to,
            local_pid: Some(std::process::id()),
            refusing_for: refusing.then_some(Duration::ZERO),
        }
    }
}

#[test]
fn every_operation_moves_its_bytes() {
    for provider in PROVIDERS {
        let mut pair = Pair::open(provider);
        let capabilities = pair.near.endpoint.capabilities().clone();
        pair.send(1);
        pair.send(capabilities.packet_size);

        let (to, context) = (pair.to, pair.near.context(0));
        let part = LEN / capabilities.write_parts;
        let offsets = (0..capabilities.write_parts).map(|index| index * part);
        let parts = offsets.map(|at| (pair.near.local(at, part), pair.far.remote(at as u64)));
        let parts = &parts.collect::<Vec<_>>();
        let write = |signal| Operation::Write {
            to,
            parts,
            signal,
            context,
        };
        pair.run(write(Signal::Delivery), 1, 0);
        assert!(pair.far.memory == pair.near.memory, "{provider}");

        if capabilities.write_data {
            pair.far.memory.fill(0);
            let arrival = pair.run(write(Signal::Data(u32::MAX)), 1, 1);
            assert!(matches!(
                arrival,
                Some(Completion::Written {
                    data: u32::MAX,
                    len: LEN,
                    consumed: None
                })
            ));
            assert!(pair.far.memory == pair.near.memory, "{provider}");

            let (bytes, target) = (&[][..], pair.far.remote(0));
            let arrival = pair.run(
                Operation::InjectWrite {
                    to,
                    bytes,
                    target,
                    data: 7,
                },
                0,
                1,
            );
            assert!(matches!(
                arrival,
                Some(Completion::Written {
                    data: 7,
                    len: 0,
                    ..
                })
            ));
        }

        pair.far.memory[8..12].copy_from_slice(b"read");
        let (source, into) = (pair.far.remote(8), pair.near.local(0, 4));
        pair.run(
            Operation::Read {
                from: to,
                source,
                into,
                context,
            },
            1,
            0,
        );
        assert_eq!(&pair.near.memory[..4], b"read");

        let (buffer, context) = (pair.far.local(0, 8), pair.far.context(1));
        assert!(pair.far.try_post(Operation::Receive { buffer, context }));
        pair.far.endpoint.close().unwrap();
        pair.near.endpoint.close().unwrap();
    }
}

#[test]
fn an_address_stays_until_each_insertion_is_removed() {
    for provider in PROVIDERS {
        let mut pair = Pair::open(provider);
        let address = pair.far.endpoint.address().to_vec();
        assert_eq!(pair.near.endpoint.insert(&address).unwrap(), pair.to);
        pair.near.endpoint.remove(pair.to).unwrap();
        pair.send(8);
        pair.near.endpoint.remove(pair.to).unwrap();
        pair.to = pair.near.endpoint.insert(&address).unwrap();
        pair.send(8);
    }
}

#[test]
fn garbage_is_described_but_never_inserted() {
    for provider in PROVIDERS {
        let mut endpoint = Endpoint::open(&device(provider)).unwrap();
        let own = endpoint.address().to_vec();
        let (cut, zeroes) = (&own[..own.len() - 1], vec![0; own.len()]);
        for garbage in [
            &[][..],
            &[2],
            cut,
            &zeroes,
            &[0xff; 200],
            b"fi_shm://../x\0",
        ] {
            let error = endpoint.insert(garbage).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidHandle, "{error}");
            assert!(error.to_string().contains(&endpoint.describe(garbage)));
        }
    }
}

#[test]
fn a_peer_is_gone_only_once_it_has_closed() {
    for provider in PROVIDERS {
        let mut pair = Pair::open(provider);
        pair.send(8);
        let suspect = pair.suspect(true);
        for _ in 0..50 {
            assert!(!pair.near.endpoint.is_gone(suspect), "{provider}");
            pair.far.poll();
        }
        pair.send(8);

        pair.far.endpoint.close().unwrap();
        let (to, packet) = (pair.to, &[0][..]);
        until("the verdict", || {
            // On shm this send would crash if the closed endpoint's mailbox were unmapped.
            pair.near.try_post(Operation::Inject { to, packet });
            pair.near.endpoint.is_gone(suspect)
        });
        let trusting = pair.suspect(false);
        assert_eq!(pair.near.endpoint.is_gone(trusting), provider == "shm");
    }
}

#[test]
fn shm_never_lets_an_initiator_into_our_memory() {
    // Its direct copies need both virtual addresses and the lack of RMA ordering.
    let device = device("shm");
    assert!(!device.info().has_memory_mode(sys::FI_MR_VIRT_ADDR));
    assert_ne!(
        device.info().transmit().msg_order & sys::FI_ORDER_RMA_WAW,
        0
    );
}

#[test]
fn shm_leaves_no_file_and_refuses_a_closed_peer() {
    let Pair { mut near, far, to } = Pair::open("shm");
    let address = far.endpoint.address().to_vec();
    let files = [&near, &far].map(|side| side.endpoint.describe(side.endpoint.address()));
    assert!(files.iter().all(|file| std::fs::exists(file).unwrap()));
    drop(far);
    near.endpoint.remove(to).unwrap();
    assert_eq!(
        near.endpoint.insert(&address).unwrap_err().kind(),
        ErrorKind::Refused
    );
    assert!(!std::fs::exists(&files[1]).unwrap());
    drop(near);
    assert!(!std::fs::exists(&files[0]).unwrap());
}

#[test]
fn shm_endpoints_of_one_process_write_to_each_other() {
    let mut pair = Pair::open("shm");
    for _ in 0..2 {
        let (to, context) = (pair.to, pair.near.context(0));
        let parts = &[(pair.near.local(0, LEN), pair.far.remote(0))];
        let signal = Signal::Delivery;
        pair.run(
            Operation::Write {
                to,
                parts,
                signal,
                context,
            },
            1,
            0,
        );
        assert!(pair.far.memory == pair.near.memory);

        std::mem::swap(&mut pair.near, &mut pair.far);
        pair.near.memory.reverse();
        pair.to = pair
            .near
            .endpoint
            .insert(pair.far.endpoint.address())
            .unwrap();
    }
}

#[test]
fn a_full_shm_endpoint_is_left_alone_until_a_peer_has_gone() {
    let Pair { mut near, far, to } = Pair::open("shm");
    let address = near.endpoint.address().to_vec();
    let seats = seats::Seats::open(near.endpoint.describe(&address).as_ref()).unwrap();
    let others = (1..).take_while(|&other| seats.take(other));
    assert_eq!(others.count(), seats::MAX_PEERS - 1);

    let mut newcomer = Endpoint::open(&device("shm")).unwrap();
    let error = newcomer.insert(&address).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
    assert!(error.to_string().contains("at most 256 peers"), "{error}");

    drop(far);
    near.endpoint.remove(to).unwrap();
    near.endpoint.poll_events(&mut near.completions);
    newcomer.insert(&address).unwrap();
}

#[test]
fn shm_names_owe_nothing_to_the_order_of_opening() {
    // A killed process with our pid would have left files that end in 0, 1, 2 and so on.
    let endpoint = Endpoint::open(&device("shm")).unwrap();
    let name = endpoint.describe(endpoint.address());
    let number: u64 = name.rsplit(':').next().unwrap().parse().unwrap();
    assert!(number > 1 << 24, "{name}");
}

#[test]
fn our_own_write_is_never_taken_for_a_peers() {
    // `sockets` is not in every build of libfabric.
    let config = Config::new().provider("sockets").devices("=lo");
    for provider in Device::discover(&config)
        .map(|_| "sockets")
        .into_iter()
        .chain(["shm"])
    {
        let mut pair = Pair::open(provider);
        assert_eq!(
            pair.near.endpoint.capabilities().write_data,
            provider == "shm"
        );
        let (to, context) = (pair.to, pair.near.context(0));
        let parts = &[(pair.near.local(0, 8), pair.far.remote(0))];
        let signal = Signal::Data(7);
        let arrival = pair.run(
            Operation::Write {
                to,
                parts,
                signal,
                context,
            },
            1,
            1,
        );
        assert!(matches!(arrival, Some(Completion::Written { data: 7, .. })));
    }
}

#[test]
fn packet_buffers_cannot_be_written_by_a_peer() {
    let mut pair = Pair::open("tcp");
    let (far, start) = (
        &mut pair.far.endpoint,
        pair.far.memory.as_mut_ptr() as usize,
    );
    // SAFETY: the memory outlives the endpoint.
    pair.far.registration =
        unsafe { far.register(start, LEN, MemoryKind::Host, Rights::Local) }.unwrap();
    pair.send(8);

    let (to, context) = (pair.to, pair.near.context(0));
    let parts = &[(pair.near.local(8, 8), pair.far.remote(8))];
    let signal = Signal::Delivery;
    assert!(pair.near.try_post(Operation::Write {
        to,
        parts,
        signal,
        context
    }));
    let is_ours = |completion: &Completion| matches!(completion, Completion::Failed { context: Some(c), .. } if *c == context);
    until("the failure", || {
        pair.near.poll();
        pair.far.poll();
        pair.near.completions.iter().any(is_ours)
    });
    assert_eq!(pair.far.memory[8..16], [0; 8]);
}

#[test]
fn device_memory_is_refused_where_it_is_not_offered() {
    let device = device("tcp;ofi_rxm");
    let mut endpoint = Endpoint::open(&device).unwrap();
    for kind in [MemoryKind::Cuda, MemoryKind::DmaBuf { fd: -1, offset: 0 }] {
        assert!(!device.supports(kind));
        // SAFETY: the kind is refused before the range is looked at.
        let error = unsafe { endpoint.register(4096, 1, kind, Rights::Source) }.unwrap_err();
        assert!(error.to_string().contains("copies with the CPU"), "{error}");
    }
}

#[cfg(feature = "cli")]
#[test]
fn the_bare_baseline_carries_every_size() {
    for provider in PROVIDERS {
        // The first half is sent, and the second received into.
        let mut memory = vec![0_u8; 2 * LEN];
        let base = memory.as_mut_ptr();
        // SAFETY: both are dropped before the memory.
        let open = |()| unsafe { Bare::open(&device(provider), base, 2 * LEN, 2) }.unwrap();
        let [mut near, mut far] = [(); 2].map(open);
        near.connect(far.address()).unwrap();
        far.connect(near.address()).unwrap();
        for len in [0, 8, 5000, LEN] {
            memory[..LEN].fill(len as u8 + 1);
            // SAFETY: the memory is left alone until both slots are idle.
            let mut post_recv = || unsafe { far.post_recv(0, LEN..2 * LEN) };
            assert!(post_recv().unwrap() && post_recv().is_err());
            let mut is_posted = false;
            until("the message", || {
                // SAFETY: as above.
                is_posted = is_posted || unsafe { near.post_send(1, 0..len) }.unwrap();
                near.poll().and(far.poll()).unwrap();
                far.finished(0).is_some() && near.finished(1).is_some()
            });
            assert_eq!(far.finished(0), Some(len));
            assert!(memory[LEN..][..len] == memory[..len]);
        }
    }
}

#[test]
fn a_kernel_is_known_by_its_first_two_numbers() {
    for (release, expected) in [
        ("4.18.0-553.el8", (4, 18)),
        ("5.13-rc1", (5, 13)),
        ("6.1\n", (6, 1)),
        ("", (0, 0)),
    ] {
        assert_eq!(version_of(release), expected, "{release}");
    }
}
