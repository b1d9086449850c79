//! What an operator can learn about a stream.

use std::time::Instant;

use kvatlas_events::SkipReason;
use serde::{Deserialize, Serialize};
use strum::{EnumMessage, IntoStaticStr, VariantArray};

use crate::{HashReport, State};

/// A stream at one moment.
#[derive(Clone, Debug)]
pub struct Report {
    pub rank: u32,
    pub state: State,
    /// The last batch that scores reflect.
    pub last_seq: Option<u64>,
    pub block_size: Option<u32>,
    /// Blocks held on the GPU, in the full-attention group.
    pub blocks: usize,
    pub offloaded_blocks: usize,
    /// Blocks that wait for an unknown parent, and so match no prompt.
    pub orphan_blocks: usize,
    /// The engine evicts blocks that were stored after the last loss, so it has few of the older ones left.
    pub has_turned_over: bool,
    pub memory_bytes: usize,
    pub caveats: Vec<Caveat>,
    /// Why the stream is not connected, or else what was last lost and why replay fails. Never prompt content.
    pub error: Option<String>,
    pub error_kind: ErrorKind,
    /// The first upkeep that found it not connected.
    pub disconnected_since: Option<Instant>,
    pub hashes: HashReport,
    pub counters: Counters,
}

/// The errors that call for advice of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ErrorKind {
    /// Nothing listens at the event socket's address.
    Refused,
    /// The engine may have emptied a tier without saying so.
    Emptied,
    #[default]
    Other,
}

impl ErrorKind {
    pub(crate) fn with(self, message: impl ToString) -> Option<(Self, String)> {
        Some((self, message.to_string()))
    }
}

/// Totals since the stream was opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub connections: u64,
    pub batches: u64,
    pub replayed_batches: u64,
    pub duplicate_batches: u64,
    pub unreadable_batches: u64,
    /// In the order of [`SkipReason::VARIANTS`].
    pub skipped_events: [u64; SkipReason::VARIANTS.len()],
    /// Times that the blocks were forgotten because a removal may have been missed.
    pub gaps: u64,
    pub restarts: u64,
    /// Times that the engine has emptied its cache while it was followed, or may have.
    pub cache_resets: u64,
    /// What `batches` was when the engine's present process last sent something that could not be read.
    pub batches_at_unreadable: Option<u64>,
    pub stored_blocks: u64,
    pub removed_blocks: u64,
    /// Blocks announced without what it takes to place them.
    pub unplaced_blocks: u64,
    /// Blocks dropped to keep the memory limit.
    pub shed_blocks: u64,
    /// Blocks dropped from tiers that announce no evictions.
    pub expired_blocks: u64,
}

/// A reason why a stream's scores may differ from the engine's even when no batch was lost.
#[derive(
    PartialOrd,
    Ord,
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    EnumMessage,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Caveat {
    #[strum(
        message = "this release's events may omit salts, media, adapters or cache groups; where those are used, scores are lower bounds"
    )]
    OldLayout,
    #[strum(
        message = "the events do not name the adapter or salt of some blocks, so such prompts score zero"
    )]
    NumberedAdapter,
    #[strum(message = "some events could not be understood")]
    SkippedEvents,
    #[strum(message = "some blocks came without a usable position and are not counted")]
    UnplacedBlocks,
    #[strum(message = "no event gives block positions and the hash algorithm is unknown, so scores are zero")]
    NoFullAttention,
    #[strum(
        message = "this mix of cache groups and tiers has no exact rule, or needs a known hash algorithm; scores are lower bounds"
    )]
    UnknownHitRule,
    #[strum(
        message = "one socket carries several ranks; only the latest is indexed, so give each its own endpoint"
    )]
    MixedRanks,
    #[strum(
        message = "repeated stores count once, so a block with two copies is missed after one is evicted"
    )]
    RepeatsIgnored,
    #[strum(message = "the replay socket does not answer, so gaps cannot be repaired")]
    ReplayUnanswered,
    #[strum(message = "blocks were dropped to keep the memory limit")]
    MemoryLimit,
    #[strum(message = "blocks were dropped from a tier that announces no evictions")]
    TierExpired,
    #[strum(
        message = "this model's hits need state that the engine drops with no event, so they are only likely and score zero"
    )]
    SilentStateLoss,
    #[strum(
        message = "the engine has not told whether its model loses state with no event, so hits are only likely and score zero"
    )]
    UnknownModelKind,
    #[strum(
        message = "this release announces blocks with a salt, media or an adapter as plain ones, so hits are only likely and score zero"
    )]
    HiddenScopes,
    #[strum(
        message = "a drafter may cost the last block of a hit, so scores leave it out and are lower bounds"
    )]
    PossibleDrafter,
    #[strum(
        message = "some blocks may still be cached, since a repeated store may have been a second copy; they are not counted"
    )]
    UnconfirmedBlocks,
    #[strum(message = "the engine chooses the rank itself, so a score is what all of its ranks hold")]
    RankNotChosen,
}

impl Caveat {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn explanation(self) -> &'static str {
        self.get_message().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Caveats(u32);

impl Caveats {
    #[inline]
    pub(crate) fn add(&mut self, caveat: Caveat) {
        self.add_if(true, caveat);
    }

    #[inline]
    pub(crate) fn add_if(&mut self, condition: bool, caveat: Caveat) {
        self.0 |= u32::from(condition) << caveat as u32;
    }

    /// Whether one of them makes every score a lower bound.
    #[inline]
    pub(crate) fn lower_scores(self) -> bool {
        use Caveat::*;
        let harmless = [OldLayout, SkippedEvents, UnplacedBlocks, RepeatsIgnored, ReplayUnanswered];
        // These come with a loss, which the stream keeps track of itself.
        let passing = [MixedRanks, MemoryLimit, TierExpired];
        harmless.iter().chain(&passing).fold(self.0, |rest, &caveat| rest & !(1 << caveat as u32)) != 0
    }

    pub(crate) fn list(self) -> Vec<Caveat> {
        Caveat::VARIANTS.iter().copied().filter(|&caveat| self.0 >> caveat as u32 & 1 == 1).collect()
    }
}
