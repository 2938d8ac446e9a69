//! The messages between workers and the server.
//!
//! A frame is a length and that many bytes, of which the first says what the rest is. Numbers
//! are 8 bytes, little-endian; strings and lists start with their length. A client sends one
//! request and reads one reply, starting with `Hello`. The start of `Hello` and the whole of
//! a failure keep their layout in every version, so that a mismatch can be explained.

use std::time::Duration;

use super::members::{Change, Member, Membership};
use super::refusal;
use crate::{Error, ErrorKind, Result};

pub const VERSION: u64 = 1;
const MAGIC: &[u8] = b"fabwire bootstrap";

/// The size of the length that starts a frame.
pub const HEADER: usize = 8;
/// The longest job name, member name, host or token.
pub const MAX_NAME: usize = 255;
pub const MAX_WORKERS: usize = 4096;
/// The most that one worker adds to an all-gather.
pub const MAX_VALUE: usize = 1 << 20;
/// The most that all workers together add to an all-gather.
pub const MAX_GATHERED: usize = 64 << 20;

/// The largest frame that a client may send before it has shown its token.
pub const MAX_HELLO: usize = 1024;
/// Holds the largest value, and the longest list of members.
pub const MAX_REQUEST: usize = 4 << 20;
pub const MAX_REPLY: usize = MAX_GATHERED + (MAX_WORKERS + 2) * HEADER;

/// The kinds of error that a reply can carry, in the order of their codes.
const KINDS: [ErrorKind; 4] = [
    ErrorKind::Bootstrap,
    ErrorKind::MembershipChanged,
    ErrorKind::TimedOut,
    ErrorKind::PeerLost,
];

/// Who a joining worker says it is.
#[derive(Clone, Debug, PartialEq)]
pub enum Identity {
    Ranked { rank: usize, world_size: usize },
    Member { name: String },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    Hello {
        token: String,
        job: String,
    },
    /// A `Hello` of which only the version can be understood.
    OtherVersion(u64),
    Join {
        identity: Identity,
        timeout: Duration,
    },
    Barrier,
    Gather(Vec<u8>),
    Check,
    Change(Change),
    Members,
}

/// A worker's place in its job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Seat {
    pub rank: usize,
    pub world_size: usize,
    pub rendezvous_id: u64,
}

#[derive(Clone, Debug)]
pub enum Reply {
    Failed(Error),
    Done,
    Joined(Seat),
    Gathered(Vec<Vec<u8>>),
    Members(Membership),
}

impl Request {
    pub fn encode(&self) -> Vec<u8> {
        let hello = |version| Writer::new(0).bytes(MAGIC).number(version);
        match self {
            Self::Hello { token, job } => hello(VERSION).bytes(token).bytes(job),
            Self::OtherVersion(version) => hello(*version),
            Self::Join { identity, timeout } => {
                let millis = timeout.as_millis().try_into().unwrap_or(u64::MAX);
                match identity {
                    Identity::Ranked { rank, world_size } => {
                        Writer::new(1).size(*rank).size(*world_size)
                    }
                    Identity::Member { name } => Writer::new(2).bytes(name),
                }
                .number(millis)
            }
            Self::Barrier => Writer::new(3),
            Self::Gather(value) => Writer::new(4).bytes(value),
            Self::Check => Writer::new(5),
            Self::Change(Change::Set(members)) => Writer::new(6).list(members, Writer::member),
            Self::Change(Change::Add(member)) => Writer::new(7).member(member),
            Self::Change(Change::Remove(name)) => Writer::new(8).bytes(name),
            Self::Members => Writer::new(9),
        }
        .finish()
    }

    pub fn decode(body: &[u8]) -> Option<Self> {
        let (&code, rest) = body.split_first()?;
        let mut reader = Reader(rest);
        let request = match code {
            0 if reader.bytes()? == MAGIC => match reader.number()? {
                VERSION => Self::Hello {
                    token: reader.name()?,
                    job: reader.name()?,
                },
                other => return Some(Self::OtherVersion(other)),
            },
            1 | 2 => Self::Join {
                identity: match code {
                    1 => Identity::Ranked {
                        rank: reader.size()?,
                        world_size: reader.size()?,
                    },
                    _ => Identity::Member {
                        name: reader.name()?,
                    },
                },
                timeout: Duration::from_millis(reader.number()?),
            },
            3 => Self::Barrier,
            4 => Self::Gather(reader.value()?),
            5 => Self::Check,
            6 => Self::Change(Change::Set(reader.list(Reader::member)?)),
            7 => Self::Change(Change::Add(reader.member()?)),
            8 => Self::Change(Change::Remove(reader.name()?)),
            9 => Self::Members,
            _ => return None,
        };
        reader.0.is_empty().then_some(request)
    }
}

