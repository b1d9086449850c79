//! A fleet in simulated time. `docs/simulation.md` states the model.
//!
//! Engines write real event batches, which reach the real index after a delay. A rule sees those
//! scores, the ends of its own requests and the engines' reported load, and nothing else.

mod baseline;
mod dispatch;
mod outcome;
mod programs;
mod replicas;
mod worker;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::num::{NonZeroU32, NonZeroUsize};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvatlas_events::{BatchWriter, Signal};
use kvatlas_fleet::{Fleet, Limits, Stream, StreamOptions, UPKEEP_INTERVAL};
use kvatlas_route::POLL_INTERVAL;
use slab::Slab;

pub use self::dispatch::Rule;
use self::dispatch::{Dispatcher, Scene};
pub use self::outcome::Outcome;
use self::outcome::Tally;
use self::worker::{Progress, Steps, Worker};
use crate::users::{Crowd, User};
use crate::{Arrival, BlockPool};

const MODEL: &str = "simulated";
/// Engines are asked for their load at every second upkeep, as `serve` does by default.
const UPKEEPS_PER_REPORT: u128 = 2;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub workers: NonZeroUsize,
    /// Of each worker.
    pub cache_tokens: usize,
    /// Of each worker's tier in CPU memory.
    pub offload_tokens: usize,
    pub block_size: NonZeroU32,
    /// The most that one step computes.
    pub step_tokens: usize,
    pub prefill_tokens_per_second: f64,
    pub offload_tokens_per_second: f64,
    pub output_token_time: Duration,
    /// What each token of the decoding requests' contexts adds to a step.
    pub context_token_time: Duration,
    /// The share by which each other request on a worker lengthens `output_token_time`.
    pub batch_slowdown: f64,
    pub event_delay: Duration,
    /// For the default policy. `None` turns its queue off.
    pub queue_timeout: Option<Duration>,
    /// Routers that take turns.
    pub replicas: NonZeroUsize,
    /// Otherwise they know of each other through the engines' load alone.
    pub shares_leases: bool,
    /// A request whose first token comes within it counts for the goodput.
    pub ttft_target: Duration,
    pub seed: u64,
}

impl Setup {
    /// What a worker can keep. Its offload tier holds a copy of what its GPU does.
    fn room_tokens(&self) -> usize {
        self.cache_tokens.max(self.offload_tokens)
    }
}

/// One cache as large as all the workers' together, with no queue before it.
pub struct Pooled {
    pool: BlockPool,
    prompt_tokens: usize,
    cached_tokens: usize,
}

impl Pooled {
    pub fn new(setup: &Setup) -> Self {
        let blocks =
            (setup.room_tokens() / setup.block_size.get() as usize).saturating_mul(setup.workers.get());
        Self { pool: BlockPool::new(setup.block_size, blocks, 0), prompt_tokens: 0, cached_tokens: 0 }
    }

    pub fn arrive(&mut self, arrival: &Arrival) {
        self.prompt_tokens += arrival.tokens.len();
        self.cached_tokens += self.pool.cached_tokens(&arrival.tokens);
        self.pool.admit(&[&arrival.tokens[..], &arrival.reply].concat(), &mut BatchWriter::default());
    }

    pub fn hit_rate(&self) -> f64 {
        self.cached_tokens as f64 / self.prompt_tokens.max(1) as f64
    }
}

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
    crowd: Option<(Crowd, Vec<User>)>,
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
            crowd: None,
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
        let mut seeds = fastrand::Rng::with_seed(self.setup.seed);
        let mut users = Vec::new();
        for user in 0..crowd.users {
            let (new, begins) = User::new(&crowd, seeds.u64(..));
            users.push(new);
            self.after(begins, Event::UserAsks { user });
        }
        let end = crowd.duration;
        self.crowd = Some((crowd, users));
        self.run_before(end);
        self.now = end;
        for (_, job) in self.jobs.iter().filter(|(_, job)| job.ttft.is_none()) {
            self.tally.count_wait(end - job.arrival.time);
        }
        self.outcome()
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
                    let Some((_, users)) = &self.crowd else { continue };
                    self.submit(users[user].request(time).into(), Some(user));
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
        let batch = std::mem::take(&mut self.workers[worker].events);
        if self.has_events && !batch.is_empty() {
            self.links[worker].undelivered.push_back(batch.finish(self.now.as_secs_f64(), 0));
            self.after(self.setup.event_delay, Event::BatchArrives { worker });
        }
        progress.iter().for_each(|progress| self.note(progress));
        if !progress.is_empty() {
            self.dispatch();
        }
        self.begin_steps(worker);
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
                if let Some((user, (crowd, users))) = user.zip(self.crowd.as_mut()) {
                    let pause = users[user].go_on(crowd);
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
