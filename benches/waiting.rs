//! What each way to wait costs: in latency while traffic flows, and in processor time while none
//! does. `cargo bench --bench waiting` runs it between two processes, on a core each.

#[path = "../src/bin/fabwire/harness/cores.rs"]
#[allow(dead_code, reason = "the command uses all of it")]
mod cores;
mod peer;
#[path = "scale/usage.rs"]
#[allow(dead_code, reason = "the other benchmark uses all of it")]
mod usage;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fabwire::{Buffer, Config, Engine, ErrorKind, Receiver, Request, Sender, WaitSet};
use tokio::task::JoinSet;

use peer::{Peer, Result, TIMEOUT};

const ROUNDS: usize = 31;
const WARM_UP: usize = 500;
const TRIPS: usize = 2000;
const IDLE_CLIENTS: usize = 1000;
const IDLE_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum Way {
    Test,
    Wait,
    Set,
    Tokio,
}

/// Each with its title, the idle clients that it waits for too, and the row to compare it with.
const ROWS: [(&str, Way, usize, usize); 6] = [
    ("test in a loop", Way::Test, 0, 0),
    ("wait", Way::Wait, 0, 0),
    ("a wait set", Way::Set, 0, 0),
    ("tokio", Way::Tokio, 0, 0),
    ("a wait set, 1,000 idle clients", Way::Set, IDLE_CLIENTS, 2),
    ("tokio, 1,000 idle clients", Way::Tokio, IDLE_CLIENTS, 3),
];

/// One end of a ping-pong of 8 bytes.
struct Player {
    engine: Engine,
    serves: bool,
    sender: Sender,
    receiver: Receiver,
    /// For the send and for the receive.
    buffers: Option<(Buffer, Buffer)>,
    set: Option<WaitSet<()>>,
}

impl Player {
    async fn finish<T>(&mut self, way: Way, mut request: Request<T>) -> Result<T> {
        Ok(match (way, &mut self.set) {
            (Way::Tokio, _) => request.wait_async().await?,
            (Way::Set, Some(set)) if request.is_pending() => {
                set.watch(&request, ())?;
                set.wait(TIMEOUT)?;
                request.test()?.context("it was ready")?
            }
            (Way::Test, _) => loop {
                if let Some(result) = request.test()? {
                    break result;
                }
            },
            _ => request.wait(TIMEOUT)?,
        })
    }

    /// Returns the mean time of one way, in microseconds.
    async fn play(&mut self, way: Way, trips: usize) -> Result<f64> {
        let (mut source, mut target) = self.buffers.take().context("an earlier trip failed")?;
        let start = Instant::now();
        for _ in 0..trips {
            let receive = self.receiver.recv(target, 0)?;
            if self.serves {
                source = self.finish(way, self.sender.send(source, 8, 0)?).await?;
                target = self.finish(way, receive).await?.buffer;
            } else {
                target = self.finish(way, receive).await?.buffer;
                source = self.finish(way, self.sender.send(source, 8, 0)?).await?;
            }
        }
        self.buffers = Some((source, target));
        Ok(start.elapsed().as_secs_f64() * 1e6 / (2 * trips) as f64)
    }

    async fn measure(mut self, way: Way, idle: Vec<Arc<Receiver>>) -> Result<(Self, f64)> {
        let (mut set, mut tasks, mut receives) =
            (self.engine.wait_set(), JoinSet::new(), Vec::new());
        for receiver in idle {
            let receive = receiver.recv(self.engine.alloc(8)?, 0)?;
            match way {
                Way::Tokio => drop(tasks.spawn(receive.into_future())),
                _ => {
                    set.watch(&receive, ())?;
                    receives.push(receive);
                }
            }
        }
        self.set = Some(set);
        self.play(way, WARM_UP).await?;
        let latency = self.play(way, TRIPS).await?;
        tasks.shutdown().await;
        receives
            .into_iter()
            .for_each(|receive| drop(receive.cancel()));
        Ok((self, latency))
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (serves, cpu) = (peer::argument().is_none(), peer::argument());
    let allowance = cores::Allowance::of_this_process()?;
    let cpus = cores::Placement::choose(&allowance, &allowance).and_then(|it| it.cpus);
    cores::pin(
        cpu.or(cpus.map(|cpus| cpus[0]))
            .context("this needs two cores")?,
    )?;
    let engine = peer::open(Config::from_env()?)?;
    let peer = match cpus.filter(|_| serves) {
        Some([_, theirs]) => Peer::start(engine.clone(), theirs)?,
        None => Peer::answer(engine.clone())?,
    };
    let (sender, receiver) = peer.pair()?;
    let idle = (0..IDLE_CLIENTS).map(|_| peer.pair().map(|(sender, it)| (sender, Arc::new(it))));
    let (_idle_senders, idle): (Vec<_>, Vec<_>) = idle.collect::<Result<_>>()?;
    let buffers = Some((engine.alloc(8)?, engine.alloc(8)?));
    let mut player = Player {
        engine: engine.clone(),
        serves,
        sender,
        receiver,
        buffers,
        set: None,
    };

    let mut rounds = [[0.0; ROWS.len()]; ROUNDS];
    for (round, latencies) in rounds.iter_mut().enumerate() {
        for row in (0..ROWS.len()).map(|turn| (round + turn) % ROWS.len()) {
            let (_, way, clients, _) = ROWS[row];
            (player, latencies[row]) =
                tokio::spawn(player.measure(way, idle[..clients].into())).await??;
        }
    }
    if !serves {
        // The other process ends this wait by closing.
        drop(player.receiver.probe_wait(TIMEOUT));
        return Ok(());
    }

    let ((major, minor), provider) = (fabwire::libfabric_version(), engine.devices()[0].provider());
    println!(
        "8 B one way on {provider}, libfabric {major}.{minor}; medians of {ROUNDS} interleaved rounds"
    );
    for (row, (title, _, _, base)) in ROWS.into_iter().enumerate() {
        let latency = median(rounds.iter().map(|it| it[row]));
        let ratio = median(rounds.iter().map(|it| it[row] / it[base]));
        println!(
            "{title:<32} {latency:6.2} µs {ratio:5.2} times {}",
            ROWS[base].0
        );
    }

    println!("\nThe whole process, over {IDLE_TIME:?} without traffic");
    let mut receive = player.receiver.recv(engine.alloc(8)?, 0)?;
    let report = |title: &str, percent: f64| println!("{title:<32} {percent:6.2}% of a core");
    report("no call", usage::idle_percent(IDLE_TIME));
    let meter = usage::Meter::start();
    let timed_out = receive
        .wait(IDLE_TIME)
        .is_err_and(|it| it.kind() == ErrorKind::TimedOut);
    report("a blocked wait", meter.percent());
    let meter = usage::Meter::start();
    let is_pending = tokio::time::timeout(IDLE_TIME, receive).await.is_err();
    report("a pending future", meter.percent());
    ensure!(timed_out && is_pending, "a message came that nobody sent");
    Ok(())
}
