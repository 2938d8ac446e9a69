//! Random programs on random clusters. A seed decides everything, the network included.

use std::time::Duration;

use fastrand::Rng;
use proptest::prelude::{Strategy, any};
use proptest::test_runner::{Config, TestRunner};

use super::cluster::{Cluster, Options, TIMEOUT};
use super::model::{Health, Model};
use super::requests::Request;
use crate::fabric::simulated::{Fault, Profile, Weather};
use crate::protocol::Caller;

/// Names the one seed to run, instead of `PROPTEST_CASES` random ones.
const SEED_VARIABLE: &str = "SIMULATION_SEED";

/// The two largest leave a channel few credits.
const LIMITS: [usize; 10] = [0, 0, 1, 100, 1000, 8192, 8192, 20_000, 256 << 10, 256 << 10];

/// Runs `case` on many seeds. A failure tells how to run its seed again.
pub(super) fn for_random_seeds(case: fn(u64)) {
    if let Ok(seed) = std::env::var(SEED_VARIABLE) {
        return case(seed.parse().expect("the seed is a decimal number"));
    }
    let config = Config {
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&any::<u64>().no_shrink(), |seed| {
        case(seed);
        Ok(())
    });
    if let Err(proptest::test_runner::TestError::Fail(reason, seed)) = &outcome {
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        panic!("{reason}\nreplay it with: {SEED_VARIABLE}={seed} cargo test --lib {test}");
    }
    outcome.unwrap();
}

pub(super) struct Program {
    pub cluster: Cluster,
    models: Vec<Model>,
    pub rng: Rng,
    limits: Vec<usize>,
}

impl Program {
    /// One to three hosts with settings of their own, and channels between any two, or one.
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let profile = Profile::ALL[rng.usize(..Profile::ALL.len())]();
        let device_percent = [0, 30][usize::from(profile.capabilities.cuda && rng.bool())];
        let mut cluster = Cluster::new(seed, profile, Weather::random(&mut rng));
        let (mut limits, mut limit) = (Vec::new(), 0);
        for host in 0..[1, 2, 2, 2, 3, 3][rng.usize(..6)] {
            if host == 0 || rng.u8(..3) == 0 {
                limit = LIMITS[rng.usize(..LIMITS.len())];
            }
            limits.push(limit);
            cluster.open(Options {
                force_write_done: rng.u8(..8) == 0,
                caller: [Caller::Program, Caller::Nccl][rng.usize(..2)],
                ..Options::limit(limit).rails([1, 1, 1, 2, 2, 3, 4][rng.usize(..7)])
            });
        }
        let (mut models, hosts) = (Vec::new(), limits.len());
        while models.is_empty() || (models.len() < 4 && rng.bool()) {
            let from = rng.usize(..hosts);
            let to = (from + [0, 1, 1, 1, 2][rng.usize(..5)]) % hosts;
            // Both at once, so that their hellos cross.
            let ways = &[(from, to), (to, from)][..1 + usize::from(from != to && rng.bool())];
            let senders = Vec::from_iter(ways.iter().map(|&(a, b)| cluster.start_connecting(a, b)));
            for (&(from, to), sender) in ways.iter().zip(senders) {
                let channel = cluster.finish_connecting(from, to, sender);
                let limit = limits[from].min(limits[to]);
                assert_eq!(cluster.sender(from, sender).limit(), limit);
                let receiver = cluster.receiver(to, channel.receiver);
                assert_eq!(receiver.limit(), limit);
                models.push(Model::new(channel, limit, device_percent, &mut rng));
            }
        }
        Self {
            cluster,
            models,
            rng,
            limits,
        }
    }

    /// Makes a few calls on one channel, or lets the network move a little.
    pub fn step(&mut self) {
        let (cluster, rng) = (&mut self.cluster, &mut self.rng);
        let index = rng.usize(..self.models.len());
        let model = &mut self.models[index];
        let burst = [1, 1, 2, 4, 12][rng.usize(..5)];
        match rng.u8(..20) {
            0..5 => (0..burst).for_each(|_| model.send_any(cluster, rng)),
            5..8 => (0..burst.min(3)).for_each(|_| model.recv_any(cluster, rng)),
            8 => model.change_limit(cluster, rng),
            9 => cluster.tick(Duration::from_millis(rng.u64(..30))),
            10 | 11 => {
                let host = rng.usize(..cluster.hosts.len());
                if !cluster.hosts[host].stopped {
                    (0..burst).for_each(|_| _ = cluster.core(host).poll());
                }
            }
            12..16 => model.stream(cluster, rng, 2 * burst),
            _ => (0..2 * burst).for_each(|_| _ = cluster.poll()),
        }
    }

    /// Lets any request fail.
    pub fn harm_all(&mut self) {
        (self.models.iter_mut()).for_each(|model| model.harm(Health::Harmed));
    }

    /// Each with the host that made it.
    pub fn requests(&self) -> Vec<(usize, Request)> {
        self.models.iter().flat_map(Model::requests).collect()
    }

    fn check(&mut self, settled: bool) {
        (self.models.iter()).for_each(|model| model.check(&mut self.cluster, settled));
    }

    fn balance(&mut self) {
        (self.models.iter_mut()).for_each(|model| model.balance(&mut self.cluster, &mut self.rng));
    }

    fn close_sender(&mut self, index: usize) {
        let model = &mut self.models[index];
        if std::mem::take(&mut model.sender_open) {
            self.cluster
                .close_sender(model.channel.from, model.channel.sender);
        }
    }

    fn close_receiver(&mut self, index: usize) {
        let model = &mut self.models[index];
        if std::mem::take(&mut model.receiver_open) {
            self.cluster
                .close_receiver(model.channel.to, model.channel.receiver);
        }
    }

    fn close_channels(&mut self) {
        for index in 0..self.models.len() {
            self.close_sender(index);
            self.close_receiver(index);
        }
    }
}

