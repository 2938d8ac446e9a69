//! Engines, channels and checked messages for tests of the public API.
//!
//! The provider and the eager limit come from the `FABWIRE_*` variables, with tcp on loopback as
//! the default. `TEST_LIBFABRIC_VERSION`, such as `1.22`, is checked against the loaded library.

#![allow(dead_code, reason = "each test target uses a part of this")]

#[path = "../../src/bin/fabwire/harness/payload.rs"]
mod payload;

use std::sync::Mutex;
use std::{env, ptr, slice};

use fabwire::{
    Access, Buffer, Config, Engine, Error, MemoryKind, Message, Receiver, Refused, Region, Request,
    Sender,
};

use super::processes::{Line, PATIENCE};
pub use payload::Content;

/// What a receive buffer holds before its message.
pub const UNTOUCHED: u8 = 0xee;

/// Longer than every eager limit.
pub const LARGE: usize = (1 << 20) + 1;

/// The settings of this run.
pub fn config() -> Config {
    if let Ok(expected) = env::var("TEST_LIBFABRIC_VERSION") {
        let (major, minor) = fabwire::libfabric_version();
        assert_eq!(format!("{major}.{minor}"), expected, "the loaded libfabric");
    }
    if log::set_logger(&WARNINGS).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
    let provider = env::var("FABWIRE_PROVIDER").unwrap_or("tcp".into());
    let is_over_ip = ["tcp", "net", "udp"]
        .iter()
        .any(|name| provider.starts_with(name));
    let config = Config::from_env().unwrap().provider(&provider);
    match is_over_ip && env::var_os("FABWIRE_DEVICES").is_none() {
        true => config.devices("=lo"),
        false => config,
    }
}

/// An engine with the settings of this run.
pub fn open() -> Engine {
    open_with(config())
}

/// An engine with these settings.
pub fn open_with(config: Config) -> Engine {
    Engine::open(&config).unwrap()
}

struct Warnings(Mutex<Vec<String>>);

static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        eprintln!("{}: warning: {}", std::process::id(), record.args());
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

/// How many of this process's warnings hold `text`.
pub fn warnings_with(text: &str) -> usize {
    let warnings = WARNINGS.0.lock().unwrap();
    warnings.iter().filter(|line| line.contains(text)).count()
}

/// The sending end of a channel whose other side calls [`accept`].
#[track_caller]
pub fn connect(engine: &Engine, line: &Line) -> Sender {
    engine
        .connect(&line.hear())
        .unwrap()
        .wait(PATIENCE)
        .unwrap()
}

/// The receiving end of a channel whose other side calls [`connect`].
#[track_caller]
pub fn accept(engine: &Engine, line: &Line) -> Receiver {
    let listener = engine.listen().unwrap();
    line.say(listener.handle());
    listener.wait(PATIENCE).unwrap()
}

/// A channel in each direction. Both sides run this.
#[track_caller]
pub fn both_ways(engine: &Engine, line: &Line) -> (Sender, Receiver) {
    let listener = engine.listen().unwrap();
    line.say(listener.handle());
    (connect(engine, line), listener.wait(PATIENCE).unwrap())
}

/// A channel within this process.
#[track_caller]
pub fn channel(from: &Engine, to: &Engine) -> (Sender, Receiver) {
    let listener = to.listen().unwrap();
    let mut connecting = from.connect(&listener.handle()).unwrap();
    (
        connecting.wait(PATIENCE).unwrap(),
        listener.wait(PATIENCE).unwrap(),
    )
}

/// Writes the payload that `seed` names.
pub fn fill(bytes: &mut [u8], seed: usize) {
    Content::message(seed).fill(bytes);
}

/// Whether the bytes are still as [`blank`] left them.
pub fn is_untouched(bytes: &[u8]) -> bool {
    bytes
        .chunks(4096)
        .all(|chunk| *chunk == [UNTOUCHED; 4096][..chunk.len()])
}

/// A buffer for a receive.
pub fn blank(engine: &Engine, capacity: usize) -> Buffer {
    let mut buffer = engine.alloc(capacity).unwrap();
    buffer.fill(UNTOUCHED);
    buffer
}

/// Posts a send of the payload that `seed` names.
#[track_caller]
pub fn send(
    engine: &Engine,
    sender: &Sender,
    seed: usize,
    len: usize,
    tag: u32,
) -> Request<Buffer> {
    let mut buffer = engine.alloc(len).unwrap();
    fill(&mut buffer, seed);
    sender.send(buffer, len, tag).unwrap()
}

/// Posts a receive.
#[track_caller]
pub fn receive(
    engine: &Engine,
    receiver: &Receiver,
    capacity: usize,
    tag: u32,
) -> Request<Message<Buffer>> {
    receiver.recv(blank(engine, capacity), tag).unwrap()
}

/// Checks the length, every byte of the payload, and that nothing was written after it.
#[track_caller]
pub fn check(message: &Message<Buffer>, seed: usize, len: usize) {
    assert_eq!(message.len, len, "the length of message {seed}");
    let wrong = Content::message(seed).first_difference(&message.buffer[..len]);
    assert_eq!(wrong, None, "message {seed} of {len} bytes is corrupt");
    assert!(
        is_untouched(&message.buffer[len..]),
        "message {seed} overran"
    );
}

/// The result of a request that must succeed.
#[track_caller]
pub fn done<T>(mut request: Request<T>) -> T {
    request.wait(PATIENCE).unwrap()
}

/// The error of a request that must fail.
#[track_caller]
pub fn failure<T>(request: &mut Request<T>) -> Error {
    request.wait(PATIENCE).err().expect("the request fails")
}

