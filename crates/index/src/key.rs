//! Block keys: a block's identity apart from its parent.

use std::num::NonZeroU32;

use bytemuck::{Pod, Zeroable, cast_slice};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// Dynamo and SMG use this seed too, so their callers' hashes are valid keys.
const BASE_SEED: u64 = 1337;
/// vLLM's default.
const USUAL_BLOCK_TOKENS: usize = 16;

/// How an engine cuts a prompt into blocks. Workers share a tree only if theirs are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Geometry {
    pub block_size: NonZeroU32,
    /// How many of the tokens after a block belong to its identity.
    pub lookahead: u32,
    /// The engine keys its cache by EAGLE pairs.
    pub paired: bool,
}

impl Geometry {
    pub fn block_tokens(self) -> usize {
        self.block_size.get() as usize
    }

    /// How many blocks of a prompt have a key.
    pub(crate) fn keyed_blocks(self, prompt_tokens: usize) -> usize {
        prompt_tokens.saturating_sub(self.lookahead as usize) / self.block_tokens()
    }

    /// The most blocks that can hit on the GPU. The last token is always computed, and pairing
    /// what is left loses one more.
    pub fn reusable_blocks(self, prompt_tokens: usize) -> usize {
        let computed = self.lookahead.max(1 + u32::from(self.paired));
        prompt_tokens.saturating_sub(computed as usize) / self.block_tokens()
    }
}

/// Keeps one adapter's blocks apart from another's and from the base model's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeySeed(u64);

impl KeySeed {
    pub const BASE: Self = Self(BASE_SEED);

    pub fn of_adapter(name: &str) -> Self {
        Self(BASE_SEED.wrapping_add(xxh3_64(name.as_bytes())))
    }
}

/// A hash of a block's tokens and extra keys. Unlike an engine's hash, it is comparable across workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable, Serialize, Deserialize)]
#[repr(transparent)]
#[serde(transparent)]
pub struct BlockKey(pub u64);

impl BlockKey {
    #[inline]
    pub fn of_tokens(tokens: &[u32], seed: KeySeed) -> Self {
        Self(xxh3_64_with_seed(cast_slice(tokens), seed.0))
    }

    /// Appends the key of each whole block.
    #[inline]
    pub fn extend(keys: &mut Vec<Self>, tokens: &[u32], block_tokens: usize, seed: KeySeed) {
        // With the length and the seed known at compile time, XXH3 is four multiplications.
        if (block_tokens, seed) == (USUAL_BLOCK_TOKENS, KeySeed::BASE) {
            let blocks = tokens.as_chunks::<USUAL_BLOCK_TOKENS>().0;
            keys.extend(blocks.iter().map(|block| Self::of_tokens(block, KeySeed::BASE)));
        } else {
            keys.extend(tokens.chunks_exact(block_tokens).map(|block| Self::of_tokens(block, seed)));
        }
    }

    pub fn with_lookahead(self, tokens: &[u32]) -> Self {
        self.with(1, cast_slice(tokens))
    }

    /// Adds a salt, or a media item whose place the engine does not record.
    pub fn with_text(self, text: &[u8]) -> Self {
        self.with(2, text)
    }

    /// Adds a media item that starts `offset` tokens after the block does.
    pub fn with_media(self, id: &[u8], offset: i64) -> Self {
        self.with(3, id).with(4, &offset.to_le_bytes())
    }

    /// A key that no prompt has, for a block whose identity the events do not fully give.
    pub fn unmatchable(self, distinction: u64) -> Self {
        self.with(5, &distinction.to_le_bytes())
    }

    fn with(self, kind: u64, bytes: &[u8]) -> Self {
        Self(xxh3_64_with_seed(bytes, self.0.wrapping_add(kind)))
    }
}

/// How many keys at the start of both are equal.
#[inline]
pub(crate) fn common_prefix(a: &[BlockKey], b: &[BlockKey]) -> usize {
    // Strides without a branch inside, which the compiler turns into vector comparisons.
    const STRIDE: usize = 16;
    let strides = a.as_chunks::<STRIDE>().0.iter().zip(b.as_chunks::<STRIDE>().0);
    let differences = strides.map(|(a, b)| a.iter().zip(b).fold(0, |bits, (a, b)| bits | a.0 ^ b.0));
    let equal = STRIDE * differences.take_while(|&bits| bits == 0).count();
    equal + a[equal..].iter().zip(&b[equal..]).take_while(|(a, b)| a == b).count()
}
