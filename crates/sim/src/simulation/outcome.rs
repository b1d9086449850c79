//! What a simulation measures.

use std::time::Duration;

use serde::Serialize;

/// Times are in seconds.
#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    /// The share of all prompt tokens that came from cache.
    pub hit_rate: f64,
    pub ttft_mean: f64,
    pub ttft_p50: f64,
    pub ttft_p99: f64,
    /// To the last token.
    pub latency_mean: f64,
    /// The busiest worker's share of the requests.
    pub busiest_share: f64,
    /// The time to first token at each percentile from 0 to 100.
    #[serde(skip)]
    pub ttft_percentiles: Vec<f64>,
}

#[derive(Default)]
pub(super) struct Tally {
    prompt_tokens: usize,
    cached_tokens: usize,
    requests_by_worker: Vec<usize>,
    ttfts: Vec<f64>,
    latency_sum: f64,
}

impl Tally {
    pub(super) fn new(workers: usize) -> Self {
        Self { requests_by_worker: vec![0; workers], ..Self::default() }
    }

    pub(super) fn count_prefill(&mut self, worker: usize, prompt_tokens: usize, cached_tokens: usize) {
        self.requests_by_worker[worker] += 1;
        self.prompt_tokens += prompt_tokens;
        self.cached_tokens += cached_tokens;
    }

    pub(super) fn count_first_token(&mut self, after: Duration) {
        self.ttfts.push(after.as_secs_f64());
    }

    pub(super) fn count_end(&mut self, after: Duration) {
        self.latency_sum += after.as_secs_f64();
    }

    pub(super) fn finish(mut self) -> Outcome {
        self.ttfts.sort_by(f64::total_cmp);
        let requests = self.ttfts.len().max(1);
        let nearest_rank =
            |percent: usize| self.ttfts.get((requests * percent).div_ceil(100).saturating_sub(1));
        let percentiles: Vec<_> =
            (0..=100).map(|percent| nearest_rank(percent).copied().unwrap_or(0.0)).collect();
        Outcome {
            hit_rate: self.cached_tokens as f64 / self.prompt_tokens.max(1) as f64,
            ttft_mean: self.ttfts.iter().sum::<f64>() / requests as f64,
            ttft_p50: percentiles[50],
            ttft_p99: percentiles[99],
            latency_mean: self.latency_sum / requests as f64,
            busiest_share: self.requests_by_worker.iter().max().copied().unwrap_or(0) as f64
                / requests as f64,
            ttft_percentiles: percentiles,
        }
    }
}
