//! A server on one thread, for many clients whose messages have any size.
//!
//! `cargo run --example server` starts the server and four client processes with 25 clients each.
//! A client sends the handle of its own listener, and then requests. The reply to each is its bytes
//! in reverse, with the same tag. `FABWIRE_EAGER_MAX_SIZE=0` turns eager off.

use std::collections::HashMap;
use std::env;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fabwire::{
    Buffer, Config, Connecting, Engine, ErrorKind, Handle, Message, Receiver, Request, Sender,
    WaitSet,
};

const PROCESSES: usize = 4;
const CLIENTS_PER_PROCESS: usize = 25;
const SIZES: [usize; 6] = [0, 1, 100, 8192, 50_000, 300_000];

/// The server refuses to allocate more for one request.
const LONGEST_REQUEST: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> Result<()> {
    let engine = Engine::open(&Config::from_env()?)?;
    if let Some(handle) = env::args().nth(1) {
        return run_clients(&engine, &handle.parse()?);
    }
    let listener = engine.listen()?;
    let start = |_| {
        Command::new(env::current_exe()?)
            .arg(listener.handle().to_string())
            .spawn()
    };
    let processes = (0..PROCESSES).map(start).collect::<Result<Vec<_>, _>>()?;

    let mut set = engine.wait_set();
    let mut clients = HashMap::new();
    let (mut accepted, mut replies) = (0, 0);
    set.watch(&listener, Event::Connection)?;
    while accepted < PROCESSES * CLIENTS_PER_PROCESS || !clients.is_empty() {
        let id = match set.wait(TIMEOUT)? {
            Event::Client(id) => id,
            Event::Connection => {
                let receiver = listener.accept()?.context("the listener was ready")?;
                set.watch(&listener, Event::Connection)?;
                accepted += 1;
                clients.insert(
                    accepted,
                    Client {
                        receiver,
                        sender: None,
                        step: Step::Idle,
                    },
                );
                accepted
            }
        };
        let client = clients
            .get_mut(&id)
            .context("only live clients are watched")?;
        match client.advance(&engine, &mut set, id) {
            Ok(count) => replies += count,
            // One client's end, however it comes, is not the server's.
            Err(error) => {
                let kind = error.downcast_ref().map(fabwire::Error::kind);
                if kind != Some(ErrorKind::PeerClosed) {
                    eprintln!("client {}: {error}", client.receiver.peer());
                }
                clients.remove(&id);
            }
        }
    }
    for mut process in processes {
        ensure!(process.wait()?.success(), "a client process has failed");
    }
    ensure!(replies == accepted * SIZES.len(), "only {replies} replies");
    println!("served {replies} requests of {accepted} clients");
    Ok(())
}

enum Event {
    Connection,
    Client(usize),
}

/// The server's side of one client.
struct Client {
    receiver: Receiver,
    /// The way back, once the client has told it.
    sender: Option<Sender>,
    step: Step,
}

/// What the server waits for.
enum Step {
    Idle,
    Receiving(Request<Message<Buffer>>),
    Connecting(Connecting),
    Replying(Request<Buffer>),
}

impl Client {
    /// Does all that needs no waiting, and watches what comes next. Returns the number of replies.
    fn advance(&mut self, engine: &Engine, set: &mut WaitSet<Event>, id: usize) -> Result<usize> {
        let (key, mut replies) = (Event::Client(id), 0);
        let watched = loop {
            self.step = match &mut self.step {
                Step::Idle => match self.receiver.probe()? {
                    Some(next) => {
                        ensure!(
                            next.len <= LONGEST_REQUEST,
                            "a request of {} bytes",
                            next.len
                        );
                        Step::Receiving(self.receiver.recv(engine.alloc(next.len)?, next.tag)?)
                    }
                    None => break set.watch(&self.receiver, key),
                },
                Step::Receiving(request) => match (request.test()?, &self.sender) {
                    (
                        Some(Message {
                            mut buffer,
                            len,
                            tag,
                            ..
                        }),
                        Some(sender),
                    ) => {
                        buffer.reverse();
                        replies += 1;
                        Step::Replying(sender.send(buffer, len, tag)?)
                    }
                    (Some(first), None) => {
                        Step::Connecting(engine.connect(&Handle::from_bytes(&first.buffer)?)?)
                    }
                    (None, _) => break set.watch(request, key),
                },
                Step::Connecting(connecting) => match connecting.test()? {
                    Some(sender) => {
                        self.sender = Some(sender);
                        Step::Idle
                    }
                    None => break set.watch(connecting, key),
                },
                Step::Replying(request) => match request.test()? {
                    Some(_) => Step::Idle,
                    None => break set.watch(request, key),
                },
            };
        };
        watched?;
        Ok(replies)
    }
}

/// Plays several clients, each of which has a request open at the same time.
fn run_clients(engine: &Engine, server: &Handle) -> Result<()> {
    let mut clients = Vec::new();
    for _ in 0..CLIENTS_PER_PROCESS {
        let listener = engine.listen()?;
        let sender = engine.connect(server)?.wait(TIMEOUT)?;
        sender
            .send_bytes(&listener.handle().to_bytes(), 0)?
            .wait(TIMEOUT)?;
        clients.push((sender, listener.wait(TIMEOUT)?));
    }
    for round in 0..SIZES.len() {
        let mut open = Vec::new();
        for (number, (sender, receiver)) in clients.iter().enumerate() {
            let (len, tag) = (SIZES[(round + number) % SIZES.len()], round as u32);
            let bytes = Vec::from_iter((0..len).map(|at| (at % 251 + number) as u8));
            let request = sender.send(engine.register(bytes)?, len, tag)?;
            open.push((request, receiver.recv(engine.alloc(len)?, tag)?));
        }
        for (mut request, mut reply) in open {
            let (request, reply) = (request.wait(TIMEOUT)?, reply.wait(TIMEOUT)?);
            ensure!(
                reply.buffer[..reply.len].iter().eq(request.iter().rev()),
                "a wrong reply"
            );
        }
    }
    Ok(())
}
