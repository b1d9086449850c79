//! What workers are about to cache, so that sibling requests stay together until events arrive.
//!
//! A routed prompt leaves its marks. The tables have a fixed size and lose the oldest, which costs no
//! more than a missed prediction.

use std::time::{Duration, Instant};

use crate::marks::Marks;

const PREDICTIONS: usize = 1 << 13;
const SETS: usize = 1 << 13;
/// One prefix has at most so many marks, and up to two for each worker.
const WAYS: usize = 8;
/// For a request whose first token nobody reports.
const LIFETIME: Duration = Duration::from_secs(30);
/// For the events of a finished prefill to arrive.
const EVENT_GRACE: Duration = Duration::from_secs(2);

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
        for &(length, hash) in marks.all() {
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
