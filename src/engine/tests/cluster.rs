//! Engines on one simulated network, under a virtual clock.

use std::time::Duration;

use super::requests::{AtOnce, Record};
use crate::engine::core::{Core, Settings};
use crate::error::{Error, ErrorKind};
use crate::fabric::Found;
use crate::fabric::simulated::{Network, Profile, Simulated, Weather};
use crate::protocol::close::Wait;
use crate::protocol::{
    Caller, Handle, Identity, ListenerId, Notice, ReceiverId, RecvChannel, RegionId, SendChannel,
    SenderId,
};
use crate::stats::{ChannelStats, SizeClass};

pub(super) const TICK: Duration = Duration::from_millis(200);
pub(super) const TIMEOUT: Duration = Duration::from_secs(1);

/// The engine's longest wait for a peer's confirmation.
const LONGEST_CLOSE: Duration = Duration::from_secs(5);

/// Rounds of polling after which a wait counts as a livelock.
const MAX_ROUNDS: usize = 1 << 20;

/// An engine that backs off from a refusing peer tries again within this many rounds.
const BACKOFF_ROUNDS: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Options {
    pub limit: usize,
    pub rails: usize,
    pub timeout: Option<Duration>,
    pub stall_warning: Option<Duration>,
    pub force_write_done: bool,
    pub caller: Caller,
}

impl Options {
    pub fn limit(limit: usize) -> Self {
        Self {
            limit,
            rails: 1,
            timeout: Some(TIMEOUT),
            stall_warning: None,
            force_write_done: false,
            caller: Caller::Program,
        }
    }

    pub fn rails(self, rails: usize) -> Self {
        Self { rails, ..self }
    }
}

pub(super) struct Host {
    pub core: Core<Simulated>,
    /// A stopped process is neither polled nor told the time.
    pub stopped: bool,
    pub listener: ListenerId,
    pub handle: Handle,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Channel {
    pub from: usize,
    pub to: usize,
    pub sender: SenderId,
    pub receiver: ReceiverId,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    Sender(SenderId),
    Receiver(ReceiverId),
}

/// The engines come first, so that they close before their memory is freed.
pub(super) struct Cluster {
    pub hosts: Vec<Host>,
    pub records: Vec<Record>,
    pub at_once: AtOnce,
    /// The ends that are closed and not yet forgotten, with their hosts.
    closed: Vec<(usize, End)>,
    pub network: Network,
    pub now: Duration,
    quiet_rounds: usize,
}

impl Cluster {
    pub fn new(seed: u64, profile: Profile, weather: Weather) -> Self {
        Self {
            hosts: Vec::new(),
            records: Vec::new(),
            at_once: AtOnce::default(),
            closed: Vec::new(),
            network: Network::new(seed, profile, weather),
            now: Duration::ZERO,
            quiet_rounds: 0,
        }
    }

    /// Hosts 0 and 1 in rough weather, and a channel from the first to the second.
    pub fn pair(profile: Profile, options: Options) -> (Self, Channel) {
        let mut cluster = Self::new(1, profile, Weather::ROUGH);
        let (from, to) = (cluster.open(options), cluster.open(options));
        let channel = cluster.connect(from, to);
        (cluster, channel)
    }

    /// Adds host number N, which is called `hostN` and listens.
    pub fn open(&mut self, options: Options) -> usize {
        let host = self.hosts.len();
        let number = host as u32;
        let settings = Settings {
            eager_max_size: options.limit,
            peer_timeout: options.timeout,
            stall_warning: options.stall_warning,
            force_write_done: options.force_write_done,
            caller: options.caller,
            device_names: (0..options.rails)
                .map(|rail| format!("nic{rail}"))
                .collect(),
            profile: host == 1,
            identity: Identity::new(&format!("host{host}"), 100 + number, 1 + number % 2),
            random: [0xe0 + host as u64, (1 + host as u64) << 40],
        };
        let rails = (0..options.rails).map(|_| Simulated::open(&self.network, host));
        let mut core = Core::new(rails.collect(), settings).unwrap();
        let (listener, handle) = core.common.listen(0x11 + host as u64).unwrap();
        self.hosts.push(Host {
            core,
            stopped: false,
            listener,
            handle,
        });
        host
    }