#[test]
fn every_message_meets_the_buffer_that_the_model_says() {
    for_random_seeds(|seed| _ = run_sound_program(seed));
}

#[test]
fn random_programs_take_each_usual_path_often() {
    let programs = Vec::from_iter((0..40).map(run_sound_program));
    let sum = |each: fn(&Cluster) -> usize| programs.iter().map(each).sum::<usize>();
    let taken = [
        sum(|it| it.at_once.eager_sends),
        sum(|it| it.at_once.writes),
        sum(|it| it.at_once.receives),
    ];
    let requests = sum(|it| it.records.len());
    let is_often = |&count: &usize| 50 * count >= requests;
    assert!(taken.iter().all(is_often), "{taken:?} of {requests}");
}

fn run_sound_program(seed: u64) -> Cluster {
    let mut program = Program::new(seed);
    for _ in 0..program.rng.usize(1..24) {
        program.step();
        match program.rng.u8(..12) {
            0 => program.check(false),
            1 => {
                program.cluster.settle();
                program.check(true);
            }
            _ => {}
        }
    }
    program.balance();
    program.cluster.settle();
    program.check(true);
    (program.models.iter()).for_each(|model| model.check_counters(&mut program.cluster));

    program.close_channels();
    let cluster = &mut program.cluster;
    cluster.settle();
    for (host, &limit) in program.limits.iter().enumerate() {
        cluster.assert_empty(host);
        let stats = cluster.core(host).stats();
        assert_eq!(stats.packets_dropped, 0);
        assert!(limit > 0 || stats.eager_pool_bytes == 0);
    }
    program.cluster
}

/// A program that suffers faults, and knows which channels they may harm.
struct Ordeal {
    program: Program,
    /// Pairs of hosts that may have lost touch. Only that excuses an engine's last resort.
    severed: Vec<(usize, usize)>,
}

impl Ordeal {
    fn sever(&mut self, host: usize, peer: Option<usize>) {
        for model in &mut self.program.models {
            let (from, to) = (model.channel.from, model.channel.to);
            let hit = |a, b| a == host && peer.is_none_or(|peer| peer == b);
            if hit(from, to) || hit(to, from) {
                model.harm(Health::Harmed);
                self.severed.push((from, to));
            }
        }
    }

