//! Counters of channels and engines, the profile of a job's traffic, and the stats file.
//!
//! An engine gives a [`snapshot`] of its counters and its [`open`] requests. The [`recorder`] adds
//! those of a process up, and writes the [`file`](mod@file) to its [`destination`].

mod destination;
pub(crate) mod file;
pub(crate) mod open;
pub(crate) mod recorder;
pub(crate) mod snapshot;

use std::ops::AddAssign;
use std::time::Duration;

use crate::config::MAX_RAILS;

/// Defines a struct of `u64` counters that can be added up, field by field.
macro_rules! counters {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$doc])* pub $field: u64,)*
        }

        impl AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                $(self.$field = self.$field.saturating_add(other.$field);)*
            }
        }
    };
}

counters! {
    /// What one side of a channel has carried, or the sum of several.
    ChannelStats {
        /// Messages that went eagerly.
        eager_messages,
        /// Messages that went by rendezvous.
        rendezvous_messages,
        /// The payload bytes of the eager messages.
        eager_bytes,
        /// The payload bytes of the rendezvous messages.
        rendezvous_bytes,
        /// Messages of zero bytes. Each also counts under its path.
        empty_messages,
        /// Eager messages that arrived before their receive was posted. Receivers only.
        unexpected_messages,
        /// Sends within the eager limit that found no credit. Senders only.
        credit_stalls,
        /// Bytes held now for eager messages that wait for their receive. Receivers only.
        eager_pool_bytes,
    }
}

impl ChannelStats {
    pub(crate) fn count_eager(&mut self, len: usize) {
        self.eager_messages += 1;
        self.eager_bytes += len as u64;
        self.empty_messages += u64::from(len == 0);
    }

    pub(crate) fn count_rendezvous(&mut self, len: usize) {
        self.rendezvous_messages += 1;
        self.rendezvous_bytes += len as u64;
        self.empty_messages += u64::from(len == 0);
    }

    /// Raises each cumulative counter to at least its value in `earlier`, so that none goes
    /// backwards.
    fn keep_up_with(&mut self, earlier: &Self) {
        for (now, before) in [
            (&mut self.eager_messages, earlier.eager_messages),
            (&mut self.rendezvous_messages, earlier.rendezvous_messages),
            (&mut self.eager_bytes, earlier.eager_bytes),
            (&mut self.rendezvous_bytes, earlier.rendezvous_bytes),
            (&mut self.empty_messages, earlier.empty_messages),
            (&mut self.unexpected_messages, earlier.unexpected_messages),
            (&mut self.credit_stalls, earlier.credit_stalls),
        ] {
            *now = before.max(*now);
        }
    }
}

/// What an engine has carried since it was opened, closed channels included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct EngineStats {
    /// The sum over its senders.
    pub sent: ChannelStats,
    /// The sum over its receivers.
    pub received: ChannelStats,
    /// Bytes allocated now because eager is on. Always 0 with a limit of 0.
    pub eager_pool_bytes: u64,
    /// Packets handed to the provider. One packet may hold many messages.
    pub packets_sent: u64,
    /// RDMA writes handed to the provider.
    pub writes_posted: u64,
    /// Packets dropped because they were malformed, stale or had a wrong nonce.
    pub packets_dropped: u64,
    /// Channels that are open or still closing.
    pub channels: u64,
    /// Live registrations of user memory. Equal ranges share one.
    pub registrations: u64,
}

impl AddAssign for EngineStats {
    fn add_assign(&mut self, other: Self) {
        self.sent += other.sent;
        self.received += other.received;
        self.eager_pool_bytes += other.eager_pool_bytes;
        self.packets_sent += other.packets_sent;
        self.writes_posted += other.writes_posted;
        self.packets_dropped += other.packets_dropped;
        self.channels += other.channels;
        self.registrations += other.registrations;
    }
}

