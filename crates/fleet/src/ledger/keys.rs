//! The keys of a store's blocks. They must equal those that a prompt with the same content gets.

use std::num::NonZeroU32;

use kvatlas_events::{Adapter, ExtraKey, Stored};
use kvatlas_index::{BlockKey, Geometry, KeySeed};

/// A store's geometry, if it gives each of its blocks a position.
#[inline]
pub(super) fn geometry(stored: &Stored) -> Option<Geometry> {
    let block_size = NonZeroU32::new(stored.block_size).filter(|_| stored.is_dense())?;
    let lookahead =
        if stored.lookahead.is_empty() { 0 } else { stored.lookahead.len() / stored.hashes.len() };
    Some(Geometry { block_size, lookahead: lookahead as u32, paired: stored.paired })
}

/// Gives `keys` the key of each of a store's blocks, or empties it if the store does not place them.
pub fn block_keys(stored: &Stored, keys: &mut Vec<BlockKey>) {
    keys.clear();
    if let Some(geometry) = geometry(stored) {
        derive(stored, geometry, keys);
    }
}

/// Fills `keys`, and returns whether any of them holds more than the block's tokens.
#[inline]
pub(super) fn derive(stored: &Stored, geometry: Geometry, keys: &mut Vec<BlockKey>) -> bool {
    let seed = match stored.adapter {
        Adapter::Named(name) => KeySeed::of_adapter(name),
        _ => KeySeed::BASE,
    };
    keys.clear();
    BlockKey::extend(keys, stored.tokens, geometry.block_tokens(), seed);
    if geometry.lookahead > 0 {
        let lookaheads = stored.lookahead.chunks_exact(geometry.lookahead as usize);
        keys.iter_mut().zip(lookaheads).for_each(|(key, tokens)| *key = key.with_lookahead(tokens));
    }
    for (block, extra) in stored.keys_besides_adapter() {
        keys[block] = match extra {
            ExtraKey::Text(text) => keys[block].with_text(text),
            ExtraKey::Media { id, offset } => keys[block].with_media(id, offset),
            ExtraKey::Opaque => keys[block].unmatchable(stored.hashes[block].0),
        };
    }
    // SGLang repeats the salt on every store of a chain. The first block is enough to set it apart.
    if let (Some(salt), None) = (stored.salt, stored.parent) {
        keys[0] = keys[0].with_text(salt.as_bytes());
    }
    if let Adapter::Numbered(number) = stored.adapter {
        keys.iter_mut().for_each(|key| *key = key.unmatchable(number));
    }
    if let Some(token) = stored.first_wide_token {
        let from_there = keys.iter_mut().zip(stored.hashes).skip(token / geometry.block_tokens());
        from_there.for_each(|(key, hash)| *key = key.unmatchable(hash.0));
    }
    stored.adapter != Adapter::None || stored.salt.is_some() || { stored.extra_keys }.next().is_some()
}
