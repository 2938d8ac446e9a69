//! Spreading traffic over several endpoints.

use super::LIMIT;
use super::cluster::{Cluster, Options};
use super::requests::host;
use crate::fabric::simulated::{Profile, Usage, Weather};
use crate::protocol::limits::MAX_RAILS;

/// How much a counter of host 0 grows on each rail during `traffic`.
fn growth(
    cluster: &mut Cluster,
    counter: fn(&Usage) -> usize,
    traffic: impl FnOnce(&mut Cluster),
) -> Vec<usize> {
    let before = cluster.network.usage(0);
    traffic(cluster);
    let pairs = std::iter::zip(before, cluster.network.usage(0));
    Vec::from_iter(pairs.map(|(before, after)| counter(&after) - counter(&before)))
}

#[test]
fn a_large_message_is_striped_evenly() {
    const LEN: usize = 12 * (48 << 10);
    for (profile, rails) in
        (Profile::ALL.iter()).flat_map(|p| (1..=MAX_RAILS).map(move |r| (p(), r)))
    {
        let (mut cluster, channel) = Cluster::pair(profile, Options::limit(LIMIT).rails(rails));
        let traffic = |cluster: &mut Cluster| cluster.exchange(channel, host(LEN), host(LEN));
        let bytes = growth(&mut cluster, |usage| usage.written_bytes, traffic);
        assert_eq!(bytes, vec![LEN / rails; rails]);
    }
}

#[test]
fn small_messages_rotate_on_either_path() {
    let writes: fn(&Usage) -> usize = |usage| usage.writes;
    for (limit, counter) in [(0, writes), (LIMIT, |usage| usage.packets)] {
        for rails in 1..=MAX_RAILS {
            let options = Options::limit(limit).rails(rails);
            let (mut cluster, channel) = Cluster::pair(Profile::efa(), options);
            cluster.network.set_weather(Weather::CALM);
            let counts = growth(&mut cluster, counter, |cluster| {
                (0..12).for_each(|_| cluster.exchange(channel, host(500), host(500)));
            });
            assert_eq!(counts, vec![12 / rails; rails]);
        }
    }
}

#[test]
fn empty_messages_work_with_eager_off_on_every_rail_count() {
    for rails in 1..=MAX_RAILS {
        let (mut cluster, channel) = Cluster::pair(Profile::cxi(), Options::limit(0).rails(rails));
        for capacity in [0, 1 << 20].repeat(rails) {
            cluster.exchange(channel, host(0), host(capacity));
        }
        assert_eq!(cluster.received(channel).empty_messages, 2 * rails as u64);
    }
}
