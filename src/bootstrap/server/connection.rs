//! The server's end of one connection. Nothing here blocks.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::time::Instant;

use crate::bootstrap::liveness::Liveness;
use crate::bootstrap::socket::interest;
use crate::bootstrap::wire::{self, HEADER, MAX_HELLO, MAX_REQUEST, Request};

pub struct Connection {
    stream: TcpStream,
    liveness: Liveness,
    pub peer: SocketAddr,
    /// Known once the client has shown its token.
    pub job: Option<String>,
    /// When the connection is closed for being idle. A worker's has no deadline.
    pub deadline: Option<Instant>,
    /// A request has come whose reply is not yet written in full. A second one breaks the
    /// protocol, so a connection holds at most one frame each way.
    in_request: bool,
    input: Vec<u8>,
    /// A reply, shared by all who get it, and how much of it is written.
    output: Option<(Rc<[u8]>, usize)>,
}

impl Connection {
    pub fn new(stream: TcpStream, liveness: Liveness, peer: SocketAddr, deadline: Instant) -> Self {
        Self {
            stream,
            liveness,
            peer,
            job: None,
            deadline: Some(deadline),
            in_request: false,
            input: Vec::new(),
            output: None,
        }
    }

    pub fn is_writing(&self) -> bool {
        self.output.is_some()
    }

    /// Whether the client's host has been silent for the peer timeout.
    pub fn is_cut_off(&mut self, now: Instant) -> bool {
        self.liveness.check(&self.stream, now).is_err()
    }

    pub fn interest(&self) -> libc::pollfd {
        match self.is_writing() {
            true => interest(&self.stream, libc::POLLOUT),
            false => interest(&self.stream, libc::POLLIN),
        }
    }

    pub fn reply(&mut self, frame: Rc<[u8]>) {
        self.output = Some((frame, 0));
    }

    /// Writes or reads what it can. After an error, the connection is of no more use.
    pub fn advance(&mut self) -> io::Result<Option<Request>> {
        let outcome = match self.is_writing() {
            true => self.write().map(|()| None),
            false => self.read().map(Some),
        };
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            outcome => outcome,
        }
    }

    fn write(&mut self) -> io::Result<()> {
        while let Some((frame, written)) = &mut self.output {
            *written += self.stream.write(&frame[*written..])?;
            if *written == frame.len() {
                self.output = None;
                self.in_request = false;
            }
        }
        Ok(())
    }

    fn read(&mut self) -> io::Result<Request> {
        let garbled = || io::Error::from(io::ErrorKind::InvalidData);
        let limit = self.job.as_ref().map_or(MAX_HELLO, |_| MAX_REQUEST);
        self.fill(HEADER)?;
        let header = self.input.first_chunk().filter(|_| !self.in_request);
        let len = header.and_then(|&header| wire::body_len(header, limit));
        self.fill(HEADER + len.ok_or_else(garbled)?)?;
        self.in_request = true;
        Request::decode(&std::mem::take(&mut self.input)[HEADER..]).ok_or_else(garbled)
    }

    /// Reads until `input` holds `len` bytes. `input` grows only as bytes arrive.
    fn fill(&mut self, len: usize) -> io::Result<()> {
        let missing = len.saturating_sub(self.input.len()) as u64;
        (&self.stream).take(missing).read_to_end(&mut self.input)?;
        match self.input.len() < len {
            true => Err(io::ErrorKind::UnexpectedEof.into()),
            false => Ok(()),
        }
    }
}