impl Reply {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Failed(error) => {
                let kind = KINDS.iter().position(|&kind| kind == error.kind());
                let writer = Writer::new(0).size(kind.unwrap_or(0));
                writer.bytes(error.to_string())
            }
            Self::Done => Writer::new(1),
            Self::Joined(seat) => Writer::new(2)
                .size(seat.rank)
                .size(seat.world_size)
                .number(seat.rendezvous_id),
            Self::Gathered(values) => Writer::new(3).list(values, Writer::bytes),
            Self::Members(membership) => Writer::new(4)
                .number(membership.rendezvous_id)
                .list(&membership.members, Writer::member),
        }
        .finish()
    }

    pub fn decode(body: &[u8]) -> Option<Self> {
        let (&code, rest) = body.split_first()?;
        let mut reader = Reader(rest);
        let reply = match code {
            0 => {
                let kind = *KINDS.get(reader.size()?)?;
                Self::Failed(Error::new(kind, String::from_utf8_lossy(reader.bytes()?)))
            }
            1 => Self::Done,
            2 => Self::Joined(Seat {
                rank: reader.size()?,
                world_size: reader.size()?,
                rendezvous_id: reader.number()?,
            }),
            3 => Self::Gathered(reader.list(Reader::value)?),
            4 => Self::Members(Membership {
                rendezvous_id: reader.number()?,
                members: reader.list(Reader::member)?,
            }),
            _ => return None,
        };
        reader.0.is_empty().then_some(reply)
    }
}

/// The length of the body that follows `header`, unless it is over `limit`.
pub fn body_len(header: [u8; HEADER], limit: usize) -> Option<usize> {
    let len = usize::try_from(u64::from_le_bytes(header)).ok()?;
    (len <= limit).then_some(len)
}

/// Refuses a name that is empty, is too long for a frame, or would garble a message or a listing.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    let garbles = |c: char| c.is_whitespace() || c.is_control();
    if name.is_empty() || name.len() > MAX_NAME || name.contains(garbles) {
        return Err(refusal(format!(
            "{what} must have 1 to {MAX_NAME} bytes and no spaces, unlike {name:?}"
        )));
    }
    Ok(())
}

struct Writer(Vec<u8>);

impl Writer {
    fn new(code: u8) -> Self {
        let mut frame = vec![0; HEADER];
        frame.push(code);
        Self(frame)
    }

    fn number(mut self, number: u64) -> Self {
        self.0.extend(number.to_le_bytes());
        self
    }

    fn size(self, size: usize) -> Self {
        self.number(size as u64)
    }

    fn bytes(self, bytes: impl AsRef<[u8]>) -> Self {
        let mut writer = self.size(bytes.as_ref().len());
        writer.0.extend(bytes.as_ref());
        writer
    }

    fn member(self, member: &Member) -> Self {
        self.bytes(member.name()).bytes(member.host())
    }

    fn list<'a, T>(self, items: &'a [T], write: impl Fn(Self, &'a T) -> Self) -> Self {
        items.iter().fold(self.size(items.len()), write)
    }

    fn finish(mut self) -> Vec<u8> {
        let len = (self.0.len() - HEADER) as u64;
        self.0[..HEADER].copy_from_slice(&len.to_le_bytes());
        self.0
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn number(&mut self) -> Option<u64> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_le_bytes(*bytes))
    }

    fn size(&mut self) -> Option<usize> {
        self.number()?.try_into().ok()
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = self.size()?;
        self.0.split_off(..len)
    }

    fn value(&mut self) -> Option<Vec<u8>> {
        let bytes = self.bytes()?;
        (bytes.len() <= MAX_VALUE).then(|| bytes.to_vec())
    }

    fn name(&mut self) -> Option<String> {
        let name = str::from_utf8(self.bytes()?).ok()?;
        (name.len() <= MAX_NAME).then(|| name.to_owned())
    }

    fn member(&mut self) -> Option<Member> {
        Some(Member::named(&self.name()?, &self.name()?))
    }

    fn list<T>(&mut self, read: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let len = self.size().filter(|&len| len <= MAX_WORKERS)?;
        (0..len).map(|_| read(self)).collect()
    }
}
