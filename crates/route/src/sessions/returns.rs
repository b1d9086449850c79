//! What the sessions that came back of late found of their histories, and how much cache would have kept them.

use std::collections::VecDeque;
use std::time::Instant;

use derive_more::AddAssign;
use serde::Serialize;

use crate::Recent;

const DISTANCES: usize = 32;
/// Measuring a distance visits every session, so it is done once in so many losses that each pays for this many.
const VISITS_PER_LOSS: usize = 64;

/// Of the latest turns that went on with a session.
#[derive(Clone, Copy, Debug, Default, AddAssign, Serialize)]
pub struct Returned {
    pub turns: u64,
    /// What had been computed for them before, without the prefixes that sessions share.
    pub history_tokens: u64,
    /// The part of that which no worker had any longer.
    pub lost_tokens: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Returns {
    recent: Recent<Returned>,
    /// For the latest losses: the tokens of the sessions that had been used since the lost one, and its own.
    /// An LRU cache of that size would have kept it.
    reuse_distances: VecDeque<u64>,
    credit: usize,
}

impl Returns {
    pub(super) fn note(&mut self, history_tokens: u32, lost_tokens: u32, now: Instant) {
        let returned =
            Returned { turns: 1, history_tokens: history_tokens.into(), lost_tokens: lost_tokens.into() };
        self.recent.add(returned, now);
    }

    /// `measure` visits so many `sessions`.
    pub(super) fn note_loss(&mut self, sessions: usize, measure: impl FnOnce() -> u64) {
        self.credit += VISITS_PER_LOSS;
        if self.credit >= sessions {
            self.credit = 0;
            self.reuse_distances.push_front(measure());
            self.reuse_distances.truncate(DISTANCES);
        }
    }

    pub(crate) fn recent(&self, now: Instant) -> Returned {
        self.recent.sum(now)
    }

    /// The cache that would have prevented nine in ten of the latest losses.
    pub(crate) fn needed_tokens(&self) -> Option<u64> {
        let mut sorted = Vec::from_iter(self.reuse_distances.iter().copied());
        sorted.sort_unstable();
        sorted.get(sorted.len() * 9 / 10).copied()
    }
}
