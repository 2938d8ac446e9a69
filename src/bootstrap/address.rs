//! Turns a meeting point's `HOST:PORT` into socket addresses.

use std::fs;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs};

use super::client::Fault;
use super::refusal;

/// The two parts of `HOST:PORT`, without the brackets of an IPv6 address.
fn split(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    Some((host.trim_matches(['[', ']']), port.parse().ok()?))
}

/// Whether `address` has a host's own name, rather than an IP address or a name of loopback.
pub fn names_a_host(address: &str) -> bool {
    let host = split(address).unwrap_or_default().0.to_ascii_lowercase();
    let is_literal = host.contains(':') || host.parse::<IpAddr>().is_ok();
    !is_literal && !host.contains("localhost") && host != "ip6-loopback"
}

/// Every address that `HOST:PORT` stands for, IPv4 first. Never empty.
///
/// A link-local address without a zone stands for that address on each of this host's links, so
/// that one meeting point serves hosts whose interfaces have different names.
pub fn resolve(address: &str) -> Result<Vec<SocketAddr>, Fault> {
    let unusable = |why: &str| {
        Fault::Final(refusal(format!(
            "{address:?} is not a usable HOST:PORT for the bootstrap server: {why}"
        )))
    };
    let (host, port) = split(address).ok_or_else(|| unusable("it has no port"))?;
    let found = if host.contains(':') {
        vec![parse_ipv6(host, port).map_err(|why| unusable(&why))?.into()]
    } else {
        let found = (host, port).to_socket_addrs();
        found.map_err(Fault::Unresolved)?.collect()
    };
    let mut addresses: Vec<_> = found.into_iter().flat_map(on_each_link).collect();
    if addresses.is_empty() {
        return Err(unusable("no interface here has a link-local address"));
    }
    addresses.sort_by_key(SocketAddr::is_ipv6);
    addresses.dedup();
    Ok(addresses)
}

/// Reads `ADDRESS` or `ADDRESS%ZONE`, where the zone is an interface's name or index.
fn parse_ipv6(host: &str, port: u16) -> Result<SocketAddrV6, String> {
    let (ip, zone) = host.split_once('%').unwrap_or((host, "0"));
    let ip: Ipv6Addr = (ip.parse()).map_err(|_| format!("{ip:?} is not an IPv6 address"))?;
    let named = || Some(links().into_iter().find(|(_, name)| name == zone)?.0);
    let index = (zone.parse().ok().or_else(named))
        .ok_or_else(|| format!("this host has no interface {zone:?} with a link-local address"))?;
    Ok(SocketAddrV6::new(ip, port, 0, index))
}

fn on_each_link(address: SocketAddr) -> Vec<SocketAddr> {
    match address {
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 => {
            let on_link = |(index, _)| SocketAddrV6::new(*v6.ip(), v6.port(), 0, index).into();
            links().into_iter().map(on_link).collect()
        }
        _ => vec![address],
    }
}

/// The index and the name of each interface that has a link-local IPv6 address.
fn links() -> Vec<(u32, String)> {
    const LINK_SCOPE: &str = "20";
    let table = fs::read_to_string("/proc/net/if_inet6").unwrap_or_default();
    let parse = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [_address, index, _prefix, LINK_SCOPE, _flags, name] => {
            Some((u32::from_str_radix(index, 16).ok()?, name.to_owned()))
        }
        _ => None,
    };
    table.lines().filter_map(parse).collect()
}
