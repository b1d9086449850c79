//! How fast the recorded workers prefilled and decoded.

use std::collections::BTreeMap;
use std::time::Duration;

use kvatlas_sim::Setup;

use super::measured::{Served, Times};

/// A reply tells the time for a token only if its worker prefilled for no more than this share of it.
const MOST_PREFILLING: f64 = 0.5;

/// How many spans cover each moment: the times at which that changes, the number from then on, and its integral so far.
struct Timeline(Vec<(f64, f64, f64)>);

impl Timeline {
    /// No moment counts for more than `most`.
    fn of(spans: impl Iterator<Item = (f64, f64)>, most: f64) -> Self {
        let mut changes: Vec<_> = spans.flat_map(|(from, to)| [(from, 1.0), (to, -1.0)]).collect();
        changes.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut steps, mut open) = (Vec::<(f64, f64, f64)>::new(), 0.0_f64);
        for (time, change) in changes {
            open += change;
            let integral =
                steps.last().map_or(0.0, |&(since, level, before)| before + level * (time - since));
            steps.push((time, open.clamp(0.0, most), integral));
        }
        Self(steps)
    }

    fn until(&self, time: f64) -> f64 {
        let step = self.0[..self.0.partition_point(|it| it.0 <= time)].last();
        step.map_or(0.0, |&(since, level, before)| before + level * (time - since))
    }

    fn mean(&self, (from, to): (f64, f64)) -> f64 {
        (self.until(to) - self.until(from)) / (to - from)
    }

    fn total(&self) -> f64 {
        self.0.last().map_or(0.0, |it| it.2)
    }
}

/// The `a` and `b` for which `a * x + b * y` best gives `z` in each `[x, y, z]`, if both are positive.
fn fit(points: &[[f64; 3]]) -> Option<(f64, f64)> {
    let sum = |one: usize, other: usize| points.iter().map(|it| it[one] * it[other]).sum::<f64>();
    let (xx, xy, yy, xz, yz) = (sum(0, 0), sum(0, 1), sum(1, 1), sum(0, 2), sum(1, 2));
    let determinant = xx * yy - xy * xy;
    let (a, b) = ((xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant);
    (determinant > 1e-3 * xx * yy && a > 0.0 && b > 0.0).then_some((a, b))
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Speeds {
    pub(super) prefill_rate: Option<f64>,
    /// The seconds for a token of a request that runs alone, and the share that each other one adds.
    pub(super) decode: Option<(f64, f64)>,
}

impl Speeds {
    pub(super) fn of(all: &[Served]) -> Self {
        let mut by_worker = BTreeMap::<usize, Vec<(&Served, Times, f64)>>::new();
        for (it, times) in all.iter().filter_map(|it| Some((it, it.times?))) {
            times
                .first_token
                .into_iter()
                .for_each(|first| by_worker.entry(it.worker).or_default().push((it, times, first)));
        }
        if by_worker.is_empty() {
            return Self::of_whole_answers(all);
        }
        let (mut tokens, mut seconds) = (0.0, 0.0);
        // For each reply: 1, the other requests that decoded beside it, and its time for a token.
        let mut replies = Vec::new();
        for requests in by_worker.values() {
            let prefilling = Timeline::of(requests.iter().map(|&(_, times, first)| (times.sent, first)), 1.0);
            let decoding =
                Timeline::of(requests.iter().map(|&(_, times, first)| (first, times.ended)), f64::MAX);
            tokens += requests.iter().map(|(it, ..)| it.computed_tokens()).sum::<f64>();
            seconds += prefilling.total();
            for &(request, Times { ended, .. }, first) in requests.iter().filter(|it| it.1.ended > it.2) {
                let disturbed = prefilling.mean((first, ended));
                if let Some(steps @ 1..) = request.output_tokens.map(|it| it.saturating_sub(1))
                    && disturbed <= MOST_PREFILLING
                {
                    let each = (ended - first) * (1.0 - disturbed) / steps as f64;
                    replies.push([1.0, decoding.mean((first, ended)) - 1.0, each]);
                }
            }
        }
        let mean = || {
            (!replies.is_empty()).then(|| replies.iter().map(|it| it[2]).sum::<f64>() / replies.len() as f64)
        };
        Self {
            prefill_rate: (seconds > 0.0).then(|| tokens / seconds),
            decode: fit(&replies).map(|(alone, more)| (alone, more / alone)).or_else(|| Some((mean()?, 0.0))),
        }
    }

    /// Without a first token, only the lengths of the answers tell the two apart.
    fn of_whole_answers(all: &[Served]) -> Self {
        let point = |it: &Served| {
            let steps = it.output_tokens?.saturating_sub(1) as f64;
            Some([it.computed_tokens(), steps, it.times?.ended - it.times?.sent])
        };
        let times = fit(&Vec::from_iter(all.iter().filter_map(point)));
        Self { prefill_rate: times.map(|it| it.0.recip()), decode: times.map(|it| (it.1, 0.0)) }
    }

    /// Within the ranges of the flags.
    pub(super) fn apply(&self, mut setup: Setup) -> Setup {
        if let Some(rate) = self.prefill_rate.filter(|it| it.is_finite()) {
            setup.prefill_tokens_per_second = rate.round().clamp(1.0, 1e9);
        }
        if let Some((seconds, slowdown)) = self.decode.filter(|it| it.0.is_finite() && it.1.is_finite()) {
            setup.output_token_time = Duration::from_micros((seconds.min(60.0) * 1e6) as u64);
            setup.batch_slowdown = slowdown.min(1.0);
            setup.context_token_time = Duration::ZERO;
        }
        setup
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn served(
        prompt_tokens: usize,
        output_tokens: usize,
        sent: f64,
        first_token: Option<f64>,
        ended: f64,
    ) -> Served {
        let times = Some(Times { arrived: sent, sent, first_token, ended });
        Served {
            worker: 0,
            prompt_tokens,
            cached_tokens: 0,
            is_hit_told: true,
            output_tokens: Some(output_tokens),
            times,
        }
    }

    fn rounded(all: &[Served]) -> [f64; 3] {
        let Speeds { prefill_rate: Some(rate), decode: Some((alone, slowdown)) } = Speeds::of(all) else {
            panic!()
        };
        [rate, alone, slowdown].map(|it| (it * 1000.0).round() / 1000.0)
    }

    #[test]
    fn a_wait_behind_another_prefill_is_not_taken_for_a_slow_one() {
        // Two are prefilled together and decode side by side, and one runs alone.
        let together = served(500, 11, 0.0, Some(1.0), 2.5);
        assert_eq!(rounded(&[together, together, served(1000, 11, 5.0, Some(6.0), 7.0)]), [1000.0, 0.1, 0.5]);
    }

    #[test]
    fn whole_answers_tell_both_speeds_if_their_lengths_vary() {
        let [long_prompt, long_reply] = [served(2000, 11, 0.0, None, 3.0), served(1000, 41, 5.0, None, 10.0)];
        assert_eq!(rounded(&[long_prompt, long_reply]), [1000.0, 0.1, 0.0]);
        assert_eq!(Speeds::of(&[long_prompt, long_prompt]), Speeds::default());
    }
}
