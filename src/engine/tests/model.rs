//! Random traffic on one channel, beside a plain model of it: the k-th send with a tag lands in
//! the k-th buffer with that tag.

use fastrand::Rng;

use super::cluster::{Channel, Cluster};
use super::requests::{Request, Shape, payload};
use crate::protocol::limits::MAX_GROUP;

const TAGS: [u32; 3] = [0, 7, u32::MAX];

/// No channel has fewer credits.
const FEWEST_CREDITS: u64 = 8;

/// How far a channel's promises still hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Health {
    /// Every request succeeds.
    Sound,
    /// The sender has closed. The sends that completed are still delivered.
    SenderClosed,
    /// Any request may fail. One that succeeds still has the right bytes.
    Harmed,
}

/// The k-th message of a tag. Whichever side gets to it first chooses its length.
struct Message {
    number: usize,
    len: usize,
    send: Option<Request>,
    /// Whether it may go eagerly, under the highest limit in force since it was sent.
    may_be_eager: bool,
    went_eagerly: bool,
}

struct Receive {
    request: Request,
    /// The tag's index and k, for each buffer.
    parts: Vec<(usize, usize)>,
}

#[derive(Default)]
struct Lane {
    messages: Vec<Message>,
    sent: usize,
    posted: usize,
}

pub(super) struct Model {
    pub channel: Channel,
    pub health: Health,
    /// Whether the test still holds each end.
    pub sender_open: bool,
    pub receiver_open: bool,
    negotiated: usize,
    limit: usize,
    device_percent: u8,
    lanes: Vec<Lane>,
    receives: Vec<Receive>,
    last_len: usize,
    /// Sends that were within the limit when they were made.
    small_sends: u64,
}

impl Model {
    pub fn new(channel: Channel, limit: usize, device_percent: u8, rng: &mut Rng) -> Self {
        Self {
            channel,
            health: Health::Sound,
            sender_open: true,
            receiver_open: true,
            negotiated: limit,
            limit,
            device_percent,
            lanes: (0..rng.usize(1..=TAGS.len()))
                .map(|_| Lane::default())
                .collect(),
            receives: Vec::new(),
            last_len: 0,
            small_sends: 0,
        }
    }

    pub fn harm(&mut self, health: Health) {
        self.health = self.health.max(health);
    }

    fn message(&mut self, rng: &mut Rng, lane: usize, k: usize) -> &mut Message {
        while self.lanes[lane].messages.len() <= k {
            // The largest limits are there for their few credits. Their edges are slow to test.
            let edge = match self.limit > 64 << 10 && rng.u8(..8) > 0 {
                true => 200,
                false => self.limit,
            };
            self.last_len = match rng.u8(..32) {
                0..3 => 0,
                3..6 => 1,
                6..8 => edge.saturating_sub(1),
                8..11 => edge,
                11..14 => edge + 1,
                14..18 => rng.usize(..300),
                18..21 => rng.usize(..20_000),
                21 => rng.usize(60_000..280_000),
                // A row of equal lengths can be gathered into one write.
                _ => self.last_len.min(70_000),
            };
            self.lanes[lane].messages.push(Message {
                number: rng.usize(..1 << 16),
                len: self.last_len,
                send: None,
                may_be_eager: false,
                went_eagerly: false,
            });
        }
        &mut self.lanes[lane].messages[k]
    }

    fn shape(&self, rng: &mut Rng, lane: usize, len: usize) -> Shape {
        Shape {
            on_device: rng.u8(..100) < self.device_percent,
            len,
            tag: TAGS[lane],
        }
    }

    pub fn send_any(&mut self, cluster: &mut Cluster, rng: &mut Rng) {
        let lane = rng.usize(..self.lanes.len());
        self.send(cluster, rng, lane);
    }

