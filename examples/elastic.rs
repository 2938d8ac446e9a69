//! Workers that carry on when the members of their job change. In each step they add up their
//! ranks round a ring.
//!
//! ```sh
//! cargo build --bins --example elastic
//! export PATH=$PWD/target/debug:$PWD/target/debug/examples:$PATH
//! export FABWIRE_BOOTSTRAP=127.0.0.1:29300
//! fabwire bootstrap serve a b c &
//! elastic a & elastic b & elastic c &
//! kill $! && fabwire bootstrap remove c     # a and b go on
//! fabwire bootstrap add d; elastic d &      # and take d in
//! fabwire bootstrap clear                   # all stop
//! ```

use std::error::Error;
use std::time::Duration;

use fabwire::bootstrap::{Job, Member, Worker};
use fabwire::{Config, Engine, ErrorKind};

const COMPUTE: Duration = Duration::from_millis(100);
/// How often a worker that waits for its neighbour asks whether the job still stands.
const ROLL_CALL: Duration = Duration::from_millis(200);

fn main() -> Result<(), Box<dyn Error>> {
    let name = std::env::args().nth(1).ok_or("usage: elastic MEMBER")?;
    let config = Config::from_env()?;
    let engine = Engine::open(&config)?;
    let job = Job::new("default", &config).member(&name);
    let mut worker = job.join()?;
    loop {
        let Err(error) = train(&worker, &engine);
        // A neighbour that notices a change first closes its channels, or its listener.
        use ErrorKind::{MembershipChanged, PeerClosed, PeerLost, Refused};
        let (MembershipChanged | PeerLost | PeerClosed | Refused) = error.kind() else {
            return Err(error.into());
        };
        eprintln!("{name}: {error}");
        if let Err(error) = worker.rejoin() {
            let is_us = |it: &Member| it.name() == name || it.host() == name;
            let is_listed = job.members()?.members.iter().any(is_us);
            return if is_listed { Err(error.into()) } else { Ok(()) };
        }
    }
}

/// Connects to the members of one rendezvous, and works with them until something fails.
fn train(worker: &Worker, engine: &Engine) -> fabwire::Result<std::convert::Infallible> {
    let (id, rank, ranks) = (worker.rendezvous_id(), worker.rank(), worker.world_size());
    let listener = engine.listen()?;
    let handles = worker.exchange_handles(&listener.handle())?;
    let mut connecting = engine.connect(&handles[(rank + 1) % ranks])?;
    let sender = watch(worker, |time| connecting.wait(time))?;
    let receiver = watch(worker, |time| listener.wait(time))?;

    let mut outgoing = engine.alloc(size_of::<usize>())?;
    let mut incoming = engine.alloc(size_of::<usize>())?;
    let mut step = 0;
    loop {
        let mut sum = rank;
        for _ in 1..ranks {
            outgoing.copy_from_slice(&sum.to_le_bytes());
            let mut receiving = receiver.recv(incoming, 0)?;
            let mut sending = sender.send(outgoing, size_of::<usize>(), 0)?;
            incoming = watch(worker, |time| receiving.wait(time))?.buffer;
            outgoing = watch(worker, |time| sending.wait(time))?;
            sum = rank + usize::from_le_bytes(std::array::from_fn(|at| incoming[at]));
        }
        step += 1;
        if rank == 0 {
            println!("rendezvous {id}, step {step}: {ranks} ranks add up to {sum}");
        }
        std::thread::sleep(COMPUTE);
        worker.check()?;
    }
}

/// Repeats `wait` while it times out, unless a member has died or the list has changed.
fn watch<T>(
    worker: &Worker,
    mut wait: impl FnMut(Duration) -> fabwire::Result<T>,
) -> fabwire::Result<T> {
    loop {
        match wait(ROLL_CALL) {
            Err(error) if error.kind() == ErrorKind::TimedOut => worker.check()?,
            outcome => return outcome,
        }
    }
}
