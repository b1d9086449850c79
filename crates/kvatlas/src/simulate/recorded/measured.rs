//! What the recorded requests got.

use serde::Serialize;

/// A request that was served. Times are in seconds on the capture's clock.
#[derive(Clone, Copy)]
pub(super) struct Served {
    pub(super) worker: usize,
    pub(super) prompt_tokens: usize,
    /// As the engine told it, or else as it was predicted.
    pub(super) cached_tokens: usize,
    pub(super) is_hit_told: bool,
    pub(super) output_tokens: Option<usize>,
    /// `None` without an outcome.
    pub(super) times: Option<Times>,
}

#[derive(Clone, Copy)]
pub(super) struct Times {
    pub(super) arrived: f64,
    pub(super) sent: f64,
    pub(super) first_token: Option<f64>,
    pub(super) ended: f64,
}

impl Served {
    pub(super) fn computed_tokens(&self) -> f64 {
        self.prompt_tokens.saturating_sub(self.cached_tokens) as f64
    }
}

/// With the names of a simulation's figures. One that the capture does not tell is `None`.
#[derive(Serialize)]
pub(in crate::simulate) struct Measured {
    pub(in crate::simulate) hit_rate: Option<f64>,
    pub(in crate::simulate) turns: Option<f64>,
    pub(in crate::simulate) in_time: Option<f64>,
    pub(in crate::simulate) ttft_mean: Option<f64>,
    pub(in crate::simulate) ttft_p50: Option<f64>,
    pub(in crate::simulate) ttft_p99: Option<f64>,
    pub(in crate::simulate) latency_mean: Option<f64>,
}

impl Measured {
    pub(super) fn of(all: &[Served], unserved: usize, ttft_target: f64) -> Self {
        let ratio = |part: f64, whole: f64| (whole > 0.0).then(|| part / whole);
        let mean = |values: &[f64]| ratio(values.iter().sum(), values.len() as f64);
        let tokens = |of: fn(&Served) -> usize| all.iter().map(|it| of(it) as f64).sum();
        let times = || all.iter().filter_map(|it| it.times);
        let mut ttfts: Vec<_> = times().filter_map(|it| Some(it.first_token? - it.arrived)).collect();
        ttfts.sort_by(f64::total_cmp);
        let percentile =
            |percent: usize| ttfts.get((ttfts.len() * percent).div_ceil(100).saturating_sub(1)).copied();
        let first = times().map(|it| it.arrived).fold(f64::MAX, f64::min);
        let last = times().map(|it| it.ended).fold(f64::MIN, f64::max);
        Self {
            hit_rate: ratio(tokens(|it| it.cached_tokens), tokens(|it| it.prompt_tokens)),
            turns: ratio(times().count() as f64, last - first),
            in_time: ratio(
                ttfts.partition_point(|&it| it <= ttft_target) as f64,
                (ttfts.len() + unserved) as f64,
            )
            .filter(|_| !ttfts.is_empty()),
            ttft_mean: mean(&ttfts),
            ttft_p50: percentile(50),
            ttft_p99: percentile(99),
            latency_mean: mean(&Vec::from_iter(times().map(|it| it.ended - it.arrived))),
        }
    }
}
