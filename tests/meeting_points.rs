//! How ranks on two hosts find their meeting point: by a late name, over IPv6, and under the
//! manual's launcher lines. The hosts are network namespaces, named node1 and node2.
//!
//! Needs root, iproute2 and Open MPI. `srun` is imitated by its variables: no Slurm runs here.
//! `scripts/dev test-launchers` runs it.

#[path = "support/netns.rs"]
mod netns;
#[path = "support/ranks.rs"]
mod ranks;

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use netns::{INTERFACE, Network};
use ranks::{FABWIRE, Process, QUICK, json, output_of_rank_zero, run};
use tempfile::TempDir;

const BENCH: &str = "fabwire bench";
const BOTH_BY_IPV4: &str = "192.0.2.1 node1\n192.0.2.2 node2\n";

/// Two hosts that each have their own name and /etc/hosts, and ask no name server.
struct Hosts {
    /// Holds their files, and the programs that come first on their `PATH`.
    folder: TempDir,
    network: Network,
}

impl Hosts {
    fn new(names: &str) -> Self {
        let (folder, network) = (tempfile::tempdir().unwrap(), Network::new(2));
        let hosts = Self { folder, network };
        let folder = hosts.folder.path().display();
        hosts.write("nsswitch.conf", "hosts: files\npasswd: files\n");
        for (host, name) in ["node1", "node2"].into_iter().enumerate() {
            hosts.set_names(name, names);
            let enter = hosts.network.command(host, "unshare");
            let enter = Vec::from_iter(enter.get_args().map(|word| word.to_str().unwrap()));
            let set_up = format!(
                "hostname {name} && mount --bind {folder}/hosts.{name} /etc/hosts && \
                 mount --bind {folder}/nsswitch.conf /etc/nsswitch.conf"
            );
            let enter = enter.join(" ");
            let script = format!("exec ip {enter} --uts --mount sh -c \"{set_up} && $*\"");
            hosts.write_script(name, &script);
        }
        // Like ssh, it passes no variable on.
        hosts.write_script("ssh-stand-in", r#"exec env -i PATH="$PATH" "$@""#);
        hosts.write_script(
            "srun",
            r#"while [ "${1#-}" != "$1" ]; do shift 2; done
            export SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0
            export SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST='node[1-2]'
            SLURM_PROCID=1 node2 "$@" &
            SLURM_PROCID=0 node1 "$@" && wait $!"#,
        );
        hosts.write_script(
            "fabwire",
            &format!(
                r#"case "$*" in
                *--json*) ;;
                bench*) set -- "$@" --pattern pingpong --sizes 8 {QUICK} ;;
                tune*) set -- "$@" --eager-max-size 256 --rounds 6 --iterations 2 --json ;;
                esac
                exec '{FABWIRE}' "$@""#
            ),
        );
        hosts
    }

    /// In place, so that a running process sees the change through its mount.
    fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), text).unwrap();
    }

    fn write_script(&self, name: &str, script: &str) {
        self.write(name, &format!("#!/bin/sh\n{script}\n"));
        let executable = fs::Permissions::from_mode(0o755);
        fs::set_permissions(self.folder.path().join(name), executable).unwrap();
    }

    fn set_names(&self, host: &str, names: &str) {
        let text = format!("127.0.0.1 localhost\n{names}");
        self.write(&format!("hosts.{host}"), &text);
    }

    /// Gives node1 the address `{prefix}1`, and node2 `{prefix}2`.
    fn add_ipv6(&self, prefix: &str) {
        for host in 0..2 {
            let words = format!("address add {prefix}{}/64 dev {INTERFACE} nodad", host + 1);
            run(self.network.command(host, "ip").args(words.split(' '))).output();
        }
    }

    /// A shell on `host` that runs `line`.
    fn shell(&self, host: &str, line: &str) -> Command {
        let folder = self.folder.path();
        let path = format!("{}:{}", folder.display(), env::var("PATH").unwrap());
        let mut command = Command::new("/bin/sh");
        command.arg(folder.join(host)).arg(line).env("PATH", path);
        command.env_remove("FABWIRE_DEVICES").envs([
            ("OMPI_MCA_plm_rsh_agent", "ssh-stand-in"),
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ]);
        command
    }

    /// Starts a rank of a torchrun job that has one rank on each host.
    fn start_rank(&self, rank: usize, master: &str, line: &str) -> Process {
        let mut shell = self.shell(&format!("node{}", rank + 1), line);
        Process::start(shell.env("RANK", rank.to_string()).envs([
            ("WORLD_SIZE", "2"),
            ("LOCAL_WORLD_SIZE", "1"),
            ("MASTER_ADDR", master),
            ("FABWIRE_BOOTSTRAP_TOKEN", "test"),
        ]))
    }

    fn meet_at(&self, master: &str) {
        let ranks = [0, 1].map(|rank| self.start_rank(rank, master, BENCH));
        assert_is_report(&output_of_rank_zero(ranks));
    }

    /// Runs `--listen` on node1, and what it prints on node2.
    fn listen_and_paste(&self, address: &str) {
        let first =
            Process::start(&mut self.shell("node1", &format!("{BENCH} --listen {address}")));
        let second = Process::start(&mut self.shell("node2", &first.stderr.find(BENCH)));
        assert_is_report(&output_of_rank_zero([first, second]));
    }
}

