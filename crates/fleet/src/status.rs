//! The little that scoring needs to know about a stream, readable without its lock.

use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};
use strum::{FromRepr, IntoStaticStr};

/// How far a stream can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, FromRepr, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// No handshake yet.
    #[default]
    Connecting,
    /// Connected, and no batch yet.
    Idle,
    /// Every batch since the cache was empty has been applied.
    Exact,
    /// Something was missed or cannot be known, so scores are lower bounds.
    Partial,
    /// Waiting for replay, after a gap or a reconnection.
    Recovering,
    /// The connection is closed, or heartbeats go unanswered.
    Down,
}

impl State {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn is_connected(self) -> bool {
        !matches!(self, Self::Connecting | Self::Down)
    }

    pub fn is_scored(self) -> bool {
        matches!(self, Self::Exact | Self::Partial)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Status {
    pub(crate) state: State,
    pub(crate) rank: u32,
    /// It has groups or tiers, so the tree alone does not give its hit.
    pub(crate) layered: bool,
    /// Its hit follows from a prompt's engine hashes, and not from the tree at all.
    pub(crate) goes_by_hash: bool,
    /// It has orphans that a prompt's engine hashes may place.
    pub(crate) awaits_parents: bool,
    /// What the tree gives is only likely.
    pub(crate) is_only_likely: bool,
    /// A drafter takes the last block off its hit.
    pub(crate) drops_block: bool,
    /// The first prompt with a salt or media casts doubt on all of its blocks.
    pub(crate) would_hide_scope: bool,
    /// A request for it may go to another rank of its worker.
    pub(crate) shares_requests: bool,
}

impl Status {
    pub(crate) fn needs_hashes(self) -> bool {
        self.state.is_scored() && (self.goes_by_hash || self.awaits_parents)
    }
}

/// Written only under the stream's lock.
#[derive(Debug, Default)]
pub(crate) struct SharedStatus(AtomicU64);

impl SharedStatus {
    #[inline]
    pub(crate) fn get(&self) -> Status {
        let bits = self.0.load(Ordering::Acquire);
        let state = State::from_repr(usize::from(bits as u8)).unwrap_or(State::Down);
        let flag = |at: u32| bits >> (8 + at) & 1 == 1;
        Status {
            state,
            rank: (bits >> 32) as u32,
            layered: flag(0),
            goes_by_hash: flag(1),
            awaits_parents: flag(2),
            is_only_likely: flag(3),
            drops_block: flag(4),
            would_hide_scope: flag(5),
            shares_requests: flag(6),
        }
    }

    #[inline]
    pub(crate) fn set(&self, it: Status) {
        let flags = [
            it.layered,
            it.goes_by_hash,
            it.awaits_parents,
            it.is_only_likely,
            it.drops_block,
            it.would_hide_scope,
            it.shares_requests,
        ];
        let flags = flags.iter().rfold(0, |bits, &flag| bits << 1 | u64::from(flag));
        let bits = it.state as u64 | flags << 8 | u64::from(it.rank) << 32;
        // Most batches change nothing, and a store would take the line from the cores that score.
        if self.0.load(Ordering::Relaxed) != bits {
            self.0.store(bits, Ordering::Release);
        }
    }

    /// Called before blocks are forgotten, so that no reader takes the lower score for an exact one.
    pub(crate) fn stop_being_exact(&self) {
        let status = self.get();
        if status.state == State::Exact {
            self.set(Status { state: State::Partial, ..status });
        }
    }

    pub(crate) fn become_layered(&self) {
        self.set(Status { layered: true, ..self.get() });
    }
}
