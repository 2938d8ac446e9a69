//! One rank with 1,000 peers, each an engine of its own in one of a few other processes.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::comms::{self, Channel, until};
use crate::plugin::{Comm, Net, Plugin, Request};
use crate::process::{Line, Process, Role};
use crate::usage::{self, Memory, processor_time_of};
use crate::{row, target};

const PEERS: usize = 1_000;
const PROJECTED_PEERS: usize = 16_000;
const PROCESSES: usize = 4;

/// What the busiest process needs, with room to spare.
pub const DESCRIPTORS: u64 = 4 * PEERS as u64;

const MESSAGE_LEN: usize = 1 << 10;
const BURST_MESSAGES: usize = 64;

/// Covers several heartbeats of every peer.
const WATCH_TIME: Duration = Duration::from_secs(5);

const CALL_TARGET_US: f64 = 200.0;
const IDLE_TARGET_PERCENT: f64 = 1.0;
const PEER_TARGET_KIB: f64 = 32.0;

/// What a process of peers is told to do next.
#[derive(Serialize, Deserialize)]
enum Order {
    /// Open this many communicators, each with a comm in each direction.
    AddPeers(usize),
    /// Receive [`BURST_MESSAGES`] on each.
    ReceiveBurst,
}

/// The comms in both directions between this process and one other.
#[derive(Default)]
pub struct Links {
    senders: Vec<Channel>,
    receivers: Vec<Channel>,
}

impl Links {
    /// Has `peers` open a communicator for each of `ours`, and passes a message each way.
    pub fn add_peers(&mut self, ours: &[Net], peers: &Process) -> Result<()> {
        peers.line.say(&Order::AddPeers(ours.len()))?;
        let senders = comms::connect(ours, &peers.line)?;
        self.add(senders, comms::accept(ours, &peers.line)?)
    }

    fn add(&mut self, senders: Vec<Comm>, receivers: Vec<Comm>) -> Result<()> {
        let senders = Channel::register_all(senders, MESSAGE_LEN)?;
        let receivers = Channel::register_all(receivers, MESSAGE_LEN)?;
        comms::greet(&senders, &receivers)?;
        self.senders.extend(senders);
        self.receivers.extend(receivers);
        Ok(())
    }
}

/// The role [`Role::Peers`]. It lasts until its process is killed.
pub fn serve(line: &Line) -> Result<()> {
    let (plugin, mut links) = (Plugin::own(None)?, Links::default());
    loop {
        match line.hear()? {
            Order::AddPeers(count) => {
                let ours = (0..count).map(|_| plugin.init());
                let ours = ours.collect::<Result<Vec<_>, _>>()?;
                let receivers = comms::accept(&ours, line)?;
                links.add(comms::connect(&ours, line)?, receivers)?;
            }
            Order::ReceiveBurst => {
                (0..BURST_MESSAGES).try_for_each(|_| comms::greet(&[], &links.receivers))?;
                line.say(&())?;
            }
        }
    }
}

/// The processor time of each of many calls, in microseconds.
#[derive(Default)]
struct Calls {
    count: u64,
    over_target: u64,
    costliest: f64,
}

impl Calls {
    fn time<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let (result, time) = processor_time_of(call);
        let micros = time.as_secs_f64() * 1e6;
        self.count += 1;
        self.over_target += u64::from(micros > CALL_TARGET_US);
        self.costliest = self.costliest.max(micros);
        result
    }

    /// `alone` is the same with one peer.
    fn print(&self, title: &str, alone: &Self) {
        let cells = [
            format!("{:.0} µs", self.costliest),
            target(self.costliest, CALL_TARGET_US, " µs"),
            format!("{:.0} µs", project(alone.costliest, self.costliest)),
        ];
        row(title, cells);
        let (over, count) = (self.over_target, self.count);
        println!("  {over} of {count} calls were over the target");
    }
}

/// What the hub costs with the peers that it has now.
struct Figures {
    idle_percent: f64,
    fruitless_tests: Calls,
    memory_when_idle: Memory,
    burst_calls: Calls,
    memory_after_burst: Memory,
}