#[track_caller]
fn assert_is_report(output: &str) {
    let format = &json(output)["format"];
    assert!(format == "fabwire-bench" || format == "fabwire-tune");
}

#[test]
fn both_ranks_wait_for_a_name_that_does_not_resolve_yet() {
    let hosts = Hosts::new("");
    let ranks = [0, 1].map(|rank| hosts.start_rank(rank, "node1", BENCH));
    // These start later and give up, so by then the patient ranks have failed to resolve it too.
    let hasty = format!("{BENCH} --join-timeout 1");
    for rank in [0, 1].map(|rank| hosts.start_rank(rank, "node1", &hasty)) {
        rank.end().assert_failed("the name does not resolve");
    }
    hosts.set_names("node1", BOTH_BY_IPV4);
    hosts.set_names("node2", BOTH_BY_IPV4);
    assert_is_report(&output_of_rank_zero(ranks));
}

#[test]
fn ranks_meet_over_ipv6() {
    let hosts = Hosts::new("2001:db8::1 node1\n");
    hosts.add_ipv6("2001:db8::");
    hosts.meet_at("2001:db8::1");
    hosts.listen_and_paste("");
    // The server's host knows its name in both families, or as Debian's loopback alias.
    for own_names in ["192.0.2.1 node1\n2001:db8::1 node1\n", "127.0.1.1 node1\n"] {
        hosts.set_names("node1", own_names);
        hosts.meet_at("node1");
    }
}

#[test]
fn ranks_meet_at_a_link_local_address_with_or_without_its_zone() {
    let hosts = Hosts::new("");
    hosts.add_ipv6("fe80::");
    hosts.meet_at(&format!("fe80::1%{INTERFACE}"));
    hosts.meet_at("fe80::1");
    hosts.listen_and_paste(&format!("fe80::1%{INTERFACE}"));
}

/// Each line of the manual that starts ranks on several hosts.
fn lines_of_the_manual() -> Vec<String> {
    let pages = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs")).unwrap();
    let pages = pages.filter_map(|page| fs::read_to_string(page.unwrap().path()).ok());
    let pages: String = pages.collect();
    let lines = pages.lines().filter(|line| {
        let has = |words: [&str; 2]| words.iter().any(|word| line.contains(word));
        has(["mpirun -H", "srun -N 2"]) && has([BENCH, "fabwire tune"])
    });
    let profile = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/docs/profiles/small-and-late.json"
    );
    let mut lines = Vec::from_iter(lines.map(|line| line.replace("stats/JOB-ID", profile)));
    lines.sort();
    lines.dedup();
    lines
}

#[test]
fn the_manuals_lines_work_as_typed_on_either_host() {
    let (hosts, lines) = (Hosts::new(BOTH_BY_IPV4), lines_of_the_manual());
    for launcher in ["mpirun", "srun"] {
        assert!(lines.iter().any(|line| line.contains(launcher)));
    }
    // Open MPI puts rank 0 on its own host, whatever the order of `-H`.
    for host in ["node1", "node2"] {
        for line in &lines {
            assert_is_report(&run(&mut hosts.shell(host, line)).output());
        }
    }
}

#[test]
fn no_launcher_does_without_a_token() {
    let hosts = Hosts::new(BOTH_BY_IPV4);
    for line in [
        "srun -N 2 -n 2 fabwire tune",
        "mpirun -H node1,node2 fabwire bench --bootstrap node1:29300",
    ] {
        run(&mut hosts.shell("node1", line)).assert_failed("needs a token");
    }
}
