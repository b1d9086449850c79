//! What workers are about to cache, so that sibling requests stay together until events arrive.
//!
//! A routed prompt leaves marks: hashes of its prefixes at lengths an eighth apart. The tables
//! have a fixed size and lose the oldest, which costs no more than a missed prediction.

use std::time::{Duration, Instant};

use bytemuck::cast_slice;
use kvatlas_fleet::Prompt;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const LEAST_STEP_TOKENS: usize = 128;
/// More than the longest prompt has.
const MAX_MARKS: usize = 256;
const PREDICTIONS: usize = 1 << 13;
const SETS: usize = 1 << 13;
/// One prefix has at most so many marks, and up to two for each worker.
const WAYS: usize = 8;
/// For a request whose first token nobody reports.
const LIFETIME: Duration = Duration::from_secs(30);
/// For the events of a finished prefill to arrive.
const EVENT_GRACE: Duration = Duration::from_secs(2);

/// Lengths, and a hash of the prefix of each.
pub(crate) struct Marks(SmallVec<[(u32, u64); 64]>);

impl Marks {
    pub(crate) fn of(model: &str, prompt: &Prompt, secret: u64) -> Self {
        let names = [Some(model), prompt.adapter, prompt.salt].map(Option::unwrap_or_default);
        let mut hash = names.iter().fold(secret, |hash, name| xxh3_64_with_seed(name.as_bytes(), hash));
        let mut marks = SmallVec::new();
        let mut start = 0;
        let mut media = prompt.media.iter().peekable();
        while let end = start + LEAST_STEP_TOKENS.max((start + 1_usize).next_power_of_two() / 16)
            && end < prompt.tokens.len()
        {
            while let Some(item) = media.next_if(|item| (item.offset as usize) < end) {
                hash = xxh3_64_with_seed(item.id.as_bytes(), hash);
            }
            hash = xxh3_64_with_seed(cast_slice(&prompt.tokens[start..end]), hash);
            marks.push((end as u32, hash));
            start = end;
        }
        Self(marks)
    }

    /// A peer's.
    pub(crate) fn heard(marks: &[(u32, u64)]) -> Self {
        Self(marks.iter().take(MAX_MARKS).copied().collect())
    }

    pub(crate) fn all(&self) -> &[(u32, u64)] {
        &self.0
    }

    pub(crate) fn beyond(&self, held: usize) -> &[(u32, u64)] {
        &self.0[self.0.partition_point(|&(length, _)| length as usize <= held)..]
    }
}

/// Counts from 1, and wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PredictionId(u32);

#[derive(Clone, Copy, Debug)]
struct Prediction {
    id: PredictionId,
    seat: usize,
    incarnation: u64,
    until: Instant,
}

/// One cache line.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
struct Set {
    tags: [u32; WAYS],
    ids: [PredictionId; WAYS],
}

#[derive(Debug, Default)]
pub(crate) struct Predictions {
    /// Both are empty until the first prediction.
    sets: Vec<Set>,
    ring: Vec<Option<Prediction>>,
    last_id: u32,
}

fn place(hash: u64) -> (usize, u32) {
    (hash as usize % SETS, (hash >> 32) as u32)
}

impl Predictions {
    /// Calls `found` with a seat, its incarnation and a length, for each mark that is predicted there.
    #[inline]
    pub(crate) fn find(&self, marks: &Marks, now: Instant, mut found: impl FnMut(usize, u64, usize)) {
        for &(length, hash) in &marks.0 {
            let (at, tag) = place(hash);
            let Some(set) = self.sets.get(at).filter(|set| set.tags.contains(&tag)) else { continue };
            let ids = set.tags.iter().zip(set.ids).filter(|&(&other, _)| other == tag);
            for prediction in ids.filter_map(|(_, id)| self.get(id)).filter(|it| it.until > now) {
                found(prediction.seat, prediction.incarnation, length as usize);
            }
        }
    }

    /// Predicts what a prompt has beyond the `held` tokens, if that reaches a mark.
    pub(crate) fn add(
        &mut self,
        marks: &Marks,
        held: usize,
        (seat, incarnation): (usize, u64),
        now: Instant,
    ) -> Option<PredictionId> {
        let fresh = marks.beyond(held);
        fresh.first()?;
        self.sets.resize(SETS, Set::default());
        self.ring.resize(PREDICTIONS, None);
        self.last_id = self.last_id.wrapping_add(1).max(1);
        let id = PredictionId(self.last_id);
        self.ring[id.0 as usize % PREDICTIONS] =
            Some(Prediction { id, seat, incarnation, until: now + LIFETIME });
        for &(_, hash) in fresh {
            let (at, tag) = place(hash);
            let Set { tags, ids } = &self.sets[at];
            let is_ours = |&way: &usize| {
                let is_live_here = |it: &Prediction| it.incarnation == incarnation && it.until > now;
                tags[way] == tag && self.get(ids[way]).is_some_and(is_live_here)
            };
            let age = |&way: &usize| id.0.wrapping_sub(ids[way].0);
            // A worker keeps its first sibling's mark and its latest, so that either may end alone.
            let ours = (0..WAYS).filter(is_ours);
            let way = if ours.clone().count() > 1 { ours.min_by_key(age) } else { (0..WAYS).max_by_key(age) };
            let way = way.unwrap_or_default();
            (self.sets[at].tags[way], self.sets[at].ids[way]) = (tag, id);
        }
        Some(id)
    }

    /// From now on the events should tell.
    pub(crate) fn await_events(&mut self, id: PredictionId, now: Instant) {
        self.end_by(id, now + EVENT_GRACE);
    }

    pub(crate) fn end_by(&mut self, id: PredictionId, deadline: Instant) {
        if let Some(Some(prediction)) = self.ring.get_mut(id.0 as usize % PREDICTIONS)
            && prediction.id == id
        {
            prediction.until = prediction.until.min(deadline);
        }
    }

    #[inline]
    fn get(&self, id: PredictionId) -> Option<&Prediction> {
        self.ring.get(id.0 as usize % PREDICTIONS)?.as_ref().filter(|prediction| prediction.id == id)
    }
}
