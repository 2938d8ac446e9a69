//! The plugin's own table on simulated device memory, where any touch by the CPU is a crash.

use std::ffi::c_int;
use std::ptr::{self, null_mut};
use std::time::{Duration, Instant};

use super::abi::{Code, HANDLE_LEN, MAX_GROUP, Opaque, PTR_CUDA, Slot};
use super::process::PROCESS;
use super::tables::NEWEST as TABLE;
use crate::Engine;
use crate::engine::raw::Caller;
use crate::fabric::simulated::{Memory, Network, Profile, Weather};

const LIMIT: usize = 8192;

#[track_caller]
fn check(code: Code) {
    assert_eq!(code, Code::SUCCESS);
}

/// Repeats a call until it gives an object, as NCCL does.
#[track_caller]
fn obtain(mut call: impl FnMut(Slot) -> Code) -> Opaque {
    let (mut object, start) = (null_mut(), Instant::now());
    while Opaque::is_null(object) {
        assert!(start.elapsed() < Duration::from_secs(30), "no progress");
        check(call(&raw mut object));
    }
    object
}

/// Tests a request until it is done, and returns its sizes.
fn finish(request: Opaque) -> [c_int; MAX_GROUP] {
    let (mut done, mut sizes, start) = (0, [-1; MAX_GROUP], Instant::now());
    while done == 0 {
        assert!(start.elapsed() < Duration::from_secs(30), "no progress");
        // SAFETY: the request is open, and there is a size for each of its buffers.
        check(unsafe { (TABLE.test)(request, &mut done, sizes.as_mut_ptr()) });
    }
    sizes
}

/// One end of a connection, with device memory that is registered on it.
struct End {
    context: Opaque,
    engine: Engine,
    comm: Opaque,
    handle: Opaque,
    memory: Memory,
}

impl End {
    fn data(&self, offset: usize) -> Opaque {
        ptr::with_exposed_provenance_mut(self.memory.address() + offset)
    }

    fn send(&self, (offset, len): (usize, usize), tag: c_int) -> Opaque {
        let (comm, data, handle) = (self.comm, self.data(offset), self.handle);
        // SAFETY: the range is registered on this comm.
        obtain(|out| unsafe { (TABLE.isend.v10)(comm, data, len, tag, handle, null_mut(), out) })
    }

    /// Posts a group of buffers of `len` bytes in a row, with the tags 0, 1 and so on.
    fn receive(&self, count: usize, len: usize) -> Opaque {
        let mut data: [_; MAX_GROUP] = std::array::from_fn(|index| self.data(index * len));
        let mut tags: [_; MAX_GROUP] = std::array::from_fn(|index| index as c_int);
        let (mut sizes, mut handles) = ([len; MAX_GROUP], [self.handle; MAX_GROUP]);
        let (data, sizes) = (data.as_mut_ptr(), sizes.as_mut_ptr());
        let (tags, handles, count) = (tags.as_mut_ptr(), handles.as_mut_ptr(), count as c_int);
        // SAFETY: the arrays are long enough, and the ranges are registered on this comm.
        obtain(|out| unsafe {
            (TABLE.irecv.v10)(
                self.comm,
                count,
                data,
                sizes,
                tags,
                handles,
                null_mut(),
                out,
            )
        })
    }

    fn flush(&self, len: usize) {
        let (mut data, mut len, mut handle) = (self.data(0), len as c_int, self.handle);
        let iflush = TABLE.iflush.unwrap();
        // SAFETY: each array has one entry, and the range is registered on this comm.
        finish(obtain(|out| unsafe {
            iflush(self.comm, 1, &mut data, &mut len, &mut handle, out)
        }));
    }
}

impl Drop for End {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the comm and of its context.
        unsafe {
            check((TABLE.dereg_mr)(self.comm, self.handle));
            check((TABLE.close_send)(self.comm));
            check(TABLE.finalize.unwrap()(self.context));
        }
    }
}

/// The sending and the receiving end. The sender's memory holds no zero.
fn connect(network: &Network, limit: usize) -> [End; 2] {
    const LEN: usize = 1 << 20;
    let engines = [0, 1].map(|host| Engine::simulated(network, host, Caller::Nccl, limit));
    let [near, far] = (engines.clone()).map(|engine| PROCESS.lock().init_simulated(engine));
    let mut handle = [0_u8; HANDLE_LEN];
    let handle = handle.as_mut_ptr().cast();
    // SAFETY: the contexts are live, and the handle has its full length.
    let comms = unsafe {
        let listener = obtain(|out| (TABLE.listen.v11)(far.0, far.1, handle, out));
        let sender = obtain(|out| (TABLE.connect.v11)(near.0, near.1, handle, out, null_mut()));
        let receiver = obtain(|out| (TABLE.accept.v7)(listener, out, null_mut()));
        check((TABLE.close_listen)(listener));
        [sender, receiver]
    };
    let ends = [0, 1].map(|side| {
        let (comm, memory) = (comms[side], Memory::new(network, LEN, true));
        let data = ptr::with_exposed_provenance_mut(memory.address());
        End {
            context: [near.0, far.0][side],
            engine: engines[side].clone(),
            comm,
            // SAFETY: the end deregisters the memory before it is freed.
            handle: obtain(|out| unsafe { (TABLE.reg_mr.v8)(comm, data, LEN, PTR_CUDA, out) }),
            memory,
        }
    });
    let bytes = Vec::from_iter((0..LEN).map(|index| 1 + (index % 251) as u8));
    ends[0].memory.write(0, &bytes);
    ends
}

fn on_every_nic(scenario: impl Fn(&Network)) {
    for profile in [Profile::efa, Profile::efa_direct, Profile::verbs] {
        scenario(&Network::new(1, profile(), Weather::CALM));
    }
}

#[test]
fn a_send_from_the_gpu_completes_before_its_receive_is_posted() {
    on_every_nic(|network| {
        let [sender, receiver] = connect(network, LIMIT);
        assert_eq!(finish(sender.send((0, LIMIT), 0))[0], LIMIT as c_int);
        let sent = sender.memory.read(0..LIMIT);
        // NCCL reuses the buffer as soon as the send is done.
        sender.memory.write(0, &[0; LIMIT]);
        assert_eq!(finish(receiver.receive(1, LIMIT))[0], LIMIT as c_int);
        receiver.flush(LIMIT);
        assert!(receiver.memory.read(0..LIMIT) == sent);
        assert_eq!(sender.engine.stats().sent.eager_messages, 1);
    });
}

#[test]
fn a_group_of_gpu_buffers_takes_every_size_with_eager_on_and_off() {
    const ROOM: usize = 100_000;
    const LENS: [usize; 5] = [0, 1, LIMIT, LIMIT + 1, ROOM];
    for limit in [0, LIMIT] {
        on_every_nic(|network| {
            let [sender, receiver] = connect(network, limit);
            let receive = receiver.receive(LENS.len(), ROOM);
            let sends =
                [4, 0, 3, 1, 2].map(|tag| sender.send((tag * ROOM, LENS[tag]), tag as c_int));
            assert_eq!(finish(receive)[..LENS.len()], LENS.map(|len| len as c_int));
            sends.into_iter().for_each(|send| _ = finish(send));
            for (tag, len) in LENS.into_iter().enumerate() {
                let (start, end) = (tag * ROOM, tag * ROOM + len);
                assert!(receiver.memory.read(start..end) == sender.memory.read(start..end));
                assert!(receiver.memory.read(end..start + ROOM) == vec![0; ROOM - len]);
            }
            assert!(limit > 0 || sender.engine.stats().sent.eager_messages == 0);
        });
    }
}
