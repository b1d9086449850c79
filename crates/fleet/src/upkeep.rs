//! The work that spans streams or follows the clock: healing, comparing hashes, expiry and the memory limit.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use kvatlas_hash::Algorithm;
use kvatlas_index::Index;

use crate::cursor::Link;
use crate::{Counters, Fleet, State, Stream};

/// How often [`Fleet::upkeep`] should be called.
pub const UPKEEP_INTERVAL: Duration = Duration::from_millis(250);

/// How many questions one stream may put to its siblings in one upkeep.
const INQUIRIES: usize = 1024;
/// And all streams together.
const ALL_INQUIRIES: usize = 64 * INQUIRIES;
/// How many siblings a stream is compared with.
const JURY: usize = 6;
/// Shedding sorts a stream's chains, so it takes enough at once to be rare.
const SHED_SHARE: f64 = 0.125;

/// An engine has lost its cache since the last upkeep.
#[derive(Debug)]
pub struct CacheLoss {
    pub stream: Arc<Stream>,
    /// Since the stream was opened.
    pub restarts: u64,
    /// Since the last upkeep.
    pub new_resets: u64,
}

impl Fleet {
    /// Places orphans with the help of siblings, and drops what has expired.
    pub fn upkeep(&self, now: Instant) -> Vec<CacheLoss> {
        for model in self.models.read().values() {
            model.shared.adapters.upkeep();
            model.shared.aliases.upkeep();
        }
        let streams = self.streams();
        let mut losses = Vec::new();
        for stream in &streams {
            let expired = stream.update(|inner| {
                let Counters { restarts, cache_resets, .. } = inner.ledger.counters;
                let before = std::mem::replace(&mut inner.announced, (restarts, cache_resets));
                if before != inner.announced {
                    losses.push(CacheLoss {
                        stream: stream.clone(),
                        restarts,
                        new_resets: cache_resets - before.1,
                    });
                }
                inner.ledger.expire_tiers(&self.limits, now);
                inner.turnover.observe(inner.ledger.cache.holding.as_ref(), now);
                let since =
                    (inner.cursor.link != Link::Up).then(|| *inner.unreachable_since.get_or_insert(now));
                (inner.cursor.last.is_some() || inner.ledger.cache.holding.is_some())
                    && since.is_some_and(|since| now - since >= self.limits.forget_after)
            });
            if expired {
                stream.start_afresh();
            }
        }
        self.heal(&streams);
        self.keep_memory_limit();
        losses
    }

    /// A stream's questions go to all its siblings, so in a large fleet the streams take turns to ask.
    fn heal(&self, streams: &[Arc<Stream>]) {
        let has_orphans = |stream: &&Arc<Stream>| {
            stream.state() == State::Partial
                && stream.inner.read().ledger.cache.holding.as_ref().is_some_and(|it| it.orphan_blocks() > 0)
        };
        let askers: Vec<_> = streams.iter().filter(has_orphans).collect();
        let turns = askers.len().min(ALL_INQUIRIES.div_ceil(streams.len().max(INQUIRIES)));
        let first = self.next_asker.fetch_add(turns, Ordering::Relaxed);
        (first..first + turns).for_each(|at| ask_siblings(askers[at % askers.len()], streams));
    }

    /// A stream of the same model that gives equal blocks other hashes, as most of those compared do.
    /// That takes nothing from scores, but they can share no offloaded block and cannot heal each other.
    pub fn sibling_with_other_hashes(&self, stream: &Stream) -> Option<Arc<Stream>> {
        let models = self.models.read();
        let streams = &models.get(stream.model()).filter(|_| stream.state().is_scored())?.streams;
        let scheme_of =
            |stream: &Stream| stream.inner.read().ledger.sampler.scheme().map(|scheme| scheme.name());
        let scheme = scheme_of(stream);
        let shared_root = stream.inner.read().ledger.cache.holding.as_ref().and_then(|it| it.shared_root());
        let is_sglang = |scheme: &Option<(Algorithm, String)>| matches!(scheme, Some((Algorithm::Sglang, _)));
        let differs = |other: &Stream| {
            let theirs = scheme_of(other);
            if !other.state().is_scored() || is_sglang(&theirs) != is_sglang(&scheme) {
                return None;
            }
            if scheme.is_some() && theirs.is_some() {
                return Some(scheme != theirs);
            }
            // Seeds that are random cannot be named, but show in a block that both have.
            let ((key, hash), mut hashes) = (shared_root?, Vec::new());
            let held = other.inner.read().ledger.cache.holding.as_ref()?.trace(&[key], &mut hashes);
            (held == 1).then(|| hashes != [hash])
        };
        let others = streams.iter().map(|(_, other)| other).filter(|other| other.holder != stream.holder);
        let verdicts = others.take(16 * JURY).filter_map(|other| Some((other, differs(other)?)));
        let (different, alike): (Vec<_>, Vec<_>) = verdicts.take(JURY).partition(|verdict| verdict.1);
        different.first().filter(|_| different.len() > alike.len()).map(|verdict| verdict.0.clone())
    }

    #[inline]
    pub(crate) fn keep_memory_limit(&self) {
        if self.memory_bytes() > self.limits.memory_bytes {
            self.shed();
        }
    }

    #[cold]
    fn shed(&self) {
        // Threads that pass the limit together would each shed enough for all.
        let _turn = self.shedding.lock();
        let streams = self.streams();
        let bytes = |stream: &&Arc<Stream>| stream.memory_bytes.load(Ordering::Relaxed);
        while self.memory_bytes() > self.limits.memory_bytes
            && let Some(largest) = streams.iter().max_by_key(bytes).filter(|largest| bytes(largest) > 0)
        {
            largest.update(|inner| {
                let before = inner.ledger.cache.heap_bytes();
                inner.ledger.shed(SHED_SHARE);
                if inner.ledger.cache.heap_bytes() >= before {
                    inner.ledger.shed_everything();
                }
            });
        }
    }
}

/// Workers with one seed give a prefix the same hash, so a sibling may know an orphan's parent.
fn ask_siblings(stream: &Arc<Stream>, all: &[Arc<Stream>]) {
    let is_sibling =
        |other: &&Arc<Stream>| Arc::ptr_eq(&other.shared, &stream.shared) && !Arc::ptr_eq(other, stream);
    let siblings: Vec<_> = all.iter().filter(is_sibling).collect();
    let asked = stream.update(|inner| {
        let holding = inner.ledger.cache.holding.as_mut()?;
        Some((holding.index().clone(), holding.missing_parents(INQUIRIES.div_ceil(siblings.len().max(1)))))
    });
    let Some((index, mut missing)) = asked else { return };
    let is_same = |other: &Arc<Index>| Arc::ptr_eq(other, &index);
    for sibling in siblings {
        missing.retain(|&parent| {
            let inner = sibling.inner.read();
            let holding = inner.ledger.cache.holding.as_ref().filter(|holding| is_same(holding.index()));
            let Some(ancestry) = holding.and_then(|holding| holding.ancestry(parent)) else { return true };
            drop(inner);
            stream.update(|inner| {
                let holding = inner.ledger.cache.holding.as_mut().filter(|holding| is_same(holding.index()));
                holding.into_iter().for_each(|holding| holding.adopt(&ancestry));
            });
            false
        });
    }
}