    /// False if the channel took no send.
    fn send(&mut self, cluster: &mut Cluster, rng: &mut Rng, lane: usize) -> bool {
        if !self.sender_open {
            return false;
        }
        let k = self.lanes[lane].sent;
        let Message { number, len, .. } = *self.message(rng, lane, k);
        let (shape, stalls) = (
            self.shape(rng, lane, len),
            cluster.sent(self.channel).credit_stalls,
        );
        let Some(request) = self.allow_refusal(cluster.try_send(self.channel, number, shape))
        else {
            return false;
        };
        let (limit, stats) = (self.limit, cluster.sent(self.channel));
        let message = &mut self.lanes[lane].messages[k];
        message.send = Some(request);
        message.may_be_eager = message.fits(limit);
        let stalled = stats.credit_stalls > stalls;
        // With device memory at either end, a buffer that is at hand is written directly.
        let may_be_direct = self.device_percent > 0 && len > 0;
        message.went_eagerly = message.may_be_eager && !stalled;
        assert!(!stalled || (message.may_be_eager && stats.eager_messages >= FEWEST_CREDITS));
        self.small_sends += u64::from(message.may_be_eager && (stalled || !may_be_direct));
        self.lanes[lane].sent += 1;
        true
    }

    pub fn recv_any(&mut self, cluster: &mut Cluster, rng: &mut Rng) {
        let count = if rng.bool() {
            1
        } else {
            rng.usize(1..=MAX_GROUP)
        };
        let lanes: Vec<_> = (0..count).map(|_| rng.usize(..self.lanes.len())).collect();
        self.recv(cluster, rng, &lanes, false);
    }

    /// Moves messages of one tag in turn, each with its buffer posted ahead, and releases the
    /// requests that have ended. That is NCCL's habit, which the `at_once.rs` files are made for.
    pub fn stream(&mut self, cluster: &mut Cluster, rng: &mut Rng, count: usize) {
        let (lane, polls) = (rng.usize(..self.lanes.len()), [2, 20, 200][rng.usize(..3)]);
        for _ in 0..count {
            if self.lanes[lane].posted <= self.lanes[lane].sent {
                self.recv(cluster, rng, &[lane], false);
            }
            (0..polls).take_while(|_| cluster.poll()).for_each(drop);
            // A test judges the bytes, which damaged packets may have changed.
            if self.health != Health::Harmed {
                (self.requests().into_iter()).for_each(|(_, request)| _ = cluster.test(request));
            }
            if self.lanes[lane].sent < self.lanes[lane].posted {
                self.send(cluster, rng, lane);
            }
        }
    }

    /// Posts a buffer that is a byte too short for its message, unless that is empty.
    pub fn recv_too_short(&mut self, cluster: &mut Cluster, rng: &mut Rng) {
        self.harm(Health::Harmed);
        self.recv(cluster, rng, &[0], true);
    }

    /// False if the channel took no receive.
    fn recv(&mut self, cluster: &mut Cluster, rng: &mut Rng, lanes: &[usize], short: bool) -> bool {
        if !self.receiver_open {
            return false;
        }
        let (mut parts, mut shapes) = (Vec::<(usize, usize)>::new(), Vec::new());
        for &lane in lanes {
            let k = self.lanes[lane].posted + parts.iter().filter(|part| part.0 == lane).count();
            let len = self.message(rng, lane, k).len;
            let capacity = match short {
                true => len.saturating_sub(1),
                false => len + [0, 0, 1, 5000][rng.usize(..4)],
            };
            parts.push((lane, k));
            shapes.push(self.shape(rng, lane, capacity));
        }
        let Some(request) = self.allow_refusal(cluster.try_recv(self.channel, &shapes)) else {
            let lost = self.health == Health::SenderClosed
                && (parts.iter()).any(|&part| self.has_completed(cluster, part));
            assert!(!lost, "a completed send can no longer be received");
            return false;
        };
        lanes.iter().for_each(|&lane| self.lanes[lane].posted += 1);
        self.receives.push(Receive { request, parts });
        true
    }

    fn allow_refusal(&self, started: crate::Result<Request>) -> Option<Request> {
        let refused = |error: &_| assert_ne!(self.health, Health::Sound, "refused: {error:?}");
        started.inspect_err(refused).ok()
    }

    pub fn change_limit(&mut self, cluster: &mut Cluster, rng: &mut Rng) {
        if !self.sender_open {
            return;
        }
        let (most, any) = (self.negotiated, rng.usize(..=self.negotiated));
        self.limit = [0, most.min(1), any, most, most][rng.usize(..5)];
        let sender = cluster.sender(self.channel.from, self.channel.sender);
        assert!(sender.set_limit(most + 1).is_err());
        sender.set_limit(self.limit).unwrap();
        // A send that still waits may use a limit that has been raised.
        let messages = self.lanes.iter_mut().flat_map(|lane| &mut lane.messages);
        for message in messages.filter(|message| message.send.is_some()) {
            message.may_be_eager |= message.fits(self.limit);
        }
    }

