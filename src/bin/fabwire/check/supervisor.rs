//! Runs the ranks of one case under a deadline, and makes a verdict of how they ended.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::FromRawFd;
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fabwire::Config;
use fabwire::internal::{chooses_rdma, config_values, variable};

use super::Arguments;
use super::cases::{CASES, Case};
use super::rank::Remark;
use crate::harness::process::{Line, Process, this_program};

/// How long a rank may go on after the other failed. The cause may be its own crash.
const GRACE: Duration = Duration::from_millis(200);

/// From the least to the most telling: a case gets the highest of its ranks' verdicts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Pass,
    Skip,
    Hang,
    Fail,
    Crash,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Skip => "skip",
            Self::Hang => "hang",
            Self::Fail => "fail",
            Self::Crash => "crash",
        }
    }
}

pub struct Outcome {
    pub verdict: Verdict,
    pub detail: String,
    pub time: Duration,
    /// What a rank said as [`Remark::Identity`].
    identity: Option<String>,
}

/// One rank's process. It is killed when this is dropped.
struct Supervised {
    process: Process,
    /// Its standard output and error, in memory.
    output: File,
}

impl Supervised {
    fn start(arguments: &Arguments, case: &Case, rank: usize, line: Line) -> Result<Self> {
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"output".as_ptr(), libc::MFD_CLOEXEC) };
        ensure!(fd >= 0, io::Error::last_os_error());
        // SAFETY: the descriptor is new, and ours.
        let output = unsafe { File::from_raw_fd(fd) };

        let mut command = this_program()?;
        command.args(["check", "--case", case.name, "--rank", &rank.to_string()]);
        if let Some(path) = &arguments.plugin {
            command.arg("--plugin").arg(path);
        }
        if let Some(version) = arguments.abi {
            command.args(["--abi", &version.to_string()]);
        }
        let defaults = loopback_settings().iter().chain(case.settings);
        command.envs(
            defaults
                .copied()
                .filter(|(name, _)| variable(name).is_none()),
        );
        command
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?);
        let process = Process::start(command, Some(line), libc::SIGKILL);
        Ok(Self {
            process: process.context("cannot start a rank")?,
            output,
        })
    }

    /// The file's offset is shared with the rank, so this is only for one that has ended.
    fn output(&mut self) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.output.rewind()?;
        self.output.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    /// Notices its end. Returns the verdict, once there is one.
    fn poll(&mut self) -> io::Result<Option<(Verdict, String)>> {
        let Some(status) = self.process.wait(Duration::ZERO)? else {
            return Ok(None);
        };
        let output = self.output()?;
        let said = |remark: Remark| remark.find_all(&output).last().map(str::to_owned);
        let notes = || {
            Remark::Note
                .find_all(&output)
                .collect::<Vec<_>>()
                .join("; ")
        };
        Ok(Some(if let Some(why) = said(Remark::Failed) {
            (Verdict::Fail, why)
        } else if let Some(why) = said(Remark::Skipped) {
            (Verdict::Skip, why)
        } else if said(Remark::Dying).is_some()
            || status.success() && said(Remark::Passed).is_some()
        {
            (Verdict::Pass, notes())
        } else {
            let step = said(Remark::Step).unwrap_or_else(|| "starting".into());
            (Verdict::Crash, format!("ended with {status} while {step}"))
        }))
    }
}

/// Keeps tcp on loopback, unless the user chose a device, or a provider that has none.
fn loopback_settings() -> &'static [(&'static str, &'static str)] {
    const SETTINGS: [(&str, &str); 3] = [
        ("FABWIRE_DEVICES", "=lo"),
        ("FI_TCP_IFACE", "lo"),
        ("NCCL_SOCKET_IFNAME", "=lo"),
    ];
    static HAS_RDMA: OnceLock<bool> = OnceLock::new();
    // A bad setting is for the plugin to report.
    let config = Config::from_env().unwrap_or_default();
    let provider = config_values(&config)
        .ok()
        .and_then(|it| it.provider.clone());
    let provider = provider.or_else(|| variable("FI_PROVIDER")?.into_string().ok());
    let has_loopback = provider.is_none_or(|name| name.to_lowercase().contains("tcp"));
    if !has_loopback
        || variable("FABWIRE_DEVICES")
            .or(variable("FI_TCP_IFACE"))
            .is_some()
    {
        return &[];
    }
    // The first would rule out the RDMA device, which is what its host's user wants checked.
    match HAS_RDMA.get_or_init(|| chooses_rdma(&config)) {
        true => &SETTINGS[1..],
        false => &SETTINGS,
    }
}

/// Names the plugin, or says why it cannot be loaded and initialised.
pub fn describe(arguments: &Arguments) -> Result<serde_json::Value> {
    let outcome = supervise(arguments, &CASES[0])?;
    Ok(outcome.identity.context(outcome.detail)?.parse()?)
}

pub fn supervise(arguments: &Arguments, case: &Case) -> Result<Outcome> {
    let start = Instant::now();
    let mut ranks = (Line::pair()?.into_iter().take(case.ranks).enumerate())
        .map(|(rank, line)| Supervised::start(arguments, case, rank, line))
        .collect::<Result<Vec<_>>>()?;

    let mut verdicts = vec![None; ranks.len()];
    let mut deadline = arguments.timeout;
    while verdicts.contains(&None) && start.elapsed() < deadline {
        thread::sleep(Duration::from_millis(5));
        for (rank, verdict) in ranks.iter_mut().zip(&mut verdicts) {
            if verdict.is_none() {
                *verdict = rank.poll()?;
            }
            if matches!(verdict, Some((Verdict::Fail | Verdict::Crash, _))) {
                deadline = deadline.min(start.elapsed() + GRACE);
            }
        }
    }

    let (mut findings, mut identity) = (Vec::new(), None);
    for (number, (rank, verdict)) in ranks.iter_mut().zip(verdicts).enumerate() {
        rank.process.end(Duration::ZERO)?;
        let output = rank.output()?;
        identity = identity.or(Remark::Identity.find_all(&output).next().map(String::from));
        let step = Remark::Step.find_all(&output).last().unwrap_or("starting");
        // A rank that has found a fault may still be closing when its partner's end stops the case.
        let hung = || match Remark::Failed.find_all(&output).last() {
            Some(why) => (Verdict::Fail, why.to_owned()),
            None => (Verdict::Hang, format!("still {step} at the deadline")),
        };
        let (verdict, detail) = verdict.unwrap_or_else(hung);
        if verdict == Verdict::Crash || variable("NCCL_DEBUG").is_some() {
            for line in output.lines().filter(|line| Remark::is_absent_from(line)) {
                eprintln!("{} {number}: {line}", case.name);
            }
        }
        findings.push(match verdict > Verdict::Skip && case.ranks > 1 {
            true => (verdict, format!("rank {number}: {detail}")),
            false => (verdict, detail),
        });
    }

    let worst = findings.iter().map(|(verdict, _)| *verdict).max();
    let mut details: Vec<_> = (findings.into_iter())
        .filter(|(verdict, detail)| Some(*verdict) == worst && !detail.is_empty())
        .map(|(_, detail)| detail)
        .collect();
    details.dedup();
    Ok(Outcome {
        verdict: worst.unwrap_or(Verdict::Pass),
        detail: details.join("; "),
        time: start.elapsed(),
        identity,
    })
}
