//! Events, the same whichever engine, release and layout they came from.

use serde::{Deserialize, Serialize};

use crate::{ExtraKey, ExtraKeys, Skip};

/// A worker's own name for a block: a handle for parents and removals, never an identity.
///
/// Signed hashes keep their bits. Of a binary digest the last 8 bytes are kept, which is the
/// integer that vLLM would have sent in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct EngineHash(pub u64);

/// One entry of a batch. It borrows from the payload and the decoder.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event<'a> {
    Stored(Stored<'a>),
    Removed(Removed<'a>),
    /// The GPU cache was emptied.
    Cleared,
    /// An entry that could not be understood. The rest of the batch is unaffected.
    Skipped(Skip),
}

/// One more copy of each of these blocks exists.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stored<'a> {
    pub hashes: &'a [EngineHash],
    /// The block before the first token. `None` is a prompt's start, unless there are no tokens.
    pub parent: Option<EngineHash>,
    /// Whole blocks: none in a placeholder, and more than `hashes` names where a group skips some.
    pub tokens: &'a [u32],
    /// Positive whenever there are tokens.
    pub block_size: u32,
    /// The tokens after each block that belong to its identity; equally many for each hash.
    pub lookahead: &'a [u32],
    /// The tokens came as EAGLE pairs, here unfolded into `tokens` and `lookahead`.
    pub paired: bool,
    /// The index of the first token that did not fit 32 bits, as SGLang's media placeholders may not.
    pub first_wide_token: Option<usize>,
    pub adapter: Adapter<'a>,
    /// SGLang's cache salt. vLLM's is among the `extra_keys`.
    pub salt: Option<&'a str>,
    pub extra_keys: ExtraKeys<'a>,
    pub location: Location<'a>,
    /// The event says that it is about the GPU, which otherwise is only assumed.
    pub names_gpu: bool,
    pub attention: Attention,
    /// An array without a group: a layout of releases that cannot express all of a block's identity.
    pub old_layout: bool,
    /// An array with no place for a salt or media, although the block may have them.
    pub omits_extra_keys: bool,
}

impl<'a> Stored<'a> {
    /// Each extra key with its block, but for the adapter's name. That leads a block's keys, and any
    /// later text is a salt even if it reads the same.
    #[inline]
    pub fn keys_besides_adapter(&self) -> impl Iterator<Item = (usize, ExtraKey<'a>)> + use<'a> {
        let name = match self.adapter {
            Adapter::Named(name) => Some(ExtraKey::Text(name.as_bytes())),
            _ => None,
        };
        let mut previous_block = None;
        self.extra_keys
            .filter(move |&(block, key)| previous_block.replace(block) == Some(block) || Some(key) != name)
    }

    /// Whether each hash comes with exactly its own tokens.
    pub fn is_dense(&self) -> bool {
        !self.tokens.is_empty() && self.hashes.len() * self.block_size as usize == self.tokens.len()
    }
}

/// One copy fewer of each of these blocks exists.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Removed<'a> {
    pub hashes: &'a [EngineHash],
    pub location: Location<'a>,
}

/// The part of an engine's cache that an event is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Location<'a> {
    /// Where the blocks were offloaded to. `None` is the primary cache, which engines call `GPU`.
    pub medium: Option<&'a str>,
    /// The storage back end that speaks for the blocks.
    pub owner: Option<&'a str>,
    /// The blocks are on another machine.
    pub remote: bool,
    /// The cache group of a hybrid model; otherwise 0.
    pub group: u32,
}

/// The LoRA adapter that computed a block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Adapter<'a> {
    #[default]
    None,
    Named(&'a str),
    /// vLLM before 0.14 gives only a number that means nothing outside the engine.
    Numbered(u64),
}

/// What a cache group keeps for each block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attention {
    /// The event does not say, as in SGLang and in vLLM before 0.22.
    #[default]
    Unstated,
    Full,
    /// A sliding window of this many tokens.
    Window(u32),
    Mamba,
    /// A kind whose hit rule is not known.
    Other,
}
