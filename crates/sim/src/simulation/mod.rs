//! A fleet in simulated time. `docs/simulation.md` states the model.
//!
//! Engines write real event batches, which reach the real index after a delay. A rule sees those
//! scores, the ends of its own requests and the engines' reported load, and nothing else.

mod baseline;
mod dispatch;
mod outcome;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::num::{NonZeroU32, NonZeroUsize};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvatlas_events::{BatchWriter, Signal};
use kvatlas_fleet::{Fleet, Limits, Prompt, Stream, StreamOptions, UPKEEP_INTERVAL};
use kvatlas_route::EngineLoad;

use self::baseline::Rival;
pub use self::dispatch::Rule;
use self::dispatch::{Dispatcher, Replicas};
pub use self::outcome::Outcome;
use self::outcome::Tally;
use crate::{Arrival, BlockPool};

const MODEL: &str = "simulated";
/// Engines are asked for their load at every second upkeep, as `serve` does by default.
const UPKEEPS_PER_REPORT: u128 = 2;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub workers: NonZeroUsize,
    /// Of each worker.
    pub cache_tokens: usize,
    pub block_size: NonZeroU32,
    pub prefill_tokens_per_second: f64,
    pub output_token_time: Duration,
    /// The share by which each other request on a worker lengthens `output_token_time`.
    pub batch_slowdown: f64,
    pub event_delay: Duration,
    /// Routers that take turns.
    pub replicas: NonZeroUsize,
    /// Otherwise they know of each other through the engines' load alone.
    pub shares_leases: bool,
    pub seed: u64,
}

impl Setup {
    fn pool(&self, workers: usize, hash_seed: u64) -> BlockPool {
        let blocks = self.cache_tokens / self.block_size.get() as usize;
        BlockPool::new(self.block_size, blocks.saturating_mul(workers), hash_seed)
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
        Self { pool: setup.pool(setup.workers.get(), 0), prompt_tokens: 0, cached_tokens: 0 }
    }

    pub fn arrive(&mut self, arrival: &Arrival) {
        self.prompt_tokens += arrival.tokens.len();
        self.cached_tokens += self.pool.cached_tokens(&arrival.tokens);
        self.pool.admit(&arrival.tokens, &mut BatchWriter::default());
    }

    pub fn hit_rate(&self) -> f64 {
        self.cached_tokens as f64 / self.prompt_tokens.max(1) as f64
    }
}

struct Worker {
    stream: Arc<Stream>,
    pool: BlockPool,
    /// The first is being prefilled.
    queue: VecDeque<(usize, Arc<Arrival>)>,
    decoding: u32,
    undelivered: VecDeque<Vec<u8>>,
    next_seq: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    BatchArrives { worker: usize },
    PrefillEnds { worker: usize },
    RequestEnds { worker: usize, booking: usize, arrived: Duration },
}

pub struct Simulation {
    setup: Setup,
    fleet: Fleet,
    workers: Vec<Worker>,
    dispatcher: Box<dyn Dispatcher>,
    events: BinaryHeap<Reverse<(Duration, Event)>>,
    start: Instant,
    now: Duration,
    tally: Tally,
}

impl Simulation {
    pub fn new(setup: Setup, rule: Rule) -> Self {
        let fleet = Fleet::new(Limits { memory_bytes: usize::MAX, ..Limits::default() });
        let start = Instant::now();
        let start_worker = |number: usize| {
            let stream = fleet.open(&number.to_string(), 0, MODEL, StreamOptions::default());
            fleet.handle(&stream, Signal::Connected { can_replay: false }, start);
            let (pool, queue, undelivered) = (setup.pool(1, number as u64), VecDeque::new(), VecDeque::new());
            Worker { stream, pool, queue, decoding: 0, undelivered, next_seq: 0 }
        };
        let workers: Vec<_> = (0..setup.workers.get()).map(start_worker).collect();
        let dispatcher: Box<dyn Dispatcher> = match rule {
            Rule::Ours(policy) => Box::new(Replicas::new(policy, &setup, &workers)),
            Rule::Baseline(baseline) => Box::new(Rival::new(baseline, &setup)),
        };
        let (events, tally) = (BinaryHeap::new(), Tally::new(workers.len()));
        Self { setup, fleet, workers, dispatcher, events, start, now: Duration::ZERO, tally }
    }