counters! {
    /// The messages of one range of sizes, and how late their receives were.
    SizeClass {
        /// Messages sent.
        sends,
        /// Their payload bytes.
        bytes,
        /// Sends from or to GPU memory, not counting empty ones.
        #[serde(default)]
        gpu_sends,
        /// Their payload bytes.
        #[serde(default)]
        gpu_bytes,
        /// Sends that had to wait for the receiver's advertisement.
        waits,
        /// The total time of those waits.
        wait_nanos,
        /// Eager messages received before their receive was posted. With eager off, their
        /// senders would have waited.
        early_arrivals,
        /// The total time for which those messages were held.
        early_nanos,
    }
}

counters! {
    /// Messages in one direction.
    Traffic {
        /// Messages by either path.
        messages,
        /// Those that went eagerly.
        eager_messages,
        /// The payload bytes of them all.
        bytes,
    }
}

counters! {
    /// What the provider was given on one rail.
    RailCounts {
        /// Packets, heartbeats among them.
        packets,
        /// RDMA writes.
        writes,
        /// The bytes of the packets and the writes, with our headers.
        bytes,
        /// Posts that the provider refused for the moment, because its queue was full or it had no
        /// connection.
        refusals,
    }
}

/// What an engine counts only for a stats file.
#[derive(Clone, Debug, Default)]
pub(crate) struct Profile {
    pub sizes: SizeClasses,
    pub rails: [RailCounts; MAX_RAILS],
}

impl Profile {
    #[cold]
    #[inline(never)]
    pub fn count_packet(&mut self, rail: usize, len: usize) {
        let rail = &mut self.rails[rail % MAX_RAILS];
        rail.packets += 1;
        rail.bytes += len as u64;
    }

    #[cold]
    #[inline(never)]
    pub fn count_write(&mut self, rail: usize, len: usize) {
        let rail = &mut self.rails[rail % MAX_RAILS];
        rail.writes += 1;
        rail.bytes += len as u64;
    }
}

/// A histogram of message sizes. Class 0 holds empty messages, class 1 one byte, and each
/// later class the sizes up to twice the bound of the one before.
#[derive(Clone, Debug)]
pub(crate) struct SizeClasses {
    pub classes: [SizeClass; Self::CLASSES],
}

impl Default for SizeClasses {
    fn default() -> Self {
        let classes = [SizeClass::default(); Self::CLASSES];
        Self { classes }
    }
}

impl SizeClasses {
    const CLASSES: usize = 65;

    /// The largest size that counts under `class`.
    pub fn upper_bound(class: usize) -> u64 {
        class.checked_sub(1).map_or(0, |exponent| 1 << exponent)
    }

    fn class_of(&mut self, len: usize) -> &mut SizeClass {
        let class = match len {
            0 => 0,
            _ => (usize::BITS - (len - 1).leading_zeros()) as usize + 1,
        };
        &mut self.classes[class.min(Self::CLASSES - 1)]
    }

    #[cold]
    #[inline(never)]
    pub fn count_send(&mut self, len: usize) {
        let class = self.class_of(len);
        class.sends += 1;
        class.bytes += len as u64;
    }

    #[cold]
    pub fn count_gpu_send(&mut self, len: usize) {
        let class = self.class_of(len);
        class.gpu_sends += u64::from(len > 0);
        class.gpu_bytes += len as u64;
    }

    pub fn count_wait(&mut self, len: usize, time: Duration) {
        let class = self.class_of(len);
        class.waits += 1;
        class.wait_nanos += time.as_nanos() as u64;
    }

    pub fn count_early_arrival(&mut self, len: usize, time: Duration) {
        let class = self.class_of(len);
        class.early_arrivals += 1;
        class.early_nanos += time.as_nanos() as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_counts_under_the_first_bound_that_holds_it() {
        for (len, bound) in [(0, 0), (1, 1), (2, 2), (3, 4), (8192, 8192), (8193, 16384)] {
            let mut profile = SizeClasses::default();
            profile.count_send(len);
            let class = profile.classes.iter().position(|c| c.sends == 1).unwrap();
            assert_eq!(SizeClasses::upper_bound(class), bound, "{len} bytes");
        }
    }
}
