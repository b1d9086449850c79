//! A batch of independent chains of blocks, in flat arrays that a GPU can take as they are.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use strum::VariantArray;

use crate::algorithm::sglang_namespace;
use crate::{Algorithm, Digest, Extras, KeyStyle};

/// Python splits a pickle of 64 KiB or more into frames, which is not reproduced.
const MAX_BLOCK_TOKENS: usize = 8192;
const MAX_TAIL_BYTES: usize = 7 << 10;
/// What a message has besides its tokens and tail, at most, with room for SHA-256's padding.
const FRAMING_BYTES: usize = 160;
const MAX_TOKEN_BYTES: usize = 7;

/// `kernel.cu` declares this too.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Chain {
    pub(crate) parent: Digest,
    pub(crate) namespace: Digest,
    algorithm: u32,
    first_block: u32,
    blocks: u32,
    /// Room for its longest message.
    pub(crate) message_bytes: u32,
}

/// `kernel.cu` declares this too.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Block {
    expected: u64,
    has_expected: u32,
    first_token: u32,
    tokens: u32,
    tail_start: u32,
    tail_bytes: u32,
    padding: u32,
}

/// `kernel.cu` declares this too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Hashed {
    pub(crate) digest: Digest,
    pub(crate) published: u64,
}

impl Chain {
    pub(crate) fn algorithm(&self) -> Algorithm {
        Algorithm::VARIANTS[self.algorithm as usize]
    }

    pub(crate) fn blocks(&self) -> Range<usize> {
        self.first_block as usize..(self.first_block + self.blocks) as usize
    }
}

impl Block {
    #[inline]
    pub(crate) fn parts<'a>(&self, tokens: &'a [u32], tails: &'a [u8]) -> (&'a [u32], &'a [u8]) {
        (
            &tokens[self.first_token as usize..][..self.tokens as usize],
            &tails[self.tail_start as usize..][..self.tail_bytes as usize],
        )
    }

    pub(crate) fn contradicts(&self, published: u64) -> bool {
        self.has_expected != 0 && self.expected != published
    }
}

/// Chains to hash, and after hashing their results. Reuse one, and it does not allocate.
/// It must stay below 2³² tokens.
#[derive(Clone, Debug, Default)]
pub struct Chains {
    pub(crate) chains: Vec<Chain>,
    pub(crate) blocks: Vec<Block>,
    pub(crate) tokens: Vec<u32>,
    /// What follows a block's tokens in its message, where that is more than Python's `None`.
    pub(crate) tails: Vec<u8>,
    /// The last chain's.
    style: KeyStyle,
    pub(crate) hashed: Vec<Hashed>,
    /// For each chain, how many of its blocks come before the first that was expected otherwise.
    pub(crate) agreeing: Vec<u32>,
    pub(crate) messages: [Vec<u8>; 2],
}

impl Chains {
    pub fn clear(&mut self) {
        self.chains.clear();
        self.blocks.clear();
        self.tokens.clear();
        self.tails.clear();
    }

    /// Starts another chain. `salt` matters only to SGLang, which has it in no block.
    pub fn begin(&mut self, algorithm: Algorithm, style: KeyStyle, parent: Digest, salt: Option<&str>) {
        let salt = salt.filter(|_| (algorithm, style) == (Algorithm::Sglang, KeyStyle::Tagged));
        self.style = style;
        self.chains.push(Chain {
            parent,
            namespace: salt.map_or(Digest::NONE, sglang_namespace),
            algorithm: algorithm as u32,
            first_block: self.blocks.len() as u32,
            blocks: 0,
            message_bytes: 0,
        });
    }

    /// Adds a block to the last chain, and returns whether it is one that can be hashed.
    #[inline]
    #[must_use]
    pub fn push(&mut self, tokens: &[u32], extras: Extras, expected: Option<u64>) -> bool {
        let Some(algorithm) = self.chains.last().map(Chain::algorithm) else { return false };
        let starts = (self.tokens.len(), self.tails.len());
        match (algorithm, extras.lookahead) {
            _ if !(1..=MAX_BLOCK_TOKENS).contains(&tokens.len()) => return false,
            (Algorithm::Sglang, &[next]) => {
                let successors = tokens[1..].iter().chain([&next]);
                self.tokens
                    .extend(tokens.iter().zip(successors).flat_map(|(&id, &successor)| [id, successor]));
            }
            _ => self.tokens.extend_from_slice(tokens),
        }
        if algorithm != Algorithm::Sglang && !(extras.keys.is_empty() && extras.lookahead.is_empty()) {
            extras.serialize(algorithm, self.style, &mut self.tails);
        }
        self.tails.len() - starts.1 <= MAX_TAIL_BYTES && self.end_block(starts, expected)
    }

    #[inline]
    fn end_block(&mut self, (first_token, tail_start): (usize, usize), expected: Option<u64>) -> bool {
        let Some(chain) = self.chains.last_mut() else { return false };
        let (tokens, tail_bytes) = (self.tokens.len() - first_token, self.tails.len() - tail_start);
        chain.blocks += 1;
        chain.message_bytes =
            chain.message_bytes.max((FRAMING_BYTES + tokens * MAX_TOKEN_BYTES + tail_bytes) as u32);
        self.blocks.push(Block {
            expected: expected.unwrap_or(0),
            has_expected: expected.is_some().into(),
            first_token: first_token as u32,
            tokens: tokens as u32,
            tail_start: tail_start as u32,
            tail_bytes: tail_bytes as u32,
            padding: 0,
        });
        true
    }

    pub fn chain_count(&self) -> usize {
        self.chains.len()
    }

    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    /// Once hashed: each of a chain's blocks, as events would name it and in full.
    pub fn hashes(&self, chain: usize) -> impl ExactSizeIterator<Item = (u64, Digest)> + Clone {
        self.hashed[self.chains[chain].blocks()].iter().map(|hashed| (hashed.published, hashed.digest))
    }

    /// Once hashed: how many of a chain's blocks come before the first that was expected otherwise.
    pub fn agreeing(&self, chain: usize) -> usize {
        self.agreeing[chain] as usize
    }

    pub(crate) fn make_room_for_results(&mut self) {
        self.hashed.resize(self.blocks.len(), Hashed::default());
        self.agreeing.clear();
        self.agreeing.extend(self.chains.iter().map(|chain| chain.blocks));
    }

    pub(crate) fn longest_message(&self) -> usize {
        self.chains.iter().map(|chain| chain.message_bytes as usize).max().unwrap_or(0)
    }
}
