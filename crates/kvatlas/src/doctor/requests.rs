//! What a service would have found while a capture was made. Its decisions are booked again in a router of our own.

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::Result;
use kvatlas_capture::{Content, Outcome, Query, Routed};
use kvatlas_diagnosis::Severity::Outage;
use kvatlas_diagnosis::{Finding, of_requests, thrashing};
use kvatlas_dispatcher::reuse::Reuse;
use kvatlas_fleet::{Entry, State, Stream, UPKEEP_INTERVAL};
use kvatlas_route::{
    Demand, Ending, Forecast, LeaseId, Policy, Profile, QueueLimits, Recent, Router, Settings, Submitted,
};

use crate::playback::{Playback, Played};
use crate::reading::{Moment, Reader};

/// For a request whose outcome was not recorded.
const LEASE_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_OPEN: usize = 1 << 16;

struct Booked {
    worker: String,
    lease: LeaseId,
    forecast: Forecast,
}

/// One run of a recorder.
struct Rerun {
    router: Router,
    /// By their recorded leases.
    open: BTreeMap<u64, Booked>,
    /// By worker, and for all under `None`.
    reuse: HashMap<Option<String>, Recent<Reuse>>,
    upkept: Option<Instant>,
}

/// The last finding of each code on each worker, whenever in the capture it was made.
#[derive(Default)]
struct Found(BTreeMap<(String, Option<String>), Finding>);

pub(super) fn examine(reader: &Reader) -> Result<Vec<Finding>> {
    let (mut playback, mut rerun, mut found) = (Playback::new(), Rerun::new(), Found::default());
    reader.read(|moment, content| {
        let now = playback.instant(moment);
        if let Content::Stream(id, Entry::Closed) = content {
            playback.track_of(id).inspect(|track| rerun.router.withdraw(&track.stream));
        }
        let played = playback.play(moment, &content)?;
        match (&content, played) {
            (Content::Run(_), _) => {
                rerun.review(now, &mut found);
                rerun = Rerun::new();
            }
            (Content::Stream(_, Entry::Opened { .. }), Some(Played { track, .. })) => {
                rerun.router.enrol(&playback.tracks[track].stream, Default::default())
            }
            (Content::Stream(_, Entry::State(State::Down)), Some(Played { track, .. })) => {
                found.add(disconnection(moment).on(playback.tracks[track].stream.worker()))
            }
            (Content::Query(query @ Query { routed: Some(routed), .. }), _) => {
                rerun.book(&playback, query, routed, now)
            }
            (Content::Outcome(outcome), _) => rerun.end(outcome, now, &mut found),
            _ => {}
        }
        if rerun.upkept.is_none_or(|then| now >= then + UPKEEP_INTERVAL) {
            rerun.review(now, &mut found);
        }
        Ok(ControlFlow::Continue(()))
    })?;
    let end = rerun.upkept.unwrap_or_else(Instant::now) + UPKEEP_INTERVAL;
    playback.fleet.upkeep(end);
    rerun.review(end, &mut found);
    Ok(found.conclude())
}

fn disconnection(moment: &Moment) -> Finding {
    let cause = format!("its event socket closed {:.1} s into the capture", moment.elapsed.as_secs_f64());
    Outage.finding("unreachable", cause, "read the engine's log for that time")
}

impl Rerun {
    fn new() -> Self {
        let settings = Settings {
            policy: Policy::LeastLoad,
            lease_timeout: LEASE_TIMEOUT,
            enforces_compat: false,
            seed: 0,
            queue_limits: QueueLimits { requests: 0, bytes: 0 },
        };
        Self { router: Router::new(settings), open: BTreeMap::new(), reuse: HashMap::new(), upkept: None }
    }

    fn book(&mut self, playback: &Playback, query: &Query, routed: &Routed, now: Instant) {
        let Some(track) = playback.track_of(routed.stream) else { return };
        let admits = |stream: &Stream, _: &Profile| stream.id() == track.stream.id();
        let demand = Demand { admits: Some(&admits), ..Demand::default() };
        let submitted = playback
            .fleet
            .score(track.stream.model(), query.prompt(), |it| self.router.submit(&it, demand, now));
        let Ok(Ok(Submitted::Booked(plan))) = submitted else { return };
        let scores = || query.scores.iter().flatten();
        let forecast = Forecast {
            prompt: query.token_ids.len() as u32,
            available: scores().map(|it| it.1).max().unwrap_or(0) as u32,
            chosen: scores().find(|it| it.0 == routed.stream).map_or(0, |it| it.1) as u32,
        };
        let booked = Booked { worker: track.stream.worker().into(), lease: plan.answers.lease, forecast };
        self.open.insert(routed.lease, booked);
        if self.open.len() > MAX_OPEN {
            self.open.pop_first();
        }
    }

    fn end(&mut self, outcome: &Outcome, now: Instant, found: &mut Found) {
        let Some(Booked { worker, lease, forecast }) = self.open.remove(&outcome.lease) else { return };
        self.router.release(lease, if outcome.is_served { Ending::Served } else { Ending::Failed }, now);
        // A capture does not say whether all of a prompt was known, so only those of the engine's length are compared.
        if outcome.lengths.prompt_tokens.is_some_and(|tokens| tokens != forecast.prompt as usize) {
            return;
        }
        let request = Reuse::of_request(forecast, None, outcome.lengths.cached_tokens);
        for worker in [Some(worker), None] {
            let recent = self.reuse.entry(worker.clone()).or_default();
            recent.add(request, now);
            of_requests(recent.sum(now))
                .into_iter()
                .for_each(|it| found.add(Finding { worker: worker.clone(), ..it }));
        }
    }

    fn review(&mut self, now: Instant, found: &mut Found) {
        self.upkept = Some(now);
        self.router.upkeep(now);
        self.router.queue_reports(now).iter().filter_map(thrashing).for_each(|it| found.add(it));
    }
}

impl Found {
    fn add(&mut self, finding: Finding) {
        self.0.insert((finding.code.clone(), finding.worker.clone()), finding);
    }

    /// A finding on all workers is left out where one on a worker says the same.
    fn conclude(self) -> Vec<Finding> {
        let all: Vec<_> = self.0.into_values().collect();
        let is_named = |code: &str| all.iter().any(|it| it.code == code && it.worker.is_some());
        all.iter().filter(|it| it.worker.is_some() || !is_named(&it.code)).cloned().collect()
    }
}
