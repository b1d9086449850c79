//! The workers of a capture, and their caches.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroUsize};
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Context, Result};
use kvatlas_capture::{Content, Query};
use kvatlas_fleet::{Report, State};
use kvatlas_sim::Setup;

use crate::playback::{Playback, Played, Track};
use crate::reading::Reader;
use crate::simulate::flags::MAX_WORKERS;

/// A worker's name and a rank.
pub(super) type Seat = (String, u32);

pub(super) fn seat_of(track: &Track) -> Seat {
    (track.stream.worker().into(), track.stream.rank())
}

/// One rank's cache, in tokens.
#[derive(Default)]
struct Cache {
    told: Option<u64>,
    /// The sum of what it held after each batch that evicted, and their number.
    when_full: (u64, u64),
    has_evicted: bool,
    most_held: u64,
    most_offloaded: u64,
    is_routed_to: bool,
}

impl Cache {
    /// What it held when it was full is the better figure, since an engine keeps some blocks for itself.
    fn size(&self) -> Option<u64> {
        let (sum, samples) = self.when_full;
        sum.checked_div(samples).or(self.told).or(self.has_evicted.then_some(self.most_held))
    }
}

#[derive(Default)]
pub(super) struct RecordedFleet {
    pub(super) queries: u64,
    pub(super) decisions: u64,
    /// Some decisions chose a second worker to decode.
    pub(super) has_pairs: bool,
    /// The longest that a request might be queued.
    pub(super) queue_timeout: Option<Duration>,
    pub(super) policy: Option<String>,
    caches: BTreeMap<Seat, Cache>,
    /// The sum of the ranks that were connected at each query.
    connected: u64,
    block_size: Option<NonZeroU32>,
    /// An engine publishes a batch for each step.
    most_stored_at_once: u64,
}

impl RecordedFleet {
    /// Of each model that has a query.
    pub(super) fn survey(reader: &Reader) -> Result<BTreeMap<String, Self>> {
        let (mut playback, mut fleets, mut policy) = (Playback::new(), BTreeMap::<String, Self>::new(), None);
        // By track: the blocks that were stored and removed before its latest batch.
        let mut counts = BTreeMap::<usize, (u64, u64)>::new();
        reader.read(|moment, content| {
            match (&content, playback.play(moment, &content)?) {
                (Content::Run(run), _) => policy.clone_from(&run.policy),
                (_, Some(Played { track: number, batch: Some(_) })) => {
                    let (track, report) = (&playback.tracks[number], playback.tracks[number].report());
                    let now = (report.counters.stored_blocks, report.counters.removed_blocks);
                    let before = counts.insert(number, now).unwrap_or_default();
                    let fleet = fleets.entry(track.stream.model().into()).or_default();
                    fleet.note_batch(seat_of(track), &report, now.0 - before.0, now.1 > before.1);
                }
                (&Content::Capacity(id, tokens), _) => playback.track_of(id).into_iter().for_each(|track| {
                    let fleet = fleets.entry(track.stream.model().into()).or_default();
                    fleet.caches.entry(seat_of(track)).or_default().told = Some(tokens);
                }),
                (Content::Query(query), _) => {
                    let model = playback.model_for(query.model.as_deref())?;
                    let fleet = fleets.entry(model.into()).or_default();
                    fleet.note_query(query, &playback, model);
                    fleet.policy.clone_from(&policy);
                }
                _ => {}
            }
            Ok(ControlFlow::Continue(()))
        })?;
        fleets.retain(|_, it| it.queries > 0);
        Some(fleets).filter(|it| !it.is_empty()).with_context(|| {
            format!("{} has no request or query; kvatlas serve --record writes queries", reader.name())
        })
    }

    fn note_batch(&mut self, seat: Seat, report: &Report, stored_blocks: u64, has_evicted: bool) {
        let Some(block_size) = report.block_size.and_then(NonZeroU32::new) else { return };
        let size = u64::from(self.block_size.get_or_insert(block_size).get());
        self.most_stored_at_once = self.most_stored_at_once.max(stored_blocks * size);
        let (cache, held) = (self.caches.entry(seat).or_default(), report.blocks as u64 * size);
        cache.most_held = cache.most_held.max(held);
        cache.most_offloaded = cache.most_offloaded.max(report.offloaded_blocks as u64 * size);
        cache.has_evicted |= has_evicted;
        if has_evicted && report.state == State::Exact {
            cache.when_full = (cache.when_full.0 + held, cache.when_full.1 + 1);
        }
    }

    fn note_query(&mut self, query: &Query, playback: &Playback, model: &str) {
        self.queries += 1;
        let is_there = |it: &&Track| it.stream.model() == model && it.stream.state().is_connected();
        self.connected += playback.open_tracks().filter(is_there).count() as u64;
        let Some(routed) = query.routed else { return };
        self.decisions += 1;
        self.has_pairs |= routed.is_paired;
        let timeout = routed.queue_timeout_seconds.and_then(|it| Duration::try_from_secs_f64(it).ok());
        self.queue_timeout = self.queue_timeout.max(timeout.map(|it| it.min(Duration::from_hours(24))));
        if let Some(track) = playback.track_of(routed.stream) {
            self.caches.entry(seat_of(track)).or_default().is_routed_to = true;
        }
    }

    /// Those that compute prompts, in the order of the simulation's workers.
    fn computing(&self) -> impl Iterator<Item = (&Seat, &Cache)> + Clone {
        self.caches.iter().filter(|(_, it)| it.is_routed_to || !self.has_pairs)
    }

    pub(super) fn numbers(&self) -> BTreeMap<&Seat, usize> {
        self.computing().map(|(seat, _)| seat).zip(0..).collect()
    }

    fn mean_size(&self) -> Option<u64> {
        let sizes = self.computing().filter_map(|(_, it)| it.size());
        let count = sizes.clone().count() as u64;
        sizes.fold(0, u64::saturating_add).checked_div(count).filter(|&it| it > 0)
    }

    pub(super) fn is_size_known(&self) -> bool {
        self.mean_size().is_some()
    }

    /// Each cache as a multiple of their mean.
    pub(super) fn cache_shares(&self) -> Vec<f64> {
        let share = |(_, it): (_, &Cache)| Some(it.size()? as f64 / self.mean_size()? as f64);
        self.computing().map(|it| share(it).unwrap_or(1.0)).collect()
    }

    /// `usual` with what the capture tells.
    pub(super) fn setup(&self, usual: Setup) -> Setup {
        let connected = (self.connected as f64 / self.queries as f64).round() as usize;
        let routed_to = self.computing().filter(|(_, it)| it.is_routed_to).count();
        let workers = if self.has_pairs || connected == 0 { routed_to } else { connected };
        let block_size = self.block_size.unwrap_or(usual.block_size);
        // Caches that were never full are given room for all that the fleet stored.
        let all_held: u64 = self.computing().map(|(_, it)| it.most_held).sum();
        let cache_tokens = self.mean_size().unwrap_or(all_held.max(usual.cache_tokens as u64));
        Setup {
            workers: NonZeroUsize::new(workers.min(MAX_WORKERS)).unwrap_or(NonZeroUsize::MIN),
            cache_tokens: cache_tokens.min(1 << 40).next_multiple_of(block_size.get().into()) as usize,
            offload_tokens: self.computing().map(|(_, it)| it.most_offloaded).max().unwrap_or(0) as usize,
            block_size,
            step_tokens: Some(self.most_stored_at_once as usize)
                .filter(|&it| it > 0)
                .unwrap_or(usual.step_tokens),
            queue_timeout: self.queue_timeout.or(usual.queue_timeout),
            ..usual
        }
    }
}
