//! Which blocks of a segment are held, and how many times.

use kvatlas_events::EngineHash;

use crate::tree::MAX_RUN;

/// Nearly always one copy of each block up to a cut-off. Anything else costs an allocation.
#[derive(Debug, Default)]
pub(super) struct Presence {
    cutoff: u16,
    irregular: Option<Box<Irregular>>,
}

#[derive(Debug, Default)]
struct Irregular {
    /// A bit for each held block behind a hole.
    stranded: [u64; MAX_RUN / 64],
    stranded_count: usize,
    /// Sorted by offset.
    spares: Vec<Spare>,
}

/// Copies of a held block beyond its first. They may go by another hash than the first does.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spare {
    pub(super) offset: u16,
    pub(super) hash: EngineHash,
    pub(super) copies: u16,
}

impl Irregular {
    fn is_stranded(&self, offset: usize) -> bool {
        self.stranded.get(offset / 64).is_some_and(|word| word >> (offset % 64) & 1 == 1)
    }

    fn flip(&mut self, offset: usize) {
        self.stranded_count =
            if self.is_stranded(offset) { self.stranded_count - 1 } else { self.stranded_count + 1 };
        self.stranded[offset / 64] ^= 1 << (offset % 64);
    }
}

impl Presence {
    /// How many blocks are held before the first hole.
    #[inline]
    pub(super) fn cutoff(&self) -> usize {
        self.cutoff.into()
    }

    #[inline]
    pub(super) fn is_regular(&self) -> bool {
        self.irregular.is_none()
    }

    #[inline]
    pub(super) fn held(&self) -> usize {
        self.cutoff() + self.irregular.as_ref().map_or(0, |irregular| irregular.stranded_count)
    }

    /// One past the last held block.
    pub(super) fn end(&self) -> usize {
        let words = self.irregular.iter().flat_map(|irregular| irregular.stranded.iter().enumerate());
        let last = words.rev().find_map(|(at, word)| Some(at * 64 + word.checked_ilog2()? as usize));
        last.map_or(self.cutoff(), |offset| offset + 1)
    }

    #[inline]
    pub(super) fn holds(&self, offset: usize) -> bool {
        offset < self.cutoff()
            || self.irregular.as_ref().is_some_and(|irregular| irregular.is_stranded(offset))
    }

    pub(super) fn spares(&self) -> &[Spare] {
        self.irregular.as_ref().map_or(&[], |irregular| &irregular.spares)
    }

    #[inline]
    pub(super) fn heap_bytes(&self) -> usize {
        let bytes =
            |irregular: &Irregular| size_of::<Irregular>() + irregular.spares.capacity() * size_of::<Spare>();
        self.irregular.as_deref().map_or(0, bytes)
    }

    /// Makes sure of one copy of each of these blocks.
    #[inline]
    pub(super) fn hold(&mut self, start: usize, end: usize) {
        if self.is_regular() && start <= self.cutoff() {
            self.cutoff = self.cutoff.max(end as u16);
        } else {
            self.hold_irregular(start.max(self.cutoff()), end);
        }
    }

    fn hold_irregular(&mut self, start: usize, end: usize) {
        let irregular = self.irregular.get_or_insert_default();
        for offset in start..end {
            if !irregular.is_stranded(offset) {
                irregular.flip(offset);
            }
        }
        while irregular.is_stranded(self.cutoff.into()) {
            irregular.flip(self.cutoff.into());
            self.cutoff += 1;
        }
        self.tidy();
    }

    /// Gives up a held block that has no spare copy.
    pub(super) fn release(&mut self, offset: usize) {
        let cutoff = self.cutoff();
        self.cutoff = self.cutoff.min(offset as u16);
        if offset + 1 != cutoff {
            let irregular = self.irregular.get_or_insert_default();
            let flipped = if offset < cutoff { offset + 1..cutoff } else { offset..offset + 1 };
            flipped.for_each(|offset| irregular.flip(offset));
            self.tidy();
        }
    }

    /// Gives up every copy of the blocks from `start` on.
    #[inline]
    pub(super) fn release_from(&mut self, start: usize) {
        self.cutoff = self.cutoff.min(start as u16);
        if !self.is_regular() {
            self.release_irregular_from(start);
        }
    }

    fn release_irregular_from(&mut self, start: usize) {
        let end = self.end();
        let irregular = self.irregular.get_or_insert_default();
        irregular.spares.retain(|spare| usize::from(spare.offset) < start);
        for offset in start..end {
            if irregular.is_stranded(offset) {
                irregular.flip(offset);
            }
        }
        self.tidy();
    }

    /// Where in `spares` the copies of one block lie that go by `hash`, or by any hash.
    pub(super) fn find_spare(&self, offset: usize, hash: Option<EngineHash>) -> Option<usize> {
        let first = self.spares().partition_point(|spare| usize::from(spare.offset) < offset);
        let mut here = self.spares()[first..].iter().take_while(|spare| usize::from(spare.offset) == offset);
        Some(first + here.position(|spare| hash.is_none_or(|hash| spare.hash == hash))?)
    }

    pub(super) fn add_spare(&mut self, offset: usize, hash: EngineHash) {
        let found = self.find_spare(offset, Some(hash));
        let spares = &mut self.irregular.get_or_insert_default().spares;
        match found {
            Some(at) => spares[at].copies = spares[at].copies.saturating_add(1),
            None => {
                let at = spares.partition_point(|spare| usize::from(spare.offset) <= offset);
                spares.insert(at, Spare { offset: offset as u16, hash, copies: 1 });
            }
        }
    }

    /// Takes away one spare copy, as `find_spare` chooses it, and returns its hash.
    pub(super) fn take_spare(&mut self, offset: usize, hash: Option<EngineHash>) -> Option<EngineHash> {
        let at = self.find_spare(offset, hash)?;
        let spares = &mut self.irregular.as_mut()?.spares;
        spares[at].copies -= 1;
        let taken = if spares[at].copies == 0 { spares.remove(at) } else { spares[at] };
        self.tidy();
        Some(taken.hash)
    }

    fn tidy(&mut self) {
        self.irregular.take_if(|irregular| irregular.stranded_count == 0 && irregular.spares.is_empty());
    }
}
