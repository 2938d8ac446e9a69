//! What the plugin allocates: nothing for a message, and little for an idle pair of comms.

#![cfg(feature = "cli")]

#[path = "../src/bin/fabwire/plugin/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the command uses all of it")]
mod plugin;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use plugin::{Comm, Net, Plugin, Span};

thread_local! {
    /// How often this thread has allocated, and by how many bytes it has grown the heap.
    static USED: Cell<(usize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (count, bytes) = USED.get();
        USED.set((count + 1, bytes + layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let (count, bytes) = USED.get();
        USED.set((count, bytes - layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const CAPACITY: usize = 32 << 10;

/// A sending comm and a receiving one, each with the shared memory registered.
struct Pair {
    comms: [Comm; 2],
    memory: [Span; 2],
}

impl Pair {
    /// # Safety
    /// `data` has three times `CAPACITY` for good.
    unsafe fn new(net: &Net, data: *mut u8) -> Self {
        let mut listener = net.listen(0).unwrap();
        let mut handle = listener.handle;
        let comms = listener.accept_and_connect(0, &mut handle).unwrap();
        let memory = comms.each_ref().map(|comm| Span {
            data,
            len: CAPACITY,
            tag: 0,
            // SAFETY: the caller's promise.
            registration: unsafe { comm.register(data, 3 * CAPACITY) }.unwrap(),
        });
        Self { comms, memory }
    }

    /// Moves `count` messages, 1 or 2, into one receive.
    fn transfer(&self, count: usize, len: usize) {
        let ([sender, receiver], [source, target]) = (&self.comms, self.memory);
        let buffers = [0, 1].map(|tag| Span {
            data: target.data.wrapping_add((1 + tag as usize) * CAPACITY),
            tag,
            ..target
        });
        // SAFETY: the spans are registered, and left alone until their requests are done.
        let requests = unsafe {
            let send = |tag| sender.isend(Span { len, tag, ..source }).unwrap().unwrap();
            let receive = receiver.irecv(&buffers[..count]).unwrap().unwrap();
            [Some(receive), Some(send(0)), (count > 1).then(|| send(1))]
        };
        for mut request in requests.into_iter().flatten() {
            while !request.test().unwrap() {}
            assert_eq!(request.size(0) as usize, len);
        }
    }

    fn exercise(&self) {
        for len in [0, 8, CAPACITY] {
            self.transfer(1, len);
            self.transfer(2, len);
        }
    }
}

#[test]
fn messages_allocate_nothing_and_idle_comms_little() {
    const PAIRS: usize = 250;
    if std::env::var_os("FABWIRE_PROVIDER").is_none() {
        // SAFETY: this is the only test here, so no other thread reads the environment.
        unsafe { std::env::set_var("FABWIRE_DEVICES", "=lo") };
    }
    // The library file would not use this allocator.
    let net = Plugin::linked(Some(8)).unwrap().init().unwrap();
    let memory = vec![0u8; 3 * CAPACITY].leak().as_mut_ptr();
    // SAFETY: the memory is never freed.
    let connect = || unsafe { Pair::new(&net, memory) };
    let mut idle = Vec::with_capacity(PAIRS);

    let pair = connect();
    (0..200).for_each(|_| pair.exercise());
    let (count, bytes) = USED.get();
    (0..200).for_each(|_| pair.exercise());
    assert_eq!(USED.get().0 - count, 0, "allocations in 1,800 messages");

    idle.extend((0..PAIRS).map(|_| connect()).inspect(Pair::exercise));
    let per_pair = (USED.get().1 - bytes) / PAIRS as isize;
    assert!(per_pair <= 8 << 10, "{per_pair} bytes for an idle pair");
}
