//! The longest messages, and every number of rails.

use crate::processes::{Line, pair};
use crate::traffic::*;

#[test]
fn messages_of_2_gib_and_over_4_gib_are_exact() {
    const SIZES: [usize; 2] = [2 << 30, (4 << 30) + 5];
    // The source is stamped here and there, so that most of it needs no memory.
    let stamps = |len: usize| (0..len - 16).step_by(1_000_003).chain([len - 8]);
    let stamp = |len: usize, offset: usize| (len + offset).to_le_bytes();
    pair(
        |peer| {
            let engine = open();
            let sender = connect(&engine, peer);
            for len in SIZES {
                let mut memory = Mapping::new(&engine, len);
                // SAFETY: nothing is posted yet.
                let bytes = unsafe { memory.bytes() };
                stamps(len).for_each(|at| bytes[at..at + 8].copy_from_slice(&stamp(len, at)));
                done(sender.send(memory.slice(len), len, 0).unwrap());
            }
            assert_eq!(
                sender.stats().rendezvous_bytes as usize,
                SIZES[0] + SIZES[1]
            );
        },
        |line| {
            let engine = open();
            let receiver = accept(&engine, line);
            let capacity = SIZES[1] + 64;
            let mut memory = Mapping::new(&engine, capacity);
            for len in SIZES {
                assert_eq!(
                    done(receiver.recv(memory.slice(capacity), 0).unwrap()).len,
                    len
                );
                // SAFETY: the receive has completed.
                let bytes = unsafe { memory.bytes() };
                assert!(stamps(len).all(|at| bytes[at..at + 8] == stamp(len, at)));
                assert_eq!(bytes[len..len + 64], [0; 64]);
            }
        },
    );
}

#[test]
fn every_rail_count_carries_every_size_with_eager_on_and_off() {
    const RAILS: [[usize; 2]; 5] = [[1, 1], [2, 2], [3, 3], [4, 4], [1, 4]];
    let side = |index: usize, line: &Line| {
        for (rails, limit) in RAILS
            .into_iter()
            .flat_map(|rails| [(rails, 8192), (rails, 0)])
        {
            let engine = open_with(config().rails(rails[index]).eager_max_size(limit));
            exchange(&engine, line, &edge_sizes(limit).repeat(4));
            let before = engine.stats().writes_posted;
            exchange(&engine, line, &[512 << 10]);
            let stripes = engine.stats().writes_posted - before;
            assert_eq!(stripes as usize, rails[0].min(rails[1]), "{rails:?}");
        }
    };
    pair(|peer| side(0, peer), |line| side(1, line));
}