    /// Arrivals must come in the order of their times.
    pub fn arrive(&mut self, arrival: Arc<Arrival>) {
        self.run_until(arrival.time);
        self.set_clock(arrival.time);
        let (prompt, now) = (Prompt { tokens: &arrival.tokens, ..Prompt::default() }, self.start + self.now);
        let booked = self.fleet.score(MODEL, prompt, |scores| self.dispatcher.book(&scores, now));
        let (worker, booking) = booked.ok().flatten().expect("the model has healthy workers");
        self.workers[worker].queue.push_back((booking, arrival));
        if self.workers[worker].queue.len() == 1 {
            self.begin_prefill(worker);
        }
    }

    /// Lets every request end.
    pub fn finish(mut self) -> Outcome {
        self.run_until(Duration::MAX);
        self.tally.finish()
    }

    fn run_until(&mut self, end: Duration) {
        while let Some(&Reverse((time, event))) = self.events.peek().filter(|Reverse((time, _))| *time <= end)
        {
            self.events.pop();
            self.set_clock(time);
            match event {
                Event::BatchArrives { worker } => self.deliver_batch(worker),
                Event::PrefillEnds { worker } => self.end_prefill(worker),
                Event::RequestEnds { worker, booking, arrived } => {
                    self.workers[worker].decoding -= 1;
                    self.dispatcher.release(booking, self.start + self.now);
                    self.tally.count_end(self.now - arrived);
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
                for Worker { stream, queue, decoding, .. } in &self.workers {
                    let running = decoding + u32::from(!queue.is_empty());
                    let waiting = queue.len().saturating_sub(1);
                    let load = EngineLoad { running, waiting: waiting as u32, waiting_tokens: None };
                    self.dispatcher.report_load(stream, load, then);
                }
            }
        }
        self.now = self.now.max(time);
    }

    fn after(&mut self, delay: Duration, event: Event) {
        self.events.push(Reverse((self.now + delay, event)));
    }

    fn begin_prefill(&mut self, worker: usize) {
        let Worker { queue, pool, .. } = &self.workers[worker];
        let Some((_, arrival)) = queue.front() else { return };
        let (length, cached) = (arrival.tokens.len(), pool.cached_tokens(&arrival.tokens));
        self.tally.count_prefill(worker, length, cached);
        let seconds = (length - cached) as f64 / self.setup.prefill_tokens_per_second;
        self.after(Duration::from_secs_f64(seconds), Event::PrefillEnds { worker });
    }

    fn end_prefill(&mut self, worker: usize) {
        let Worker { queue, pool, decoding, undelivered, .. } = &mut self.workers[worker];
        let Some((booking, arrival)) = queue.pop_front() else { return };
        let slowdown = 1.0 + self.setup.batch_slowdown * f64::from(*decoding);
        *decoding += 1;
        let mut batch = BatchWriter::default();
        pool.admit(&arrival.tokens, &mut batch);
        if !batch.is_empty() {
            undelivered.push_back(batch.finish(self.now.as_secs_f64(), 0));
            self.after(self.setup.event_delay, Event::BatchArrives { worker });
        }
        self.dispatcher.first_token(booking, self.start + self.now);
        self.tally.count_first_token(self.now.saturating_sub(arrival.time));
        let reply = self.setup.output_token_time.mul_f64(slowdown) * arrival.output_tokens.saturating_sub(1);
        self.after(reply, Event::RequestEnds { worker, booking, arrived: arrival.time });
        self.begin_prefill(worker);
    }

    fn deliver_batch(&mut self, worker: usize) {
        let Worker { stream, undelivered, next_seq, .. } = &mut self.workers[worker];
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
