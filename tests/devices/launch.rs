//! What `fabwire env` sets, and what a program that is started without it is told.

use fabwire::{Config, Device};

use crate::netns::Network;
use crate::processes::{Line, Peer, roles};
use crate::tree::Tree;

#[test]
fn a_job_gets_the_platforms_variables_below_the_users() {
    let (network, tree) = (Network::new(1), Tree::new());
    tree.write(
        "devices/virtual/dmi/id",
        &[("product_name", "p5en.48xlarge")],
    );
    let mut command = network.command(0, "sh");
    command.args(["-c", r#"mount --bind "$0" /sys && exec "$1" env"#]);
    command
        .arg(tree.path(""))
        .arg(env!("CARGO_BIN_EXE_fabwire"));
    command.envs([("NCCL_BUFFSIZE", "65536"), ("NCCL_NETDEVS_POLICY", "")]);
    let exports = String::from_utf8(command.output().unwrap().stdout).unwrap();
    for line in [
        "export NCCL_BUFFSIZE=65536\n",
        "export NCCL_P2P_NET_CHUNKSIZE=524288\n",
        "export NCCL_NETDEVS_POLICY=max:1\n",
    ] {
        assert!(exports.contains(line), "{line:?} is not in {exports}");
    }
}

#[test]
fn the_library_names_a_variable_that_libfabric_misreads() {
    let main = || {
        let network = Network::new(1);
        for (value, words) in [("", "empty, so unset it"), ("tcp\r", "white space")] {
            let peer = Peer::spawn_with(|binary| {
                let mut command = network.command(0, binary);
                command.env("FI_PROVIDER", value);
                command
            });
            let error: String = peer.hear();
            let named = format!("FI_PROVIDER={value:?}");
            assert!(error.contains(&named) && error.contains(words), "{error}");
        }
    };
    let peer = |line: Line| line.say(Device::discover(&Config::new()).unwrap_err());
    roles(main, peer);
}
