//! Reads rank, world size, job and meeting point from a launcher's variables.

use std::net::Ipv4Addr;
use std::ops::Range;

use super::refusal;
use super::registry::check_rank;
use crate::Result;
use crate::config::{unwrapped, variable};

/// The ports that we choose from: below the ephemeral range, and clear of torchrun's 29400 and
/// of 29500 and its neighbours, which people give to their second and third job.
const PORTS: Range<u32> = 20_000..28_192;
/// Slurm gives ids from here up to steps that `srun` did not start, such as `salloc`'s shell.
const FIRST_SPECIAL_STEP: usize = 0xffff_fff0;
/// The hosts of a Slurm step. The first that is set counts.
const SLURM_NODES: [&str; 3] = [
    "SLURM_STEP_NODELIST",
    "SLURM_JOB_NODELIST",
    "SLURM_NODELIST",
];

/// Looks up an environment variable.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A job of several ranks that a launcher started.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub job: String,
    pub rank: usize,
    pub world_size: usize,
    pub address: String,
    /// Whether the address may be on another host than rank 0's, and a server may be there already.
    pub is_on_any_host: bool,
    /// Whether this is the first rank on its host.
    pub is_first_here: bool,
}

/// The variables of one launcher. Where there are several, the first that is set counts.
struct Launcher {
    name: &'static str,
    rank: &'static str,
    world_size: &'static [&'static str],
    rank_on_this_host: &'static str,
    ranks_on_this_host: &'static [&'static str],
    hosts: &'static [&'static str],
    /// All of these together tell one job from another, and are the same on every rank.
    identity: &'static [&'static str],
}

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    rank: "RANK",
    world_size: &["WORLD_SIZE"],
    rank_on_this_host: "LOCAL_RANK",
    ranks_on_this_host: &["LOCAL_WORLD_SIZE"],
    hosts: &[],
    identity: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
};

const OPEN_MPI: Launcher = Launcher {
    name: "openmpi",
    rank: "OMPI_COMM_WORLD_RANK",
    world_size: &["OMPI_COMM_WORLD_SIZE"],
    rank_on_this_host: "OMPI_COMM_WORLD_LOCAL_RANK",
    ranks_on_this_host: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
    hosts: &[],
    identity: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
};

const MPICH: Launcher = Launcher {
    name: "mpich",
    rank: "PMI_RANK",
    world_size: &["PMI_SIZE"],
    rank_on_this_host: "MPI_LOCALRANKID",
    ranks_on_this_host: &["MPI_LOCALNRANKS"],
    hosts: &[],
    identity: &["SLURM_JOB_ID", "MASTER_PORT"],
};

const SRUN: Launcher = Launcher {
    name: "srun",
    rank: "SLURM_PROCID",
    world_size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
    rank_on_this_host: "SLURM_LOCALID",
    ranks_on_this_host: &[],
    hosts: &["SLURM_STEP_NUM_NODES", "SLURM_NNODES"],
    identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
};

/// The launch that this process is part of, unless it is the only rank.
pub fn detect(variables: Variables, named_address: Option<&str>) -> Result<Option<Launch>> {
    let trimmed = |name: &str| Some(unwrapped(&variables(name)?).to_owned());
    let variables = &|name: &str| trimmed(name).filter(|value| !value.is_empty());
    let Some(launcher) = innermost(variables)? else {
        return Ok(None);
    };
    let rank = number(variables, &[launcher.rank])?;
    let (Some(rank), Some(world_size)) = (rank, number(variables, launcher.world_size)?) else {
        let (rank, size) = (launcher.rank, launcher.world_size.join(" or "));
        return Err(refusal(format!("{rank} is set, but {size} is not")));
    };
    check_rank(rank, world_size)
        .map_err(|error| refusal(format!("{} is {rank}, but {error}", launcher.rank)))?;
    if world_size == 1 {
        return Ok(None);
    }
    let is_local = number(variables, launcher.ranks_on_this_host)? == Some(world_size)
        || number(variables, launcher.hosts)? == Some(1);

    let mut parts = vec![launcher.name.to_owned()];
    parts.extend(launcher.identity.iter().filter_map(|name| variables(name)));
    if launcher.name == MPICH.name && is_local {
        parts.push(mpich_proxy(number(variables, &["PMI_FD"])?).to_string());
    }
    let master = variables("MASTER_ADDR");
    if named_address.is_some() {
        // Jobs from different hosts can meet only on a named server.
        parts.extend(master.clone());
    }
    let job = parts.join("-").replace(char::is_whitespace, "_");

    let nodes = (SLURM_NODES.iter().find_map(|name| variables(name)))
        .filter(|_| launcher.name == SRUN.name);
    let on_our_port = |host: &str| match host.contains(':') && !host.starts_with('[') {
        true => format!("[{host}]:{}", port(&job)),
        false => format!("{host}:{}", port(&job)),
    };
    let (address, is_on_any_host) = match (named_address, master, nodes) {
        (Some(address), ..) => (address.to_owned(), true),
        _ if is_local => (loopback_address(&job), false),
        (None, Some(host), _) => (on_our_port(&host), false),
        (None, None, Some(nodes)) => (on_our_port(&first_node(&nodes)), true),
        (None, None, None) => {
            return Err(refusal(format!(
                "the {world_size} ranks are not all known to be on this host, so they need a \
                 meeting point: set FABWIRE_BOOTSTRAP to HOST:PORT on one of their hosts, and \
                 FABWIRE_BOOTSTRAP_TOKEN to a shared secret. Open MPI passes a variable on only \
                 with `-x NAME`"
            )));
        }
    };
    Ok(Some(Launch {
        job,
        rank,
        world_size,
        address,
        is_on_any_host,
        is_first_here: number(variables, &[launcher.rank_on_this_host])? == Some(0),
    }))
}