    /// Gives every send its buffer, and every buffer its send.
    pub fn balance(&mut self, cluster: &mut Cluster, rng: &mut Rng) {
        for lane in 0..self.lanes.len() {
            while self.lanes[lane].sent < self.lanes[lane].posted && self.send(cluster, rng, lane) {
            }
            while self.lanes[lane].posted < self.lanes[lane].sent
                && self.recv(cluster, rng, &[lane], false)
            {}
        }
    }

    fn sent_messages(&self) -> impl Iterator<Item = &Message> {
        self.lanes
            .iter()
            .flat_map(|lane| &lane.messages[..lane.sent])
    }

    /// Each with the host that made it.
    pub fn requests(&self) -> Vec<(usize, Request)> {
        let sends = self.sent_messages().filter_map(|message| message.send);
        let receives = self.receives.iter().map(|r| (self.channel.to, r.request));
        (sends.map(|send| (self.channel.from, send)).chain(receives)).collect()
    }

    fn has_completed(&self, cluster: &mut Cluster, (lane, k): (usize, usize)) -> bool {
        let send = self.lanes[lane].messages[k].send;
        send.is_some_and(|send| matches!(cluster.test(send), Some(Ok(_))))
    }

    /// Checks the requests that have ended. If `settled`, all that can end must have.
    pub fn check(&self, cluster: &mut Cluster, settled: bool) {
        let sound = self.health == Health::Sound;
        for lane in &self.lanes {
            for (k, message) in lane.messages[..lane.sent].iter().enumerate() {
                let has_buffer = k < lane.posted;
                match cluster.test(message.send.expect("it was sent")) {
                    Some(Ok(_)) => assert!(has_buffer || message.may_be_eager, "it did not wait"),
                    Some(Err(error)) => assert!(!sound, "a send failed: {error:?}"),
                    None => assert!(
                        !(settled && (has_buffer || message.went_eagerly)),
                        "a send of {} bytes hangs",
                        message.len
                    ),
                }
            }
        }
        for Receive { request, parts } in &self.receives {
            let all_sent = parts.iter().all(|&(lane, k)| k < self.lanes[lane].sent);
            match cluster.test(*request) {
                Some(Ok(received)) => {
                    assert!(all_sent, "a receive has a message that was not sent");
                    for (&(lane, k), bytes) in parts.iter().zip(received) {
                        let Message { number, len, .. } = self.lanes[lane].messages[k];
                        assert_eq!(bytes.len(), len, "message {k} of tag {}", TAGS[lane]);
                        assert!(bytes == payload(number, len), "message {k} has wrong bytes");
                    }
                }
                Some(Err(error)) => {
                    let error = error.clone();
                    assert!(!sound, "a receive failed: {error:?}");
                    let lost = self.health == Health::SenderClosed
                        && parts.iter().all(|&part| self.has_completed(cluster, part));
                    assert!(!lost, "completed sends were not delivered: {error:?}");
                }
                None => assert!(!(settled && all_sent), "a receive hangs"),
            }
        }
    }

    /// Checks the counters of a sound channel on which every request has ended.
    pub fn check_counters(&self, cluster: &mut Cluster) {
        let (mut sent, mut received) = (cluster.sent(self.channel), cluster.received(self.channel));
        let sum = |each: fn(&Message) -> u64| self.sent_messages().map(each).sum::<u64>();
        assert_eq!(sent.eager_messages + sent.rendezvous_messages, sum(|_| 1));
        assert_eq!(
            sent.eager_bytes + sent.rendezvous_bytes,
            sum(|m| m.len as u64)
        );
        assert_eq!(sent.empty_messages, sum(|m| (m.len == 0).into()));
        let eager = self.small_sends - sent.credit_stalls..=sum(|m| m.may_be_eager.into());
        assert!(eager.contains(&sent.eager_messages), "{eager:?}: {sent:?}");
        assert!(received.unexpected_messages <= received.eager_messages);
        (sent.credit_stalls, received.unexpected_messages) = (0, 0);
        assert_eq!(sent, received);
    }
}

impl Message {
    /// The rule for the eager path, as the manual states it.
    fn fits(&self, limit: usize) -> bool {
        limit > 0 && self.len <= limit
    }
}
