//! Other routers' rules, with their default constants. `docs/simulation.md` states each.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;
use hashbrown::HashMap;
use kvatlas_events::EngineHash;
use kvatlas_fleet::Scores;

use super::Setup;
use super::dispatch::{Dispatcher, Scene};
use super::worker::Worker;
use crate::Arrival;
use crate::pool::block_hashes;

const LLM_D_AFFINITY: f64 = 0.8;
const LLM_D_TTFT_PENALTY_SECONDS: f64 = 18.0;
const LLM_D_WAITING_LIMIT: f64 = 5.0;
const LLM_D_USAGE_LIMIT: f64 = 0.8;
const AIBRIX_IMBALANCE: f64 = 8.0;
const SMG_IMBALANCE: f64 = 32.0;
const SMG_IMBALANCE_RATIO: f64 = 1.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Baseline {
    Dynamo,
    LlmD,
    Aibrix,
    Smg,
    #[strum(serialize = "lmetric")]
    LMetric,
    /// With its flow control.
    LlmDQueue,
    DynamoQueue,
}

/// One worker, for one request. All but `requests` are in tokens.
#[derive(Clone, Copy, Debug, Default)]
struct View {
    cached: f64,
    /// The prefix that it shares with the worker's requests under way.
    shared: f64,
    queued: f64,
    /// The distinct blocks of those requests.
    active: f64,
    requests: f64,
}

impl Baseline {
    /// These two credit a worker with a prompt as soon as they send it there.
    fn hit(self, view: &View) -> f64 {
        if matches!(self, Self::LlmD | Self::LlmDQueue | Self::Aibrix) {
            view.cached.max(view.shared)
        } else {
            view.cached
        }
    }

    /// The lowest wins, and the second number breaks ties.
    fn costs(self, views: &[View], length: f64, tokens_per_second: f64) -> Vec<(f64, f64)> {
        let each = |cost: &dyn Fn(&View) -> (f64, f64)| views.iter().map(cost).collect();
        let prefill = |view: &View| view.queued + length - self.hit(view);
        let requests = || views.iter().map(|view| view.requests);
        let (fewest, most) = (requests().fold(f64::MAX, f64::min), requests().fold(0.0, f64::max));
        match self {
            Self::Dynamo | Self::DynamoQueue => {
                each(&|view| (prefill(view) + view.active + length - view.shared, 0.0))
            }
            Self::LMetric => each(&|view| (prefill(view) * (view.requests + 1.0), 0.0)),
            Self::LlmD | Self::LlmDQueue => {
                let is_sticky = |view: &View| self.hit(view) >= LLM_D_AFFINITY * length;
                let least_wait = |sticky: bool| {
                    let queues =
                        views.iter().filter(|view| is_sticky(view) == sticky).map(|view| view.queued);
                    queues.fold(f64::INFINITY, f64::min) / tokens_per_second
                };
                let sticks = least_wait(true) <= least_wait(false) + LLM_D_TTFT_PENALTY_SECONDS;
                each(&|view| (f64::from(sticks && !is_sticky(view)), prefill(view)))
            }
            Self::Aibrix => {
                let mean = requests().sum::<f64>() / views.len() as f64;
                let squares = requests().map(|count| (count - mean).powi(2)).sum::<f64>();
                let ceiling = mean + (squares / (views.len() as f64 - 1.0).max(1.0)).sqrt();
                let counts = |view: &View| most - fewest <= AIBRIX_IMBALANCE && view.requests <= ceiling;
                let percent = |view: &View| (100.0 * self.hit(view) / length.max(1.0)).floor();
                each(&|view| (if counts(view) { -percent(view) } else { 0.0 }, view.requests))
            }
            Self::Smg => {
                let is_imbalanced = most - fewest > SMG_IMBALANCE && most > SMG_IMBALANCE_RATIO * fewest;
                each(&|view| (if is_imbalanced { 0.0 } else { -view.cached }, view.requests))
            }
        }
    }
}

#[derive(Clone, Default)]
struct Books {
    queued_tokens: usize,
    requests: usize,
    /// How many requests under way have each block.
    active_blocks: HashMap<EngineHash, u32>,
}

struct Booking {
    worker: usize,
    uncached_tokens: usize,
    blocks: Vec<EngineHash>,
}

/// A router that follows a baseline.
pub(super) struct Rival {
    baseline: Baseline,
    block_size: NonZeroU32,
    tokens_per_second: f64,
    workers: Vec<Books>,
    step_tokens: usize,
    /// In the order in which they are to go: by a rank, and then by their arrival.
    held: BTreeMap<(usize, u64), (usize, Arc<Arrival>)>,
    arrivals: u64,
    bookings: HashMap<usize, Booking>,
    rng: Rng,
}

impl Rival {
    pub(super) fn new(baseline: Baseline, setup: &Setup) -> Self {
        Self {
            baseline,
            block_size: setup.block_size,
            tokens_per_second: setup.prefill_tokens_per_second,
            workers: vec![Books::default(); setup.workers.get()],
            step_tokens: setup.step_tokens,
            held: BTreeMap::new(),
            arrivals: 0,
            bookings: HashMap::new(),
            rng: Rng::with_seed(setup.seed),
        }
    }

