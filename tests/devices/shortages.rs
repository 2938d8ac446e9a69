//! Hosts that run out of something. The error must name it, on the side where it happens.

use std::net::TcpListener;

use fabwire::{Config, Engine, Error, ErrorKind};

use crate::netns::Network;
use crate::processes::{Line, PATIENCE, Peer, roles};

const FEW_LOCAL_PORTS: &str = "echo 40000 40007 >/proc/sys/net/ipv4/ip_local_port_range";

/// Runs the peer role on a host of its own, after the shell command `setup`.
fn on_host(setup: &str) {
    let network = Network::new(1);
    Peer::spawn_with(|binary| {
        // `ip netns exec` has made a mount namespace.
        let mut command = network.command(0, "sh");
        command.args(["-c", &format!(r#"{setup} && exec "$0" "$@""#)]);
        command.arg(binary);
        command
    });
}

/// Opens engines until one fails.
fn exhaust(provider: &str) -> Error {
    let config = Config::new().provider(provider);
    let engines: Result<Vec<_>, _> = (0..1000).map(|_| Engine::open(&config)).collect();
    engines.map(drop).unwrap_err()
}

#[track_caller]
fn assert_names(error: Error, kind: ErrorKind, words: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{error}");
    }
}

#[test]
fn the_providers_port_range_is_named() {
    let setup = "export FI_TCP_PORT_LOW_RANGE=5000 FI_TCP_PORT_HIGH_RANGE=5001";
    let words = ["5000 to 5001", "FI_TCP_PORT_HIGH_RANGE"];
    let peer = |_: Line| assert_names(exhaust("tcp"), ErrorKind::Exhausted, &words);
    roles(|| on_host(setup), peer);
}

#[test]
fn the_kernels_port_range_is_named_when_opening_and_when_connecting() {
    let peer = |_: Line| {
        let [near, far] = [(); 2].map(|()| Engine::open(&Config::new()).unwrap());
        let listener = far.listen().unwrap();
        let _held = Vec::from_iter(std::iter::from_fn(|| TcpListener::bind("192.0.2.1:0").ok()));

        let words = ["40000 to 40007", "ip_local_port_range"];
        assert_names(exhaust("tcp"), ErrorKind::Exhausted, &words);
        let connecting = near.connect(&listener.handle());
        let error = connecting.and_then(|mut it| it.wait(PATIENCE)).unwrap_err();
        assert_names(error, ErrorKind::Exhausted, &words);
    };
    roles(|| on_host(FEW_LOCAL_PORTS), peer);
}

#[test]
fn a_small_dev_shm_is_named() {
    let words = ["/dev/shm has 8 MiB free", "--shm-size"];
    let peer = |_: Line| assert_names(exhaust("shm"), ErrorKind::NoDevice, &words);
    roles(|| on_host("mount -t tmpfs -o size=8m tmpfs /dev/shm"), peer);
}

#[test]
fn a_dev_shm_that_fills_up_is_named_before_it_raises_sigbus() {
    let peer = |_: Line| {
        let config = Config::new().provider("shm");
        let devices = fabwire::Device::discover(&config).unwrap();
        let shrink = ["-o", "remount,size=4k", "/dev/shm"];
        assert!(
            std::process::Command::new("mount")
                .args(shrink)
                .status()
                .unwrap()
                .success()
        );
        let error = Engine::open_on(&devices, &config).map(drop).unwrap_err();
        assert_names(error, ErrorKind::Exhausted, &["/dev/shm has 0 MiB free"]);
    };
    roles(|| on_host("mount -t tmpfs tmpfs /dev/shm"), peer);
}
