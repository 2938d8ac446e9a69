//! The command line with which another rank joins this one.

use std::env;
use std::ffi::OsString;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::Context;
use fabwire::bootstrap::Server;
use fabwire::internal::variable;

/// Settings that must agree on both hosts. Device names, for one, need not.
const SHARED_VARIABLES: [&str; 6] = [
    "FABWIRE_PROVIDER",
    "FI_PROVIDER",
    "FABWIRE_RAILS",
    "FABWIRE_EAGER_MAX_SIZE",
    "OFI_NCCL_EAGER_MAX_SIZE",
    "FABWIRE_FORCE_WRITE_DONE",
];

/// Adds port 0, which stands for any free one, to a host that has no port.
pub fn with_port(address: &str) -> String {
    let host = address.trim_matches(['[', ']']);
    match without_zone(host).parse::<Ipv6Addr>() {
        Ok(_) if !address.contains("]:") => format!("[{host}]:0"),
        _ if address.contains(':') => address.to_owned(),
        _ => format!("{address}:0"),
    }
}

/// Drops the `%eth0` of a link-local address.
fn without_zone(host: &str) -> &str {
    host.split_once('%').map_or(host, |(address, _)| address)
}

/// Where this process reaches its own server. One on `[::]` takes IPv4 too, and `::1` is missing
/// where IPv6 is turned off.
pub fn own_address(server: &Server) -> SocketAddr {
    let address = server.address();
    match address.ip().is_unspecified() {
        true => (Ipv4Addr::LOCALHOST, address.port()).into(),
        false => address,
    }
}

/// The arguments in `command_line`, changed to join the server at `address` as `rank`.
pub fn arguments(
    command_line: impl Iterator<Item = OsString>,
    address: &str,
    rank: usize,
    ranks: usize,
) -> Vec<OsString> {
    let mut kept = Vec::new();
    let mut given = command_line.skip(1).peekable();
    while let Some(argument) = given.next() {
        let text = argument.to_string_lossy();
        match text.split_once('=').map_or(&*text, |(flag, _)| flag) {
            "--listen" | "--ranks" if text.contains('=') => {}
            "--listen" | "--ranks" => {
                given.next_if(|value| !value.as_encoded_bytes().starts_with(b"-"));
            }
            _ => kept.push(argument),
        }
    }
    let (rank, ranks) = (rank.to_string(), ranks.to_string());
    let added = ["--bootstrap", address, "--rank", &rank, "--ranks", &ranks];
    kept.extend(added.map(OsString::from));
    kept
}

/// Prints the command for each other rank, on standard error to keep the results apart.
pub fn print(requested: &str, server: &Server, token: &str, ranks: usize) -> anyhow::Result<()> {
    let host = match requested.parse::<SocketAddr>() {
        Ok(address) if address.ip().is_unspecified() => {
            super::host_name().context("cannot read this host's name; give --listen an address")?
        }
        // The other host has its own name for the link, and tries each that it has.
        _ if requested.contains('%') => format!("[{}]", server.address().ip()),
        _ => requested.rsplit_once(':').unwrap_or_default().0.to_owned(),
    };
    let address = format!("{}:{}", host, server.address().port());
    let shared = SHARED_VARIABLES.map(|name| Some((name, variable(name)?.into_string().ok()?)));
    let settings: String = (shared.into_iter().flatten())
        .chain([("FABWIRE_BOOTSTRAP_TOKEN", token.to_owned())])
        .map(|(name, value)| format!("{name}={} ", quote(&value)))
        .collect();

    let others = match ranks {
        1 => return Ok(()),
        2 => "this on the other host",
        _ => "one of these on each other host",
    };
    eprintln!("Waiting at {address}. Run {others}:\n");
    for rank in 1..ranks {
        let arguments = arguments(env::args_os(), &address, rank, ranks);
        let words = arguments.iter().map(|word| quote(&word.to_string_lossy()));
        eprintln!(
            "  {settings}fabwire {}",
            words.collect::<Vec<_>>().join(" ")
        );
    }
    eprintln!();
    Ok(())
}

/// Makes `word` safe to paste into a shell.
fn quote(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.,:/=+@".contains(c);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_other_rank_gets_our_arguments_without_those_that_made_us_rank_zero() {
        for ours in [
            "fabwire bench --listen --sizes 8 --ranks 3",
            "fabwire bench --ranks=3 --sizes 8 --listen node:7",
            "fabwire bench --listen=node --sizes 8",
        ] {
            let theirs = arguments(ours.split(' ').map(OsString::from), "node:7", 2, 3);
            let expected = "bench --sizes 8 --bootstrap node:7 --rank 2 --ranks 3";
            assert_eq!(theirs.join(" ".as_ref()), expected, "{ours}");
        }
    }

    #[test]
    fn a_host_without_a_port_gets_any_free_one() {
        for (given, full) in [
            ("node", "node:0"),
            ("node:7", "node:7"),
            ("127.0.0.1", "127.0.0.1:0"),
            ("::1", "[::1]:0"),
            ("[::1]", "[::1]:0"),
            ("[::1]:7", "[::1]:7"),
            ("fe80::1%eth0", "[fe80::1%eth0]:0"),
            ("[fe80::1%eth0]:7", "[fe80::1%eth0]:7"),
        ] {
            assert_eq!(with_port(given), full);
        }
    }

    #[test]
    fn words_that_a_shell_would_split_are_quoted() {
        assert_eq!(quote("0,8k"), "0,8k");
        assert_eq!(quote("tcp;ofi_rxm"), "'tcp;ofi_rxm'");
        assert_eq!(quote("it's"), r"'it'\''s'");
        assert_eq!(quote(""), "''");
    }
}
