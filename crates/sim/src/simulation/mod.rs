//! A fleet in simulated time. `docs/simulation.md` states the model.
//!
//! Engines write real event batches, which reach the real index after a delay. A rule sees those
//! scores, the ends of its own requests and the engines' reported load, and nothing else.

mod baseline;
mod dispatch;
mod outcome;
mod pooled;
mod programs;
mod replicas;
mod setup;
mod worker;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvatlas_events::Signal;
use kvatlas_fleet::{Fleet, Limits, Stream, StreamOptions, UPKEEP_INTERVAL};
use kvatlas_route::POLL_INTERVAL;
use slab::Slab;

pub use self::dispatch::Rule;
use self::dispatch::{Dispatcher, Scene};
pub use self::outcome::Outcome;
use self::outcome::Tally;
pub use self::pooled::Pooled;
pub use self::setup::Setup;
use self::worker::{Progress, Steps, Worker};
use crate::users::{Crowd, User};
use crate::{Arrival, Script};

/// By this share a recorded pause varies from run to run.
const PAUSE_SPREAD: f64 = 0.05;
const MODEL: &str = "simulated";
/// Engines are asked for their load at every second upkeep, as `serve` does by default.
const UPKEEPS_PER_REPORT: u128 = 2;

/// What ties a worker to the simulation's clock and to the index.
struct Link {
    stream: Arc<Stream>,
    /// The steps under way, and when they began.
    steps: Option<(Steps, Duration)>,
    undelivered: VecDeque<Vec<u8>>,
    next_seq: u64,
}

impl Link {
    fn steps_end(&self) -> Option<Duration> {
        self.steps.map(|(Steps { each, count }, began)| began + each * count)
    }
}

/// Who sends the next request when an answer has ended.
enum Senders {
    Nobody,
    Crowd(Crowd, Vec<User>),
    /// Each of its requests counts as a user.
    Script(Arc<Script>, Rng),
}

/// A request that has arrived and not ended.
struct Job {
    arrival: Arc<Arrival>,
    user: Option<usize>,
    ttft: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    BatchArrives {
        worker: usize,
    },
    /// Unless they have been cut short since.
    StepsEnd {
        worker: usize,
    },
    UserAsks {
        user: usize,
    },
    /// It comes after all requests that arrive at the same time, so that they share a step.
    WorkerWakes {
        worker: usize,
    },
    /// While a router holds requests, which time alone may release.
    Tick,
}

pub struct Simulation {
    setup: Setup,
    fleet: Fleet,
    workers: Vec<Worker>,
    links: Vec<Link>,
    has_events: bool,
    dispatcher: Box<dyn Dispatcher>,
    jobs: Slab<Job>,
    held: usize,
    is_ticking: bool,
    senders: Senders,
    events: BinaryHeap<Reverse<(Duration, Event)>>,
    start: Instant,
    now: Duration,
    tally: Tally,
}

impl Simulation {
    pub fn new(setup: Setup, rule: Rule) -> Self {
        let fleet = Fleet::new(Limits {
            memory_bytes: usize::MAX,
            silent_tier_blocks: usize::MAX,
            silent_tier_age: Duration::MAX,
            ..Limits::default()
        });
        let start = Instant::now();
        let link = |number: usize| {
            let stream = fleet.open(&number.to_string(), 0, MODEL, StreamOptions::default());
            fleet.handle(&stream, Signal::Connected { can_replay: false }, start);
            Link { stream, steps: None, undelivered: VecDeque::new(), next_seq: 0 }
        };
        let links: Vec<_> = (0..setup.workers.get()).map(link).collect();
        Self {
            dispatcher: rule.start(&setup, links.iter().map(|it| &it.stream)),
            workers: (0..links.len()).map(|number| Worker::new(setup, number as u64)).collect(),
            tally: Tally::new(&setup),
            has_events: rule != Rule::AffinityOnly,
            setup,
            fleet,
            links,
            jobs: Slab::new(),
            held: 0,
            is_ticking: false,
            senders: Senders::Nobody,
            events: BinaryHeap::new(),
            start,
            now: Duration::ZERO,
        }
    }

    /// Arrivals must come in the order of their times.
    pub fn arrive(&mut self, arrival: Arc<Arrival>) {
        self.run_before(arrival.time);
        self.set_clock(arrival.time);
        self.submit(arrival, None);
    }

