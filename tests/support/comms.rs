//! Comms and checked messages for tests that call the plugin as NCCL does, one process to a rank.

#![allow(dead_code, reason = "each test target uses a part of this")]

#[path = "../../src/bin/fabwire/plugin/mod.rs"]
#[allow(unused_imports, reason = "the command uses all of it")]
mod plugin;

use std::{env, slice};

#[allow(unused_imports, reason = "each test target uses a part of this")]
pub use plugin::warnings;
use plugin::{Comm, Net, Plugin, Request, Span};

use super::processes::{Line, until};
use super::traffic::{Content, fill};

/// A communicator of the library that cargo builds beside a test, with this process's variables.
pub fn init() -> Net {
    let library = env::current_exe().unwrap().with_file_name("libfabwire.so");
    Plugin::load(&library, None).unwrap().init().unwrap()
}

/// Passes a handle from the rank that accepts to the rank that connects.
pub fn pass_handle(from: &Line, to: &Line) {
    to.say(from.hear::<String>());
}

/// A comm. Dropping it deregisters its memory and then closes it, in NCCL's order.
pub struct End(Comm);

/// A request, and the memory that was registered for it alone.
pub struct Posted {
    request: Request,
    span: Span,
}

#[track_caller]
fn poll<T>(what: &str, mut step: impl FnMut() -> Option<T>) -> T {
    let mut result = None;
    until(what, || {
        result = step();
        result.is_some()
    });
    result.unwrap()
}

impl End {
    /// The sending comm, whose other side calls [`End::accept`].
    pub fn connect(net: &Net, line: &Line) -> Self {
        let bytes: Vec<u8> = serde_json::from_str(&line.hear::<String>()).unwrap();
        let mut handle = bytes.try_into().unwrap();
        Self(poll("it connects", || net.connect(0, &mut handle).unwrap()))
    }

    /// The receiving comm, whose other side calls [`End::connect`].
    pub fn accept(net: &Net, line: &Line) -> Self {
        let mut listener = net.listen(0).unwrap();
        line.say(serde_json::to_string(&listener.handle[..]).unwrap());
        Self(poll("a peer connects", || listener.accept().unwrap()))
    }

    /// Posts a send of the payload that `seed` names.
    pub fn send(&self, seed: usize, len: usize, tag: i32) -> Posted {
        let mut payload = vec![0; len];
        fill(&mut payload, seed);
        let span = self.register(payload, tag);
        // SAFETY: one thread makes all calls, and nothing writes to this memory.
        let request = poll("isend posts", || unsafe { self.0.isend(span) }.unwrap());
        Posted { request, span }
    }

    /// Posts a receive.
    pub fn receive(&self, capacity: usize, tag: i32) -> Posted {
        let span = self.register(vec![0; capacity], tag);
        // SAFETY: one thread makes all calls, and only `check` reads this memory.
        let request = poll("irecv posts", || unsafe { self.0.irecv(&[span]) }.unwrap());
        Posted { request, span }
    }

    fn register(&self, memory: Vec<u8>, tag: i32) -> Span {
        let (len, data) = (memory.len(), memory.leak().as_mut_ptr());
        Span {
            data,
            len,
            tag,
            // SAFETY: the memory is never freed.
            registration: unsafe { self.0.register(data, len) }.unwrap(),
        }
    }
}

impl Posted {
    /// Waits for a request that must succeed. Its comm must still be open.
    #[track_caller]
    pub fn finish(&mut self) {
        until("the request is done", || self.request.test().unwrap());
    }

    /// Waits for a receive, and checks its length and every byte.
    #[track_caller]
    pub fn check(mut self, seed: usize, len: usize) {
        self.finish();
        assert_eq!(self.request.size(0) as usize, len, "message {seed}");
        // SAFETY: the memory is never freed, and its only request is done.
        let received = unsafe { slice::from_raw_parts(self.span.data, self.span.len) };
        let wrong = Content::message(seed).first_difference(&received[..len]);
        assert_eq!(wrong, None, "message {seed} is corrupt");
    }
}
