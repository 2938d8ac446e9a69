//! The server's thread: it accepts clients, checks their tokens and hands their requests to
//! the registry of their job.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::connection::Connection;
use crate::Result;
use crate::bootstrap::liveness::CHECK_INTERVAL;
use crate::bootstrap::refusal;
use crate::bootstrap::registry::{ClientId, Outbox, Registry};
use crate::bootstrap::settings::Settings;
use crate::bootstrap::socket::{self, Deadline, after, earliest, has_passed, interest, poll};
use crate::bootstrap::wire::{MAX_WORKERS, Reply, Request, VERSION, check_name};

/// How long a stopping server goes on writing its last replies.
const LAST_WORDS: Duration = Duration::from_secs(5);
/// How long the listener rests when the process has run out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);
/// Clients accepted in one turn, so that a flood of them starves nobody.
const ACCEPT_BATCH: usize = 64;

#[derive(Clone, Copy)]
pub struct Limits {
    pub connections: usize,
    pub jobs: usize,
    /// How long a client may stay connected without being a worker.
    pub idle: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 2 * MAX_WORKERS,
            jobs: 1024,
            idle: Duration::from_secs(10),
        }
    }
}

/// What is fixed when the server starts.
pub struct Service {
    listeners: Vec<TcpListener>,
    settings: Settings,
    only_job: Option<String>,
    limits: Limits,
}

struct Running {
    service: Service,
    connections: BTreeMap<ClientId, Connection>,
    next_client: ClientId,
    jobs: HashMap<String, Registry>,
    outbox: Outbox,
    paused_until: Option<Instant>,
    /// When to look for hosts that have fallen silent.
    next_check: Deadline,
    has_warned: bool,
}

impl Service {
    /// The listeners must not block.
    pub fn new(
        listeners: Vec<TcpListener>,
        settings: &Settings,
        only_job: Option<&str>,
        limits: Limits,
    ) -> Self {
        Self {
            listeners,
            settings: settings.clone(),
            only_job: only_job.map(str::to_owned),
            limits,
        }
    }

    /// Serves until `stopped` turns readable.
    pub fn run(self, stopped: &UnixStream) {
        let mut running = Running {
            service: self,
            connections: BTreeMap::new(),
            next_client: 0,
            jobs: HashMap::new(),
            outbox: Outbox::new(),
            paused_until: None,
            next_check: after(CHECK_INTERVAL),
            has_warned: false,
        };
        while running.turn(stopped) {}
        running.finish();
    }

    fn check_hello(&self, request: Request) -> Result<String> {
        let (token, job) = match request {
            Request::Hello { token, job } => (token, job),
            Request::OtherVersion(version) => {
                return Err(refusal(format!(
                    "the bootstrap server speaks version {VERSION} and this worker version \
                     {version}; use the same release of fabwire for both"
                )));
            }
            _ => return Err(refusal("a connection must start with a greeting")),
        };
        if !self.settings.token.is_empty() && !same_secret(&token, &self.settings.token) {
            return Err(refusal(
                "the bootstrap server refused the token; set FABWIRE_BOOTSTRAP_TOKEN to the one \
                 that it was started with",
            ));
        }
        check_name("a job's name", &job)?;
        if self.only_job.as_ref().is_some_and(|only| *only != job) {
            return Err(refusal(format!(
                "job {job:?}: rank 0 of another job hosts this meeting point; give each job its \
                 own port in FABWIRE_BOOTSTRAP, or let them share a `fabwire bootstrap` server"
            )));
        }
        Ok(job)
    }
}

impl Running {
    /// Sleeps until something happens and deals with it. Returns whether to go on.
    fn turn(&mut self, stopped: &UnixStream) -> bool {
        let now = Instant::now();
        self.paused_until.take_if(|until| *until <= now);
        let accepts = self.paused_until.map_or(libc::POLLIN, |_| 0);
        let mut sockets = vec![interest(stopped, libc::POLLIN)];
        let listeners = self.service.listeners.iter();
        sockets.extend(listeners.map(|listener| interest(listener, accepts)));
        sockets.extend(self.connections.values().map(Connection::interest));
        let joins = self.jobs.values().map(Registry::next_deadline);
        let idlers = self.connections.values().map(|client| client.deadline);
        let check = self.next_check.filter(|_| !self.connections.is_empty());
        let deadlines = joins.chain(idlers).chain([self.paused_until, check]);
        poll(&mut sockets, earliest(deadlines));
        let (listeners, connections) = sockets[1..].split_at(self.service.listeners.len());

        // In the order of arrival, so that a worker's departure precedes its successor's join.
        let now = Instant::now();
        let clients = self.connections.keys().zip(connections);
        let ready = clients.filter(|(_, socket)| socket.revents != 0);
        for client in ready.map(|(&client, _)| client).collect::<Vec<_>>() {
            self.advance(client, now);
        }
        self.expire(now);
        if has_passed(self.next_check) {
            self.close_cut_off(now);
        }
        for listener in (0..listeners.len()).filter(|&at| listeners[at].revents != 0) {
            self.accept(listener, now);
        }
        self.post_replies();
        sockets[0].revents == 0
    }

    fn advance(&mut self, client: ClientId, now: Instant) {
        let Some(connection) = self.connections.get_mut(&client) else {
            return;
        };
        let request = match connection.advance() {
            Ok(Some(request)) => request,
            Ok(None) => return,
            Err(_) => return self.close(client),
        };
        let outcome = match connection.job.clone() {
            Some(job) => self.make_room_for(&job).map(|()| {
                let registry = self.jobs.entry(job);
                let registry = registry.or_insert_with_key(|job| Registry::new(job));
                registry.handle_request(client, request, now, &mut self.outbox);
            }),
            None => self.service.check_hello(request).map(|job| {
                connection.job = Some(job);
                self.outbox.push((vec![client], Reply::Done));
            }),
        };
        if let Err(error) = outcome {
            self.outbox.push((vec![client], Reply::Failed(error)));
        }
    }

