//! Brings the ranks of a command together: under a launcher, by hand, or by starting them.

mod copies;
mod invitation;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use fabwire::Config;
use fabwire::bootstrap::{Job, Server, Worker};
use fabwire::internal::parse_timeout;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use copies::Copies;
pub use copies::is_copy;
pub use invitation::own_address;

/// The job's name when neither the user nor a launcher gives one.
pub const DEFAULT_JOB: &str = "default";
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);
/// Long enough for a person to paste the command on the other host.
const LISTEN_TIMEOUT: Duration = Duration::from_secs(600);

/// How the ranks find each other. Under mpirun, torchrun or srun on one host, none of this is needed.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Ranks", about = None, long_about = None)]
pub struct LaunchArgs {
    /// The number of ranks. Without a launcher, --listen or --rank, they are started on this host
    #[arg(long, value_name = "N", value_parser = parse_ranks)]
    pub ranks: Option<usize>,

    /// Be rank 0 and print the command for the other hosts. Listens on every address, or on
    /// the one given
    #[arg(long, value_name = "HOST[:PORT]", num_args = 0..=1, default_missing_value = "::")]
    #[arg(conflicts_with_all = ["bootstrap", "rank", "member"])]
    listen: Option<String>,

    /// Where the ranks meet [default: FABWIRE_BOOTSTRAP, loopback, MASTER_ADDR or Slurm's first node]
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap: Option<String>,

    /// Join a running bootstrap server as this rank
    #[arg(long, value_name = "RANK", requires = "ranks")]
    rank: Option<usize>,

    /// Join a running bootstrap server as this member of the job's list
    #[arg(long, value_name = "NAME", conflicts_with_all = ["rank", "ranks"])]
    member: Option<String>,

    /// The job's name, which keeps it apart from others on the same server
    #[arg(long, value_name = "NAME")]
    job: Option<String>,

    /// How long to wait for the other ranks [default: 60s, or 10m with --listen]
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    join_timeout: Option<Duration>,
}

impl LaunchArgs {
    fn job(&self, config: &Config) -> Job {
        let name = self.job.as_deref().unwrap_or(DEFAULT_JOB);
        Job::new(name, config).timeout(self.join_timeout.unwrap_or(JOIN_TIMEOUT))
    }
}

fn parse_ranks(text: &str) -> Result<usize, &'static str> {
    let ranks = text.parse().ok().filter(|ranks| (1..=4096).contains(ranks));
    ranks.ok_or("expected a number from 1 to 4096")
}

/// The ranks of this run. Dropping it leaves the job, and reaps the ranks that it started.
pub struct Team {
    // The order matters: leaving ends the copies' barriers, and the server outlives them.
    worker: Worker,
    _copies: Option<Copies>,
    _server: Option<Server>,
    /// Of each rank.
    pub hosts: Vec<Host>,
}

/// Where a rank runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    /// Names the running kernel and the network namespace.
    pub id: String,
}

impl Team {
    fn new(worker: Worker, copies: Option<Copies>, server: Option<Server>) -> anyhow::Result<Self> {
        let mut team = Self {
            worker,
            _copies: copies,
            _server: server,
            hosts: Vec::new(),
        };
        team.hosts = team.gather(&Host::of_this_process()?)?;
        Ok(team)
    }

    pub fn rank(&self) -> usize {
        self.worker.rank()
    }

    pub fn size(&self) -> usize {
        self.worker.world_size()
    }

    /// Whether all ranks share this host and network namespace, so that loopback joins them.
    pub fn is_local(&self) -> bool {
        self.hosts.iter().all(|host| host.id == self.hosts[0].id)
    }

