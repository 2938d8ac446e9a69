//! An echo server and its clients as tokio tasks. fabwire's futures work under any runtime.
//!
//! `cargo run --example tokio` runs both sides, each on an engine of its own. The clients are
//! impatient: they give up on each reply again and again, and still lose none.

use std::time::Duration;

use anyhow::{Result, ensure};
use fabwire::{Config, Engine, ErrorKind, Handle, Listener, Receiver};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

const CLIENTS: usize = 20;
const SIZES: [usize; 5] = [0, 8, 8192, 20_000, 200_000];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let config = Config::from_env()?;
    let (server, clients) = (Engine::open(&config)?, Engine::open(&config)?);
    let listener = server.listen()?;

    let mut tasks = JoinSet::new();
    for number in 0..CLIENTS {
        tasks.spawn(run_client(clients.clone(), listener.handle(), number as u8));
    }
    tasks.spawn(serve(server.clone(), listener));
    while let Some(outcome) = tasks.join_next().await {
        outcome??;
    }
    tokio::join!(server.close_async(), clients.close_async());
    println!("{CLIENTS} clients got {} replies each", SIZES.len());
    Ok(())
}

async fn serve(engine: Engine, listener: Listener) -> Result<()> {
    let mut tasks = JoinSet::new();
    for _ in 0..CLIENTS {
        tasks.spawn(echo(engine.clone(), listener.accept_async().await?));
    }
    tasks.join_all().await.into_iter().collect()
}

/// Serves one client, whose first message is the handle for the replies.
async fn echo(engine: Engine, receiver: Receiver) -> Result<()> {
    let first = receiver.recv(engine.alloc(Handle::LEN)?, 0)?.await?;
    let sender = engine.connect(&Handle::from_bytes(&first.buffer)?)?.await?;
    loop {
        let next = match receiver.probe_async().await {
            Err(error) if error.kind() == ErrorKind::PeerClosed => break,
            next => next?,
        };
        let request = receiver.recv(engine.alloc(next.len)?, next.tag)?.await?;
        // Stands for work, and tries the client's patience.
        sleep(Duration::from_millis(5)).await;
        sender
            .send(request.buffer, request.len, request.tag)?
            .await?;
    }
    sender.close_async().await;
    Ok(())
}

async fn run_client(engine: Engine, server: Handle, number: u8) -> Result<()> {
    let listener = engine.listen()?;
    let sender = engine.connect(&server)?.await?;
    sender.send_bytes(&listener.handle().to_bytes(), 0)?.await?;
    let receiver = listener.accept_async().await?;

    for (tag, len) in (1..).zip(SIZES) {
        let bytes = Vec::from_iter((0..len).map(|at| (at % 199) as u8 + number));
        let request = sender.send(engine.register(bytes)?, len, tag)?.await?;
        let reply = loop {
            let receive = receiver.recv(engine.alloc(len)?, tag)?;
            if let Ok(reply) = timeout(Duration::from_millis(2), receive).await {
                break reply?;
            }
        };
        ensure!(reply.buffer[..reply.len] == request[..], "a wrong reply");
    }
    sender.close_async().await;
    Ok(())
}
