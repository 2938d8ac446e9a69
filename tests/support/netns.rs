//! Several hosts on one machine: network namespaces, each joined by veth to one bridge.
//!
//! The bridge has a namespace of its own, so the machine's real network is never changed and
//! cannot be reached. Needs root, iproute2 and, for a firewall, nftables.

#![allow(dead_code, reason = "each test target uses a part of this")]

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::process::{self, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// The name of every host's one network interface, beside `lo`.
pub const INTERFACE: &str = "eth0";

/// A firewall's rule that lets resets through.
pub const PASS_RESETS: &str = "tcp flags & rst == rst accept";

/// A firewall's rule that answers every segment with a reset, as a closed port does.
pub const RESET: &str = "meta l4proto tcp reject with tcp reset";

/// Hosts on one subnet. Dropping it deletes the namespaces.
pub struct Network {
    hosts: Vec<Namespace>,
    switch: Namespace,
}

impl Network {
    /// Makes `count` hosts and returns when all their links are up.
    pub fn new(count: usize) -> Self {
        let switch = Namespace::new();
        switch.ip("link add bridge0 up type bridge");
        let hosts = (0..count).map(|_| Namespace::new()).collect();
        let network = Self { hosts, switch };
        for (index, host) in network.hosts.iter().enumerate() {
            let (name, address) = (&host.name, network.address(index));
            network.switch.ip(&format!(
                "link add port{index} master bridge0 type veth peer name {INTERFACE} netns {name}"
            ));
            host.ip(&format!("address add {address}/24 dev {INTERFACE}"));
            host.ip(&format!("link set {INTERFACE} up"));
            host.ip("link set lo up");
            network.plug_in(index);
        }
        (0..count).for_each(|host| network.await_carrier(host, INTERFACE));
        network
    }

    /// A host's address, from the range that RFC 5737 keeps out of real networks.
    pub fn address(&self, host: usize) -> Ipv4Addr {
        assert!(host < self.hosts.len(), "there is no host {host}");
        Ipv4Addr::new(192, 0, 2, u8::try_from(host + 1).expect("one /24 subnet"))
    }

    /// A command that runs `program` on a host. The child's id is that of `program` itself.
    pub fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ip");
        command
            .args(["netns", "exec", &self.hosts[host].name])
            .arg(program);
        command
    }

    /// Runs `ip` on a host.
    pub fn ip(&self, host: usize, arguments: &str) {
        self.hosts[host].ip(arguments);
    }

    /// Pulls a host's cable: packets vanish in both directions, and no connection is reset.
    pub fn unplug(&self, host: usize) {
        self.switch.ip(&format!("link set port{host} down"));
    }

    /// Puts a host's cable back.
    pub fn plug_in(&self, host: usize) {
        self.switch.ip(&format!("link set port{host} up"));
    }

    /// The kernel reports a carrier up to a second late, and libfabric skips a link without one.
    pub fn await_carrier(&self, host: usize, interface: &str) {
        let deadline = Instant::now() + Duration::from_secs(30);
        let query = format!("link show dev {interface}");
        while !self.hosts[host].ip(&query).contains("state UP") {
            assert!(Instant::now() < deadline, "host {host} has no carrier");
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// Joins hosts 0 and 1 by a second cable, with a subnet of its own and no switch.
    pub fn add_cable(&self, interface: &str, subnet: &str) {
        let other = &self.hosts[1].name;
        let pair = format!("link add {interface} type veth peer name {interface} netns {other}");
        self.ip(0, &pair);
        for host in 0..2 {
            let address = format!("{subnet}{}/24", host + 1);
            self.ip(host, &format!("address add {address} dev {interface}"));
            self.ip(host, &format!("link set {interface} up"));
        }
        (0..2).for_each(|host| self.await_carrier(host, interface));
    }

    /// Replaces the nftables rules for the packets that arrive at a host. With none, all pass.
    pub fn set_firewall(&self, host: usize, rules: &[&str]) {
        let rules = String::from_iter(rules.iter().map(|rule| format!("{rule}; ")));
        let chain = format!("chain arriving {{ type filter hook input priority 0; {rules}}}");
        let ruleset = format!("flush ruleset; table inet firewall {{ {chain}; }}");
        run(self.command(host, "nft").arg(ruleset));
    }

    /// Limits what a host sends to a rate such as `32mbit`.
    pub fn limit_rate(&self, host: usize, rate: &str) {
        self.limit_rate_on(host, INTERFACE, rate);
    }

    /// The same for one of its interfaces.
    pub fn limit_rate_on(&self, host: usize, interface: &str, rate: &str) {
        let queue =
            format!("qdisc add dev {interface} root tbf rate {rate} burst 64kb latency 50ms");
        run(self.command(host, "tc").args(queue.split(' ')));
    }

    /// Resets every TCP connection of a host, and counts them. What their sockets hold is lost.
    pub fn reset_connections(&self, host: usize) -> usize {
        let arguments = ["--kill", "--tcp", "--no-header", "state", "connected"];
        let reset = run(self.command(host, "ss").args(arguments));
        reset.lines().count()
    }

    /// How many TCP connections a host has tried to open.
    pub fn connection_attempts(&self, host: usize) -> usize {
        let counters = run(self.command(host, "nstat").args(["-asz", "TcpActiveOpens"]));
        let mut words = counters.split_whitespace();
        words.find_map(|word| word.parse().ok()).unwrap()
    }
}

struct Namespace {
    name: String,
}

impl Namespace {
    fn new() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let name = format!("fabwire-{}-{number}", process::id());
        ip(&format!("netns add {name}"));
        Self { name }
    }

    fn ip(&self, arguments: &str) -> String {
        ip(&format!("-netns {} {arguments}", self.name))
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // A panic here would hide the failure that is being unwound; `ip` prints its own error.
        let _ = Command::new("ip")
            .args(["netns", "delete", &self.name])
            .status();
    }
}

fn ip(arguments: &str) -> String {
    run(Command::new("ip").args(arguments.split(' ')))
}

fn run(command: &mut Command) -> String {
    let output = command.output().expect("`ip`, from iproute2, is installed");
    assert!(
        output.status.success(),
        "{command:?} failed; this test needs root, see `scripts/dev test-netns`: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}
