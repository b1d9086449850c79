//! How far a ledger's blocks give the engine's hits, apart from any events that were lost.

use kvatlas_hash::{Algorithm, KeyStyle};
use kvatlas_index::MediaForm;

use super::Ledger;
use crate::report::Caveats;
use crate::{Caveat, Drafter, StateLoss};

impl Ledger {
    #[inline]
    pub(crate) fn is_exact(&self) -> bool {
        self.cache.facts.is_whole() && !self.caveats().lower_scores()
    }

    #[inline]
    pub(crate) fn caveats(&self) -> Caveats {
        let (cache, traits) = (&self.cache, self.traits);
        let mut caveats = cache.caveats;
        if cache.is_layered() {
            let is_blind = cache.lacks_positions() && self.sampler.scheme().is_none();
            caveats.add_if(is_blind && cache.holding.is_none(), Caveat::NoFullAttention);
            let has_no_rule = cache.groups.iter().any(|group| !group.has_known_kind())
                || (!cache.tiers.is_empty() && (!cache.groups.is_empty() || self.goes_by_hash()));
            caveats.add_if(has_no_rule || (is_blind && cache.holding.is_some()), Caveat::UnknownHitRule);
        }
        // With groups or tiers, the rule for a drafter differs from release to release.
        let knows_drafter = traits.drafter == Drafter::DropsBlock && !cache.is_layered();
        caveats.add_if(self.drops_block() && !knows_drafter, Caveat::PossibleDrafter);
        caveats.add_if(traits.state_loss == StateLoss::Silent, Caveat::SilentStateLoss);
        caveats.add_if(traits.state_loss == StateLoss::Unknown, Caveat::UnknownModelKind);
        caveats.add_if(self.hides_scopes() && !self.hashes_show_scopes(), Caveat::HiddenScopes);
        caveats.add_if(cache.unconfirmed.has_blocks(), Caveat::UnconfirmedBlocks);
        caveats.add_if(traits.chooses_rank, Caveat::RankNotChosen);
        caveats
    }

    /// Whether a prompt that matches its blocks in the tree may still miss them.
    #[inline]
    pub(crate) fn is_tree_only_likely(&self) -> bool {
        self.traits.state_loss != StateLoss::Announced || self.hides_scopes()
    }

    #[inline]
    pub(crate) fn goes_by_hash(&self) -> bool {
        let needs_hashes =
            if self.hides_scopes() { self.hashes_show_scopes() } else { self.cache.lacks_positions() };
        needs_hashes && self.sampler.scheme().is_some() && self.traits.state_loss == StateLoss::Announced
    }

    #[inline]
    pub(crate) fn drops_block(&self) -> bool {
        self.traits.drafter != Drafter::None
            && self.cache.holding.as_ref().is_none_or(|holding| holding.index().geometry().lookahead == 0)
    }

    /// Whether blocks that look plain may have a salt, media or an adapter.
    #[inline]
    fn hides_scopes(&self) -> bool {
        let facts = self.cache.facts;
        self.traits.hides_scopes || facts.has_extra_keys || (facts.scope_is_in_use && self.omits_salts())
    }

    #[inline]
    pub(crate) fn would_hide_scope(&self) -> bool {
        let facts = self.cache.facts;
        // Before the first store the layout is unknown.
        !facts.scope_is_in_use && self.traits.would_hide_salts.unwrap_or(!facts.shows_salts)
    }

    /// A prompt with a salt or media was scored, so the engine may get one. SGLang's tokens show media.
    pub(crate) fn expect_scope(&mut self, has_salt: bool) {
        self.cache.facts.scope_is_in_use |= has_salt || !self.is_sglang();
    }

    pub(crate) fn expect_extra_key(&mut self) {
        self.cache.facts.has_extra_keys |= self.is_sglang();
    }

    fn is_sglang(&self) -> bool {
        self.traits.is_sglang
            || self.sampler.scheme().is_some_and(|scheme| scheme.algorithm == Algorithm::Sglang)
    }

    /// How the engine hashes a prompt's extra keys.
    pub(crate) fn key_forms(&self) -> (KeyStyle, MediaForm) {
        if self.hides_scopes() {
            (KeyStyle::Bare, MediaForm::Bare)
        } else {
            (self.sampler.style(), MediaForm::Placed)
        }
    }

    fn omits_salts(&self) -> bool {
        let facts = self.cache.facts;
        self.traits.would_hide_salts.unwrap_or(facts.primary_group.is_some() && !facts.shows_salts)
    }

    /// vLLM hashes what its events leave out, and SGLang does not.
    fn hashes_show_scopes(&self) -> bool {
        self.sampler.scheme().is_some() && !self.is_sglang()
    }
}