    /// Vacant jobs are kept while there is room, so that their rendezvous ids go on rising.
    fn make_room_for(&mut self, job: &str) -> Result<()> {
        let limit = self.service.limits.jobs;
        if self.jobs.len() >= limit && !self.jobs.contains_key(job) {
            self.jobs.retain(|_, registry| !registry.is_vacant());
            if self.jobs.len() >= limit {
                return Err(refusal(format!(
                    "the bootstrap server holds its maximum of {limit} jobs; empty the member \
                     lists of those that have ended"
                )));
            }
        }
        Ok(())
    }

    fn close(&mut self, client: ClientId) {
        if let Some(connection) = self.connections.remove(&client)
            && let Some(registry) = connection.job.and_then(|job| self.jobs.get_mut(&job))
        {
            let peer = connection.peer.ip().to_canonical().to_string();
            registry.handle_departure(client, &peer, &mut self.outbox);
        }
    }

    fn expire(&mut self, now: Instant) {
        let mut idlers = Vec::new();
        for (&client, connection) in &mut self.connections {
            if connection.deadline.is_some_and(|deadline| deadline <= now) {
                let registry = connection.job.as_ref().and_then(|job| self.jobs.get(job));
                match registry.is_some_and(|registry| registry.has_worker(client)) {
                    true => connection.deadline = None,
                    false => idlers.push(client),
                }
            }
        }
        idlers.into_iter().for_each(|client| self.close(client));
        for registry in self.jobs.values_mut() {
            registry.handle_time(now, &mut self.outbox);
        }
    }

    fn close_cut_off(&mut self, now: Instant) {
        self.next_check = after(CHECK_INTERVAL);
        let connections = self.connections.iter_mut();
        let cut_off = connections.filter_map(|(&client, it)| it.is_cut_off(now).then_some(client));
        for client in cut_off.collect::<Vec<_>>() {
            self.close(client);
        }
    }

    fn accept(&mut self, listener: usize, now: Instant) {
        let Limits {
            connections, idle, ..
        } = self.service.limits;
        for _ in 0..ACCEPT_BATCH {
            let (stream, peer) = match self.service.listeners[listener].accept() {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    if !self.evict_stranger() {
                        self.warn_once(&format!("{error}; see `ulimit -n`"));
                        self.paused_until = Some(now + ACCEPT_PAUSE);
                    }
                    return;
                }
            };
            if self.connections.len() >= connections && !self.evict_stranger() {
                self.warn_once(&format!("it has its maximum of {connections} connections"));
            } else if let Ok(liveness) =
                socket::prepare(&stream, self.service.settings.peer_timeout)
            {
                let connection = Connection::new(stream, liveness, peer, now + idle);
                self.connections.insert(self.next_client, connection);
                self.next_client += 1;
            }
        }
    }

    /// Closes the oldest connection that has not shown its token, if there is one.
    fn evict_stranger(&mut self) -> bool {
        let mut connections = self.connections.iter();
        let stranger = connections.find(|(_, connection)| connection.job.is_none());
        let stranger = stranger.map(|(&client, _)| client);
        stranger.inspect(|&client| self.close(client)).is_some()
    }

    fn warn_once(&mut self, cause: &str) {
        if !std::mem::replace(&mut self.has_warned, true) {
            log::warn!("the bootstrap server cannot take more clients: {cause}");
        }
    }

    fn post_replies(&mut self) {
        for (clients, reply) in self.outbox.drain(..) {
            let frame = Rc::<[u8]>::from(reply.encode());
            for client in clients {
                if let Some(connection) = self.connections.get_mut(&client) {
                    connection.reply(frame.clone());
                    // A client whose request failed may be a worker no longer.
                    if matches!(reply, Reply::Failed(_)) {
                        let deadline = Instant::now() + self.service.limits.idle;
                        connection.deadline.get_or_insert(deadline);
                    }
                }
            }
        }
    }

    /// Writes the last replies. The rank that hosts the server may leave its last all-gather before
    /// the others have read the result, so that rank waits here for a paused worker, as it would in
    /// a barrier.
    fn finish(self) {
        let is_hosted = self.service.only_job.is_some();
        drop(self.service);
        let is_worker = |client| self.jobs.values().any(|job| job.has_worker(client));
        let last_words = after(LAST_WORDS);
        let mut writers = self.connections;
        loop {
            writers.retain(|&client, connection| {
                let is_awaited = !has_passed(last_words) || is_hosted && is_worker(client);
                (is_awaited && connection.is_writing() && connection.advance().is_ok())
                    && (connection.is_writing() && !connection.is_cut_off(Instant::now()))
            });
            if writers.is_empty() {
                return;
            }
            let mut sockets: Vec<_> = writers.values().map(Connection::interest).collect();
            poll(&mut sockets, after(CHECK_INTERVAL));
        }
    }
}

/// Compares without stopping at the first difference, so that the time taken gives no hint.
fn same_secret(given: &str, expected: &str) -> bool {
    let pairs = given.bytes().zip(expected.bytes());
    let difference = pairs.fold(0, |sum, (a, b)| std::hint::black_box(sum | (a ^ b)));
    difference == 0 && given.len() == expected.len()
}
