//! Packets that are garbage, forged, late or damaged. The offsets are those of the wire header.

use std::ops::Range;
use std::sync::mpsc::{Receiver, channel};

use fastrand::Rng;

use super::cluster::{Channel, Cluster, Options, TIMEOUT};
use super::properties::{Program, for_random_seeds};
use super::requests::host;
use super::{LARGE, LIMIT, assert_error, on_every_provider};
use crate::error::ErrorKind;
use crate::fabric::simulated::Profile;

const VERSION: usize = 0;
const KIND: usize = 1;
const PEER: Range<usize> = 4..8;
const NONCE: Range<usize> = 8..16;
const SEQUENCE: Range<usize> = 16..20;
const HEADER_LEN: usize = 24;

/// Sends one eager message of 8 bytes, and returns its packet.
fn capture(cluster: &mut Cluster, on: Channel) -> Vec<u8> {
    cluster.settle();
    let packets = record(cluster);
    cluster.exchange(on, host(8), host(8));
    packets.try_recv().unwrap()
}

/// Copies of the packets that host 0 sends from now on.
fn record(cluster: &Cluster) -> Receiver<Vec<u8>> {
    let (copies, packets) = channel();
    cluster.network.tamper(move |from, packet| {
        if from == 0 {
            let _ = copies.send(packet.clone());
        }
    });
    packets
}

/// Delivers packets to host 1, and checks that it drops and counts each.
#[track_caller]
fn assert_dropped(cluster: &mut Cluster, packets: &[Vec<u8>]) {
    let before = cluster.core(1).stats().packets_dropped;
    (packets.iter()).for_each(|packet| cluster.network.forge(1, packet));
    cluster.settle();
    let dropped = cluster.core(1).stats().packets_dropped - before;
    assert_eq!(dropped, packets.len() as u64);
}

#[test]
fn garbage_is_dropped_and_counted() {
    on_every_provider(&[0, LIMIT], |cluster, channel, _| {
        let mut rng = Rng::with_seed(1);
        let garbage = (0..60).chain([1024, 1025, LARGE]).map(|len| {
            let mut packet = vec![0; len];
            rng.fill(&mut packet);
            // Most get past the version and have a kind that exists.
            (packet.iter_mut().zip([2, len as u8 % 6])).for_each(|(byte, value)| *byte = value);
            packet
        });
        assert_dropped(cluster, &Vec::from_iter(garbage));
        cluster.exchange(channel, host(LARGE), host(LARGE));
    });
}

#[test]
fn a_packet_that_is_wrong_in_one_field_is_dropped_and_counted() {
    let (mut cluster, channel) = Cluster::pair(Profile::efa(), Options::limit(LIMIT));
    let replay = capture(&mut cluster, channel);
    let renumbered = |ahead: u32| {
        let mut packet = replay.clone();
        let sequence = u32::from_le_bytes(packet[SEQUENCE].try_into().unwrap());
        packet[SEQUENCE].copy_from_slice(&sequence.wrapping_add(ahead).to_le_bytes());
        packet
    };
    let mut wrong = vec![replay.clone(), renumbered(1 + 256), renumbered(1 << 31)];
    for offset in [VERSION, KIND].into_iter().chain(PEER).chain(NONCE) {
        wrong.push(renumbered(1));
        wrong.last_mut().unwrap()[offset] ^= 0x40;
    }
    assert_dropped(&mut cluster, &wrong);
    assert_eq!(cluster.received(channel).eager_messages, 1);

    // With no field wrong it is taken, so each of the others failed for its own reason.
    cluster.network.forge(1, &renumbered(1));
    cluster.settle();
    assert_eq!(cluster.received(channel).eager_messages, 2);
}

#[test]
fn a_late_frame_misses_the_channel_that_reuses_its_id() {
    let (mut cluster, old) = Cluster::pair(Profile::efa(), Options::limit(LIMIT));
    let mut late = capture(&mut cluster, old).split_off(HEADER_LEN);
    cluster.close(old);
    cluster.settle();
    let new = cluster.connect(0, 1);
    assert_eq!(new.receiver.entry.index(), old.receiver.entry.index());
    cluster.network.tamper(move |from, packet| {
        if from == 0 {
            packet.splice(HEADER_LEN..HEADER_LEN, late.drain(..));
        }
    });
    cluster.exchange(new, host(5), host(8));
    assert_eq!(cluster.received(new).eager_messages, 1);
    assert_eq!(cluster.core(1).stats().packets_dropped, 1);
}

#[test]
fn late_packets_miss_the_peer_that_reuses_their_id() {
    let (mut cluster, _) = Cluster::pair(Profile::efa(), Options::limit(LIMIT));
    let target = cluster.open(Options::limit(LIMIT));
    let packets = record(&cluster);
    let old = cluster.connect(0, target);
    cluster.exchange(old, host(8), host(8));
    let late = Vec::from_iter(packets.try_iter());
    cluster.network.cut(0, target, None);
    cluster.close(old);
    cluster.run_for(2 * TIMEOUT);
    cluster.network.mend();
    cluster.run_for(TIMEOUT);
    assert_eq!(cluster.core(target).peers.table.len(), 0);

    let new = cluster.connect(0, target);
    let before = cluster.core(target).stats().packets_dropped;
    (late.iter()).for_each(|packet| cluster.network.forge(target, packet));
    cluster.settle();
    let dropped = cluster.core(target).stats().packets_dropped - before;
    assert_eq!(dropped, late.len() as u64);
    cluster.exchange(new, host(5), host(8));
}

#[test]
fn a_malformed_frame_ends_its_peer_and_no_other() {
    let (mut cluster, channel) = Cluster::pair(Profile::efa(), Options::limit(LIMIT));
    let other = cluster.open(Options::limit(LIMIT));
    let spared = cluster.connect(other, 1);
    cluster.network.tamper(|from, packet| {
        if let Some(kind) = packet.get_mut(HEADER_LEN).filter(|_| from == 0) {
            *kind = 0xff;
        }
    });
    let receive = cluster.recv(channel, host(8));
    cluster.send(channel, 0, host(8));
    assert_error(
        cluster.wait(receive).err(),
        ErrorKind::PeerLost,
        &["host0", "malformed"],
    );
    assert_eq!(cluster.core(1).stats().packets_dropped, 1);
    cluster.exchange(spared, host(8), host(8));
}

/// Damage that leaves a packet well formed cannot be noticed, so the bytes are not judged.
#[test]
fn damaged_packets_cause_no_panic_and_no_misuse_of_the_provider() {
    for_random_seeds(|seed| {
        let mut program = Program::new(seed);
        let mut rng = program.rng.fork();
        program.cluster.network.tamper(move |_, packet| {
            let position = rng.usize(..packet.len().min(100));
            match rng.u8(..24) {
                0 => packet.truncate(position),
                1 => packet[position] = rng.u8(..),
                2 => packet[position] ^= 1 << rng.u8(..8),
                3 => packet[position..]
                    .iter_mut()
                    .take(8)
                    .for_each(|byte| *byte = 0xff),
                _ => {}
            }
        });
        program.harm_all();
        (0..12).for_each(|_| program.step());
        for host in 0..program.cluster.hosts.len() {
            program.cluster.shut_down(host);
        }
        for (_, request) in program.requests() {
            assert!(program.cluster.has_ended(request));
        }
    });
}
