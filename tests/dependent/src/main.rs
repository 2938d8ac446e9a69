//! Exchanges a message between two engines, with none of fabwire's default features.

use std::time::Duration;

use fabwire::{Config, Engine};

const TEXT: &[u8] = b"hello from another crate";
const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> fabwire::Result<()> {
    let config = Config::new().devices("lo");
    let (here, there) = (Engine::open(&config)?, Engine::open(&config)?);
    let listener = there.listen()?;
    let sender = here.connect(&listener.handle())?.wait(PATIENCE)?;
    let receiver = listener.wait(PATIENCE)?;

    let mut incoming = receiver.recv(there.alloc(1024)?, 0)?;
    let mut outgoing = sender.send(here.register(TEXT.to_vec())?, TEXT.len(), 0)?;
    outgoing.wait(PATIENCE)?;
    let message = incoming.wait(PATIENCE)?;
    assert_eq!(&message.buffer[..message.len], TEXT);
    println!("exchanged {} bytes", message.len);
    Ok(())
}