/// How a post ends, whether it is refused at once or fails later.
pub fn outcome<T, B>(posted: Result<Request<T>, Refused<B>>) -> fabwire::Result<T> {
    posted?.wait(PATIENCE)
}

/// Posts a send of each size.
pub fn start_all(engine: &Engine, sender: &Sender, sizes: &[usize]) -> Vec<Request<Buffer>> {
    let post = |(seed, &len)| send(engine, sender, seed, len, 0);
    sizes.iter().enumerate().map(post).collect()
}

/// Waits for requests that must succeed.
#[track_caller]
pub fn finish_all<T>(requests: impl IntoIterator<Item = Request<T>>) {
    for request in requests {
        done(request);
    }
}

/// Sends a message of each size, all posted before any is waited for.
#[track_caller]
pub fn send_all(engine: &Engine, sender: &Sender, sizes: &[usize]) {
    finish_all(start_all(engine, sender, sizes));
}

/// Posts receives, with room to spare, for what [`send_all`] sends.
#[track_caller]
pub fn post_all(
    engine: &Engine,
    receiver: &Receiver,
    sizes: &[usize],
) -> Vec<Request<Message<Buffer>>> {
    Vec::from_iter(
        sizes
            .iter()
            .map(|len| receive(engine, receiver, len + 64, 0)),
    )
}

/// Waits for what [`post_all`] posted, and checks it.
#[track_caller]
pub fn check_all(requests: Vec<Request<Message<Buffer>>>, sizes: &[usize]) {
    for (seed, (request, &len)) in requests.into_iter().zip(sizes).enumerate() {
        check(&done(request), seed, len);
    }
}

/// Receives and checks what [`send_all`] sends.
#[track_caller]
pub fn receive_all(engine: &Engine, receiver: &Receiver, sizes: &[usize]) {
    check_all(post_all(engine, receiver, sizes), sizes);
}

/// The tag of the message that follows a receiver's advertisements.
const MARKER: u32 = u32::MAX;

/// With eager off, returns once the sender holds the advertisements of all receives posted so far.
/// The other side calls [`await_advertisements`].
#[track_caller]
pub fn advertise(engine: &Engine, receiver: &Receiver) {
    done(receive(engine, receiver, 1, MARKER));
}

/// The other side of [`advertise`].
#[track_caller]
pub fn await_advertisements(engine: &Engine, sender: &Sender) {
    done(send(engine, sender, 0, 1, MARKER));
}

/// The sizes at which something changes under this eager limit.
pub fn edge_sizes(limit: usize) -> [usize; 7] {
    [0, 1, limit.saturating_sub(1), limit, limit + 1, 70_001, 0]
}

/// Both sides run this: each sends, then posts its receives, and only then polls.
pub fn exchange(engine: &Engine, line: &Line, sizes: &[usize]) {
    let (sender, receiver) = both_ways(engine, line);
    let sends = start_all(engine, &sender, sizes);
    let receives = post_all(engine, &receiver, sizes);
    finish_all(sends);
    check_all(receives, sizes);
    line.meet("exchanged");
}

/// Checks that an error tells of a lost peer, by host, process and address.
#[track_caller]
pub fn assert_lost(error: &Error, pid: u32) {
    assert_eq!(error.kind(), fabwire::ErrorKind::PeerLost, "{error}");
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    // A handle has room for the start of a long name only.
    let host = &host[..host.trim().len().min(8)];
    let message = error.to_string();
    assert!(
        message.contains(host) && message.contains(&format!("pid {pid}")),
        "{error}"
    );
    assert!(
        ["127.0.0.1:", "192.0.2.", "/dev/shm/", "efa://[fe80:"]
            .iter()
            .any(|at| message.contains(at)),
        "{error}"
    );
}

/// Foreign memory, registered as NCCL's is.
pub struct Mapping {
    start: *mut u8,
    len: usize,
    region: Option<Region>,
}

impl Mapping {
    /// Maps and registers zeroed pages.
    pub fn new(engine: &Engine, len: usize) -> Self {
        let (access, kind) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
        );
        // SAFETY: a new mapping, which stays until after its region is dropped.
        unsafe {
            let start = libc::mmap(ptr::null_mut(), len, access, kind, -1, 0);
            assert_ne!(start, libc::MAP_FAILED);
            let start = start.cast();
            let region =
                engine.register_foreign(start, len, MemoryKind::Host, Access::SendAndReceive);
            let region = Some(region.unwrap());
            Self { start, len, region }
        }
    }

    /// The first `len` bytes, for a request.
    pub fn slice(&self, len: usize) -> fabwire::RegionSlice {
        self.region.as_ref().unwrap().slice(0..len).unwrap()
    }

    /// The memory.
    ///
    /// # Safety
    /// No request may be using it.
    pub unsafe fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is live, and the caller has it alone.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// Whether a payload has begun to land.
    pub fn has_data(&self) -> bool {
        // SAFETY: the mapping is live, and any value will do.
        unsafe { self.start.cast::<u64>().read_volatile() != 0 }
    }

    /// Drops the region. The memory is ours again.
    pub fn deregister(&mut self) {
        self.region = None;
    }
}

impl Drop for Mapping {
    /// Frees the pages at once, and keeps the addresses reserved so that any later touch faults.
    fn drop(&mut self) {
        self.deregister();
        let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
        // SAFETY: the range is ours, and no longer registered.
        unsafe { libc::mmap(self.start.cast(), self.len, libc::PROT_NONE, kind, -1, 0) };
    }
}
