//! Scoring the streams that need a prompt's engine hashes: to place orphans, or because their events
//! give no positions.

use std::sync::atomic::Ordering;

use kvatlas_index::Prompt;

use crate::fleet::Model;
use crate::hashing::{PromptHashes, Scheme};
use crate::{Score, Stream};

/// Guessing tries every scheme, so after this many prompts only one in `GUESS_INTERVAL` is used.
const EAGER_GUESSES: usize = 64;
const GUESS_INTERVAL: usize = 64;
const GUESS_TOKENS: usize = 32_768;

impl Model {
    /// Attaches the orphans that belong to this prompt, and scores the streams that go by hash.
    pub(crate) fn rehash<'a>(&'a self, prompt: &Prompt, rows: &mut Vec<Score<'a>>) {
        let mut hashes = PromptHashes::new(*prompt);
        let mut guesses = PromptHashes::new(Prompt {
            tokens: &prompt.tokens[..prompt.tokens.len().min(GUESS_TOKENS)],
            ..*prompt
        });
        let mut may_guess = None;
        for (_, stream) in self.streams.iter().filter(|(_, stream)| stream.status.get().needs_hashes()) {
            let scheme = stream.inner.read().ledger.sampler.scheme().map(|scheme| Scheme::clone(scheme));
            let Some(scheme) = scheme else {
                if *may_guess.get_or_insert_with(|| self.take_turn_to_guess()) {
                    let candidates = stream.inner.read().ledger.sampler.candidates();
                    candidates.into_iter().any(|scheme| stream.attach_orphans(prompt, scheme, &mut guesses));
                }
                continue;
            };
            if stream.status.get().awaits_parents {
                stream.attach_orphans(prompt, scheme.clone(), &mut hashes);
            }
            rows.extend(stream.score_by_hash(prompt, scheme, &mut hashes));
        }
    }

    fn take_turn_to_guess(&self) -> bool {
        let guesses = self.shared.guesses.fetch_add(1, Ordering::Relaxed);
        guesses < EAGER_GUESSES || guesses.is_multiple_of(GUESS_INTERVAL)
    }
}

impl Stream {
    /// Returns whether the scheme gave a parent that an orphan waits for, which also bears it out.
    fn attach_orphans(&self, prompt: &Prompt, mut scheme: Scheme, hashes: &mut PromptHashes) -> bool {
        let inner = self.inner.read();
        let Some(index) = inner.ledger.cache.holding.as_ref().map(|holding| holding.index().clone()) else {
            return false;
        };
        let (geometry, style) = (index.geometry(), inner.ledger.key_forms());
        drop(inner);
        let units = geometry.block_tokens() / *scheme.unit.get_or_insert(geometry.block_tokens());
        let links = hashes.get((scheme.clone(), style, geometry.lookahead as usize));
        let blocks = || links.chunks_exact(units.max(1)).filter_map(<[_]>::last).copied();
        let awaited =
            self.inner.read().ledger.cache.holding.as_ref().and_then(|it| it.last_awaited(blocks()));
        let Some(last) = awaited.filter(|_| units > 0) else { return false };
        let ancestry = index.ancestry(prompt, style.1, blocks().take(last + 1).collect());
        self.update(|inner| {
            let holding = inner.ledger.cache.holding.as_mut();
            // The engine may have restarted meanwhile.
            if let Some(holding) = holding.filter(|holding| holding.last_awaited(blocks()) == Some(last)) {
                holding.adopt(&ancestry);
                inner.ledger.sampler.restore(scheme);
            }
        });
        self.shared.guesses.store(0, Ordering::Relaxed);
        true
    }

    fn score_by_hash(
        &self,
        prompt: &Prompt,
        mut scheme: Scheme,
        hashes: &mut PromptHashes,
    ) -> Option<Score<'_>> {
        let inner =
            Some(self.status.get()).filter(|status| status.goes_by_hash).map(|_| self.inner.read())?;
        let (cache, style) = (&inner.ledger.cache, inner.ledger.key_forms());
        let unit = *scheme.unit.get_or_insert(cache.smallest_block_tokens()?);
        let lookahead =
            cache.holding.as_ref().map_or(0, |holding| holding.index().geometry().lookahead as usize);
        drop(inner);
        let hashes = hashes.get((scheme, style, lookahead));
        let inner = self.inner.read();
        let (status, hit) = (self.status.get(), inner.ledger.hit_by_hash(hashes, unit, prompt.tokens.len()));
        let length = prompt.tokens.len();
        if hit.total() == 0 && inner.ledger.hit_by_hash(hashes, unit, length + 1).gpu == length {
            self.shared.aligned.note(prompt.tokens, self.holder);
        }
        (status.state.is_scored() && status.goes_by_hash && hit.total() > 0).then_some(Score {
            seat: self.holder.0,
            stream: self,
            rank: status.rank,
            state: status.state,
            hit,
        })
    }
}
