//! Which worker was sent which prefix, for when ids or events are missing. It never enters a score.

mod cache;

use std::time::Instant;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use serde::Serialize;
use smallvec::SmallVec;
use utoipa::ToSchema;

use self::cache::{Cache, Size};
use crate::Ending;
use crate::marks::Marks;
use crate::target::Pool;

/// For a pool, but within the next two for each of its targets.
const MAX_STRETCHES: usize = 1 << 19;
const LEAST_STRETCHES_EACH: usize = 1 << 10;
const MOST_STRETCHES_EACH: usize = 1 << 14;

/// What a choice knew of the caches. It does not tell whether the prompt was found in any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Knowledge {
    Events,
    Affinity,
    None,
}

/// What a request looks up, and is remembered by.
#[derive(Clone, Copy)]
pub(crate) struct Lookup<'a> {
    pub(crate) marks: &'a Marks,
    pub(crate) prompt_tokens: u32,
    /// Otherwise the scores tell better for each target that has events.
    pub(crate) is_for_all: bool,
}

/// The seats that have each mark.
#[derive(Debug, Default)]
struct Holders(HashMap<u64, SmallVec<[u32; 4]>>);

impl Holders {
    fn remove(&mut self, mark: u64, seat: usize) {
        if let Entry::Occupied(mut seats) = self.0.entry(mark) {
            seats.get_mut().retain(|it| *it != seat as u32);
            if seats.get().is_empty() {
                seats.remove();
            }
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Affinity {
    /// By seat.
    caches: Vec<Cache>,
    holders: Holders,
}

impl Pool {
    /// Calls `found` with a seat and a length, which may be shorter than an earlier one for that seat.
    pub(crate) fn look_up(&self, lookup: Lookup, mut found: impl FnMut(usize, u32)) {
        let Affinity { caches, holders } = &self.affinity;
        let lacks_events = |seat: usize| self.targets[seat].as_ref().is_some_and(|it| !it.has_events());
        let mut known = 0;
        for &(length, mark) in lookup.marks.all().iter().rev() {
            // Whoever has a prefix has the shorter ones too.
            let Some(seats) = holders.0.get(&mark).filter(|seats| seats.len() > known) else { continue };
            known = seats.len();
            for seat in
                seats.iter().map(|&it| it as usize).filter(|&it| lookup.is_for_all || lacks_events(it))
            {
                // What follows a mark that several have may be any conversation's.
                let tail = if known == 1 { caches[seat].tail_tokens(mark) } else { 0 };
                found(seat, length.saturating_add(tail).min(lookup.prompt_tokens.saturating_sub(1)));
            }
        }
    }

    /// Notes that a prompt, of these marks and so many tokens, was sent to a seat.
    pub(crate) fn remember(&mut self, seat: usize, lease: u64, (marks, tokens): (&Marks, u32), now: Instant) {
        let Some(Some(target)) = self.targets.get(seat) else { return };
        let Affinity { caches, holders } = &mut self.affinity;
        caches.resize_with(caches.len().max(seat + 1), Cache::default);
        let cache = &mut caches[seat];
        cache.limit = Size {
            tokens: target.capacity_tokens.or(target.told_capacity_tokens).unwrap_or(u64::MAX),
            stretches: (MAX_STRETCHES / self.targets.len()).clamp(LEAST_STRETCHES_EACH, MOST_STRETCHES_EACH),
        };
        if u64::from(tokens) <= cache.limit.tokens {
            cache.begin(lease, (marks.all(), tokens), now, |mark| {
                holders.0.entry(mark).or_default().push(seat as u32)
            });
        }
        cache.evict(|mark| holders.remove(mark, seat));
    }
}

impl Affinity {
    pub(crate) fn end_prefill(&mut self, seat: usize, lease: u64) {
        if let Some(cache) = self.caches.get_mut(seat) {
            cache.end_prefill(lease);
            cache.evict(|mark| self.holders.remove(mark, seat));
        }
    }

    pub(crate) fn end(&mut self, seat: usize, lease: u64, ending: Ending, now: Instant) {
        if let Some(cache) = self.caches.get_mut(seat) {
            cache.end(lease, ending, now, |mark| self.holders.remove(mark, seat));
            cache.evict(|mark| self.holders.remove(mark, seat));
        }
    }

    pub(crate) fn forget_seat(&mut self, seat: usize) {
        if let Some(cache) = self.caches.get_mut(seat) {
            std::mem::take(cache).marks().for_each(|mark| self.holders.remove(mark, seat));
        }
    }

    pub(crate) fn evicted_last_used(&self, seat: usize) -> Option<Instant> {
        self.caches.get(seat)?.evicted_last_used
    }
}
