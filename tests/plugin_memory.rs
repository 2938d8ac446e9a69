//! What the plugin allocates: nothing for a message, and little for an idle pair of comms.

#![cfg(feature = "cli")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr::null_mut;

use fabwire::internal::abi::{Code, HANDLE_LEN, Opaque, PTR_HOST, Table};
use fabwire::internal::linked_table;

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

#[track_caller]
fn ok(code: Code) {
    assert_eq!(code, Code::SUCCESS);
}

/// A sending comm and a receiving one, each with the shared memory registered.
struct Pair {
    table: &'static Table,
    comms: [Opaque; 2],
    handles: [Opaque; 2],
    memory: Opaque,
}

impl Pair {
    /// # Safety
    /// `table` is version 8's and is initialised, and `memory` has three times `CAPACITY` for good.
    unsafe fn new(table: &'static Table, memory: Opaque) -> Self {
        let [mut comms, mut handles]: [[Opaque; 2]; 2] = [[null_mut(); 2]; 2];
        let (mut handle, mut listener) = ([0u8; HANDLE_LEN], null_mut());
        let handle = handle.as_mut_ptr().cast();
        // SAFETY: the calls follow the contract.
        unsafe {
            ok((table.listen.v6)(0, handle, &mut listener));
            while comms.contains(&null_mut()) {
                if comms[0].is_null() {
                    ok((table.connect.v7)(0, handle, &mut comms[0], null_mut()));
                }
                if comms[1].is_null() {
                    ok((table.accept.v7)(listener, &mut comms[1], null_mut()));
                }
            }
            ok((table.close_listen)(listener));
            for (comm, handle) in comms.into_iter().zip(&mut handles) {
                ok((table.reg_mr.v8)(
                    comm,
                    memory,
                    3 * CAPACITY,
                    PTR_HOST,
                    handle,
                ));
            }
        }
        Self {
            table,
            comms,
            handles,
            memory,
        }
    }

    /// Moves `count` messages, 1 or 2, into one receive.
    fn transfer(&self, count: usize, len: i32) {
        let Self { table, memory, .. } = *self;
        let mut data = [1, 2].map(|part| memory.wrapping_byte_add(part * CAPACITY));
        let (mut sizes, mut tags) = ([CAPACITY as i32; 2], [0, 1]);
        let (mut handles, mut requests) = ([self.handles[1]; 2], [null_mut(); 3]);
        // SAFETY: the calls follow the contract.
        unsafe {
            ok((table.irecv.v6)(
                self.comms[1],
                count as i32,
                data.as_mut_ptr(),
                sizes.as_mut_ptr(),
                tags.as_mut_ptr(),
                handles.as_mut_ptr(),
                &mut requests[0],
            ));
            for (tag, request) in (0..).zip(&mut requests[1..=count]) {
                ok((table.isend.v6)(
                    self.comms[0],
                    memory,
                    len,
                    tag,
                    self.handles[0],
                    request,
                ));
            }
            for &request in &requests[..=count] {
                let mut done = 0;
                while done == 0 {
                    ok((table.test)(request, &mut done, sizes.as_mut_ptr()));
                }
                assert_eq!(sizes[0], len);
            }
        }
    }

    fn exercise(&self) {
        for len in [0, 8, CAPACITY as i32] {
            self.transfer(1, len);
            self.transfer(2, len);
        }
    }
}

#[test]
fn messages_allocate_nothing_and_idle_comms_little() {
    const PAIRS: usize = 250;
    let table = linked_table(8).unwrap();
    let memory = vec![0u8; 3 * CAPACITY].leak().as_mut_ptr().cast();
    // SAFETY: this is the only test here, so no other thread reads the environment.
    let connect = unsafe {
        if std::env::var_os("FABWIRE_PROVIDER").is_none() {
            std::env::set_var("FABWIRE_DEVICES", "=lo");
        }
        ok((table.init.v6)(None));
        || Pair::new(table, memory)
    };

    let pair = connect();
    (0..200).for_each(|_| pair.exercise());
    let (count, bytes) = USED.get();
    (0..200).for_each(|_| pair.exercise());
    assert_eq!(USED.get().0 - count, 0, "allocations in 1,800 messages");

    (0..PAIRS).for_each(|_| connect().exercise());
    let per_pair = (USED.get().1 - bytes) / PAIRS as isize;
    assert!(per_pair <= 8 << 10, "{per_pair} bytes for an idle pair");
}
