//! Telling a second copy from a hit that is only announced again.

use kvatlas_events::{Attention, EngineHash, Removed, Stored};
use kvatlas_index::{Claim, Path, Prompt};
use smallvec::SmallVec;

use super::unconfirmed::GroupBlock;
use super::{Cache, Ledger};
use crate::aligned::Fingerprint;
use crate::hashing::{PromptHashes, Scheme};

/// The last store from a prompt's start. A request's stores come group by group.
#[derive(Clone, Copy, Debug)]
pub(super) struct RootStore {
    batch: u64,
    tokens: Fingerprint,
    group: u32,
    is_computed: bool,
}

impl Ledger {
    /// Whether a GPU store may be the report of a hit. Call it once for each, before it is applied.
    #[inline]
    pub(super) fn may_be_report(&mut self, stored: &Stored) -> bool {
        stored.parent.is_none()
            && !stored.tokens.is_empty()
            && !stored.hashes.is_empty()
            && !self.judge_root(stored)
    }

    /// Whether the engine has surely computed these blocks.
    fn judge_root(&mut self, stored: &Stored) -> bool {
        let batch = self.counters.batches;
        let tokens = Fingerprint::of(stored.tokens);
        let group = stored.location.group;
        let before = self.cache.last_root.filter(|last| last.batch == batch);
        let twin = before.filter(|last| last.tokens == tokens);
        // Before vLLM 0.20, each group of a hybrid model announces the same store and none names itself.
        self.cache.facts.has_unnamed_groups |= twin.is_some() && stored.old_layout && stored.hashes.len() > 1;
        let was_asked_for =
            twin.is_none() && self.shared.aligned.take(tokens, self.holder) && self.cache.facts.gpu_whole;
        // A report skips no block and no group, and releases with the old layout send none.
        let is_computed = !stored.is_dense()
            || (before.is_none() && self.cache.facts.primary_group.is_some_and(|primary| primary < group))
            || (stored.old_layout && stored.hashes.len() == 1)
            || twin.is_some_and(|twin| twin.group < group && twin.is_computed)
            || self.cannot_have_hit(stored)
            || (was_asked_for && self.hit_along(stored, stored.tokens.len() - 1) == 0);
        self.cache.last_root = Some(RootStore { batch, tokens, group, is_computed });
        is_computed
    }

    fn cannot_have_hit(&self, stored: &Stored) -> bool {
        let (cache, size) = (&self.cache, stored.block_size as usize);
        if !cache.facts.gpu_whole {
            return false;
        }
        let doubts = |block| cache.unconfirmed.has_blocks() && cache.unconfirmed.is_in_doubt(block);
        let is_inside = self.may_end_inside(stored);
        let needed = &stored.hashes[..stored.hashes.len() - usize::from(is_inside)];
        if !self.is_primary(stored.location) {
            let number = stored.location.group;
            let group = cache.groups.iter().find(|group| group.layout.group == number);
            return !is_inside
                && needed.last().is_some_and(|&last| {
                    group.is_none_or(|it| !it.blocks.contains(last))
                        && !doubts(GroupBlock::in_group(last, number))
                });
        }
        let holds = |hash| cache.holding.as_ref().is_some_and(|holding| holding.holds(hash));
        let groups_decide = || {
            !is_inside
                && cache.groups.iter().all(|group| {
                    let is_doubted = |&hash| doubts(GroupBlock::in_group(hash, group.layout.group));
                    group.has_known_kind()
                        && (group.lies_on(Some(size)) || group.has_partial_hits(size))
                        && !needed.iter().any(is_doubted)
                })
        };
        needed.iter().any(|&hash| !holds(hash) && !doubts(GroupBlock::primary(hash)))
            || (groups_decide() && self.hit_along(stored, stored.tokens.len()) < stored.tokens.len())
    }

    /// A hit that ends at a partial entry is reported as the whole block around it.
    fn may_end_inside(&self, stored: &Stored) -> bool {
        let (cache, size) = (&self.cache, stored.block_size as usize);
        if cache.partials.is_empty() || !cache.groups.iter().any(|group| group.has_partial_hits(size)) {
            return false;
        }
        let Some((scheme, unit)) = self.sampler.scheme().and_then(|it| Some((it, it.unit?))) else {
            return true;
        };
        let mut hashes = PromptHashes::new(Prompt { tokens: stored.tokens, ..Prompt::default() });
        match hashes.get((Scheme::clone(scheme), self.key_forms(), 0)) {
            [links @ .., last] if Some(last) == stored.hashes.last() => links
                .iter()
                .rev()
                .take((size / unit).saturating_sub(1))
                .any(|&link| cache.partials.contains(link)),
            // The blocks have extra keys.
            _ => true,
        }
    }

