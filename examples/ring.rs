//! Every rank greets the next one. Start it with any launcher, or alone:
//!
//! ```sh
//! cargo build --example ring
//! mpirun -n 4 target/debug/examples/ring
//! torchrun --no-python --nproc-per-node 4 target/debug/examples/ring
//! srun -N 1 -n 4 target/debug/examples/ring
//! ```

use std::time::Duration;

use fabwire::bootstrap::Job;
use fabwire::{Config, Engine};

const WAIT: Duration = Duration::from_secs(60);

fn main() -> fabwire::Result<()> {
    let config = Config::from_env()?;
    let worker = Job::from_launcher(&config)?.join()?;
    let (rank, ranks) = (worker.rank(), worker.world_size());

    let engine = Engine::open(&config)?;
    let listener = engine.listen()?;
    let handles = worker.exchange_handles(&listener.handle())?;
    let sender = engine.connect(&handles[(rank + 1) % ranks])?.wait(WAIT)?;
    let receiver = listener.wait(WAIT)?;

    // The receive comes first: with eager off, every send waits for one.
    let mut receiving = receiver.recv(engine.alloc(64)?, 0)?;
    let greeting = format!("hello from rank {rank}").into_bytes();
    let len = greeting.len();
    sender
        .send(engine.register(greeting)?, len, 0)?
        .wait(WAIT)?;
    let message = receiving.wait(WAIT)?;

    let heard = worker.all_gather(&message.buffer[..message.len])?;
    if rank == 0 {
        for (rank, text) in heard.iter().enumerate() {
            let text = String::from_utf8_lossy(text);
            println!("rank {rank} of {ranks} got: {text}");
        }
    }
    Ok(())
}