/// The role [`Role::Hub`].
pub fn hub() -> Result<()> {
    // Before the engine opens, whose sockets a child would inherit.
    let processes = (0..PROCESSES).map(|_| Process::start(Role::Peers));
    let processes = processes.collect::<Result<Vec<_>>>()?;
    let (hub, mut links) = (Plugin::own(None)?.init()?, Links::default());

    // The first peer also makes the provider allocate its pools, which no peer is to blame for.
    links.add_peers(std::slice::from_ref(&hub), &processes[0])?;
    let mut waiting = links.receivers[0].receive(0, 1)?;
    let alone = measure(&links, &mut waiting, &processes)?;
    for (at, process) in processes.iter().enumerate() {
        let count = PEERS / PROCESSES - usize::from(at == 0);
        links.add_peers(&vec![hub.clone(); count], process)?;
    }
    let crowded = measure(&links, &mut waiting, &processes)?;
    print(&alone, &crowded);
    // Closing is not measured here, and need not wait for 1,000 peers.
    drop(processes);
    std::process::exit(0)
}

/// `waiting` is a receive whose message never comes.
fn measure(links: &Links, waiting: &mut Request, processes: &[Process]) -> Result<Figures> {
    let mut fruitless_tests = Calls::default();
    // The engine gets time to finish what the connections left.
    sleep(WATCH_TIME / 5);
    let idle_percent = usage::idle_percent(WATCH_TIME);
    let memory_when_idle = Memory::now()?;
    let end = Instant::now() + WATCH_TIME;
    while Instant::now() < end {
        let is_done = fruitless_tests.time(|| waiting.test())?;
        ensure!(!is_done, "a message came that nobody sent");
        sleep(Duration::from_micros(20));
    }

    // A scatter: each send is finished before the next, and nothing else is tested meanwhile.
    let mut burst_calls = Calls::default();
    (processes.iter()).try_for_each(|process| process.line.say(&Order::ReceiveBurst))?;
    for sender in (0..BURST_MESSAGES).flat_map(|_| &links.senders) {
        let mut request = until(|| burst_calls.time(|| sender.try_send()))?;
        until(|| Ok(burst_calls.time(|| request.test())?.then_some(())))?;
    }
    (processes.iter()).try_for_each(|process| process.line.hear::<()>())?;
    sleep(WATCH_TIME / 2);
    Ok(Figures {
        idle_percent,
        fruitless_tests,
        memory_when_idle,
        burst_calls,
        memory_after_burst: Memory::now()?,
    })
}

/// The figure at [`PROJECTED_PEERS`], on the straight line through those at 1 and at [`PEERS`].
fn project(alone: f64, crowded: f64) -> f64 {
    let slope = (crowded - alone).max(0.0) / (PEERS - 1) as f64;
    crowded + slope * (PROJECTED_PEERS - PEERS) as f64
}

fn print(alone: &Figures, crowded: &Figures) {
    println!();
    let headings = [format!("{PEERS} peers"), format!("{PROJECTED_PEERS} peers")];
    row(
        "One communicator with",
        [headings[0].as_str(), "target", &headings[1]],
    );
    row("", ["measured", "", "projected"]);
    (crowded.fruitless_tests).print("costliest test that finds nothing", &alone.fruitless_tests);
    (crowded.burst_calls).print("costliest call in a burst to all", &alone.burst_calls);
    let cells = [
        format!("{:.2}%", crowded.idle_percent),
        target(crowded.idle_percent, IDLE_TARGET_PERCENT, "%"),
        format!("{:.1}%", project(alone.idle_percent, crowded.idle_percent)),
    ];
    row("share of a core while idle", cells);
    for (when, memory) in [
        ("an idle peer", crowded.memory_when_idle),
        ("the same after the burst", crowded.memory_after_burst),
    ] {
        let each = memory.each_since(alone.memory_after_burst, PEERS - 1);
        for (kind, kib) in [("resident", each.resident), ("allocated", each.allocated)] {
            let cells = [
                format!("{kib:.1} KiB"),
                target(kib, PEER_TARGET_KIB, " KiB"),
                format!("{:.0} MiB in all", kib * PROJECTED_PEERS as f64 / 1024.0),
            ];
            row(&format!("{when}, {kind}"), cells);
        }
    }
}
