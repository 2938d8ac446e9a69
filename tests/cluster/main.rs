//! Jobs whose ranks each have a host of their own, made of a network namespace.
//!
//! Needs root and iproute2. `scripts/dev test-netns` runs it.

#[path = "../support/netns.rs"]
mod netns;
#[path = "../support/ranks.rs"]
mod ranks;

mod links;

use std::ffi::OsStr;
use std::process::Command;

use netns::Network;
use ranks::{FABWIRE, Process, QUICK, example, greetings, json, output_of_rank_zero, run, serve};

const TOKEN: (&str, &str) = ("FABWIRE_BOOTSTRAP_TOKEN", "cluster-test");

fn on(network: &Network, host: usize, program: impl AsRef<OsStr>, arguments: &str) -> Command {
    let mut command = network.command(host, program);
    command.args(arguments.split_whitespace());
    command.envs([TOKEN, ("FABWIRE_PROVIDER", "tcp")]);
    command.env_remove("FABWIRE_DEVICES");
    command
}

/// Starts `program` on each host, with the variables of a torchrun that has one rank a host.
fn start(
    network: &Network,
    ranks: usize,
    program: impl AsRef<OsStr>,
    arguments: &str,
) -> Vec<Process> {
    Vec::from_iter((0..ranks).map(|rank| {
        let mut command = on(network, rank, &program, arguments);
        Process::start(command.envs([
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", ranks.to_string()),
            ("LOCAL_WORLD_SIZE", "1".to_owned()),
            ("MASTER_ADDR", network.address(0).to_string()),
            ("MASTER_PORT", "29500".to_owned()),
        ]))
    }))
}

/// The same, to its successful end.
fn launch(network: &Network, ranks: usize, program: impl AsRef<OsStr>, arguments: &str) -> String {
    output_of_rank_zero(start(network, ranks, program, arguments))
}

/// A job with a list of members, `node0` and up, whose server has the host after theirs.
struct Listed {
    _server: Process,
    address: String,
    members: usize,
    network: Network,
}

impl Listed {
    fn new(members: usize) -> Self {
        let network = Network::new(members + 1);
        let names: String = (0..members).map(|host| format!(" node{host}")).collect();
        let host = network.address(members);
        let arguments = format!("bootstrap serve {names} --bootstrap {host}:0");
        let mut command = on(&network, members, FABWIRE, &arguments);
        let (_server, address) = serve(command.env("FABWIRE_PEER_TIMEOUT", "2s"));
        Self {
            _server,
            address,
            members,
            network,
        }
    }

    /// Starts `program` on each of `hosts`, with the member's name as its last argument.
    fn start(
        &self,
        hosts: impl IntoIterator<Item = usize>,
        program: impl AsRef<OsStr>,
        arguments: &str,
    ) -> Vec<Process> {
        let start = |host| {
            let mut command = on(&self.network, host, &program, arguments);
            command.env("FABWIRE_BOOTSTRAP", &self.address);
            Process::start(command.arg(format!("node{host}")))
        };
        hosts.into_iter().map(start).collect()
    }

    fn change(&self, words: &str) {
        let arguments = format!("bootstrap {words} --bootstrap {}", self.address);
        run(&mut on(&self.network, self.members, FABWIRE, &arguments)).output();
    }
}

#[test]
fn eight_ranks_find_each_other_through_the_master_address() {
    let network = Network::new(8);
    let bench = format!("bench --pattern allreduce,alltoall --sizes 0,8,1001,600k {QUICK}");
    let report = json(&launch(&network, 8, FABWIRE, &bench));
    assert_eq!(report["setup"]["ranks"], 8);
    assert_eq!(report["setup"]["same_host"], false);
    assert_eq!(report["setup"]["device"], netns::INTERFACE);
    assert_eq!(report["results"].as_array().unwrap().len(), 8);
    // 8 bytes fill one of 16 slices, which all make 14 hops, in each of 2 operations.
    let off = &report["results"][1]["measurements"][1];
    assert_eq!(off["rendezvous_messages"], 16 * 14 * 2);
    assert_eq!(off["empty_messages"], 15 * 14 * 2);

    assert_eq!(launch(&network, 8, example("ring"), ""), greetings(8));
}

#[test]
fn a_killed_rank_is_followed_by_a_rejoin_with_seven() {
    let job = Listed::new(8);
    let mut workers = job.start(0..8, example("elastic"), "");
    let step = |worker: &Process, id| worker.stdout.find(&format!("rendezvous {id}, step 2:"));
    assert!(step(&workers[0], 1).ends_with("8 ranks add up to 28"));

    workers.remove(3).kill();
    for survivor in &workers {
        survivor.stderr.find("node");
    }
    job.change("remove node3");
    assert!(step(&workers[0], 2).ends_with("7 ranks add up to 21"));

    job.change("add node3");
    workers.extend(job.start([3], example("elastic"), ""));
    assert!(step(&workers[0], 3).ends_with("8 ranks add up to 28"));

    job.change("clear");
    output_of_rank_zero(workers);

    // The same hosts, less the one that died, run the collectives too.
    job.change("set node0 node1 node2 node4 node5 node6 node7");
    let bench = format!("bench --pattern allreduce,alltoall --sizes 8,100k {QUICK} --member");
    let ranks = job.start([0, 1, 2, 4, 5, 6, 7], FABWIRE, &bench);
    assert_eq!(json(&output_of_rank_zero(ranks))["setup"]["ranks"], 7);
}

#[test]
fn the_server_reports_a_host_that_is_cut_off() {
    let job = Listed::new(2);
    let workers = job.start(0..2, example("elastic"), "");
    workers[0].stdout.find("step 1:");
    job.network.unplug(1);
    let complaint = workers[0].stderr.find("node0: ");
    assert!(complaint.contains("rank 1 (node1) at"), "{complaint}");
}

#[test]
fn a_server_on_every_address_is_reached_from_another_host() {
    let network = Network::new(2);
    let bench = format!("bench --pattern pingpong --sizes 8 {QUICK}");
    let first = Process::start(on(&network, 0, FABWIRE, &bench).arg("--listen"));
    let printed = first.stderr.find("fabwire bench");
    // The namespaces share this machine's name, so its address must stand in for it.
    let (_, port_and_rank) = printed.rsplit_once(':').unwrap();
    let bench = format!("{bench} --bootstrap {}:{port_and_rank}", network.address(0));
    let second = Process::start(&mut on(&network, 1, FABWIRE, &bench));
    let report = json(&output_of_rank_zero([first, second]));
    assert_eq!(report["setup"]["device"], netns::INTERFACE);
}

#[test]
fn tune_says_that_it_measured_loopback_only_where_a_nic_exists() {
    let network = Network::new(1);
    let tune = "tune --eager-max-size 256 --rounds 6 --iterations 2";
    let tune = || run(&mut on(&network, 0, FABWIRE, tune)).output();
    assert!(tune().contains("loopback, although a job would use eth0 (tcp)"));
    network.ip(0, &format!("link delete {}", netns::INTERFACE));
    assert!(!tune().contains("although"));
}
