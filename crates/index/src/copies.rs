//! The blocks of a cache group or tier that is known by hash alone.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use kvatlas_events::EngineHash;
use serde::{Deserialize, Serialize, Serializer};

/// Counts the copies of each block.
///
/// An engine gives a prefix the same hash in every group and tier, so these need no place of
/// their own in the tree, and it does not matter which of them announces a block first.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Vec<(EngineHash, u32)>")]
pub struct Copies {
    blocks: HashMap<EngineHash, Count>,
    generation: u32,
}

#[derive(Clone, Copy, Debug)]
struct Count {
    copies: u32,
    generation: u32,
}

impl Copies {
    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    pub fn contains(&self, hash: EngineHash) -> bool {
        self.blocks.contains_key(&hash)
    }

    pub fn add(&mut self, hash: EngineHash, copies: u32) {
        let count = self.refresh(hash);
        count.copies = count.copies.saturating_add(copies);
    }

    /// Makes sure of one copy, and returns whether there was none.
    pub fn ensure(&mut self, hash: EngineHash) -> bool {
        let count = self.refresh(hash);
        let absent = count.copies == 0;
        count.copies += u32::from(absent);
        absent
    }

    fn refresh(&mut self, hash: EngineHash) -> &mut Count {
        let count = self.blocks.entry(hash).or_insert(Count { copies: 0, generation: 0 });
        count.generation = self.generation;
        count
    }

    pub fn remove_one(&mut self, hash: EngineHash) {
        if let Entry::Occupied(mut entry) = self.blocks.entry(hash) {
            entry.get_mut().copies -= 1;
            if entry.get().copies == 0 {
                entry.remove();
                if self.blocks.len() < self.blocks.capacity() / 8 {
                    self.blocks.shrink_to(2 * self.blocks.len());
                }
            }
        }
    }

    /// Removes every copy of a block, and returns how many there were.
    pub fn take(&mut self, hash: EngineHash) -> u32 {
        let Some(count) = self.blocks.get_mut(&hash) else { return 0 };
        let copies = std::mem::replace(&mut count.copies, 1);
        self.remove_one(hash);
        copies
    }

    /// Drops the blocks not stored since the last call, and returns how many they were.
    pub fn expire_generation(&mut self) -> usize {
        let (before, current) = (self.len(), self.generation);
        self.blocks.retain(|_, count| count.generation == current);
        self.blocks.shrink_to_fit();
        self.generation = current.wrapping_add(1);
        before - self.len()
    }

    pub fn retain(&mut self, mut keep: impl FnMut(EngineHash) -> bool) {
        self.blocks.retain(|&hash, _| keep(hash));
        self.blocks.shrink_to_fit();
    }

    pub fn heap_bytes(&self) -> usize {
        self.blocks.allocation_size()
    }
}

/// Snapshots have a list of hashes with their counts.
impl Serialize for Copies {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.blocks.iter().map(|(hash, count)| (hash, count.copies)))
    }
}

impl From<Vec<(EngineHash, u32)>> for Copies {
    fn from(counts: Vec<(EngineHash, u32)>) -> Self {
        let mut copies = Self::default();
        counts.into_iter().filter(|&(_, count)| count > 0).for_each(|(hash, count)| copies.add(hash, count));
        copies
    }
}