    pub fn core(&mut self, host: usize) -> &mut Core<Simulated> {
        &mut self.hosts[host].core
    }

    pub fn start_connecting(&mut self, from: usize, to: usize) -> SenderId {
        let handle = self.hosts[to].handle;
        self.core(from).connect(&handle).unwrap()
    }

    pub fn wait_connected(&mut self, from: usize, sender: SenderId) -> Result<(), Error> {
        let state = |cluster: &mut Self| cluster.sender(from, sender).is_connected();
        self.run_until(2 * TIMEOUT, |cluster| !matches!(state(cluster), Ok(false)));
        state(self).map(drop)
    }

    pub fn accept(&mut self, host: usize) -> Option<ReceiverId> {
        let Host { core, listener, .. } = &mut self.hosts[host];
        core.common.listeners.accept(*listener)
    }

    pub fn connect(&mut self, from: usize, to: usize) -> Channel {
        let sender = self.start_connecting(from, to);
        self.finish_connecting(from, to, sender)
    }

    /// No other connection to `to` may be under way.
    pub fn finish_connecting(&mut self, from: usize, to: usize, sender: SenderId) -> Channel {
        self.wait_connected(from, sender).unwrap();
        let receiver = self.accept(to).expect("the sender was answered");
        Channel {
            from,
            to,
            sender,
            receiver,
        }
    }

    pub fn sender(&mut self, host: usize, id: SenderId) -> &mut SendChannel {
        &mut self.core(host).peers.table[id.peer].channels.senders[id.entry]
    }

    pub fn receiver(&mut self, host: usize, id: ReceiverId) -> &RecvChannel {
        &self.core(host).peers.table[id.peer].channels.receivers[id.entry]
    }

    /// Closes a sender without a wait. As in the public API, it is forgotten with its last request.
    pub fn close_sender(&mut self, host: usize, id: SenderId) {
        self.core(host).close_sender(id);
        self.closed.push((host, End::Sender(id)));
        self.forget_closed();
    }

    pub fn close_receiver(&mut self, host: usize, id: ReceiverId) {
        self.core(host).close_receiver(id);
        self.closed.push((host, End::Receiver(id)));
        self.forget_closed();
    }

    /// Closes a sender as dropping it does, and returns how long that waited.
    pub fn drop_sender(&mut self, host: usize, id: SenderId) -> Duration {
        let (closed, start) = (self.core(host).close_sender(id), self.now);
        self.run(LONGEST_CLOSE, |c| {
            c.core(host).sender_wait(closed) == Wait::Over
        });
        self.core(host).stop_waiting_for(closed);
        self.closed.push((host, End::Sender(id)));
        self.forget_closed();
        self.now - start
    }

    pub(super) fn forget_closed(&mut self) {
        let is_unused = |end: &mut _| !self.records.iter().any(|record| record.holds(*end));
        for (host, end) in self.closed.extract_if(.., is_unused) {
            match end {
                End::Sender(id) => self.hosts[host].core.forget_sender(id),
                End::Receiver(id) => self.hosts[host].core.forget_receiver(id),
            }
        }
    }

    pub fn close(&mut self, channel: Channel) {
        self.close_sender(channel.from, channel.sender);
        self.close_receiver(channel.to, channel.receiver);
    }

    pub fn sent(&mut self, channel: Channel) -> ChannelStats {
        self.sender(channel.from, channel.sender).stats()
    }

    pub fn received(&mut self, channel: Channel) -> ChannelStats {
        self.receiver(channel.to, channel.receiver).stats()
    }

    /// The profile's counters for one size class. Only host 1 keeps a profile.
    pub fn size_class(&mut self, host: usize, class: usize) -> SizeClass {
        let profile = self.core(host).common.profile.as_deref();
        profile.unwrap().sizes.classes[class]
    }

