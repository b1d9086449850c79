//! A ledger as it is written to a snapshot. The field names are part of that format.

use kvatlas_index::{Copies, Geometry, Holding};
use serde::{Deserialize, Serialize};

use super::adapters::{AdapterRoots, SavedRoots};
use super::groups::{GroupBlocks, GroupLayout};
use super::tiers::{TierBlocks, TierLayout};
use super::unconfirmed::Unconfirmed;
use super::{Facts, Ledger};
use crate::Caveat;
use crate::hashing::Scheme;

/// Everything but the holding's branches, which are written one by one after it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SavedLedger {
    rank: u32,
    pub(crate) ignore_repeated_stores: bool,
    geometry: Option<Geometry>,
    mixed_hashes: bool,
    facts: Facts,
    caveats: Vec<Caveat>,
    adapters: Vec<String>,
    groups: Vec<(GroupLayout, Copies)>,
    tiers: Vec<(TierLayout, Copies)>,
    #[serde(default)]
    partials: Copies,
    #[serde(default)]
    scheme: Option<Scheme>,
    #[serde(default)]
    unconfirmed: Unconfirmed,
    #[serde(default)]
    adapter_roots: Option<SavedRoots>,
}

impl SavedLedger {
    pub(crate) fn is_whole(&self) -> bool {
        self.facts.is_whole()
    }
}

impl Ledger {
    pub(crate) fn save(&self) -> SavedLedger {
        let cache = &self.cache;
        SavedLedger {
            rank: self.rank,
            ignore_repeated_stores: self.options.ignore_repeated_stores,
            geometry: cache.holding.as_ref().map(|holding| holding.index().geometry()),
            mixed_hashes: cache.holding.as_ref().is_some_and(Holding::has_mixed_hashes),
            partials: cache.partials.clone(),
            scheme: self.sampler.save(),
            unconfirmed: cache.unconfirmed.clone(),
            adapter_roots: cache.adapters.save(),
            facts: cache.facts,
            caveats: cache.caveats.list(),
            adapters: self.shared.adapters.list(),
            groups: cache.groups.iter().map(|group| (group.layout, group.blocks.clone())).collect(),
            tiers: cache.tiers.iter().map(|tier| (tier.layout.clone(), tier.blocks.clone())).collect(),
        }
    }

    /// Starts from a saved ledger, with an empty holding to graft its branches onto.
    pub(crate) fn restore(&mut self, saved: SavedLedger) {
        self.reset();
        if let Some(geometry) = saved.geometry {
            let holding = self.open_holding(geometry);
            if saved.mixed_hashes {
                holding.note_mixed_hashes();
            }
        }
        saved.adapters.iter().for_each(|name| self.shared.adapters.recall(name));
        self.rank = saved.rank;
        self.sampler.forget_process();
        saved.scheme.into_iter().for_each(|scheme| self.sampler.restore(scheme));
        let cache = &mut self.cache;
        cache.partials = saved.partials;
        cache.facts = saved.facts;
        cache.facts.shows_salts |= saved.geometry.is_some() && !saved.caveats.contains(&Caveat::OldLayout);
        cache.unconfirmed = saved.unconfirmed;
        match saved.adapter_roots {
            Some(roots) => cache.adapters = AdapterRoots::restore(roots),
            None => cache.adapters.lacks_some = !saved.adapters.is_empty(),
        }
        saved.caveats.into_iter().for_each(|caveat| cache.caveats.add(caveat));
        let group = |(layout, blocks)| GroupBlocks { layout, blocks };
        cache.groups = saved.groups.into_iter().map(group).collect();
        let tier = |(layout, blocks)| TierBlocks { layout, blocks, generation: None };
        cache.tiers = saved.tiers.into_iter().map(tier).collect();
        // A snapshot has no clock, so these may be past their age.
        for tier in cache.tiers.iter_mut().filter(|tier| tier.layout.ages() && !tier.blocks.is_empty()) {
            tier.clear();
            cache.caveats.add(Caveat::TierExpired);
            cache.facts.tiers_whole = false;
        }
    }
}