    /// What the groups allow of a dense store's first tokens, if the primary holds them all.
    fn hit_along(&self, stored: &Stored, limit: usize) -> usize {
        let block_size = stored.block_size as usize;
        let groups: SmallVec<[_; 8]> = self.cache.groups.iter().map(|group| group.rule(block_size)).collect();
        Path { hashes: stored.hashes, block_size }.gpu_hit(limit, &groups)
    }

    /// What a store in the primary says, and of how many of its blocks. Repeats that it does not count are noted.
    #[inline]
    pub(super) fn claim_in_primary(&mut self, stored: &Stored, may_be_report: bool) -> (Claim, usize) {
        let Cache { holding, groups, unconfirmed, facts, .. } = &mut self.cache;
        let (mut hashes, holds) = (stored.hashes, |hash| holding.as_ref().is_some_and(|it| it.holds(hash)));
        let counts_repeats =
            !may_be_report && !self.options.ignore_repeated_stores && !facts.has_unnamed_groups;
        if let (true, [first, .., last]) = (may_be_report, hashes)
            && groups.iter().any(|group| group.has_partial_hits(stored.block_size as usize))
            && holds(*first)
            && !holds(*last)
        {
            unconfirmed.add(GroupBlock::primary(*last), false);
            hashes = &hashes[..hashes.len() - 1];
        }
        if !counts_repeats {
            let repeats = hashes.iter().filter(|&&hash| holds(hash));
            repeats.for_each(|&hash| unconfirmed.add(GroupBlock::primary(hash), true));
        }
        if unconfirmed.has_blocks() {
            // A prompt's last block is computed again although it is there.
            let was_missed = hashes.len() > 1;
            hashes.iter().for_each(|&hash| unconfirmed.note_held(GroupBlock::primary(hash), was_missed));
        }
        (if counts_repeats { Claim::AnotherCopy } else { Claim::Present }, hashes.len())
    }

    pub(super) fn count_in_group(&mut self, at: usize, stored: &Stored, may_be_report: bool) {
        let Cache { groups, unconfirmed, .. } = &mut self.cache;
        let (group, hashes) = (&mut groups[at], stored.hashes);
        // A report lists every block from the start, but shows only those that a hit needs to be there.
        let needed = match group.layout.attention {
            _ if !may_be_report => hashes.len(),
            Attention::Full => hashes.len(),
            Attention::Window(tokens) => tokens.saturating_sub(1).div_ceil(stored.block_size) as usize,
            Attention::Mamba => usize::from(!group.has_partial_hits(stored.block_size as usize)),
            Attention::Unstated | Attention::Other => 0,
        };
        let (unproved, proved) = hashes.split_at(hashes.len().saturating_sub(needed));
        let block = |hash| GroupBlock::in_group(hash, group.layout.group);
        unproved.iter().for_each(|&hash| unconfirmed.add(block(hash), group.blocks.contains(hash)));
        for &hash in proved {
            if !may_be_report && !self.options.ignore_repeated_stores {
                group.blocks.add(hash, 1);
            } else if !group.blocks.ensure(hash) {
                unconfirmed.add(block(hash), true);
            }
            unconfirmed.note_held(block(hash), false);
        }
    }

    pub(super) fn remove_from_group(&mut self, Removed { hashes, location }: Removed) {
        let Cache { groups, unconfirmed, .. } = &mut self.cache;
        let Some(group) = groups.iter_mut().find(|group| group.layout.group == location.group) else {
            return;
        };
        for &hash in hashes {
            let block = GroupBlock::in_group(hash, location.group);
            let was_held = unconfirmed.concerns(block).then(|| group.blocks.contains(hash));
            group.blocks.remove_one(hash);
            if let Some(was_held) = was_held {
                unconfirmed.note_removal(block, was_held, group.blocks.contains(hash));
            }
        }
    }

    /// Takes away one copy of each of the primary's blocks.
    #[inline]
    pub(super) fn remove_copies(&mut self, hashes: &[EngineHash]) {
        let unconfirmed = &mut self.cache.unconfirmed;
        let Some(holding) = &mut self.cache.holding else { return };
        let mut rest = hashes;
        while !unconfirmed.is_empty()
            && let Some(at) = rest.iter().position(|&hash| unconfirmed.concerns(GroupBlock::primary(hash)))
        {
            holding.remove(&rest[..at]);
            let (hash, was_held) = (rest[at], holding.holds(rest[at]));
            // Readers of the tree do not wait for the end of the batch.
            self.status.stop_being_exact();
            holding.remove(&[hash]);
            unconfirmed.note_removal(GroupBlock::primary(hash), was_held, holding.holds(hash));
            rest = &rest[at + 1..];
        }
        holding.remove(rest);
    }
}
