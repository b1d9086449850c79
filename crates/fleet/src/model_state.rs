//! What the streams of one model share.

use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};

use kvatlas_index::{Geometry, Index};
use parking_lot::RwLock;
use smallvec::SmallVec;

use crate::aligned::AlignedPrompts;
use crate::names::Names;

#[derive(Debug, Default)]
pub(crate) struct ModelState {
    /// One for each geometry in use. An index ends with its last holding.
    indexes: RwLock<Vec<Weak<Index>>>,
    pub(crate) adapters: Names,
    /// Other names of the model itself.
    pub(crate) aliases: Names,
    pub(crate) aligned: AlignedPrompts,
    /// How many streams need a prompt's engine hashes. While none does, scoring does not look for one.
    pub(crate) rehashing: AtomicUsize,
    /// Prompts hashed by every scheme since one last fitted.
    pub(crate) guesses: AtomicUsize,
    /// Some worker has chosen its ranks itself. Until one does, scoring does not look for one.
    pub(crate) has_unchosen_ranks: AtomicBool,
}

impl ModelState {
    pub(crate) fn index_for(&self, geometry: Geometry) -> Arc<Index> {
        let mut indexes = self.indexes.write();
        indexes.retain(|index| index.strong_count() > 0);
        let existing = indexes.iter().filter_map(Weak::upgrade).find(|index| index.geometry() == geometry);
        existing.unwrap_or_else(|| {
            let index = Arc::new(Index::new(geometry));
            indexes.push(Arc::downgrade(&index));
            index
        })
    }

    pub(crate) fn indexes(&self) -> SmallVec<[Arc<Index>; 2]> {
        self.indexes.read().iter().filter_map(Weak::upgrade).collect()
    }
}
