//! Registrations: shared when equal, counted, checked and reused.

use super::cluster::{Cluster, Options};
use super::requests::{host, payload};
use super::{LIMIT, assert_error, on_every_provider};
use crate::error::ErrorKind;
use crate::fabric::simulated::{Fault, Memory, Profile, Weather};
use crate::fabric::{Access, MemoryKind};
use crate::protocol::Range;

/// Registers some bytes of host memory with host 1, for receiving.
fn register_part(cluster: &mut Cluster, memory: &Memory, part: std::ops::Range<usize>) -> Range {
    (cluster.register_part(1, (memory, part), MemoryKind::Host, Access::SendAndReceive)).unwrap()
}

fn live_on_each_rail(cluster: &Cluster) -> Vec<usize> {
    Vec::from_iter(cluster.network.usage(0).iter().map(|u| u.registrations))
}

#[test]
fn equal_registrations_share_one_until_their_last_user_goes() {
    for on_device in [false, true] {
        let (mut cluster, _) = Cluster::pair(Profile::efa(), Options::limit(0).rails(2));
        let memory = Memory::new(&cluster.network, 100, on_device);
        let base = live_on_each_rail(&cluster)[0];
        let accesses = [Access::SendAndReceive, Access::SendAndReceive, Access::Send];
        let ids = accesses.map(|access| cluster.register(0, &memory, access).unwrap());
        for (id, live) in ids.into_iter().zip([2, 2, 1]) {
            assert_eq!(live_on_each_rail(&cluster), [base + live; 2]);
            assert_eq!(cluster.core(0).stats().registrations, live as u64);
            cluster.deregister(0, id);
        }
        assert_eq!(live_on_each_rail(&cluster), [base; 2]);
    }
}

/// The simulated fabric never reuses a key, so a stale registration would be a panic.
#[test]
fn each_transfer_uses_a_live_registration_that_covers_it() {
    on_every_provider(&[0], |cluster, channel, _| {
        let memory = Memory::new(&cluster.network, 400, false);
        // The second time, each address is registered anew.
        for round in 0..2 {
            let parts = [0..100, 100..200, 50..150, 0..100, 0..400, 0..10];
            let ranges = parts
                .clone()
                .map(|part| register_part(cluster, &memory, part));
            for (index, (part, range)) in parts.into_iter().zip(ranges).enumerate() {
                let buffers = [Ok((range, 0))].into_iter();
                cluster.core(1).recv(channel.receiver, buffers).unwrap();
                cluster.send(channel, 10 * round + index, host(range.len));
                cluster.settle();
                assert_eq!(memory.read(part), payload(10 * round + index, range.len));
                cluster.deregister(1, range.region);
            }
        }
    });
}

#[test]
fn deregistering_one_user_of_a_shared_registration_spares_the_other() {
    on_every_provider(&[0], |cluster, channel, _| {
        let memory = Memory::new(&cluster.network, 100, false);
        let [leaving, staying] = [(); 2].map(|()| register_part(cluster, &memory, 0..100));
        let buffers = [Ok((staying, 0))].into_iter();
        cluster.core(1).recv(channel.receiver, buffers).unwrap();
        cluster.deregister(1, leaving.region);
        cluster.send(channel, 0, host(100));
        cluster.settle();
        assert_eq!(memory.read(0..100), payload(0, 100));
        cluster.deregister(1, staying.region);
    });
}

#[test]
fn a_buffer_outside_its_registration_is_refused() {
    let (mut cluster, channel) = Cluster::pair(Profile::efa(), Options::limit(LIMIT));
    let memory = Memory::new(&cluster.network, 100, false);
    let [live, stale] = [(); 2].map(|()| register_part(&mut cluster, &memory, 10..90));
    cluster.deregister(1, stale.region);
    let read_only = cluster.register(1, &memory, Access::Send).unwrap();
    let (before, after) = (live.address - 1, live.address + 1);
    for (range, cause) in [
        (stale, "no registration"),
        (
            Range {
                address: before,
                ..live
            },
            "outside",
        ),
        (
            Range {
                address: after,
                ..live
            },
            "outside",
        ),
        (
            Range {
                len: usize::MAX,
                ..live
            },
            "outside",
        ),
        (
            Range {
                region: read_only,
                ..live
            },
            "sending only",
        ),
    ] {
        let refusal = cluster
            .core(1)
            .recv(channel.receiver, [Ok((range, 0))].into_iter());
        assert_error(refusal.err(), ErrorKind::InvalidInput, &[cause]);
    }
    for id in [live.region, read_only] {
        cluster.deregister(1, id);
    }
    cluster.exchange(channel, host(8), host(8));
}

#[test]
fn a_refused_registration_leaves_nothing_behind() {
    let (mut cluster, _) = Cluster::pair(Profile::efa(), Options::limit(0).rails(2));
    let (before, memory) = (
        live_on_each_rail(&cluster),
        Memory::new(&cluster.network, 8, false),
    );
    cluster.network.arm(0, Fault::FailedRegistration);
    assert_error(
        cluster.register(0, &memory, Access::Send).err(),
        ErrorKind::System,
        &["registration"],
    );
    assert_eq!(live_on_each_rail(&cluster), before);
    assert_eq!(cluster.core(0).stats().registrations, 0);
}

#[test]
fn a_hundred_thousand_registrations_reuse_one_id() {
    let mut cluster = Cluster::new(1, Profile::efa(), Weather::CALM);
    cluster.open(Options::limit(0));
    let (memory, before) = (
        Memory::new(&cluster.network, 8, false),
        live_on_each_rail(&cluster),
    );
    for _ in 0..100_000 {
        let id = cluster.register(0, &memory, Access::Send).unwrap();
        assert_eq!(id.index(), 0);
        cluster.core(0).retire(id);
    }
    assert_eq!(live_on_each_rail(&cluster), before);
}
