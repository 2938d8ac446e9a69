//! What is read from each launcher's variables. Nothing here opens a socket.

use std::net::SocketAddr;

use super::*;
use crate::bootstrap::launcher::{Launch, detect};

const TORCHRUN: &str = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=5 PMIX_NAMESPACE=77";
const MPICH: &str = "PMI_RANK=3 PMI_SIZE=6";
const SRUN: &str = "SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=7 SLURM_JOB_ID=9 SLURM_STEP_ID=0";
const ALL_LOCAL: &str =
    "LOCAL_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=5 MPI_LOCALNRANKS=6 SLURM_STEP_NUM_NODES=1";

/// Each part is a list of `NAME=VALUE`, and overrides the parts before it.
fn read(parts: &[&str], address: Option<&str>) -> Result<Option<Launch>> {
    let variables = |wanted: &str| {
        let pairs = parts.iter().flat_map(|part| part.split(' '));
        let mut pairs = pairs.filter_map(|pair| pair.split_once('='));
        Some(pairs.rfind(|(name, _)| *name == wanted)?.1.to_owned())
    };
    detect(&variables, address)
}

fn launch(parts: &[&str]) -> Launch {
    read(parts, None).unwrap().unwrap()
}

#[test]
fn the_innermost_launcher_gives_rank_and_size_and_local_ranks_meet_on_loopback() {
    for (nested, seat) in [
        (&[SRUN, OPEN_MPI, TORCHRUN][..], (1, 4)),
        (&[SRUN, OPEN_MPI], (2, 5)),
        (&[SRUN, MPICH], (3, 6)),
        (&[SRUN, MPICH, "MPI_LOCALNRANKS="], (4, 7)),
        (&[SRUN], (4, 7)),
    ] {
        let launch = launch(&[&[ALL_LOCAL], nested].concat());
        assert_eq!((launch.rank, launch.world_size), seat, "{nested:?}");
        let address: SocketAddr = launch.address.parse().unwrap();
        assert!(address.ip().is_loopback(), "{address}");
    }
}

#[test]
fn a_process_that_runs_once_is_no_launch() {
    for variables in [
        "",
        "RANK=3",
        "RANK=0 WORLD_SIZE=1",
        "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=9",
        "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=9 SLURM_STEP_ID=4294967290",
    ] {
        assert_eq!(read(&[variables], None).unwrap(), None, "{variables}");
    }
}

#[test]
fn ranks_on_several_hosts_meet_at_the_named_address_or_at_the_master() {
    let named = read(&[TORCHRUN, ALL_LOCAL], Some("node:7")).unwrap();
    assert_eq!(named.unwrap().address, "node:7");

    let address = launch(&[TORCHRUN]).address;
    let port: u16 = address.strip_prefix("head:").unwrap().parse().unwrap();
    assert!((20_000..29_400).contains(&port), "{port}");
    let elsewhere = launch(&[TORCHRUN, "RANK=3 MASTER_ADDR=::1"]);
    assert_eq!(elsewhere.address, format!("[::1]:{port}"));

    for spread in [[OPEN_MPI, ""], [SRUN, "SLURM_STEP_NUM_NODES=2"]] {
        let outcome = read(&spread, None);
        assert_fails(outcome, ErrorKind::Bootstrap, "set FABWIRE_BOOTSTRAP");
    }
}

#[test]
fn the_tasks_of_a_slurm_step_meet_on_its_first_node() {
    for (list, host) in [
        ("node1,node2", "node1"),
        ("gpu[03-05,09],login1", "gpu03"),
        ("login1,gpu[03-05]", "login1"),
        ("rack[2,4]-n[1-8].ib", "rack2-n1.ib"),
    ] {
        let nodes = format!("SLURM_JOB_NODELIST=other SLURM_STEP_NODELIST={list} MASTER_ADDR=");
        let launch = launch(&[SRUN, &nodes]);
        assert_eq!(launch.address.split_once(':').unwrap().0, host);
    }
    // The step around mpirun is that of its daemons, and says nothing of its ranks.
    let outcome = read(&[SRUN, OPEN_MPI, "SLURM_STEP_NODELIST=node1"], None);
    assert_fails(outcome, ErrorKind::Bootstrap, "set FABWIRE_BOOTSTRAP");
}

#[test]
fn two_jobs_on_one_host_differ_in_name_and_address() {
    for (launcher, difference) in [
        (TORCHRUN, "MASTER_PORT=29501"),
        (TORCHRUN, "TORCHELASTIC_RUN_ID=other"),
        (OPEN_MPI, "PMIX_NAMESPACE=78"),
        (SRUN, "SLURM_JOB_ID=10"),
        (SRUN, "SLURM_STEP_ID=1"),
    ] {
        let [one, other] = ["", difference].map(|it| launch(&[ALL_LOCAL, launcher, it]));
        assert_ne!(one.job, other.job);
        assert_ne!(one.address, other.address);
    }
}

#[test]
fn a_bad_variable_is_named() {
    for (variables, words) in [
        ("RANK=one WORLD_SIZE=2", "RANK must be a whole number"),
        ("RANK=2 WORLD_SIZE=2", "RANK is 2, but there is no rank 2"),
        ("PMI_RANK=0", "PMI_SIZE is not"),
    ] {
        assert_fails(read(&[variables], None), ErrorKind::Bootstrap, words);
    }
}

#[test]
fn the_quotes_and_line_ends_of_a_file_of_variables_are_ignored() {
    let saved = "RANK=\"1\"\r MASTER_ADDR='head'\r";
    assert_eq!(launch(&[TORCHRUN, saved]), launch(&[TORCHRUN]));
}
