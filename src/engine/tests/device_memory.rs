//! Device memory. Any touch by the CPU would end the test process with a segmentation fault.

use super::cluster::{Cluster, Options};
use super::requests::{device, host, payload};
use super::{LARGE, LIMIT, assert_error};
use crate::engine::core::Range;
use crate::error::ErrorKind;
use crate::fabric::simulated::{Fault, Memory, Profile, Weather};
use crate::fabric::{Access, MemoryKind};
use crate::protocol::Status;

fn profiles() -> impl Iterator<Item = Profile> {
    let all = Profile::ALL.into_iter().map(|profile| profile());
    all.filter(|profile| profile.capabilities.cuda)
}

#[test]
fn an_eager_message_is_placed_by_a_loopback_write_whenever_it_arrives() {
    for profile in profiles() {
        let (mut cluster, channel) = Cluster::pair(profile, Options::limit(LARGE));
        for len in [1, LIMIT, LARGE] {
            let before = cluster.network.usage(1)[0].written_bytes;
            cluster.exchange(channel, host(len), device(len + 1));
            cluster.send(channel, 0, host(len));
            cluster.settle();
            let receive = cluster.recv(channel, device(len));
            cluster.expect(receive, 0, len);
            assert_eq!(cluster.network.usage(1)[0].written_bytes - before, 2 * len);
        }
        let usage = cluster.network.usage(1)[0];
        assert_eq!(usage.loopback_writes, usage.writes);
        assert_eq!(cluster.received(channel).rendezvous_messages, 0);
    }
}

#[test]
fn a_send_from_the_device_goes_by_rendezvous_unless_it_is_empty() {
    for (profile, limit) in profiles().flat_map(|p| [(p.clone(), 0), (p, LIMIT)]) {
        let (mut cluster, channel) = Cluster::pair(profile, Options::limit(limit));
        for len in [0, 1, LIMIT, LARGE] {
            cluster.exchange(channel, device(len), device(LARGE));
            cluster.exchange(channel, device(len), host(len));
        }
        let eager = if limit > 0 { 2 } else { 0 };
        let stats = cluster.sent(channel);
        assert_eq!((stats.eager_messages, stats.credit_stalls), (eager, 0));
        assert_eq!(cluster.network.usage(1)[0].loopback_writes, 0);
    }
}

#[test]
fn a_failed_placement_fails_the_receive_and_its_channel() {
    let (mut cluster, channel) = Cluster::pair(Profile::efa(), Options::limit(LIMIT));
    cluster.send(channel, 0, host(8));
    cluster.settle();
    cluster.network.arm(1, Fault::FailedTransfer);
    let receive = cluster.recv(channel, device(8));
    assert_error(
        cluster.wait(receive).err(),
        ErrorKind::System,
        &["simulated"],
    );
    cluster.settle();
    assert_error(
        cluster.try_send(channel, 0, host(8)).err(),
        ErrorKind::PeerClosed,
        &[],
    );
}

#[test]
fn a_flush_reads_each_device_buffer_on_each_rail_and_skips_the_rest() {
    for profile in profiles() {
        let mut cluster = Cluster::new(1, profile, Weather::ROUGH);
        cluster.open(Options::limit(0).rails(2));
        let memories = [true, false].map(|device| Memory::new(&cluster.network, 64, device));
        let [on_device, on_host] = memories.each_ref().map(|memory| Range {
            memory: cluster.register(0, memory, Access::SendAndReceive).ok(),
            address: memory.address(),
            len: 64,
        });
        let empty = Range {
            len: 0,
            ..on_device
        };
        let reads = |c: &Cluster| Vec::from_iter(c.network.usage(0).iter().map(|u| u.reads));

        let nothing = cluster.core(0).flush([empty, on_host].map(Ok).into_iter());
        assert!(nothing.unwrap().is_none());
        assert_eq!(reads(&cluster), [0, 0]);

        let ranges = [on_device, empty, on_host, on_device].map(Ok);
        let flush = cluster.core(0).flush(ranges.into_iter()).unwrap().unwrap();
        assert!(matches!(
            cluster.core(0).protocol.status(flush),
            Status::Pending
        ));
        // The reads hold the memory, so this waits for them.
        for range in [on_device, on_host] {
            cluster.deregister(0, range.memory.unwrap());
        }
        assert!(matches!(
            cluster.core(0).protocol.status(flush),
            Status::Done(_)
        ));
        assert_eq!(reads(&cluster), [2, 2]);
    }
}

#[test]
fn a_dma_buf_is_device_memory_too_where_the_provider_takes_it() {
    for profile in [Profile::efa(), Profile::tcp()] {
        let supported = profile.capabilities.dmabuf;
        let (mut cluster, channel) = Cluster::pair(profile, Options::limit(LIMIT));
        let memory = Memory::new(&cluster.network, 8, true);
        let (address, kind) = (memory.address(), MemoryKind::DmaBuf { fd: 9, offset: 0 });
        // SAFETY: the memory is deregistered before it is dropped.
        let registered = unsafe {
            cluster
                .core(1)
                .register(address, 8, kind, Access::SendAndReceive)
        };
        if !supported {
            assert_error(
                registered.err(),
                ErrorKind::InvalidInput,
                &["tcp", "host memory"],
            );
            continue;
        }
        let (id, len) = (registered.unwrap(), 8);
        let buffers = [Ok((
            Range {
                memory: id,
                address,
                len,
            },
            0,
        ))];
        cluster
            .core(1)
            .recv(channel.receiver, buffers.into_iter())
            .unwrap();
        cluster.send(channel, 3, host(len));
        cluster.settle();
        assert_eq!(memory.read(0..len), payload(3, len));
        cluster.deregister(1, id.unwrap());
    }
}
