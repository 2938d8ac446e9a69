//! Time and memory for each pair of channels between two processes, at 1,000 and 10,000 pairs.
//!
//! A pair is a channel in each direction. Neither figure should grow with the count.
//! Then the processor time of an engine that holds them all and is left idle.

mod peer;

use std::time::{Duration, Instant};

use fabwire::{Buffer, Config, ErrorKind, Receiver, Sender};
use peer::{Peer, Result, TIMEOUT};

type Pair = (Sender, Receiver);

const COUNTS: [usize; 2] = [1_000, 10_000];
const IDLE_TIME: Duration = Duration::from_secs(5);

/// This process's resident memory, in KiB.
fn resident() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    let number = line.and_then(|line| line.split_whitespace().next());
    Ok(number.ok_or("no VmRSS in /proc/self/status")?.parse()?)
}

/// How long this process's threads have run.
fn processor_time() -> Result<Duration> {
    let mut nanos = 0;
    for thread in std::fs::read_dir("/proc/self/task")? {
        let figures = std::fs::read_to_string(thread?.path().join("schedstat"))?;
        nanos += figures.split(' ').next().unwrap_or("").parse::<u64>()?;
    }
    Ok(Duration::from_nanos(nanos))
}

/// The share of a core that this process takes while it makes no call.
fn idle_share() -> Result<f64> {
    let before = processor_time()?;
    std::thread::sleep(IDLE_TIME);
    Ok((processor_time()? - before).div_duration_f64(IDLE_TIME))
}

/// Passes a numbered message each way on each pair. Both processes call it.
fn greet(pairs: &[Pair], buffers: [Buffer; 2]) -> Result<[Buffer; 2]> {
    let [mut outgoing, mut incoming] = buffers;
    for (number, (sender, receiver)) in (0_u64..).zip(pairs) {
        outgoing.copy_from_slice(&number.to_le_bytes());
        let mut receive = receiver.recv(incoming, 0)?;
        let mut send = sender.send(outgoing, 8, 0)?;
        outgoing = send.wait(TIMEOUT)?;
        incoming = receive.wait(TIMEOUT)?.buffer;
        assert_eq!(*incoming, *outgoing, "pair {number} got another's message");
    }
    Ok([outgoing, incoming])
}

/// Opens pairs up to each count in turn, and gives a line of figures for each.
fn measure(peer: &Peer) -> Result<(Vec<String>, Vec<Pair>)> {
    // The first message makes the provider allocate its own pools, which no channel is to blame for.
    let mut pairs = vec![peer.pair()?];
    let mut buffers = greet(&pairs, [peer.engine.alloc(8)?, peer.engine.alloc(8)?])?;
    let (empty, mut opening) = (resident()?, 0.0);
    let mut lines = Vec::new();
    for count in COUNTS {
        let start = Instant::now();
        while pairs.len() < count {
            pairs.push(peer.pair()?);
        }
        opening += start.elapsed().as_secs_f64() * 1e6;
        let start = Instant::now();
        buffers = greet(&pairs, buffers)?;
        let greeting = start.elapsed().as_secs_f64() * 1e6;
        let each = [opening, greeting, resident()? - empty].map(|total| total / count as f64);
        let [opening, greeting, memory] = each;
        lines.push(format!(
            "{count:>6} {opening:>12.1} {greeting:>14.1} {memory:>12.2}"
        ));
    }
    Ok((lines, pairs))
}

fn main() -> Result<()> {
    let engine = peer::open(Config::from_env()?)?;
    if peer::argument().is_some() {
        let peer = Peer::answer(engine)?;
        let (_, pairs) = measure(&peer)?;
        // The other process closes when it has its last message.
        let posted = pairs[0].1.recv(peer.engine.alloc(8)?, 0);
        let ended = posted
            .map_err(|refused| refused.error)
            .and_then(|mut r| r.wait(TIMEOUT));
        return match ended {
            Err(error) if error.kind() != ErrorKind::PeerClosed => Err(error.into()),
            _ => Ok(()),
        };
    }
    let peer = Peer::start(engine, 0)?;
    let (lines, _pairs) = measure(&peer)?;
    let device = &peer.engine.devices()[0];
    println!(
        "{} on {}, for each pair in each process:",
        device.provider(),
        device.name()
    );
    println!(" pairs  opening, µs  a message, µs  memory, KiB");
    println!("{}", lines.join("\n"));
    println!("left idle: {:.2}% of a core", 100.0 * idle_share()?);
    drop(peer);
    Ok(())
}