/// This process's rank and its job's size, as far as a launcher gives them.
pub fn launched_rank() -> (Option<usize>, Option<usize>) {
    let variables = &|name: &str| Some(unwrapped(variable(name)?.to_str()?).to_owned());
    // A script may set `RANK` and nothing else.
    let launcher = innermost(variables).ok().flatten().unwrap_or(&TORCHRUN);
    let read = |names| number(variables, names).ok().flatten();
    (read(&[launcher.rank]), read(launcher.world_size))
}

/// The first host of a Slurm list such as `gpu[03-05,09],login1` or `rack[1-2]-n[1-8]`.
fn first_node(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let (text, after) = rest.split_at(rest.find([',', '[']).unwrap_or(rest.len()));
        host += text;
        let Some((ranges, after)) = after.strip_prefix('[').and_then(|it| it.split_once(']'))
        else {
            return host;
        };
        host.extend(ranges.split([',', '-']).next());
        rest = after;
    }
}

/// Launchers nest: `srun` starts torchrun or mpirun's daemons, whose ranks inherit its variables.
fn innermost(variables: Variables) -> Result<Option<&'static Launcher>> {
    let is_set = |name| variables(name).is_some();
    // A batch script has a rank and the allocation's size too, but it runs only once.
    let is_step = match number(variables, &["SLURM_STEP_ID"])? {
        Some(step) => step < FIRST_SPECIAL_STEP,
        None => !is_set("SLURM_JOB_ID"),
    };
    let is_srun = is_set(SRUN.rank) && is_step;
    Ok(if is_set(TORCHRUN.rank) && is_set("WORLD_SIZE") {
        Some(&TORCHRUN)
    } else if is_set(OPEN_MPI.rank) {
        Some(&OPEN_MPI)
    } else if is_set(MPICH.rank) && (is_set("MPI_LOCALNRANKS") || !is_srun) {
        // `srun --mpi=pmi2` sets PMI_RANK as well, and its own variables say more.
        Some(&MPICH)
    } else {
        is_srun.then_some(&SRUN)
    })
}

fn number(variables: Variables, names: &[&str]) -> Result<Option<usize>> {
    let found = names.iter().find_map(|name| Some((name, variables(name)?)));
    let parse = |(name, value): (_, String)| {
        let parsed = value.parse();
        parsed.map_err(|_| refusal(format!("{name} must be a whole number, not {value:?}")))
    };
    found.map(parse).transpose()
}

fn port(job: &str) -> u32 {
    PORTS.start + crc32fast::hash(job.as_bytes()) % PORTS.len() as u32
}

/// All of 127.0.0.0/8 is loopback. Spreading jobs over it as well as over the ports makes a
/// clash between two of them as good as impossible.
fn loopback_address(job: &str) -> String {
    let spread = crc32fast::hash(job.as_bytes()) / PORTS.len() as u32;
    let host = Ipv4Addr::from_bits(Ipv4Addr::new(127, 64, 0, 0).to_bits() + spread);
    format!("{host}:{}", port(job))
}

/// MPICH gives a job no id, so the process that started this host's ranks stands for it. That
/// process made the socket in `PMI_FD`, so the socket's credentials name it even through a wrapper
/// script.
fn mpich_proxy(socket: Option<usize>) -> u32 {
    let mut maker = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    if let Some(socket) = socket.and_then(|socket| socket.try_into().ok()) {
        let mut len = size_of_val(&maker) as libc::socklen_t;
        let out = (&raw mut maker).cast();
        // SAFETY: `out` has room for `len` bytes. The call only reads the descriptor's state,
        // and leaves `maker` as it is if that is no socket.
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) };
    }
    match maker.pid {
        0 => std::os::unix::process::parent_id(),
        pid => pid.unsigned_abs(),
    }
}
