//! Two hosts that `eth0` joins, and that have other interfaces and addresses too. The engines get
//! no setting but the variables that each test names.

use fabwire::{Config, Device, Engine};

use crate::netns::Network;
use crate::processes::{Line, PATIENCE, Peer, roles};
use crate::ranks::{FABWIRE, run};
use crate::traffic::{LARGE, check_all, finish_all, post_all, start_all};

/// Runs `ip` with each of `commands` on both hosts, with `#` standing for the host's number.
fn hosts(commands: &[&str]) -> Network {
    let network = Network::new(2);
    for host in 0..2 {
        for command in commands {
            network.ip(host, &command.replace('#', &(host + 1).to_string()));
        }
    }
    network
}

/// Gives each host an interface `a0` that is listed before `eth0` and leads nowhere.
fn hosts_with_a_decoy() -> Network {
    let network = hosts(&[
        "link add a0 type veth peer name unused",
        "address add 198.51.100.#/24 dev a0",
        "link set unused up",
        "link set a0 up",
    ]);
    (0..2).for_each(|host| network.await_carrier(host, "a0"));
    network
}

/// Starts a rank on each host and passes their handles on. Returns what each then reports.
fn meet(network: &Network, variables: &[(&str, &str)]) -> [String; 2] {
    let ranks = [0, 1].map(|host| {
        Peer::spawn_with(|binary| {
            let mut command = network.command(host, binary);
            command.envs(variables.iter().copied());
            command
        })
    });
    for (from, to) in [(0, 1), (1, 0)] {
        ranks[to].say(ranks[from].hear::<String>());
    }
    let reports = ranks.each_ref().map(|rank| rank.hear());
    ranks.iter().for_each(|rank| rank.say("done"));
    reports
}

/// Exchanges messages with the other rank and reports its devices, or reports why it cannot.
fn rank(line: Line) {
    const SIZES: [usize; 3] = [0, 100, LARGE];
    let config = Config::from_env().unwrap();
    let engine = Engine::open(&config).unwrap();
    let listener = engine.listen().unwrap();
    line.say(listener.handle());
    let connecting = engine.connect(&line.hear());
    match connecting.and_then(|mut it| it.wait(PATIENCE)) {
        Ok(sender) => {
            let receiver = listener.wait(PATIENCE).unwrap();
            let receives = post_all(&engine, &receiver, &SIZES);
            finish_all(start_all(&engine, &sender, &SIZES));
            check_all(receives, &SIZES);
            let devices = Device::discover(&config).unwrap();
            line.say(Vec::from_iter(devices.iter().map(Device::name)).join(" "));
        }
        Err(error) => line.say(error),
    }
    line.hear::<String>();
}

#[test]
fn an_overlay_is_not_offered_beside_a_nic() {
    let main = || {
        let network = hosts(&[
            "link add name a0 up type vxlan id 1 dstport 4789 dev eth0",
            "address add 198.51.100.#/24 dev a0",
        ]);
        assert_eq!(meet(&network, &[]), ["eth0"; 2]);
    };
    roles(main, rank);
}

#[test]
fn a_launch_scripts_variables_choose_the_interface() {
    let main = || {
        let network = hosts_with_a_decoy();
        for variables in [
            &[("NCCL_SOCKET_IFNAME", "eth")][..],
            &[("NCCL_SOCKET_IFNAME", "^a,docker")],
            &[("OFI_NCCL_EXCLUDE_TCP_IF", "lo,a0")],
            &[("NCCL_SOCKET_IFNAME", "a0"), ("FABWIRE_DEVICES", "eth0")],
        ] {
            assert_eq!(meet(&network, variables), ["eth0"; 2], "{variables:?}");
        }
    };
    roles(main, rank);
}

#[test]
fn a_wanted_interface_without_a_link_or_an_address_is_named_with_the_reason() {
    let network = Network::new(1);
    for command in [
        "link add ib0 type veth peer name unplugged",
        "address add 198.51.100.1/24 dev ib0",
        "link set ib0 up",
        "link add name ib1 link eth0 type macvlan",
        "link set ib1 addrgenmode none",
        "link set ib1 up",
    ] {
        network.ip(0, command);
    }
    network.await_carrier(0, "ib1");
    let (down, unnumbered) = ("ib0 (its link is down)", "ib1 (it has no IP address)");
    for (name, value, reason) in [
        ("NCCL_SOCKET_IFNAME", "ib", down),
        ("FABWIRE_DEVICES", "=ib1", unnumbered),
        ("FI_TCP_IFACE", "ib1", unnumbered),
    ] {
        let said = run(network.command(0, FABWIRE).arg("info").env(name, value)).stderr;
        assert!(said.contains(reason), "{name}={value}: {said}");
    }
}

#[test]
fn an_address_alias_can_be_named() {
    let main = || {
        let network = hosts(&[
            "address flush dev eth0",
            "address add 198.51.100.#/32 dev eth0",
            "address add 192.0.2.#/24 dev eth0 label eth0:1",
        ]);
        for variable in [
            ("FABWIRE_DEVICES", "=eth0:1"),
            ("NCCL_SOCKET_IFNAME", "eth0:1"),
        ] {
            assert_eq!(meet(&network, &[variable]), ["eth0:1"; 2], "{variable:?}");
        }
    };
    roles(main, rank);
}

#[test]
fn a_dual_stack_host_meets_an_ipv6_one_by_the_variable_that_the_error_names() {
    let main = || {
        let network = hosts(&["address add 2001:db8::#/64 dev eth0 nodad"]);
        network.ip(1, "-4 address flush dev eth0");
        for error in meet(&network, &[]) {
            assert!(error.contains("NCCL_SOCKET_FAMILY"), "{error}");
        }
        assert_eq!(
            meet(&network, &[("NCCL_SOCKET_FAMILY", "AF_INET6")]),
            ["eth0"; 2]
        );
    };
    roles(main, rank);
}

#[test]
fn link_local_addresses_work_where_the_interfaces_have_different_numbers() {
    let main = || {
        let network = hosts(&[
            "address flush dev eth0",
            "link add name ll0 link eth0 index 10# type macvlan",
            "link set ll0 addrgenmode none",
            "link set ll0 up",
            "address add fe80::#/64 dev ll0 nodad",
        ]);
        (0..2).for_each(|host| network.await_carrier(host, "ll0"));
        for provider in ["tcp", "tcp;ofi_rxm"] {
            assert_eq!(
                meet(&network, &[("FABWIRE_PROVIDER", provider)]),
                ["ll0"; 2]
            );
        }
    };
    roles(main, rank);
}
