//! What the streams of one model share.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use hashbrown::HashSet;
use kvatlas_index::{Geometry, Index};
use parking_lot::RwLock;
use smallvec::SmallVec;

/// Past these an adapter can still be asked for by `lora_name`, but not in place of the model.
const MAX_NAMES: usize = 4096;
const MAX_NAME_BYTES: usize = 512;

#[derive(Debug, Default)]
pub(crate) struct Shelf {
    /// One for each geometry in use. An index ends with its last holding.
    indexes: RwLock<Vec<Weak<Index>>>,
    pub(crate) adapters: Names,
    /// Other names of the model itself.
    pub(crate) aliases: Names,
    /// How many streams need a prompt's engine hashes. While none does, scoring does not look for one.
    pub(crate) rehashing: AtomicUsize,
    /// Prompts hashed by every scheme since one last fitted.
    pub(crate) guesses: AtomicUsize,
}

impl Shelf {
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

#[derive(Debug, Default)]
pub(crate) struct Names(RwLock<HashSet<Box<str>>>);

impl Names {
    pub(crate) fn contains(&self, name: &str) -> bool {
        self.0.read().contains(name)
    }

    pub(crate) fn add(&self, name: &str) {
        if name.len() <= MAX_NAME_BYTES && !self.contains(name) {
            let mut names = self.0.write();
            if names.len() < MAX_NAMES {
                names.insert(name.into());
            }
        }
    }

    pub(crate) fn list(&self) -> Vec<String> {
        self.0.read().iter().map(|name| name.to_string()).collect()
    }
}
