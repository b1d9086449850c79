//! Real routers, which take turns.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use kvatlas_fleet::{Prompt, Stream};
use kvatlas_route::{
    Demand, Ending, EngineLoad, Fingerprinter, LeaseId, Policy, QueueLimits, Router, Settings, Submitted,
    Wait, WaiterId,
};

use super::dispatch::{Dispatcher, Scene};
use super::{MODEL, Setup};
use crate::Arrival;

/// Every simulated request reports its end, so no lease needs to expire.
const LEASE_TIMEOUT: Duration = Duration::MAX;
/// A request that is refused comes again when the proxy would tell it to, and its wait goes on.
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// As `serve` has by default. Bodies are not simulated.
const QUEUE_LIMIT: usize = 2048;

struct Request {
    key: usize,
    arrival: Arc<Arrival>,
}

pub(super) struct Replicas {
    routers: Vec<Router>,
    queue_timeout: Option<Duration>,
    has_tokenizer: bool,
    turn: usize,
    submitted: VecDeque<Request>,
    refused: VecDeque<(Instant, Request)>,
    refusals: usize,
    /// These and the leases have the number of their router.
    waiting: HashMap<(usize, WaiterId), Request>,
    leases: HashMap<usize, (usize, LeaseId)>,
}

impl Replicas {
    pub(super) fn new<'a>(
        policy: Policy,
        setup: &Setup,
        streams: impl Iterator<Item = &'a Arc<Stream>>,
    ) -> Self {
        let mut seeds = fastrand::Rng::with_seed(setup.seed);
        let start = |_| {
            let router = Router::new(Settings {
                policy,
                lease_timeout: LEASE_TIMEOUT,
                enforces_compat: true,
                seed: seeds.u64(..),
                queue_limits: QueueLimits { requests: QUEUE_LIMIT, bytes: usize::MAX },
            });
            if setup.shares_leases { router.sharing(setup.seed, || ()) } else { router }
        };
        let routers: Vec<_> = (0..setup.replicas.get()).map(start).collect();
        for stream in streams {
            routers.iter().for_each(|router| router.enrol(stream, Arc::default()));
        }
        Self {
            routers,
            queue_timeout: setup.queue_timeout.filter(|_| policy == Policy::Default),
            has_tokenizer: true,
            turn: 0,
            submitted: VecDeque::new(),
            refused: VecDeque::new(),
            refusals: 0,
            waiting: HashMap::new(),
            leases: HashMap::new(),
        }
    }

    pub(super) fn without_tokenizer(self) -> Self {
        Self { has_tokenizer: false, ..self }
    }

    /// The store takes no time.
    fn exchange_bulletins(&self, now: Instant) {
        for bulletin in self.routers.iter().filter_map(Router::take_bulletin) {
            self.routers.iter().for_each(|router| router.hear(&bulletin, now));
        }
    }

    /// With its router, and its place if it has been called from that router's queue.
    fn next_request(&mut self, now: Instant) -> Option<(Request, usize, Option<WaiterId>)> {
        let count = self.routers.len();
        let poll = |router: usize| Some((router, self.routers[router].poll(now)?));
        if let Some((router, id)) = (0..count).map(|offset| (self.turn + offset) % count).find_map(poll) {
            return Some((self.waiting.remove(&(router, id))?, router, Some(id)));
        }
        let again = self.refused.pop_front_if(|(due, _)| *due <= now).map(|(_, request)| request);
        let request = again.or_else(|| self.submitted.pop_front())?;
        self.turn = (self.turn + 1) % count;
        Some((request, self.turn, None))
    }
}

impl Dispatcher for Replicas {
    fn submit(&mut self, key: usize, arrival: Arc<Arrival>, _: Scene) {
        self.submitted.push_back(Request { key, arrival });
    }

    fn poll(&mut self, scene: Scene) -> Option<(usize, usize)> {
        loop {
            let (request, router, waiter) = self.next_request(scene.now)?;
            let wait = self.queue_timeout.map(|timeout| Wait { timeout, bytes: 0, waiter });
            let tokens = &request.arrival.tokens[..];
            let content = (!self.has_tokenizer).then(|| {
                let mut text = Fingerprinter::default();
                text.add(bytemuck::cast_slice(tokens));
                text.finish()
            });
            let (ids, unscored) = tokens.split_at(if self.has_tokenizer { tokens.len() } else { 0 });
            let demand = Demand {
                wait,
                content: content.as_ref(),
                unscored_tokens: unscored.len(),
                ..Demand::default()
            };
            let submitted = scene.fleet.score(MODEL, Prompt { tokens: ids, ..Prompt::default() }, |scores| {
                self.routers[router].submit(&scores, demand, scene.now)
            });
            match submitted.expect("the model has workers") {
                Ok(Submitted::Booked(plan)) => {
                    self.exchange_bulletins(scene.now);
                    self.leases.insert(request.key, (router, plan.answers.lease));
                    return Some((request.key, plan.answers.stream.seat()));
                }
                Ok(Submitted::Queued(id, _)) => drop(self.waiting.insert((router, id), request)),
                Err(_) => {
                    self.refusals += 1;
                    self.refused.push_back((scene.now + RETRY_AFTER, request));
                }
            }
        }
    }

    fn first_token(&mut self, key: usize, now: Instant) {
        let (router, lease) = self.leases[&key];
        self.routers[router].first_token(lease, now);
        self.exchange_bulletins(now);
    }

    fn release(&mut self, key: usize, now: Instant) {
        let Some((router, lease)) = self.leases.remove(&key) else { return };
        self.routers[router].release(lease, Ending::Served, now);
        self.exchange_bulletins(now);
    }

    fn refusals(&self) -> usize {
        self.refusals
    }

    fn report_load(&self, stream: &Stream, load: EngineLoad, now: Instant) {
        self.routers.iter().for_each(|router| router.report_load(stream, load, now));
    }

    fn upkeep(&mut self, now: Instant) {
        self.exchange_bulletins(now);
        self.routers.iter().for_each(|router| router.upkeep(now));
    }
}
