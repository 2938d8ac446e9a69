//! Device memory. Any touch by the CPU would end the test process with a segmentation fault.

use super::cluster::{Cluster, Options};
use super::requests::{device, host, payload, sizes_if_done};
use super::{LARGE, LIMIT, assert_error};
use crate::error::ErrorKind;
use crate::fabric::simulated::{Fault, Memory, Profile, Weather};
use crate::fabric::{Access, MemoryKind};
use crate::protocol::Range;

fn profiles() -> impl Iterator<Item = Profile> {
    let all = Profile::ALL.into_iter().map(|profile| profile());
    all.filter(|profile| profile.capabilities.cuda)
}

#[test]
fn an_eager_message_that_comes_before_its_buffer_is_placed_by_a_loopback_write() {
    for profile in profiles() {
        let (mut cluster, channel) = Cluster::pair(profile, Options::limit(LARGE));
        for len in [1, LIMIT, LARGE] {
            let before = cluster.network.usage(1)[0].written_bytes;
            cluster.send(channel, 0, host(len));
            cluster.settle();
            let receive = cluster.recv(channel, device(len));
            cluster.expect(receive, 0, len);
            assert_eq!(cluster.network.usage(1)[0].written_bytes - before, len);
        }
        let usage = cluster.network.usage(1)[0];
        assert_eq!(usage.loopback_writes, usage.writes);
        assert_eq!(cluster.received(channel).rendezvous_messages, 0);
    }
}

#[test]
fn a_send_from_the_device_within_the_limit_completes_with_no_receive_posted() {
    for profile in profiles() {
        let is_direct = profile.capabilities.sends_device_payloads;
        let (mut cluster, channel) = Cluster::pair(profile, Options::limit(LARGE));
        let lens = [0, 1, LIMIT, LARGE];
        for (number, len) in lens.into_iter().enumerate() {
            let send = cluster.send(channel, number, device(len));
            cluster.wait(send).unwrap();
        }
        let over = cluster.send(channel, 0, device(LARGE + 1));
        cluster.settle();
        assert!(cluster.test(over).is_none());
        for (number, len) in lens.into_iter().enumerate() {
            let receive = cluster.recv(channel, [host, device][number % 2](LARGE));
            cluster.expect(receive, number, len);
        }
        assert_eq!(cluster.sent(channel).eager_messages, 4);
        assert_eq!(cluster.network.usage(0)[0].reads == 0, is_direct);
    }
}

#[test]
fn a_message_whose_buffer_is_advertised_is_one_write_if_either_end_is_on_the_device() {
    for (profile, limit) in profiles().flat_map(|p| [(p.clone(), 0), (p, LIMIT)]) {
        let (mut cluster, channel) = Cluster::pair(profile, Options::limit(limit));
        for (source, target) in [
            (device(8), device(8)),
            (host(8), device(8)),
            (device(8), host(8)),
        ] {
            let receive = cluster.recv(channel, target);
            cluster.settle();
            cluster.send(channel, 0, source);
            cluster.expect(receive, 0, 8);
        }
        let [sender, receiver] = [0, 1].map(|host| cluster.network.usage(host)[0]);
        assert_eq!((sender.writes, sender.reads, receiver.writes), (3, 0, 0));
    }
}

#[test]
fn the_profile_counts_sends_from_and_to_the_device() {
    for limit in [0, LIMIT] {
        let (mut cluster, _) = Cluster::pair(Profile::efa(), Options::limit(limit));
        let channel = cluster.connect(1, 0);
        let kinds = [host, device];
        for (source, target) in kinds.into_iter().flat_map(|a| kinds.map(|b| (a, b))) {
            let receive = cluster.recv(channel, target(8));
            cluster.settle();
            cluster.send(channel, 0, source(8));
            cluster.expect(receive, 0, 8);
        }
        let class = cluster.size_class(1, 4);
        assert_eq!((class.sends, class.gpu_sends), (4, 3));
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
            region: cluster.register(0, memory, Access::SendAndReceive).unwrap(),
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
        assert_eq!(sizes_if_done(flush), None);
        // The reads hold the memory, so this waits for them.
        for range in [on_device, on_host] {
            cluster.deregister(0, range.region);
        }
        assert_eq!(sizes_if_done(flush), Some(vec![]));
        assert_eq!(reads(&cluster), [2, 2]);
    }
}

#[test]
fn a_dma_buf_is_device_memory_too_where_the_provider_takes_it() {
    for profile in [Profile::efa(), Profile::tcp()] {
        let supported = profile.capabilities.dmabuf;
        let (mut cluster, channel) = Cluster::pair(profile, Options::limit(LIMIT));
        let memory = Memory::new(&cluster.network, 8, true);
        let kind = MemoryKind::DmaBuf { fd: 9, offset: 0 };
        let registered = cluster.register_part(1, (&memory, 0..8), kind, Access::SendAndReceive);
        if !supported {
            assert_error(
                registered.err(),
                ErrorKind::InvalidInput,
                &["tcp", "host memory"],
            );
            continue;
        }
        let (range, len) = (registered.unwrap(), 8);
        let buffers = [Ok((range, 0))];
        cluster
            .core(1)
            .recv(channel.receiver, buffers.into_iter())
            .unwrap();
        cluster.send(channel, 3, host(len));
        cluster.settle();
        assert_eq!(memory.read(0..len), payload(3, len));
        cluster.deregister(1, range.region);
    }
}
