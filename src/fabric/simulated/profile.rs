//! What each simulated provider can do, and how unkind the network is.

use std::time::Duration;

use fastrand::Rng;

use crate::fabric::Capabilities;

/// What becomes of an operation for a peer whose endpoint is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeadPeer {
    /// New operations come back with `Later` for ever. Those under way fail.
    Refuses,
    /// Operations are taken, and fail.
    Fails,
    /// Operations are taken, and fail with proof that the endpoint is gone.
    IsReported,
    /// Operations are taken, and never complete.
    Swallows,
}

/// The traits of a provider that matter to the engine. Sizes are scaled down.
#[derive(Clone, Debug)]
pub(crate) struct Profile {
    pub capabilities: Capabilities,
    pub address_len: usize,
    /// Whether peers name memory by its offset in the registration.
    pub offsets: bool,
    /// `FI_RX_CQ_DATA`: a write with CQ data uses up a posted receive.
    pub write_takes_receive: bool,
    /// Whether a write fails unless its target has the writer in its address vector.
    pub writer_must_be_known: bool,
    /// Whether data moves with no help from the other side's `poll`.
    pub hardware: bool,
    /// Whether the provider can find out that a peer's endpoint is closed.
    pub detects_death: bool,
    pub dead_peer: DeadPeer,
}

impl Profile {
    pub const ALL: [fn() -> Self; 6] = [
        Self::efa,
        Self::efa_direct,
        Self::verbs,
        Self::cxi,
        Self::tcp,
        Self::shm,
    ];

    /// EFA on libfabric 1.22. Its refusal of empty receives is enforced on every profile.
    pub fn efa() -> Self {
        Self {
            capabilities: Capabilities {
                provider: "efa".into(),
                inject_size: 96,
                packet_size: 64 << 10,
                max_write_size: 1 << 30,
                write_parts: 1,
                receive_depth: 16,
                transmit_depth: 256,
                gathers: false,
                sends_host_payloads: true,
                sends_device_payloads: false,
                probe_can_lie: false,
                write_data: true,
                target_fetches: false,
                writes_share_a_queue: false,
                deregistration_fences: false,
                quiet_before_close: Duration::ZERO,
                cuda: true,
                dmabuf: true,
            },
            address_len: 32,
            offsets: false,
            write_takes_receive: false,
            writer_must_be_known: false,
            hardware: true,
            detects_death: false,
            dead_peer: DeadPeer::Fails,
        }
    }

    pub fn efa_direct() -> Self {
        let mut profile = Self::efa().named("efa-direct");
        profile.capabilities.inject_size = 0;
        profile.capabilities.packet_size = 8 << 10;
        profile.capabilities.receive_depth = 4;
        profile.capabilities.sends_device_payloads = true;
        profile.capabilities.deregistration_fences = true;
        profile.dead_peer = DeadPeer::IsReported;
        profile.write_takes_receive = true;
        profile.writer_must_be_known = true;
        profile
    }

    pub fn verbs() -> Self {
        let mut profile = Self::efa().named("verbs;ofi_rxm");
        profile.capabilities.inject_size = 192;
        profile.capabilities.packet_size = 16 << 10;
        profile.capabilities.max_write_size = 48 << 10;
        profile.address_len = 16;
        profile.dead_peer = DeadPeer::Refuses;
        profile
    }

    pub fn cxi() -> Self {
        let mut profile = Self::efa().named("cxi");
        profile.capabilities.write_data = false;
        profile.address_len = 8;
        profile.offsets = true;
        profile.dead_peer = DeadPeer::Swallows;
        profile
    }

    pub fn tcp() -> Self {
        let mut profile = Self::efa().named("tcp");
        profile.capabilities.inject_size = 128;
        profile.capabilities.write_parts = 4;
        profile.capabilities.transmit_depth = usize::MAX;
        profile.capabilities.gathers = true;
        profile.capabilities.probe_can_lie = true;
        profile.capabilities.cuda = false;
        profile.capabilities.dmabuf = false;
        profile.address_len = 16;
        profile.offsets = true;
        profile.hardware = false;
        profile.detects_death = true;
        profile.dead_peer = DeadPeer::Refuses;
        profile
    }

    pub fn shm() -> Self {
        let mut profile = Self::tcp().named("shm");
        profile.capabilities.inject_size = 4096;
        profile.capabilities.packet_size = 4096;
        profile.capabilities.write_parts = 1;
        profile.capabilities.target_fetches = true;
        profile.capabilities.transmit_depth = 256;
        profile.capabilities.sends_host_payloads = false;
        profile.capabilities.probe_can_lie = false;
        profile.offsets = false;
        profile.dead_peer = DeadPeer::Swallows;
        profile
    }

    fn named(mut self, provider: &str) -> Self {
        self.capabilities.provider = provider.into();
        self
    }
}

/// Hardships that a correct engine rides out. Delays are counted in calls of `poll`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Weather {
    /// The share of posts that come back with `Later`.
    pub later_percent: u8,
    /// The longest wait before each stage of a transfer. Any wait reorders.
    pub max_delay: u64,
    /// How many completions an endpoint holds. No transfer moves for an endpoint whose queue is
    /// full.
    pub queue_capacity: usize,
    /// How many transfers may be under way from one endpoint to another.
    pub transfer_capacity: usize,
}

impl Weather {
    pub const CALM: Self = Self {
        later_percent: 0,
        max_delay: 0,
        queue_capacity: 1024,
        transfer_capacity: 1024,
    };

    pub const ROUGH: Self = Self {
        later_percent: 30,
        max_delay: 12,
        queue_capacity: 4,
        transfer_capacity: 16,
    };

    pub fn random(rng: &mut Rng) -> Self {
        Self {
            later_percent: [0, 0, 10, 50][rng.usize(..4)],
            max_delay: [0, 2, 6, 16][rng.usize(..4)],
            queue_capacity: [1, 3, 64, 64][rng.usize(..4)],
            transfer_capacity: [1, 4, 1024, 1024][rng.usize(..4)],
        }
    }
}

/// A failure that strikes a host once, at its next chance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// An error completion that belongs to no operation.
    StrayError,
    /// A posted receive ends in an error.
    FailedReceive,
    /// A send, write or read is refused with an error.
    FailedPost,
    /// A send, write or read ends in an error. Some of its bytes may still arrive.
    FailedTransfer,
    /// A packet completes and never arrives, as when tcp reopens a connection.
    LostPacket,
    /// A write with CQ data completes and never arrives.
    LostWrite,
    /// A registration is refused.
    FailedRegistration,
}
