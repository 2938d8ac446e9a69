//! A client's end of a connection to the server. Every call blocks, and none spins.

use std::io::{self, Read, Write};
use std::time::Duration;

use super::settings::Settings;
use super::socket::{self, Deadline, TimedStream, after, earliest};
use super::wire::{self, HEADER, MAX_REPLY, Reply, Request};
use super::{address, refusal};
use crate::{Error, ErrorKind, Result};

/// How long a leaving client waits for the server to take note.
const FAREWELL: Duration = Duration::from_secs(1);
/// The longest wait for a connection to a host that has several addresses. One of them may swallow
/// packets while another refuses only until the server starts.
const CONNECT_ROUND: Duration = Duration::from_secs(4);

/// Why a request has no answer.
pub enum Fault {
    /// The server could not be reached, or the connection broke. A later attempt may work.
    Unreachable(io::Error),
    /// The server's name does not resolve. Its DNS record may be yet to come.
    Unresolved(io::Error),
    /// The server said no, or is not one of ours.
    Final(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Self {
        Self::Unreachable(match cause.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other("it closed the connection"),
            io::ErrorKind::WouldBlock => io::Error::other("it does not answer"),
            _ => cause,
        })
    }
}

pub struct Client {
    stream: TimedStream,
    pub address: String,
}

impl Client {
    /// Connects and shows the token.
    pub fn connect(
        address: &str,
        settings: &Settings,
        job: &str,
        deadline: Deadline,
    ) -> Result<Self, Fault> {
        let candidates = address::resolve(address)?;
        settings.require_token_for(candidates[0])?;
        if candidates[0].port() == 0 {
            let message = format!("workers need the server's real port, which {address} lacks");
            return Err(refusal(message).into());
        }
        let round = after(CONNECT_ROUND).filter(|_| candidates.len() > 1);
        let stream = socket::connect(&candidates, earliest([deadline, round]))?;
        let stream = TimedStream::new(stream, settings.peer_timeout)?;
        let address = address.to_owned();
        let mut client = Self { stream, address };
        let hello = Request::Hello {
            token: settings.token.clone(),
            job: job.to_owned(),
        };
        client.ask(&hello, deadline, done)?;
        Ok(client)
    }

    /// Sends a request and waits for its reply, from which `expect` takes the answer.
    pub fn ask<T>(
        &mut self,
        request: &Request,
        deadline: Deadline,
        expect: impl FnOnce(Reply) -> Option<T>,
    ) -> Result<T, Fault> {
        self.stream.deadline = deadline;
        self.stream.write_all(&request.encode())?;
        match self.read_reply()? {
            Some(Reply::Failed(error)) => Err(Fault::Final(error)),
            reply => reply.and_then(expect).ok_or_else(|| {
                let address = &self.address;
                Fault::Final(refusal(format!(
                    "what answers at {address} is not a fabwire bootstrap server"
                )))
            }),
        }
    }

    fn read_reply(&mut self) -> io::Result<Option<Reply>> {
        let mut header = [0; HEADER];
        self.stream.read_exact(&mut header)?;
        let Some(len) = wire::body_len(header, MAX_REPLY) else {
            return Ok(None);
        };
        let mut body = vec![0; len];
        self.stream.read_exact(&mut body)?;
        Ok(Reply::decode(&body))
    }

    /// Ends the connection, and waits until the server has freed this client's rank.
    pub fn leave(&mut self) -> io::Result<()> {
        self.stream.stop_writing()?;
        self.stream.deadline = after(FAREWELL);
        self.stream.read(&mut [0]).map(drop)
    }
}

impl Fault {
    /// The error to report when no other attempt follows.
    pub fn into_error(self, kind: ErrorKind, context: &str) -> Error {
        match self {
            Self::Unreachable(cause) => Error::new(kind, format!("{context}: {cause}")),
            Self::Unresolved(cause) => Error::new(
                kind,
                format!("{context}: the name does not resolve ({cause})"),
            ),
            Self::Final(error) => error,
        }
    }
}

pub fn done(reply: Reply) -> Option<()> {
    matches!(reply, Reply::Done).then_some(())
}
