//! A bounded table that keeps what is used.

use hashbrown::HashMap;

/// Holds up to two generations. An entry that is neither written nor read for a whole one is dropped.
#[derive(Debug)]
pub(super) struct Recent<V> {
    young: HashMap<u64, V>,
    old: HashMap<u64, V>,
    generation: usize,
}

impl<V: Copy> Recent<V> {
    pub(super) fn new(generation: usize) -> Self {
        Self { young: HashMap::new(), old: HashMap::new(), generation }
    }

    /// The longest generation, up to `wanted`, with which the table stays within so many bytes.
    pub(super) fn generation_within(bytes: usize, wanted: usize) -> usize {
        // A table has a power of two of slots, of which it fills seven eighths.
        let slots = 1 << (bytes / 2 / (size_of::<(u64, V)>() + 1)).max(8).ilog2();
        wanted.min(slots / 8 * 7)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.young.allocation_size() + self.old.allocation_size()
    }

    pub(super) fn insert(&mut self, hash: u64, value: V) {
        if self.young.len() >= self.generation {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        self.young.insert(hash, value);
    }

    pub(super) fn get(&mut self, hash: u64) -> Option<V> {
        let young = self.young.get(&hash).copied();
        young.or_else(|| self.old.remove(&hash).inspect(|&value| self.insert(hash, value)))
    }
}
