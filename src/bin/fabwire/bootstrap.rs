//! `fabwire bootstrap`: runs a meeting point, or changes the members of a job on one.

use std::io::Write;
use std::process::ExitCode;

use fabwire::Config;
use fabwire::bootstrap::{Job, Member, Membership, Server};

use crate::harness::team::DEFAULT_JOB;

const DEFAULT_ADDRESS: &str = "127.0.0.1:29300";

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,

    /// The server's address. Any but loopback needs FABWIRE_BOOTSTRAP_TOKEN
    /// [default: FABWIRE_BOOTSTRAP, or 127.0.0.1:29300]
    #[arg(long, global = true, value_name = "HOST:PORT")]
    bootstrap: Option<String>,

    /// The job whose members are meant
    #[arg(long, global = true, value_name = "NAME", default_value = DEFAULT_JOB)]
    job: String,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Run the server until it is interrupted (the default)
    #[command(after_help = "Example:
  fabwire bootstrap serve node1 node2 --bootstrap 127.0.0.1:29300")]
    Serve {
        /// The job's first members, each HOST or NAME=HOST
        #[arg(value_name = "MEMBER", value_delimiter = ',')]
        members: Vec<Member>,
    },
    /// Replace a job's members. Ranks follow their order
    #[command(after_help = "Example:
  fabwire bootstrap set node1 second=node2")]
    Set {
        /// Each HOST or NAME=HOST
        #[arg(value_name = "MEMBER", value_delimiter = ',', required = true)]
        members: Vec<Member>,
    },
    /// Add a member, with the last rank
    #[command(after_help = "Example:
  fabwire bootstrap add node3")]
    Add {
        /// HOST or NAME=HOST
        member: Member,
    },
    /// Remove a member. Those after it move up
    #[command(after_help = "Example:
  fabwire bootstrap remove node1")]
    Remove {
        /// Its name, or its host
        name: String,
    },
    /// Remove all members of a job that has ended
    #[command(after_help = "Example:
  fabwire bootstrap clear --job training")]
    Clear,
    /// Show a job's members and rendezvous id
    #[command(after_help = "Example:
  fabwire bootstrap members")]
    Members,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = Config::from_env()?;
    let from_environment = fabwire::internal::config_values(&config)?.bootstrap.clone();
    let address = args.bootstrap.or(from_environment);
    let config = config.bootstrap(address.as_deref().unwrap_or(DEFAULT_ADDRESS));
    let job = Job::new(&args.job, &config);
    let membership = match args.action {
        None => return serve(config, &args.job, &[]),
        Some(Action::Serve { members }) => return serve(config, &args.job, &members),
        Some(Action::Set { members }) => job.set_members(&members),
        Some(Action::Add { member }) => job.add_member(member),
        Some(Action::Remove { name }) => job.remove_member(&name),
        Some(Action::Clear) => job.set_members(&[]),
        Some(Action::Members) => job.members(),
    }?;
    print(&args.job, &membership)?;
    Ok(ExitCode::SUCCESS)
}

fn serve(config: Config, job: &str, members: &[Member]) -> anyhow::Result<ExitCode> {
    let server = Server::start(&config)?;
    let config = config.bootstrap(&crate::harness::team::own_address(&server).to_string());
    // The members come first: whoever reads the address may join at once.
    let membership = Job::new(job, &config).set_members(members)?;
    writeln!(std::io::stdout(), "listening on {}", server.address())?;
    if !members.is_empty() {
        print(job, &membership)?;
    }
    loop {
        std::thread::park();
    }
}

fn print(job: &str, membership: &Membership) -> std::io::Result<()> {
    let mut out = std::io::stdout().lock();
    let (id, size) = (membership.rendezvous_id, membership.members.len());
    writeln!(out, "job {job}: rendezvous id {id}, world size {size}")?;
    for (rank, member) in membership.members.iter().enumerate() {
        writeln!(out, "  rank {rank}: {member}")?;
    }
    Ok(())
}
