//! The router over a real fleet.
#![allow(clippy::unwrap_used)]

mod affinity;
mod decisions;
mod ejection;
mod large;
mod pairing;
mod queue;
mod sharing;

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvatlas_events::{Attention, BatchWriter, EngineHash, Location, Signal};
use kvatlas_fleet::{Fleet, Prompt, Stream, StreamOptions};
use kvatlas_route::{
    Decision, Demand, Ending, Plan, Policy, QueueLimits, RouteError, Router, Settings, Submitted,
};

const LEASE_TIMEOUT: Duration = Duration::from_secs(60);
const QUEUE_LIMITS: QueueLimits = QueueLimits { requests: 16, bytes: 1000 };

struct Rig {
    fleet: Fleet,
    router: Router,
    streams: Vec<Arc<Stream>>,
    now: Instant,
}

/// Parts of 16-token blocks, each named by its first token, and one more token.
fn prompt(parts: &[(u32, u32)]) -> Vec<u32> {
    parts.iter().flat_map(|&(first, blocks)| first..first + 16 * blocks).chain([0]).collect()
}

fn booked(submitted: Submitted) -> Plan {
    match submitted {
        Submitted::Booked(plan) => plan,
        Submitted::Queued(_, reason) => panic!("it waits for {reason:?}"),
    }
}

fn worker(decision: &Decision) -> usize {
    decision.stream.worker().parse().unwrap()
}

impl Rig {
    fn new(workers: usize) -> Self {
        Self::with(workers, Policy::Default, 0)
    }

    fn with(workers: usize, policy: Policy, seed: u64) -> Self {
        let router = Router::new(Settings {
            policy,
            lease_timeout: LEASE_TIMEOUT,
            enforces_compat: true,
            seed,
            queue_limits: QUEUE_LIMITS,
        });
        let mut rig = Self { fleet: Fleet::default(), router, streams: Vec::new(), now: Instant::now() };
        rig.streams = (0..workers).map(|number| rig.open(number)).collect();
        rig
    }

    fn open(&self, number: usize) -> Arc<Stream> {
        let stream = self.fleet.open(&number.to_string(), 0, "m", StreamOptions::default());
        self.fleet.handle(&stream, Signal::Connected { can_replay: false }, self.now);
        self.router.enrol(&stream, Arc::default());
        stream
    }

    fn store_on(&self, worker: usize, tokens: &[u32], medium: Option<&str>) {
        let (tokens, mut batch) = (&tokens[..tokens.len() / 16 * 16], BatchWriter::default());
        let hashes: Vec<_> = tokens.chunks(16).map(|block| EngineHash(block[0].into())).collect();
        batch.stored(
            None,
            &hashes,
            (tokens, 16),
            (Location { medium, ..Location::default() }, Attention::Full),
        );
        self.publish(worker, batch);
    }

    fn evict(&self, worker: usize, first_token: u32) {
        let mut batch = BatchWriter::default();
        batch.removed(&[EngineHash(first_token.into())], Location::default());
        self.publish(worker, batch);
    }

    fn publish(&self, worker: usize, batch: BatchWriter) {
        let stream = &self.streams[worker];
        let seq = stream.report().last_seq.map_or(0, |last| last + 1);
        self.fleet.handle(stream, Signal::Live { seq, payload: &batch.finish(0.0, 0) }, self.now);
    }

    fn store(&self, worker: usize, tokens: &[u32]) {
        self.store_on(worker, tokens, None);
    }

    fn ask(&self, tokens: &[u32], ask: Demand) -> Result<Decision, RouteError> {
        let prompt = Prompt { tokens, ..Prompt::default() };
        self.fleet
            .score("m", prompt, |scores| {
                self.router.submit(&scores, ask, self.now).map(|it| booked(it).answers)
            })
            .unwrap()
    }

    fn route(&self, tokens: &[u32]) -> Decision {
        self.ask(tokens, Demand { explain: true, ..Demand::default() }).unwrap()
    }

    fn release(&self, decision: &Decision) {
        self.router.release(decision.lease, Ending::Served, self.now);
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.fleet.upkeep(self.now);
        self.router.upkeep(self.now);
    }

    fn leases(&self) -> Vec<u32> {
        self.streams.iter().map(|it| self.router.standing(it, self.now).unwrap().load.leases).collect()
    }
}