    /// The values of all ranks, in their order. Each has at most 1 MiB as JSON. It sleeps until
    /// every rank has called it, and fails if one has died.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> anyhow::Result<Vec<T>> {
        let values = self.worker.all_gather(&serde_json::to_vec(value)?);
        let values = values.context(match self.size() {
            2 => "the other rank is lost",
            _ => "a rank is lost",
        })?;
        let read = |bytes: &Vec<u8>| {
            serde_json::from_slice(bytes).context("another rank runs a different command")
        };
        values.iter().map(read).collect()
    }

    /// Gives every rank the value that rank 0 passes.
    pub fn broadcast<T: Serialize + DeserializeOwned>(
        &self,
        value: Option<T>,
    ) -> anyhow::Result<T> {
        let first = self.gather(&value)?.swap_remove(0);
        first.context("rank 0 runs a different command")
    }

    /// Ranks that were started by hand may differ, and would then wait for each other.
    pub fn require_agreement(&self, options: &str) -> anyhow::Result<()> {
        let all = self.gather(&[env!("CARGO_PKG_VERSION"), options].map(String::from))?;
        let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) else {
            return Ok(());
        };
        let (ours, theirs) = (&all[0][0], &all[rank][0]);
        ensure!(
            ours == theirs,
            "ranks 0 and {rank} run fabwire {ours} and {theirs}"
        );
        bail!("ranks 0 and {rank} differ in their command, their options or their eager limit")
    }

    /// Leaves an error that all ranks share to rank 0, if they share its terminal too.
    pub fn conclude(&self, result: anyhow::Result<ExitCode>) -> anyhow::Result<ExitCode> {
        match result {
            Err(_) if self.rank() > 0 && self.is_local() => Ok(ExitCode::FAILURE),
            result => result,
        }
    }
}

/// Joins the other ranks. If nothing else provides them, starts copies of the running command,
/// to make `--ranks` or else `local_ranks` in all.
///
/// Call it from the main thread: the copies die with the thread that started them.
pub fn join(args: &LaunchArgs, local_ranks: usize) -> anyhow::Result<Team> {
    let mut config = Config::from_env()?;
    if let Some(address) = &args.bootstrap {
        config = config.bootstrap(address);
    }
    if let Some(job) = stated_job(args, &config)? {
        return Team::new(job.join()?, None, None);
    }
    if args.bootstrap.is_some() {
        bail!("--bootstrap needs a launcher with several ranks, --rank and --ranks, or --member");
    }

    let ranks = args.ranks.unwrap_or(local_ranks);
    let token = token(&config)?;
    let address = invitation::with_port(args.listen.as_deref().unwrap_or("127.0.0.1"));
    let config = config.bootstrap_token(&token).bootstrap(&address);
    let server = Server::start(&config)?;
    let config = config.bootstrap(&own_address(&server).to_string());
    let job = args.job(&config).rank(0, ranks);
    if args.listen.is_some() {
        invitation::print(&address, &server, &token, ranks)?;
        let job = job.timeout(args.join_timeout.unwrap_or(LISTEN_TIMEOUT));
        return Team::new(job.join()?, None, Some(server));
    }
    let mut copies = Copies::start(&server, &token, ranks)?;
    Team::new(copies.watch(job)?, Some(copies), Some(server))
}

/// The job, if the command line or a launcher says which rank this process is.
fn stated_job(args: &LaunchArgs, config: &Config) -> anyhow::Result<Option<Job>> {
    if let Some(member) = &args.member {
        return Ok(Some(args.job(config).member(member)));
    }
    if let (Some(rank), Some(ranks)) = (args.rank, args.ranks) {
        return Ok(Some(args.job(config).rank(rank, ranks)));
    }
    let mut job = Job::from_launcher(config)?;
    let Some(launched) = job.world_size().filter(|&size| size > 1) else {
        return Ok(None);
    };
    ensure!(
        args.listen.is_none(),
        "--listen is for use without a launcher, and this one started {launched} ranks"
    );
    if let Some(ranks) = args.ranks.filter(|&ranks| ranks != launched) {
        bail!("--ranks is {ranks}, but the launcher started {launched} ranks");
    }
    if let Some(name) = &args.job {
        job = job.named(name);
    }
    Ok(Some(job.timeout(args.join_timeout.unwrap_or(JOIN_TIMEOUT))))
}

/// The user's token, or a fresh one.
fn token(config: &Config) -> anyhow::Result<String> {
    if let Some(token) = &fabwire::internal::config_values(config)?.bootstrap_token {
        return Ok(token.clone());
    }
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|cause| anyhow::anyhow!("no random token: {cause}"))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

impl Host {
    fn of_this_process() -> anyhow::Result<Self> {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let boot = boot.context("cannot read the boot id in /proc")?;
        let namespace = std::fs::read_link("/proc/self/ns/net");
        let namespace = namespace.context("cannot read the network namespace in /proc")?;
        Ok(Self {
            name: host_name().context("cannot read this host's name in /proc")?,
            id: format!("{}{}", boot.trim(), namespace.display()),
        })
    }
}

fn host_name() -> std::io::Result<String> {
    let name = std::fs::read("/proc/sys/kernel/hostname")?;
    Ok(name.trim_ascii().escape_ascii().to_string())
}