    fn is_saturated(&self, scene: Scene) -> bool {
        match self.baseline {
            Baseline::LlmDQueue => {
                let saturation = |it: &Worker| {
                    (f64::from(it.load().waiting) / LLM_D_WAITING_LIMIT)
                        .max(it.cache_usage() / LLM_D_USAGE_LIMIT)
                };
                scene.workers.iter().map(saturation).sum::<f64>() >= scene.workers.len() as f64
            }
            Baseline::DynamoQueue => self.workers.iter().all(|it| it.queued_tokens > self.step_tokens),
            _ => false,
        }
    }

    fn book(&mut self, key: usize, scores: &Scores) -> Option<usize> {
        let (length, size) = (scores.prompt.tokens.len(), f64::from(self.block_size.get()));
        let blocks: Vec<_> = block_hashes(scores.prompt.tokens, self.block_size, 0).collect();
        let view = |books: &Books| View {
            cached: 0.0,
            shared: blocks.partition_point(|block| books.active_blocks.contains_key(block)) as f64 * size,
            queued: books.queued_tokens as f64,
            active: books.active_blocks.len() as f64 * size,
            requests: books.requests as f64,
        };
        let mut views: Vec<_> = self.workers.iter().map(view).collect();
        scores.rows.iter().for_each(|row| views[row.stream.seat()].cached = row.hit.total() as f64);
        let costs = self.baseline.costs(&views, length as f64, self.tokens_per_second);
        let mut order: Vec<_> = (0..views.len()).collect();
        self.rng.shuffle(&mut order);
        let worker =
            order.into_iter().reduce(|best, other| if costs[other] < costs[best] { other } else { best })?;

        let books = &mut self.workers[worker];
        let uncached_tokens = length - self.baseline.hit(&views[worker]) as usize;
        books.queued_tokens += uncached_tokens;
        books.requests += 1;
        blocks.iter().for_each(|&block| *books.active_blocks.entry(block).or_default() += 1);
        self.bookings.insert(key, Booking { worker, uncached_tokens, blocks });
        Some(worker)
    }
}

impl Dispatcher for Rival {
    fn submit(&mut self, key: usize, arrival: Arc<Arrival>, scene: Scene) {
        let best_hit = |scores: Scores| scores.rows.first().map_or(0, |row| row.hit.total());
        let is_shortest_first = self.baseline == Baseline::DynamoQueue;
        let rank = if is_shortest_first { arrival.tokens.len() - scene.score(&arrival, best_hit) } else { 0 };
        self.arrivals += 1;
        self.held.insert((rank, self.arrivals), (key, arrival));
    }

    fn poll(&mut self, scene: Scene) -> Option<(usize, usize)> {
        if self.is_saturated(scene) {
            return None;
        }
        let (_, (key, arrival)) = self.held.pop_first()?;
        Some((key, scene.score(&arrival, |scores| self.book(key, &scores))?))
    }

    fn first_token(&mut self, key: usize, _now: Instant) {
        let booking = &self.bookings[&key];
        self.workers[booking.worker].queued_tokens -= booking.uncached_tokens;
    }

    fn release(&mut self, key: usize, _now: Instant) {
        let Some(booking) = self.bookings.remove(&key) else { return };
        let books = &mut self.workers[booking.worker];
        books.requests -= 1;
        for block in booking.blocks {
            books
                .active_blocks
                .entry(block)
                .and_replace_entry_with(|_, users| (users > 1).then(|| users - 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each worker is its hit, its queue and its requests, for a prompt of 1,000 tokens at 100 a second.
    fn winner(baseline: Baseline, workers: &[(u32, u32, u32)]) -> usize {
        let view = |&(cached, queued, requests): &(u32, u32, u32)| View {
            cached: cached.into(),
            queued: queued.into(),
            requests: requests.into(),
            active: f64::from(requests) * 100.0,
            shared: 0.0,
        };
        let costs = baseline.costs(&workers.iter().map(view).collect::<Vec<_>>(), 1000.0, 100.0);
        let best: Vec<_> =
            (0..costs.len()).filter(|&at| costs.iter().all(|cost| costs[at] <= *cost)).collect();
        assert_eq!(best.len(), 1, "{costs:?}");
        best[0]
    }

    #[test]
    fn each_rule_turns_at_its_published_threshold() {
        for (baseline, stays, leaves) in [
            (Baseline::Dynamo, (900, 99, 8), (900, 101, 8)),
            (Baseline::LMetric, (900, 0, 8), (900, 0, 10)),
            (Baseline::LlmD, (800, 1800, 50), (800, 1801, 0)),
            (Baseline::LlmD, (799, 798, 0), (799, 800, 0)),
            (Baseline::Aibrix, (10, 9000, 8), (990, 0, 9)),
            (Baseline::Smg, (16, 9000, 32), (990, 0, 33)),
        ] {
            let outcome = [stays, leaves].map(|holder| winner(baseline, &[holder, (0, 0, 0)]));
            assert_eq!(outcome, [0, 1], "{baseline:?}");
        }
        let above_the_deviation = [(900, 0, 5), (500, 0, 1), (0, 0, 0), (0, 0, 0)];
        assert_eq!(winner(Baseline::Aibrix, &above_the_deviation), 1);
    }
}
