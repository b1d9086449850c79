//! The prefixes with which sessions have begun. What several begin with takes room only once.

use crate::marks::Marks;

const SLOTS: usize = 1 << 15;

/// A later mark takes an earlier one's slot.
#[derive(Debug, Default)]
pub(super) struct SharedPrefixes(Vec<u32>);

fn place(hash: u64) -> (usize, u32) {
    (hash as usize % SLOTS, (hash >> 32) as u32)
}

impl SharedPrefixes {
    pub(super) fn shared_tokens(&self, marks: &Marks) -> u32 {
        let is_known = |&&(_, hash): &&(u32, u64)| self.0.get(place(hash).0) == Some(&place(hash).1);
        marks.all().iter().rfind(is_known).map_or(0, |&(length, _)| length)
    }

    pub(super) fn add(&mut self, marks: &Marks) {
        self.0.resize(SLOTS, 0);
        for (slot, tag) in marks.all().iter().map(|&(_, hash)| place(hash)) {
            self.0[slot] = tag;
        }
    }
}