    /// Deregisters and frees the memory of a request that may be under way.
    fn abort(&mut self, index: usize, position: usize) {
        let Program {
            cluster, models, ..
        } = &mut self.program;
        let (host, request) = models[index].requests()[position];
        if cluster.hosts[host].stopped || cluster.is_freed(request) {
            return;
        }
        let (channel, was_closed) = (models[index].channel, cluster.is_closed(host));
        models[index].harm(Health::Harmed);
        cluster.abort(request);
        if cluster.is_closed(host) && !was_closed {
            let excused = self.severed.contains(&(channel.from, channel.to));
            assert!(excused, "a deregistration closed the engine for no reason");
            self.sever(host, None);
        }
    }

    fn strike(&mut self) {
        let Program {
            cluster,
            models,
            rng,
            ..
        } = &mut self.program;
        let index = rng.usize(..models.len());
        let (from, to) = (models[index].channel.from, models[index].channel.to);
        let (host, awake) = (if rng.bool() { from } else { to }, |h: usize| {
            !cluster.hosts[h].stopped
        });
        match rng.u8(..16) {
            _ if !awake(from) || !awake(to) => {}
            0 | 1 => {
                models[index].harm(Health::SenderClosed);
                self.program.close_sender(index);
            }
            2 => {
                models[index].harm(Health::Harmed);
                self.program.close_receiver(index);
            }
            3 => models[index].recv_too_short(cluster, rng),
            4..7 => {
                if let Some(position) = rng.choice(0..models[index].requests().len()) {
                    self.abort(index, position);
                }
            }
            7 => {
                for model in models {
                    if model.channel.to == host {
                        model.harm(Health::Harmed);
                    } else if model.channel.from == host {
                        model.harm(Health::SenderClosed);
                    }
                }
                cluster.shut_down(host);
            }
            8 => {
                cluster.kill(host);
                self.sever(host, None);
            }
            9 => {
                cluster.hosts[host].stopped = true;
                for model in models {
                    model.sender_open &= model.channel.from != host;
                    model.receiver_open &= model.channel.to != host;
                }
                self.sever(host, None);
            }
            10 if from != to => {
                cluster
                    .network
                    .cut(from, to, rng.bool().then(|| rng.usize(..2)));
                self.sever(from, Some(to));
            }
            10 | 11 => {
                let harmless = [Fault::StrayError, Fault::FailedReceive];
                (0..rng.usize(1..6)).for_each(|n| cluster.network.arm(host, harmless[n % 2]));
            }
            _ => {
                let faults = [
                    Fault::FailedPost,
                    Fault::FailedTransfer,
                    Fault::FailedRegistration,
                    Fault::LostPacket,
                    Fault::LostWrite,
                ];
                cluster.network.arm(host, faults[rng.usize(..faults.len())]);
                self.sever(host, None);
            }
        }
    }
}

#[test]
fn faults_end_requests_in_time_and_spare_other_channels() {
    for_random_seeds(|seed| {
        let (program, severed) = (Program::new(seed), Vec::new());
        let mut ordeal = Ordeal { program, severed };
        for _ in 0..ordeal.program.rng.usize(1..=3) {
            (0..ordeal.program.rng.usize(..8)).for_each(|_| ordeal.program.step());
            ordeal.strike();
            ordeal.program.check(false);
        }
        let program = &mut ordeal.program;
        (0..program.rng.usize(..4)).for_each(|_| program.step());
        program.balance();

        // One side may learn of a failure only from the other's silence: two timeouts.
        let mut open = program.requests();
        program.cluster.run_until(3 * TIMEOUT, |cluster| {
            let mut has_ended = |(host, request): &mut (usize, _)| {
                cluster.hosts[*host].stopped || cluster.test(*request).is_some()
            };
            while open.pop_if(&mut has_ended).is_some() {}
            open.is_empty()
        });
        program.check(false);

        for index in 0..ordeal.program.models.len() {
            let count = ordeal.program.models[index].requests().len();
            (0..count).for_each(|position| ordeal.abort(index, position));
        }
        if ordeal.severed.is_empty() {
            ordeal.program.close_channels();
            let cluster = &mut ordeal.program.cluster;
            let hosts = 0..cluster.hosts.len();
            let channels = |c: &mut Cluster, host| c.core(host).stats().channels;
            cluster.run_until(TIMEOUT, |c| {
                hosts.clone().all(|host| channels(c, host) == 0)
            });
            hosts.for_each(|host| cluster.assert_empty(host));
        }
    });
}
