//! What one worker's cache is presumed to hold: an LRU list of stretches, each of which ends at a mark.

use std::time::Instant;

use hashbrown::HashMap;
use lru::LruCache;

use crate::Ending;
use crate::marks::MAX_MARKS;

#[derive(Debug)]
struct Stretch {
    parent: Option<u64>,
    tokens: u32,
    /// What the last prompt had after this mark, if it reached no further one.
    tail_tokens: u32,
    /// The last one that has used it. It is not evicted while that is under way.
    lease: u64,
    used: Instant,
}

impl Stretch {
    fn size(&self) -> u64 {
        u64::from(self.tokens) + u64::from(self.tail_tokens)
    }
}

/// A request under way.
#[derive(Debug)]
struct Request {
    last_mark: u64,
    /// What it has added. Both are 0 once its prefill is over, since no failure takes that back.
    new_stretches: usize,
    new_tokens: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Size {
    pub(super) tokens: u64,
    pub(super) stretches: usize,
}

#[derive(Debug)]
pub(super) struct Cache {
    stretches: LruCache<u64, Stretch>,
    pub(super) limit: Size,
    tokens: u64,
    /// Those of them that are still to be computed. They displace nothing yet, since the engine may refuse them.
    pending_tokens: u64,
    requests: HashMap<u64, Request>,
    /// When the stretch that it has last lost for lack of room was last used.
    pub(super) evicted_last_used: Option<Instant>,
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            stretches: LruCache::unbounded(),
            limit: Size { tokens: u64::MAX, stretches: 0 },
            tokens: 0,
            pending_tokens: 0,
            requests: HashMap::new(),
            evicted_last_used: None,
        }
    }
}

impl Cache {
    pub(super) fn tail_tokens(&self, mark: u64) -> u32 {
        self.stretches.peek(&mark).map_or(0, |it| it.tail_tokens)
    }

    pub(super) fn marks(&self) -> impl Iterator<Item = u64> {
        self.stretches.iter().map(|(&mark, _)| mark)
    }

    /// Calls `gained` with each mark that is new to it.
    pub(super) fn begin(
        &mut self,
        lease: u64,
        (marks, prompt_tokens): (&[(u32, u64)], u32),
        now: Instant,
        mut gained: impl FnMut(u64),
    ) {
        let Some(&(last_length, last_mark)) = marks.last() else { return };
        let (before, mut new_stretches) = (self.tokens, 0);
        // The end of a prompt is to be evicted before its start.
        for (at, &(length, mark)) in marks.iter().enumerate().rev() {
            let parent = marks[..at].last();
            let stretch = Stretch {
                parent: parent.map(|it| it.1),
                tokens: length.saturating_sub(parent.map_or(0, |it| it.0)),
                tail_tokens: if mark == last_mark { prompt_tokens.saturating_sub(last_length) } else { 0 },
                lease,
                used: now,
            };
            self.tokens += stretch.size();
            match self.stretches.put(mark, stretch) {
                Some(old) => self.tokens -= old.size(),
                None => {
                    new_stretches += 1;
                    gained(mark);
                }
            }
        }
        let new_tokens = self.tokens.saturating_sub(before);
        self.pending_tokens += new_tokens;
        self.requests.insert(lease, Request { last_mark, new_stretches, new_tokens });
    }

    pub(super) fn end_prefill(&mut self, lease: u64) {
        if let Some(request) = self.requests.get_mut(&lease) {
            self.pending_tokens -= std::mem::take(&mut request.new_tokens);
            request.new_stretches = 0;
        }
    }

    /// Calls `lost` with each mark that a failed request takes back.
    pub(super) fn end(&mut self, lease: u64, ending: Ending, now: Instant, mut lost: impl FnMut(u64)) {
        let Some(Request { last_mark, new_stretches, new_tokens }) = self.requests.remove(&lease) else {
            return;
        };
        self.pending_tokens -= new_tokens;
        match ending {
            // An engine counts blocks as used until their request ends.
            Ending::Served => (0..MAX_MARKS).try_fold(last_mark, |mark, _| {
                let stretch = self.stretches.get_mut(&mark)?;
                stretch.used = now;
                stretch.parent
            }),
            Ending::Failed => (0..new_stretches).try_fold(last_mark, |mark, _| {
                self.stretches.peek(&mark).filter(|stretch| stretch.lease == lease)?;
                lost(mark);
                self.remove(mark)?.parent
            }),
        };
    }

    /// Calls `lost` with each mark that has no room.
    pub(super) fn evict(&mut self, mut lost: impl FnMut(u64)) {
        for _ in 0..self.stretches.len() {
            let is_full = self.tokens.saturating_sub(self.pending_tokens) > self.limit.tokens;
            let has_too_many = self.stretches.len() > self.limit.stretches;
            let Some((&mark, oldest)) = self.stretches.peek_lru().filter(|_| is_full || has_too_many) else {
                return;
            };
            if !has_too_many && self.requests.contains_key(&oldest.lease) {
                self.stretches.promote(&mark);
                continue;
            }
            if is_full {
                self.evicted_last_used = Some(oldest.used);
            }
            lost(mark);
            self.remove(mark);
        }
    }

    fn remove(&mut self, mark: u64) -> Option<Stretch> {
        self.stretches.pop(&mark).inspect(|stretch| self.tokens -= stretch.size())
    }
}
