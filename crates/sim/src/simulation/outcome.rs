//! What a simulation measures.

use std::time::Duration;

use serde::Serialize;

use super::Setup;

/// Times are in seconds.
#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    /// Requests that ended, per second.
    pub turns: f64,
    /// Those of them whose first token came in time.
    pub goodput: f64,
    /// The share of the requests whose first token came in time.
    pub in_time: f64,
    /// Requests were refused, or on average waited longer than the target before their own prefill.
    pub overloaded: bool,
    /// The share of all prompt tokens that came from cache.
    pub hit_rate: f64,
    pub ttft_mean: f64,
    pub ttft_p50: f64,
    pub ttft_p99: f64,
    pub ttft_max: f64,
    /// To the last token.
    pub latency_mean: f64,
    /// The busiest worker's share of the requests.
    pub busiest_share: f64,
    pub preemptions: usize,
    /// Answers of 429. Each such request comes again.
    pub refusals: usize,
    /// The time to first token at each percentile from 0 to 100.
    #[serde(skip)]
    pub ttft_percentiles: Vec<f64>,
    /// That of each run, where these figures are the means of several.
    #[serde(skip)]
    pub hit_rates: Vec<f64>,
}

impl Outcome {
    pub(super) fn mean(runs: &[Self]) -> Self {
        let mean = |of: &dyn Fn(&Self) -> f64| runs.iter().map(of).sum::<f64>() / runs.len() as f64;
        Self {
            turns: mean(&|it| it.turns),
            goodput: mean(&|it| it.goodput),
            in_time: mean(&|it| it.in_time),
            overloaded: mean(&|it| it.overloaded.into()) >= 0.5,
            hit_rate: mean(&|it| it.hit_rate),
            ttft_mean: mean(&|it| it.ttft_mean),
            ttft_p50: mean(&|it| it.ttft_p50),
            ttft_p99: mean(&|it| it.ttft_p99),
            ttft_max: mean(&|it| it.ttft_max),
            latency_mean: mean(&|it| it.latency_mean),
            busiest_share: mean(&|it| it.busiest_share),
            preemptions: mean(&|it| it.preemptions as f64).round() as usize,
            refusals: mean(&|it| it.refusals as f64).round() as usize,
            ttft_percentiles: (0..=100).map(|at| mean(&|it| it.ttft_percentiles[at])).collect(),
            hit_rates: runs.iter().map(|it| it.hit_rate).collect(),
        }
    }
}

#[derive(Default)]
pub(super) struct Tally {
    prompt_tokens: usize,
    cached_tokens: usize,
    requests_by_worker: Vec<usize>,
    ttfts: Vec<f64>,
    ttft_target: Duration,
    prefill_tokens_per_second: f64,
    ended: usize,
    ended_in_time: usize,
    latency_sum: f64,
}

impl Tally {
    pub(super) fn new(setup: &Setup) -> Self {
        Self {
            requests_by_worker: vec![0; setup.workers.get()],
            ttft_target: setup.ttft_target,
            prefill_tokens_per_second: setup.prefill_tokens_per_second,
            ..Self::default()
        }
    }

    pub(super) fn count_request(&mut self, worker: usize) {
        self.requests_by_worker[worker] += 1;
    }

    pub(super) fn count_prefill(&mut self, prompt_tokens: usize, cached_tokens: usize) {
        self.prompt_tokens += prompt_tokens;
        self.cached_tokens += cached_tokens;
    }

    pub(super) fn count_wait(&mut self, ttft: Duration) {
        self.ttfts.push(ttft.as_secs_f64());
    }

    pub(super) fn count_end(&mut self, ttft: Duration, latency: Duration) {
        self.ended += 1;
        self.ended_in_time += usize::from(ttft <= self.ttft_target);
        self.latency_sum += latency.as_secs_f64();
    }

    pub(super) fn finish(mut self, length: Duration, preemptions: usize, refusals: usize) -> Outcome {
        self.ttfts.sort_by(f64::total_cmp);
        let requests = self.ttfts.len().max(1);
        let nearest_rank =
            |percent: usize| self.ttfts.get((requests * percent).div_ceil(100).saturating_sub(1));
        let percentiles: Vec<_> =
            (0..=100).map(|percent| nearest_rank(percent).copied().unwrap_or(0.0)).collect();
        let per_second = |count: usize| count as f64 / length.as_secs_f64().max(f64::EPSILON);
        let target = self.ttft_target.as_secs_f64();
        let ttft_mean = self.ttfts.iter().sum::<f64>() / requests as f64;
        let prefill_seconds =
            self.prompt_tokens.saturating_sub(self.cached_tokens) as f64 / self.prefill_tokens_per_second;
        Outcome {
            in_time: self.ttfts.partition_point(|&ttft| ttft <= target) as f64 / requests as f64,
            overloaded: refusals > 0 || ttft_mean - prefill_seconds / requests as f64 > target,
            turns: per_second(self.ended),
            goodput: per_second(self.ended_in_time),
            hit_rate: self.cached_tokens as f64 / self.prompt_tokens.max(1) as f64,
            ttft_mean,
            ttft_p50: percentiles[50],
            ttft_p99: percentiles[99],
            ttft_max: percentiles[100],
            latency_mean: self.latency_sum / self.ended.max(1) as f64,
            preemptions,
            refusals,
            busiest_share: self.requests_by_worker.iter().max().copied().unwrap_or(0) as f64
                / self.requests_by_worker.iter().sum::<usize>().max(1) as f64,
            ttft_percentiles: percentiles,
            hit_rates: Vec::new(),
        }
    }
}
