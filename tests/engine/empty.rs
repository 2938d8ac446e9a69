//! Messages of no bytes, and receives with no room.

use std::ptr;

use fabwire::{Access, Engine, MemoryKind, Message, Region, RegionSlice};

use crate::processes::pair;
use crate::traffic::*;

/// Regions of no bytes, at addresses that must never be followed.
fn empty_regions(engine: &Engine) -> [Region; 2] {
    [ptr::null_mut(), ptr::dangling_mut()].map(|start| {
        // SAFETY: the range is empty.
        unsafe { engine.register_foreign(start, 0, MemoryKind::Host, Access::SendAndReceive) }
            .unwrap()
    })
}

/// Every way to name no bytes.
fn empty_slices(regions: &[Region; 2], memory: &Mapping) -> [RegionSlice; 4] {
    let [null, dangling] = regions.each_ref().map(|region| region.slice(0..0).unwrap());
    [RegionSlice::EMPTY, null, dangling, memory.slice(0)]
}

#[test]
fn an_empty_send_uses_up_one_receive_and_touches_no_memory() {
    pair(
        |peer| {
            let engine = open();
            let sender = connect(&engine, peer);
            let regions = empty_regions(&engine);
            assert_eq!(engine.stats().registrations, 0);
            let memory = Mapping::new(&engine, 4096);
            let slices = empty_slices(&regions, &memory);
            assert!(engine.flush(&slices).unwrap().is_none());
            let post = || slices.map(|slice| sender.send(slice, 0, 0).unwrap());

            let early = post();
            peer.meet("sends posted");
            finish_all(early);
            peer.meet("receives posted");
            finish_all(post());
            finish_all(post());
            done(send(&engine, &sender, 1, 1, 0));
            assert_eq!(sender.stats().empty_messages, 12);
        },
        |line| {
            let engine = open();
            let receiver = accept(&engine, line);
            let (regions, memory) = (empty_regions(&engine), Mapping::new(&engine, 4096));
            let slices = empty_slices(&regions, &memory);

            line.meet("sends posted");
            for slice in slices {
                assert_eq!(done(receiver.recv(slice, 0).unwrap()).len, 0);
            }
            let group = slices.map(|slice| Message::new(slice, 0)).into();
            let group = receiver.recv_group(group).unwrap();
            let roomy = post_all(&engine, &receiver, &[0; 4]);
            line.meet("receives posted");
            assert!(done(group).iter().all(|message| message.len == 0));
            check_all(roomy, &[0; 4]);
            check(&done(receive(&engine, &receiver, 8, 0)), 1, 1);
            assert_eq!(receiver.stats().empty_messages, 12);
        },
    );
}
