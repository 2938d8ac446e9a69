//! An open request and what it waits for. The stall warning, a timeout and `fabwire status` all
//! take their words from here.

use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What sort of request it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    /// To a peer.
    Send,
    /// From a peer.
    Receive,
    /// A flush of GPU memory, which has no peer.
    Flush,
}

/// What keeps a request open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitsFor {
    /// The peer has not sent the message.
    PeerToSend,
    /// The peer has not posted a receive for the message.
    PeerToPost,
    /// The message is on its way, or waits for room at the provider.
    Network,
    /// This host's NIC has not finished a copy to GPU memory, or a flush.
    Device,
    /// Something that a later release has written.
    #[serde(other)]
    Unknown,
}

/// A request that has not completed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpenRequest {
    /// The peer of a send or a receive. A flush has none.
    pub peer: Option<PeerName>,
    /// Send, receive or flush.
    pub direction: Direction,
    /// The request's tag. For a group, the tag of the first buffer that is still empty.
    pub tag: Option<u32>,
    /// The length of a send, or the capacity of a receive's buffer.
    pub size: Option<u64>,
    /// The time since the engine first saw the request open. The engine looks every second.
    pub age_millis: u64,
    /// What must happen next.
    pub waits_for: WaitsFor,
    /// The tag of a message or a receive of the peer that is on this channel and has no match,
    /// which hints that the two sides' tags differ.
    pub unmatched_tag: Option<u32>,
    /// How long nothing has come from the peer, if its heartbeat is overdue.
    pub peer_silent_millis: Option<u64>,
}

/// Another process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PeerName {
    /// The start of its host's name.
    pub host: String,
    /// Its process id.
    pub pid: u32,
    /// The name that the process has in its own stats file. Containers may share a host name and a
    /// pid, but not this name.
    pub process: String,
}

impl OpenRequest {
    /// A request of no known peer and no age.
    pub(crate) fn new(direction: Direction, waits_for: WaitsFor) -> Self {
        Self {
            peer: None,
            direction,
            tag: None,
            size: None,
            age_millis: 0,
            waits_for,
            unmatched_tag: None,
            peer_silent_millis: None,
        }
    }

    /// As in "a receive of up to 64 bytes with tag 7".
    pub fn title(&self) -> String {
        let (noun, of) = match self.direction {
            Direction::Send => ("send", "of"),
            Direction::Receive => ("receive", "of up to"),
            Direction::Flush => ("flush", "of"),
        };
        let size = self.size.map(|size| format!(" {of} {size} bytes"));
        let tag = self.tag.map(|tag| format!(" with tag {tag}"));
        let (size, tag) = (size.unwrap_or_default(), tag.unwrap_or_default());
        format!("a {noun}{size}{tag}")
    }

    /// Why the request is still open, as a sentence without its full stop.
    pub fn cause(&self, peer: impl Display) -> String {
        let state = match (self.waits_for, self.peer_silent_millis) {
            (WaitsFor::Device, _) => {
                return "this host's NIC has not finished its access to GPU memory".into();
            }
            (_, Some(millis)) => format!(
                "has been silent for {}: it is frozen or cut off",
                rounded(millis)
            ),
            (WaitsFor::PeerToSend, _) => "is alive and has not sent the message".into(),
            (WaitsFor::PeerToPost, _) => "is alive and has not posted a receive for it".into(),
            (WaitsFor::Network, _) => "is alive, and the network has not delivered it yet".into(),
            (WaitsFor::Unknown, _) => "is alive".into(),
        };
        let hint = self.unmatched_tag.map(|tag| match self.direction {
            Direction::Send => format!("; it has posted a receive with tag {tag}"),
            _ => format!("; it has sent one with tag {tag}, for which no receive is posted"),
        });
        format!("{peer} {state}{}", hint.unwrap_or_default())
    }
}

/// A time in whole seconds, as in "2m 5s", unless it is under one.
pub fn rounded(millis: u64) -> impl Display {
    humantime::format_duration(match millis {
        ..1000 => Duration::from_millis(millis),
        _ => Duration::from_secs(millis / 1000),
    })
}

pub(crate) fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}
