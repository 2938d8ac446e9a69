//! RDMA operations on our own memory, which is how the engine reaches device memory without the
//! CPU and without CUDA. [`Goal`] lists what they are for.

use std::collections::VecDeque;

use arrayvec::ArrayVec;

use super::network::{Network, remote};
use super::operations::{DeviceCopy, Goal, Purpose};
use super::packet_pool::Packet;
use crate::error::{Error, Result};
use crate::fabric::{Fabric, Operation, PeerAddress, Posted, Signal};
use crate::protocol::limits::{LINE, MAX_RAILS};
use crate::protocol::{Common, Delivery, PeerId, RecvChannel, RequestIndex, Span};

/// A copy that has failed before the provider took it, with its packet if it has one.
pub(super) type Failed = (Goal, Option<Packet>, Error);

#[derive(Default)]
pub(super) struct DeviceCopies {
    /// Our own address on each rail, once needed.
    addresses: ArrayVec<PeerAddress, MAX_RAILS>,
    /// The copies that wait to be posted, in order. An error stands for a copy that got no packet
    /// buffer.
    waiting: VecDeque<Result<DeviceCopy, (Goal, Error)>>,
}

impl DeviceCopies {
    #[inline]
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    fn add<F: Fabric>(
        &mut self,
        network: &mut Network<F>,
        (goal, rail, device): (Goal, usize, Span),
        bytes: &[u8],
    ) {
        let copy = network.pool.take(&mut network.rails).map(|packet| {
            // SAFETY: the packet was free, and the callers cut `bytes` to the pool's size.
            unsafe { packet.bytes(bytes.len()) }.copy_from_slice(bytes);
            DeviceCopy {
                goal,
                rail,
                device,
                packet,
                offset: 0,
            }
        });
        self.waiting.push_back(copy.map_err(|error| (goal, error)));
    }

    /// Queues the writes that put `payload`, which is not empty, into its device buffer. Each piece
    /// is a part of the request.
    #[inline(never)]
    pub fn place<F: Fabric>(
        &mut self,
        network: &mut Network<F>,
        (receiver, delivery): (&RecvChannel, Delivery),
        payload: &[u8],
        common: &mut Common,
    ) {
        let (request, mut target) = (delivery.request, delivery.target);
        let longest = network
            .pool
            .size()
            .min(network.rails.capabilities.max_write_size);
        for piece in payload.chunks((longest - longest % LINE).max(1)) {
            let front = target.split_off_front(piece.len());
            if target.len > 0 {
                receiver.requests.get(request).add_part();
                common.regions.hold(target.region);
            }
            let goal = Goal::Place(
                receiver.id(),
                Delivery {
                    target: front,
                    ..delivery
                },
            );
            self.add(network, (goal, 0, front), piece);
        }
    }

    /// Queues a read of `device` into a packet, at an offset.
    pub fn stage(&mut self, peer: PeerId, device: Span, (packet, offset): (Packet, usize)) {
        self.waiting.push_back(Ok(DeviceCopy {
            goal: Goal::Stage(peer),
            rail: 0,
            device,
            packet,
            offset,
        }));
    }

    /// Queues a read of one byte of `span` through `rail`. On PCIe a read returns only after the
    /// writes before it have landed. The caller has added a part to the request and a hold on the
    /// region.
    pub fn flush<F: Fabric>(
        &mut self,
        network: &mut Network<F>,
        request: RequestIndex,
        span: Span,
        rail: usize,
    ) {
        let goal = Goal::Flush(request, span.region);
        self.add(network, (goal, rail, Span { len: 1, ..span }), &[]);
    }

    /// Posts the copies that wait, until the provider refuses one or one fails.
    #[inline(never)]
    pub fn post<F: Fabric>(
        &mut self,
        network: &mut Network<F>,
        common: &mut Common,
    ) -> Option<Failed> {
        while let Some(copy) = self.waiting.pop_front() {
            match copy.map(|copy| (copy, self.post_one(network, copy, common))) {
                Ok((copy, Ok(Posted::Yes))) => {
                    network.operations.start(Purpose::Copy(copy));
                    network.traffic += 1;
                }
                Ok((copy, Ok(Posted::Later))) => {
                    self.waiting.push_front(Ok(copy));
                    break;
                }
                Ok((copy, Err(error))) => return Some((copy.goal, Some(copy.packet), error)),
                Err((goal, error)) => return Some((goal, None, error)),
            }
        }
        None
    }

    fn post_one<F: Fabric>(
        &mut self,
        network: &mut Network<F>,
        copy: DeviceCopy,
        common: &mut Common,
    ) -> Result<Posted> {
        if network.rails.are_closed() {
            common.check_open()?;
        }
        while let Some(endpoint) = network.rails.endpoints.get_mut(self.addresses.len()) {
            let address = endpoint.address().to_vec();
            self.addresses.push(endpoint.insert(&address)?);
        }
        let DeviceCopy { rail, device, .. } = copy;
        let host = network
            .pool
            .local(copy.packet, (copy.offset, device.len), rail);
        let device = remote(common.regions.keys(device.region)[rail].target(device.address));
        let (ourselves, context) = (self.addresses[rail], network.operations.next_context());
        let operation = match copy.goal {
            Goal::Place(..) => Operation::Write {
                to: ourselves,
                parts: &[(host, device)],
                signal: Signal::Delivery,
                context,
            },
            Goal::Stage(_) | Goal::Flush(..) => Operation::Read {
                from: ourselves,
                source: device,
                into: host,
                context,
            },
        };
        // SAFETY: until the operation ends, the packet stays taken, and the goal holds the device
        // memory's region.
        unsafe { network.rails.endpoints[rail].post(operation) }
    }
}
