//! The values of `--pattern`, and the workload that each stands for.

use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::harness::workload::{Collective, Shape, Workload};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Pattern {
    /// One message at a time, there and back
    #[value(alias = "ping-pong")]
    Pingpong,
    /// Eight messages in flight, one way
    Stream,
    /// A receiver that posts late
    Late,
    /// A stream of small and large messages at random
    Mixed,
    /// The same mixture, one message at a time
    MixedPingpong,
    /// A ring all-reduce on all ranks, sliced as NCCL slices it
    #[value(alias = "all-reduce")]
    Allreduce,
    /// An all-to-all on all ranks, likewise
    #[value(alias = "all-to-all")]
    Alltoall,
}

impl std::fmt::Display for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let value = self.to_possible_value().ok_or(std::fmt::Error)?;
        f.write_str(value.get_name())
    }
}

impl Pattern {
    pub fn is_collective(self) -> bool {
        matches!(self, Self::Allreduce | Self::Alltoall)
    }

    pub fn default_sizes(self) -> Vec<usize> {
        match self {
            Self::Pingpong | Self::Stream => {
                let kibibytes = [1, 4, 8, 16, 64, 256, 1024, 4096].map(|count| count * KIB);
                [&[0, 8, 128], &kibibytes[..]].concat()
            }
            Self::Late => vec![0, 8, 8 * KIB, 64 * KIB],
            Self::Mixed | Self::MixedPingpong => vec![64 * KIB, MIB],
            Self::Allreduce | Self::Alltoall => {
                vec![8, KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB]
            }
        }
    }

    pub fn workload(self, size: usize, receives_ahead: usize, lateness: Duration) -> Workload {
        match self {
            Self::Pingpong => Workload::ping_pong(size).ahead(receives_ahead),
            Self::Stream => Workload::stream(size),
            Self::Late => Workload::late(size, lateness),
            Self::Mixed => Workload::mixed(Shape::Stream, size),
            Self::MixedPingpong => Workload::mixed(Shape::PingPong, size).ahead(receives_ahead),
            Self::Allreduce => Workload::collective(Collective::AllReduce, size),
            Self::Alltoall => Workload::collective(Collective::AllToAll, size),
        }
    }
}