    /// What a host would have logged as warnings since the last call.
    pub fn warnings(&mut self, host: usize) -> Vec<String> {
        let notices = self.core(host).common.notices.drain(..);
        (notices.filter_map(|notice| match notice {
            Notice::Warning(error) => Some(error.to_string()),
            Notice::Detail(_) | Notice::Changed(_) => None,
        }))
        .collect()
    }

    fn running(&mut self) -> impl Iterator<Item = &mut Core<Simulated>> {
        let hosts = self.hosts.iter_mut().filter(|host| !host.stopped);
        hosts.map(|host| &mut host.core)
    }

    /// Polls every running engine once. False if nothing is left that polling could move.
    pub fn poll(&mut self) -> bool {
        let before = self.network.changes();
        let mut transmitting = false;
        for core in self.running() {
            // As the test of a pending request does it.
            match (core.chores() == 0).then(|| core.read_only_queue()) {
                Some(Some(Found::NOTHING)) => {}
                Some(Some(found)) => core.handle_only_queue(found),
                _ => _ = core.poll(),
            }
            core.follow_changes();
            transmitting |= core.is_transmitting();
        }
        self.quiet_rounds += 1;
        if self.network.changes() != before {
            self.quiet_rounds = 0;
        }
        self.quiet_rounds <= if transmitting { BACKOFF_ROUNDS } else { 0 }
    }

    pub fn tick(&mut self, elapsed: Duration) {
        self.now += elapsed;
        self.quiet_rounds = 0;
        for core in self.running() {
            core.tick(elapsed);
            while core.run_timers() {}
        }
    }

    /// Polls until all that can be delivered has been. No time passes, so no heartbeat can
    /// hide a stall. It suits a network on which every peer answers.
    pub fn settle(&mut self) {
        let mut rounds = 0..MAX_ROUNDS;
        while self.poll() || self.running().any(|core| core.is_transmitting()) {
            rounds.next().expect("the engines never settle");
        }
    }

    /// Runs until `done`, or until `limit` has passed. Time passes only while nothing moves.
    fn run(&mut self, limit: Duration, mut done: impl FnMut(&mut Self) -> bool) -> bool {
        let (deadline, mut rounds) = (self.now + limit, 0..MAX_ROUNDS);
        while !done(self) {
            rounds.next().expect("the engines are in a livelock");
            if !self.poll() {
                if self.now >= deadline {
                    return done(self);
                }
                self.tick(TICK);
            }
        }
        true
    }

    #[track_caller]
    pub fn run_until(&mut self, limit: Duration, done: impl FnMut(&mut Self) -> bool) {
        assert!(self.run(limit, done), "still waiting after {limit:?}");
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run(time, |_| false);
    }

    pub fn is_closed(&self, host: usize) -> bool {
        self.hosts[host].core.common.check_open().is_err()
    }

    /// Ends a process with no word to anyone.
    pub fn kill(&mut self, host: usize) {
        self.network.mute(host);
        self.core(host).finish_shutdown();
    }

    /// Closes an engine as `Engine::close` does.
    pub fn shut_down(&mut self, host: usize) {
        let error = Error::new(ErrorKind::Closed, "the engine is closed");
        self.core(host).begin_shutdown(&error);
        self.run(LONGEST_CLOSE, |c| {
            c.core(host).shutdown_wait() == Wait::Over
        });
        self.core(host).finish_shutdown();
    }

    /// Ends a registration as dropping a `Region` does, last resort included.
    pub fn deregister(&mut self, host: usize, id: RegionId) {
        let withdrawal = self.core(host).withdraw(id);
        self.run(LONGEST_CLOSE, |c| {
            c.core(host).withdrawal_wait(&withdrawal) == Wait::Over
        });
        self.core(host).fence_region(id, true);
        if self.core(host).is_registered(id) {
            self.shut_down(host);
        }
        assert!(!self.core(host).is_registered(id));
    }

    /// Checks that a host has no channel, registration of ours or held message.
    #[track_caller]
    pub fn assert_empty(&mut self, host: usize) {
        let stats = self.core(host).stats();
        let held = stats.received.eager_pool_bytes;
        assert_eq!((stats.channels, stats.registrations, held), (0, 0, 0));
    }
}
