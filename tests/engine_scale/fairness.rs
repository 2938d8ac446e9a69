//! Frozen peers cannot fill a queue that a healthy peer needs.

use crate::processes::{BOUND, pair};
use crate::traffic::*;

const CHANNELS: usize = 32;

/// Each frozen peer has `window` buffers of `len` bytes advertised on each of its channels, and
/// we write into them all. No timeout comes to our aid.
fn frozen_peers_block_nobody(peers: usize, window: usize, len: usize) {
    // rxm has one transmit queue for all peers, as a NIC does.
    let open = || {
        let config = config().provider("tcp;ofi_rxm").devices("=lo");
        open_with(config.eager_max_size(0).peer_timeout(None))
    };
    let sizes = vec![len; window];
    pair(
        |frozen| {
            let (engine, healthy) = (open(), open());
            let (to_healthy, at_healthy) = channel(&engine, &healthy);
            let senders = Vec::from_iter((0..peers * CHANNELS).map(|_| {
                let sender = connect(&engine, frozen);
                await_advertisements(&engine, &sender);
                sender
            }));
            frozen.stop();
            let jammed = senders.iter().flat_map(|to| start_all(&engine, to, &sizes));
            let jammed = Vec::from_iter(jammed);

            for len in [8, len, LARGE].repeat(4) {
                let request = receive(&healthy, &at_healthy, len, 0);
                let sending = send(&engine, &to_healthy, 0, len, 0).wait(BOUND);
                sending.expect("the healthy peer is served");
                check(&done(request), 0, len);
            }

            frozen.resume();
            frozen.meet("resumed");
            finish_all(jammed);
            frozen.meet("received");
        },
        |line| {
            let engines = Vec::from_iter((0..peers).map(|_| open()));
            let of_each_channel = engines.iter().flat_map(|engine| [engine; CHANNELS]);
            let posted = Vec::from_iter(of_each_channel.map(|engine| {
                let receiver = accept(engine, line);
                let requests = post_all(engine, &receiver, &sizes);
                advertise(engine, &receiver);
                (receiver, requests)
            }));
            line.meet("resumed");
            for (_receiver, requests) in posted {
                check_all(requests, &sizes);
            }
            line.meet("received");
        },
    );
}

#[test]
fn several_frozen_peers_do_not_block_a_healthy_one() {
    frozen_peers_block_nobody(8, 8, 16 << 10);
}

#[test]
fn a_frozen_peer_with_many_small_writes_does_not_block_a_healthy_one() {
    frozen_peers_block_nobody(1, 256, 1 << 10);
}
