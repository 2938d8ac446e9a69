//! What two engines have agreed on: the smaller of everything that they offer.

use super::limits::CONTROL_PACKET_SIZE;
use super::local::{Local, WriteLimits};
use super::wire::{Hello, Identity};

pub(crate) struct Terms {
    /// The peer's host, process and address, for error messages.
    pub name: String,
    pub rails: usize,
    pub packet_size: usize,
    pub writes: WriteLimits,
}

impl Terms {
    /// What holds until the peer's hello has come.
    pub(super) fn before_hello(local: &Local, identity: &Identity) -> Self {
        Self {
            name: format!("{} (pid {})", identity.host(), identity.pid),
            rails: 1,
            packet_size: CONTROL_PACKET_SIZE,
            writes: local.writes,
        }
    }

    pub(super) fn agree(&mut self, local: &Local, hello: &Hello) {
        self.rails = local.addresses.len().min(hello.rails.into());
        self.packet_size = local.packet_size.min(hello.packet_size.get() as usize);
        if hello.write_data == 0 {
            self.writes.longest_with_cq_data = 0;
        }
    }
}
