//! The requests of one model, while a capture is read.

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;
use std::time::Duration;

use kvatlas_capture::{Content, Lengths, Outcome, Query};
use kvatlas_fleet::{Entry, StreamId};
use kvatlas_sim::{MAX_PROMPT_TOKENS, ScriptBuilder};

use super::fleet::{RecordedFleet, Seat};
use super::measured::{Served, Times};
use super::speeds::Speeds;
use crate::table::percent;

pub(super) struct Requests<'a> {
    model: &'a str,
    fleet: &'a RecordedFleet,
    pub(super) builder: ScriptBuilder,
    numbers: BTreeMap<&'a Seat, usize>,
    /// Of this run: the number of each stream's worker, and of each open lease's request.
    workers: HashMap<StreamId, usize>,
    open: HashMap<u64, usize>,
    /// By the requests' numbers. `None` for one that failed, or whose hit is not known at all.
    pub(super) served: Vec<Option<Served>>,
    /// Those that were refused, failed, or lost their client before the first token.
    pub(super) unserved: usize,
    /// Of the prompts whose ids were not all known.
    unknown_tokens: usize,
    is_cut_short: bool,
}

impl<'a> Requests<'a> {
    pub(super) fn new(model: &'a str, fleet: &'a RecordedFleet, builder: ScriptBuilder) -> Self {
        let (workers, open, served) = Default::default();
        Self {
            model,
            fleet,
            builder,
            numbers: fleet.numbers(),
            workers,
            open,
            served,
            unserved: 0,
            unknown_tokens: 0,
            is_cut_short: false,
        }
    }

    pub(super) fn consider(&mut self, content: Content, time: Duration) -> ControlFlow<()> {
        match content {
            Content::Run(_) => (self.workers, self.open) = Default::default(),
            Content::Stream(id, Entry::Opened { worker, rank, .. }) => {
                self.workers.extend(self.numbers.get(&(worker.into(), rank)).map(|&number| (id, number)))
            }
            Content::Query(query) if query.model.as_ref().is_some_and(|it| it != self.model) => {}
            Content::Query(query) if query.is_refused => self.unserved += 1,
            // A score is a request only where no decision was recorded, since a router may ask for both.
            Content::Query(query) if query.routed.is_some() || self.fleet.decisions == 0 => {
                self.is_cut_short = self.add(query, time).is_none();
            }
            Content::Outcome(mut outcome) => {
                // No engine has told such a length truly.
                let Lengths { prompt_tokens, cached_tokens, output_tokens } = &mut outcome.lengths;
                for tokens in [prompt_tokens, cached_tokens, output_tokens] {
                    tokens.take_if(|it| *it > MAX_PROMPT_TOKENS as usize);
                }
                self.end(&outcome, time)
            }
            _ => {}
        }
        if self.is_cut_short { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn add(&mut self, query: Query, time: Duration) -> Option<()> {
        let worker_of = |stream| self.workers.get(&stream).copied().unwrap_or(0);
        let score = |is_wanted: &dyn Fn(StreamId) -> bool| {
            query.scores.iter().flatten().find(|it| is_wanted(it.0)).copied()
        };
        let best = score(&|_| true).map(|(stream, tokens)| (worker_of(stream), tokens));
        let chosen = score(&|stream| query.routed.is_none_or(|it| it.stream == stream)).map_or(0, |it| it.1);
        let served =
            query.cached_tokens.or(query.scores.as_ref().map(|_| chosen)).map(|cached_tokens| Served {
                worker: query.routed.map_or(0, |it| worker_of(it.stream)),
                prompt_tokens: query.token_ids.len(),
                cached_tokens,
                is_hit_told: query.cached_tokens.is_some(),
                output_tokens: None,
                times: None,
            });
        let routed = query.routed;
        let number = self.builder.add(query, time, best)?;
        self.open.extend(routed.map(|it| (it.lease, number)));
        self.served.push(served);
        Some(())
    }

    fn end(&mut self, outcome: &Outcome, time: Duration) {
        let Some(number) = self.open.remove(&outcome.lease) else { return };
        self.builder.end(number, outcome, time);
        self.unserved += usize::from(!outcome.is_served);
        self.served[number].take_if(|_| !outcome.is_served);
        let Some(served) = &mut self.served[number] else { return };
        let prompt_tokens = outcome.lengths.prompt_tokens.unwrap_or(served.prompt_tokens);
        self.unknown_tokens =
            self.unknown_tokens.saturating_add(prompt_tokens.saturating_sub(served.prompt_tokens));
        let sent = time.as_secs_f64() - outcome.end_seconds;
        *served = Served {
            worker: served.worker,
            prompt_tokens,
            cached_tokens: outcome.lengths.cached_tokens.unwrap_or(served.cached_tokens).min(prompt_tokens),
            is_hit_told: outcome.lengths.cached_tokens.is_some(),
            output_tokens: outcome.lengths.output_tokens,
            times: Some(Times {
                arrived: sent - outcome.wait_seconds,
                sent,
                first_token: outcome.first_token_seconds.map(|it| sent + it),
                ended: time.as_secs_f64(),
            }),
        };
    }

    pub(super) fn caveats(&self, served: &[Served], speeds: &Speeds) -> Vec<String> {
        let untold = served.iter().filter(|it| !it.is_hit_told).count();
        let unknown = self.unknown_tokens as f64
            / served.iter().map(|it| it.prompt_tokens as f64).sum::<f64>().max(1.0);
        let caveats = [
            (
                self.unserved > 0,
                format!(
                    "{} attempts were refused, failed or were given up. They count as late in the measured figures, and are not simulated, so the real demand may be higher.",
                    self.unserved
                ),
            ),
            (
                self.is_cut_short,
                "The capture is too large to hold, so only its first requests are simulated.".to_owned(),
            ),
            (
                self.fleet.decisions == 0,
                "The capture has no decisions, so each query counts as a request.".into(),
            ),
            (
                self.fleet.has_pairs,
                "Only the workers that prefilled are simulated, and decoding counts as a user's pause."
                    .into(),
            ),
            (
                !self.fleet.is_size_known(),
                "No cache was ever full or told its size, so each is taken to be ample.".into(),
            ),
            (
                speeds.prefill_rate.is_none(),
                "The capture does not tell how fast the workers prefill; give --prefill-rate.".into(),
            ),
            (
                speeds.decode.is_none() && !self.fleet.has_pairs,
                "The capture does not tell how fast the workers decode; give --output-token-time.".into(),
            ),
            (
                untold > 0,
                format!("The engines told no hit for {untold} requests, so their scores count as measured."),
            ),
            (
                unknown > 0.01,
                format!(
                    "The ids of {} of the prompt tokens were not known, so those never hit here.",
                    percent(unknown)
                ),
            ),
        ];
        caveats.into_iter().filter(|(applies, _)| *applies).map(|(_, sentence)| sentence).collect()
    }
}