    /// Lets every request end.
    pub fn finish(mut self) -> Outcome {
        self.run_before(Duration::MAX);
        self.outcome()
    }

    /// Requests that are still waiting at the end count with the time that they have waited.
    pub fn play(mut self, crowd: Crowd) -> Outcome {
        let mut seeds = Rng::with_seed(self.setup.seed);
        let mut users = Vec::new();
        for user in 0..crowd.users {
            let (new, begins) = User::new(&crowd, seeds.u64(..));
            users.push(new);
            self.after(begins, Event::UserAsks { user });
        }
        let end = crowd.duration;
        self.senders = Senders::Crowd(crowd, users);
        self.run_before(end);
        self.now = end;
        for (_, job) in self.jobs.iter().filter(|(_, job)| job.ttft.is_none()) {
            self.tally.count_wait(end - job.arrival.time);
        }
        self.outcome()
    }

    /// The mean of the script's runs. Workers take the `cache_shares` in turn, each as a multiple of the setup's cache.
    pub fn replay(setup: Setup, rule: Rule, script: &Arc<Script>, cache_shares: &[f64]) -> Outcome {
        let mut seeds = Rng::with_seed(setup.seed);
        let run = |_| {
            Self::new(Setup { seed: seeds.u64(..), ..setup }, rule).replay_once(script.clone(), cache_shares)
        };
        Outcome::mean(&Vec::from_iter((0..script.runs()).map(run)))
    }

    fn replay_once(mut self, script: Arc<Script>, cache_shares: &[f64]) -> Outcome {
        for ((worker, share), seed) in self.workers.iter_mut().zip(cache_shares.iter().cycle()).zip(0..) {
            let tokens = (self.setup.cache_tokens as f64 * share).round() as usize;
            let cache_tokens = tokens.max(self.setup.block_size.get() as usize);
            *worker = Worker::new(Setup { cache_tokens, ..self.setup }, seed);
        }
        for (worker, tokens) in script.warm_prefixes() {
            let worker = worker % self.workers.len();
            self.workers[worker].preload(&tokens);
            self.publish(worker);
            self.deliver_batch(worker);
        }
        script.beginnings().for_each(|(user, time)| self.after(time, Event::UserAsks { user }));
        self.senders = Senders::Script(script, Rng::with_seed(self.setup.seed));
        self.finish()
    }

    fn outcome(self) -> Outcome {
        self.tally.finish(
            self.now,
            self.workers.iter().map(|it| it.preemptions).sum(),
            self.dispatcher.refusals(),
        )
    }

    fn run_before(&mut self, end: Duration) {
        while let Some(&Reverse((time, event))) = self.events.peek().filter(|Reverse((time, _))| *time < end)
        {
            self.events.pop();
            match event {
                Event::StepsEnd { worker } if self.links[worker].steps_end() != Some(time) => continue,
                Event::Tick if self.held == 0 => {
                    self.is_ticking = false;
                    continue;
                }
                _ => self.set_clock(time),
            }
            match event {
                Event::BatchArrives { worker } => self.deliver_batch(worker),
                Event::StepsEnd { worker } => self.end_steps(worker),
                Event::WorkerWakes { worker } => self.begin_steps(worker),
                Event::UserAsks { user } => {
                    let arrival = match &self.senders {
                        Senders::Nobody => continue,
                        Senders::Crowd(_, users) => users[user].request(time),
                        Senders::Script(script, _) => script.arrival(user, time),
                    };
                    self.submit(arrival.into(), Some(user));
                }
                Event::Tick => {
                    self.is_ticking = false;
                    self.dispatch();
                }
            }
        }
    }

    /// Does the last upkeep that falls before `time`. Nothing has changed since any earlier one.
    fn set_clock(&mut self, time: Duration) {
        let [before, after] = [self.now, time].map(|time| time.as_nanos() / UPKEEP_INTERVAL.as_nanos());
        if after > before {
            let then = self.start + Duration::from_nanos_u128(after * UPKEEP_INTERVAL.as_nanos());
            self.fleet.upkeep(then);
            self.dispatcher.upkeep(then);
            if after / UPKEEPS_PER_REPORT > before / UPKEEPS_PER_REPORT {
                for (link, worker) in self.links.iter().zip(&self.workers) {
                    self.dispatcher.report_load(&link.stream, worker.load(), then);
                }
            }
        }
        self.now = self.now.max(time);
    }

