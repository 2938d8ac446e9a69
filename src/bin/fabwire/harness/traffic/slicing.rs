//! How an input is cut into messages: as NCCL cuts it with its default buffers, the Simple
//! protocol, one channel and elements of one byte.

use std::ops::Range;

/// The receive that a ring posts for a slice of any length.
pub const RING_RECEIVE: usize = 1 << 20;
/// The receive that all-to-all posts for a slice of any length.
pub const PAIR_RECEIVE: usize = 128 << 10;

/// A chunk travels as this many slices, even if that leaves some of them empty.
pub const SLICES_PER_CHUNK: usize = 2;
const LARGEST_CHUNK: usize = SLICES_PER_CHUNK * RING_RECEIVE;
/// A chunk is not split below this size.
const SMALLEST_FULL_SLICE: usize = RING_RECEIVE / 32;
const ALIGNMENT: usize = 16;

/// Part number `index` of `whole`, when cut into parts of `len`. Those past its end are empty.
fn part(whole: &Range<usize>, len: usize, index: usize) -> Range<usize> {
    let edge = |index: usize| whole.end.min(whole.start + index * len);
    edge(index)..edge(index + 1)
}

/// The share of `whole` that falls to `rank`. The shares are aligned, so a small input leaves
/// nothing for the last ranks.
pub fn share(whole: &Range<usize>, rank: usize, ranks: usize) -> Range<usize> {
    let len = whole.len().div_ceil(ranks).next_multiple_of(ALIGNMENT);
    part(whole, len, rank)
}

/// The stretches of an input that go round the ring one after the other, each with one chunk
/// for every rank. An empty input has none: NCCL drops such a collective.
pub fn laps(len: usize, ranks: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let lap = ranks * LARGEST_CHUNK;
    (0..len.div_ceil(lap)).map(move |index| part(&(0..len), lap, index))
}

/// The messages that carry a chunk to the next rank.
pub fn ring_slices(chunk: Range<usize>) -> [Range<usize>; SLICES_PER_CHUNK] {
    let even = chunk.len().div_ceil(SLICES_PER_CHUNK);
    let len = even.next_multiple_of(ALIGNMENT).max(SMALLEST_FULL_SLICE);
    std::array::from_fn(|index| part(&chunk, len, index))
}

/// The messages that carry a share from one rank to another. An empty share takes one.
pub fn pair_slices(share: Range<usize>) -> impl ExactSizeIterator<Item = Range<usize>> {
    let len = match share.len() / PAIR_RECEIVE {
        0 => PAIR_RECEIVE / 4,
        1..8 => PAIR_RECEIVE / 2,
        _ => PAIR_RECEIVE,
    };
    (0..share.len().div_ceil(len).max(1)).map(move |index| part(&share, len, index))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn all_ring_slices(len: usize, ranks: usize) -> Vec<Range<usize>> {
        let chunks = |lap| (0..ranks).map(move |rank| share(&lap, rank, ranks));
        let chunks = laps(len, ranks).flat_map(chunks);
        chunks.flat_map(ring_slices).collect()
    }

    fn lens(slices: impl IntoIterator<Item = Range<usize>>) -> Vec<usize> {
        slices.into_iter().map(|slice| slice.len()).collect()
    }

    #[test]
    fn a_small_input_has_empty_slices_and_a_large_one_full_ones() {
        assert_eq!(lens(all_ring_slices(20, 3)), [16, 0, 4, 0, 0, 0]);
        assert_eq!(lens(ring_slices(0..32 << 10)), [32 << 10, 0]);
        assert_eq!(lens(ring_slices(0..40 << 10)), [32 << 10, 8 << 10]);
        assert_eq!(lens(all_ring_slices(8 << 20, 2)), [RING_RECEIVE; 8]);
        assert_eq!(lens(pair_slices(5..5)), [0]);
        assert_eq!(lens(pair_slices(0..40 << 10)), [32 << 10, 8 << 10]);
        assert_eq!(lens(pair_slices(0..128 << 10)), [64 << 10; 2]);
        assert_eq!(lens(pair_slices(0..1 << 20)), [PAIR_RECEIVE; 8]);
    }

    proptest! {
        #[test]
        fn slices_cover_the_input_once_and_fit_their_receives(
            len in prop_oneof![0..300_usize, 0..40_usize << 20],
            ranks in 2..10_usize,
        ) {
            let shares = (0..ranks).map(|rank| share(&(0..len), rank, ranks));
            let pairs = shares.flat_map(pair_slices).collect();
            let rings = all_ring_slices(len, ranks);
            for (slices, receive) in [(rings, RING_RECEIVE), (pairs, PAIR_RECEIVE)] {
                let mut covered = 0;
                for slice in slices {
                    prop_assert!(slice.start == covered && slice.len() <= receive);
                    covered = slice.end;
                }
                prop_assert_eq!(covered, len);
            }
        }
    }
}
