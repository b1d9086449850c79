//! Adapters that are loaded again under their old names. Their old blocks stay cached, but no request can hit them.

use hashbrown::HashMap;
use kvatlas_events::EngineHash;
use kvatlas_index::{BlockKey, Holding};

use super::Ledger;
use super::unconfirmed::GroupBlock;
use crate::Entry;

/// Evicted first blocks are looked for once there are this many, or twice as many as were left the last time.
const LEAST_SWEEP: usize = 64;
const BYTES_PER_ROOT: usize = 40;
const BYTES_PER_ADAPTER: usize = 256;

/// The field order is part of the snapshot format.
pub(super) type SavedRoots = Vec<(String, Vec<(BlockKey, EngineHash)>)>;

/// The first block of each chain of each adapter.
#[derive(Debug, Default)]
pub(crate) struct AdapterRoots {
    adapters: HashMap<String, Adapter>,
    roots: usize,
    name_bytes: usize,
    next_sweep: usize,
    /// Some chains came from a snapshot that does not say whose they are.
    pub(super) lacks_some: bool,
    /// A bit for each name whose chains may have been placed by healing, which notes no first block.
    healed: u64,
}

#[derive(Debug, Default)]
struct Adapter {
    roots: HashMap<BlockKey, EngineHash>,
    /// The events have shown a reload since the engine last listed its adapters.
    was_reloaded: bool,
}

impl AdapterRoots {
    pub(crate) fn is_empty(&self) -> bool {
        self.adapters.is_empty() && !self.lacks_some && self.healed == 0
    }

    #[inline]
    pub(super) fn heap_bytes(&self) -> usize {
        self.roots * BYTES_PER_ROOT + self.adapters.len() * BYTES_PER_ADAPTER + self.name_bytes
    }

    pub(super) fn save(&self) -> Option<SavedRoots> {
        let roots = |it: &Adapter| it.roots.iter().map(|(&key, &hash)| (key, hash)).collect();
        (!self.lacks_some && self.healed == 0)
            .then(|| self.adapters.iter().map(|(name, it)| (name.clone(), roots(it))).collect())
    }

    pub(super) fn restore(saved: SavedRoots) -> Self {
        let mut this = Self::default();
        for (name, roots) in saved {
            roots.into_iter().for_each(|(key, hash)| _ = this.insert(&name, key, hash));
        }
        this
    }

    pub(super) fn note_healing(&mut self, name: &str) {
        self.healed |= bit_of(name);
    }

    /// Keeps the roots that still have a place.
    pub(super) fn sweep(&mut self, holding: Option<&Holding>) {
        self.adapters.retain(|_, adapter| {
            adapter.roots.retain(|_, &mut hash| holding.is_some_and(|holding| holding.knows(hash)));
            adapter.roots.shrink_to_fit();
            !adapter.roots.is_empty()
        });
        self.roots = self.adapters.values().map(|adapter| adapter.roots.len()).sum();
        self.name_bytes = self.adapters.keys().map(|name| name.len()).sum();
        self.next_sweep = 2 * self.roots;
    }

    fn insert(&mut self, name: &str, key: BlockKey, hash: EngineHash) -> &mut Adapter {
        if !self.adapters.contains_key(name) {
            self.name_bytes += name.len();
        }
        let adapter = self.adapters.entry_ref(name).or_default();
        self.roots += usize::from(adapter.roots.insert(key, hash).is_none());
        adapter
    }
}

fn bit_of(name: &str) -> u64 {
    1 << (xxhash_rust::xxh3::xxh3_64(name.as_bytes()) % 64)
}

impl Ledger {
    /// Call it before an adapter's first block is stored. Under another hash than before, it shows a reload.
    pub(super) fn note_adapter_root(&mut self, name: &str, key: BlockKey, hash: EngineHash) {
        let cache = &mut self.cache;
        let before = cache.adapters.adapters.get(name).and_then(|adapter| adapter.roots.get(&key));
        let is_reloaded = before.is_some_and(|&before| before != hash);
        if cache.adapters.roots >= cache.adapters.next_sweep.max(LEAST_SWEEP) {
            cache.adapters.sweep(cache.holding.as_ref());
        }
        if is_reloaded {
            self.drop_adapter(name);
        }
        self.cache.adapters.insert(name, key, hash).was_reloaded |= is_reloaded;
    }

    pub(crate) fn review_adapters(&mut self, gone: &[String]) {
        for name in gone {
            // Then the blocks are the new adapter's already.
            if self.cache.adapters.adapters.get(name).is_none_or(|adapter| !adapter.was_reloaded) {
                self.notes.note(Entry::AdapterGone(name));
                self.drop_adapter(name);
            }
        }
        self.cache.adapters.adapters.values_mut().for_each(|adapter| adapter.was_reloaded = false);
    }

    /// Some of its chains may be from after the reload, so they are in doubt until they are evicted.
    pub(crate) fn drop_adapter(&mut self, name: &str) {
        if self.cache.adapters.healed & bit_of(name) != 0 || self.cache.adapters.lacks_some {
            self.forget();
            (self.cache.adapters.healed, self.cache.adapters.lacks_some) = (0, false);
        }
        let cache = &mut self.cache;
        let roots = cache.adapters.adapters.remove(name).map(|adapter| adapter.roots).unwrap_or_default();
        let Some(holding) = &mut cache.holding else { return };
        for hash in roots.into_values() {
            if holding.holds(hash) {
                self.status.stop_being_exact();
                cache.unconfirmed.add(GroupBlock::primary(hash), false);
            }
            holding.drop_chains_from(hash);
        }
        cache.adapters.sweep(cache.holding.as_ref());
    }
}