    fn after(&mut self, delay: Duration, event: Event) {
        self.events.push(Reverse((self.now + delay, event)));
    }

    fn submit(&mut self, arrival: Arc<Arrival>, user: Option<usize>) {
        let key = self.jobs.insert(Job { arrival: arrival.clone(), user, ttft: None });
        let scene = Scene { fleet: &self.fleet, workers: &self.workers, now: self.start + self.now };
        self.dispatcher.submit(key, arrival, scene);
        self.held += 1;
        self.dispatch();
    }

    /// Sends on whatever the router releases now.
    fn dispatch(&mut self) {
        while self.held > 0 {
            let scene = Scene { fleet: &self.fleet, workers: &self.workers, now: self.start + self.now };
            let Some((key, worker)) = self.dispatcher.poll(scene) else { break };
            self.held -= 1;
            self.tally.count_request(worker);
            self.workers[worker].add(key, &self.jobs[key].arrival);
            self.wake(worker);
        }
        if self.held > 0 && !std::mem::replace(&mut self.is_ticking, true) {
            self.after(POLL_INTERVAL, Event::Tick);
        }
    }

    /// A worker looks at its queue after the step that it is in.
    fn wake(&mut self, worker: usize) {
        let Some((steps, began)) = &mut self.links[worker].steps else {
            return self.after(Duration::ZERO, Event::WorkerWakes { worker });
        };
        let begun = (self.now - *began).as_nanos() / steps.each.as_nanos().max(1) + 1;
        if begun < steps.count.into() {
            steps.count = begun as u32;
            self.events.push(Reverse((*began + steps.each * steps.count, Event::StepsEnd { worker })));
        }
    }

    fn begin_steps(&mut self, worker: usize) {
        if self.links[worker].steps.is_none()
            && let Some(steps) = self.workers[worker].begin()
        {
            self.links[worker].steps = Some((steps, self.now));
            self.after(steps.each * steps.count, Event::StepsEnd { worker });
        }
    }

    fn end_steps(&mut self, worker: usize) {
        let Some((steps, _)) = self.links[worker].steps.take() else { return };
        let mut progress = Vec::new();
        self.workers[worker].end(steps.count, &mut progress);
        if self.publish(worker) {
            self.after(self.setup.event_delay, Event::BatchArrives { worker });
        }
        progress.iter().for_each(|progress| self.note(progress));
        if !progress.is_empty() {
            self.dispatch();
        }
        self.begin_steps(worker);
    }

    /// Returns whether there was a batch.
    fn publish(&mut self, worker: usize) -> bool {
        let batch = std::mem::take(&mut self.workers[worker].events);
        let is_sent = self.has_events && !batch.is_empty();
        if is_sent {
            self.links[worker].undelivered.push_back(batch.finish(self.now.as_secs_f64(), 0));
        }
        is_sent
    }

    fn note(&mut self, progress: &Progress) {
        match *progress {
            Progress::FirstToken { key, cached_tokens } => {
                let job = &mut self.jobs[key];
                self.tally.count_wait(*job.ttft.insert(self.now.saturating_sub(job.arrival.time)));
                self.tally.count_prefill(job.arrival.tokens.len(), cached_tokens);
                self.dispatcher.first_token(key, self.start + self.now);
            }
            Progress::End { key } => {
                let Job { arrival, user, ttft } = self.jobs.remove(key);
                self.dispatcher.release(key, self.start + self.now);
                self.tally.count_end(ttft.unwrap_or_default(), self.now.saturating_sub(arrival.time));
                let next = user.and_then(|user| match &mut self.senders {
                    Senders::Nobody => None,
                    Senders::Crowd(crowd, users) => Some((user, users[user].go_on(crowd))),
                    Senders::Script(script, rng) => {
                        let factor = 1.0 + PAUSE_SPREAD * (2.0 * rng.f64() - 1.0);
                        script.next(user).map(|(next, pause)| (next, pause.mul_f64(factor)))
                    }
                });
                if let Some((user, pause)) = next {
                    self.after(pause, Event::UserAsks { user });
                }
            }
        }
    }

    fn deliver_batch(&mut self, worker: usize) {
        let Link { stream, undelivered, next_seq, .. } = &mut self.links[worker];
        if let Some(payload) = undelivered.pop_front() {
            self.fleet.handle(
                stream,
                Signal::Live { seq: *next_seq, payload: &payload },
                self.start + self.now,
            );
            *next_seq += 1;
        }
    }
}
