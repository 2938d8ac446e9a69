//! What a comm costs to open, to hold and to abort, among few and among many.
//!
//! As under NCCL, each comm has a registration of its own with 8 open receives, and an abort
//! deregisters and closes one comm after the other.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::comms::{self, Channel};
use crate::plugin::Plugin;
use crate::process::{Line, Process, Role};
use crate::usage::{self, Memory, processor_time_of};
use crate::{row, target};

const COUNTS: [usize; 2] = [500, 32_000];
const OPEN_RECEIVES: usize = 8;
const REGISTERED_LEN: usize = 4 << 10;

/// "The same cost", with room for a shared machine's noise and for colder caches.
const GROWTH_TARGET: f64 = 2.0;

/// Times and memory are for each comm.
#[derive(Serialize, Deserialize)]
struct Figures {
    opening_us: f64,
    resident_kib: f64,
    idle_percent: f64,
    abort_processor_us: f64,
    whole_abort_seconds: f64,
}

/// Measures each count in a process of its own, and prints them side by side.
pub fn compare() -> Result<()> {
    let measure = |count: usize| -> Result<Figures> {
        let process = Process::start(Role::Aborter)?;
        process.line.say(&count)?;
        let figures = process.line.hear()?;
        process.finish().map(|()| figures)
    };
    let both = [measure(COUNTS[0])?, measure(COUNTS[1])?];
    let print = |title, unit, figure: fn(&Figures) -> f64| {
        let [few, many] = both.each_ref().map(|it| format!("{:.2}{unit}", figure(it)));
        row(title, [few.as_str(), &many, ""]);
    };

    println!();
    let [few, many] = COUNTS.map(|count| format!("{count} comms"));
    row(
        "Receiving comms from one peer",
        [few.as_str(), &many, "target"],
    );
    print("time to open each", " µs", |it| it.opening_us);
    print("resident memory of each", " KiB", |it| it.resident_kib);
    print("share of a core while idle", "%", |it| it.idle_percent);
    print("time to abort all", " s", |it| it.whole_abort_seconds);
    print("processor time to abort each", " µs", |it| {
        it.abort_processor_us
    });
    let growth = both[1].abort_processor_us / both[0].abort_processor_us;
    let cells = [
        format!("{growth:.2} ×"),
        target(growth, GROWTH_TARGET, " ×"),
    ];
    row("  against the first column", ["", &cells[0], &cells[1]]);
    Ok(())
}

/// The role [`Role::Aborter`].
pub fn abort(line: &Line) -> Result<()> {
    let count: usize = line.hear()?;
    let bystander = Process::start(Role::Bystander)?;
    bystander.line.say(&count)?;
    let communicator = vec![Plugin::own(None)?.init()?; count];
    // The first comm also opens the engine and makes the connection.
    let _first = comms::accept(&communicator[..1], &bystander.line)?;

    let (start, before) = (Instant::now(), Memory::now()?);
    let comms = comms::accept(&communicator, &bystander.line)?;
    let (opening, memory) = (start.elapsed(), Memory::now()?.each_since(before, count));
    let idle_percent = usage::idle_percent(Duration::from_secs(3));

    let channels = Channel::register_all(comms, REGISTERED_LEN)?;
    for channel in &channels {
        for part in 0..OPEN_RECEIVES {
            channel.receive(part, OPEN_RECEIVES)?;
        }
    }
    let start = Instant::now();
    let (closed, processor_time) =
        processor_time_of(|| channels.into_iter().try_for_each(|it| it.comm.close()));
    closed?;
    let micros_each = |time: Duration| time.as_secs_f64() * 1e6 / count as f64;
    line.say(&Figures {
        whole_abort_seconds: start.elapsed().as_secs_f64(),
        abort_processor_us: micros_each(processor_time),
        opening_us: micros_each(opening),
        resident_kib: memory.resident,
        idle_percent,
    })
}

/// The role [`Role::Bystander`]. Its progress thread answers, until its process is killed.
pub fn stand_by(line: &Line) -> Result<()> {
    let communicator = vec![Plugin::own(None)?.init()?; line.hear()?];
    let _first = comms::connect(&communicator[..1], line)?;
    let _comms = comms::connect(&communicator, line)?;
    line.hear()
}
