//! A store, copied so that it can be hashed later.

use kvatlas_events::{Adapter, ExtraKey, Stored};
use kvatlas_hash::{Algorithm, Chains, Digest, Extra, Extras, KeyStyle};
use smallvec::SmallVec;

use super::Scheme;

#[derive(Debug)]
pub(super) struct Sample {
    pub(super) parent: Option<u64>,
    pub(super) hashes: Vec<u64>,
    pub(super) block_size: usize,
    /// Each block has a hash. Otherwise the hashes are those of some, and do not say which.
    pub(super) is_dense: bool,
    /// SGLang's. vLLM's is among the keys.
    pub(super) salt: Option<String>,
    tokens: Vec<u32>,
    lookahead: Vec<u32>,
    adapter: Option<Result<String, i64>>,
    /// Each with its block. Without an offset it is a salt, or media that is hashed like one.
    keys: Vec<(usize, Vec<u8>, Option<i64>)>,
}

impl Sample {
    /// Up to `most_blocks`, and only as far as the event says all that was hashed.
    pub(super) fn of(stored: &Stored, most_blocks: usize) -> Option<Self> {
        let (block_size, is_dense) = (stored.block_size as usize, stored.is_dense());
        let whole = stored.first_wide_token.unwrap_or(stored.tokens.len()).checked_div(block_size)?;
        let adapter = match stored.adapter {
            Adapter::None => None,
            Adapter::Named(name) => Some(Ok(name.to_owned())),
            Adapter::Numbered(number) => Some(Err(number as i64)),
        };
        let (mut blocks, mut keys) = (whole.min(most_blocks), Vec::new());
        for (block, key) in
            stored.keys_besides_adapter().take_while(|&(block, _)| is_dense && block < most_blocks)
        {
            match key {
                ExtraKey::Text(text) => keys.push((block, text.to_vec(), None)),
                ExtraKey::Media { id, offset } => keys.push((block, id.to_vec(), Some(offset))),
                ExtraKey::Opaque => blocks = blocks.min(block),
            }
        }
        if !is_dense && stored.first_wide_token.is_some() {
            return None;
        }
        let hashes = if is_dense { &stored.hashes[..blocks] } else { stored.hashes };
        let lookahead_per_block =
            stored.lookahead.len().checked_div(stored.hashes.len()).filter(|_| is_dense);
        (blocks > 0).then(|| Self {
            parent: stored.parent.map(|hash| hash.0),
            hashes: hashes.iter().map(|hash| hash.0).collect(),
            block_size,
            is_dense,
            salt: stored.salt.map(str::to_owned),
            tokens: stored.tokens[..blocks * block_size].to_vec(),
            lookahead: stored.lookahead[..blocks * lookahead_per_block.unwrap_or(0)].to_vec(),
            adapter,
            keys,
        })
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let keys: usize = self.keys.iter().map(|key| size_of_val(key) + key.1.len()).sum();
        let names = self.salt.iter().chain(self.adapter.iter().flatten()).map(String::len).sum::<usize>();
        8 * self.hashes.len() + 4 * (self.tokens.len() + self.lookahead.len()) + keys + names
    }

    /// Whether the style matters to a block.
    pub(super) fn has_keys_in(&self, block: usize) -> bool {
        self.adapter.is_some() || self.salt.is_some() || self.keys.iter().any(|key| key.0 == block)
    }

    /// How many links of the chain make one block, if they fit.
    pub(super) fn units_per_block(&self, scheme: &Scheme) -> Option<usize> {
        let unit = scheme.unit.unwrap_or(self.block_size);
        self.block_size.is_multiple_of(unit).then(|| self.block_size / unit)
    }

    pub(super) fn links(&self, scheme: &Scheme) -> usize {
        self.tokens.len() / scheme.unit.unwrap_or(self.block_size)
    }

    /// Whether the keys that the event gives can be hashed as the engine did.
    pub(super) fn is_fully_known(&self, scheme: &Scheme, style: KeyStyle) -> bool {
        let adapter_is_known = match &self.adapter {
            None => true,
            Some(Ok(name)) => {
                let is_bare = style == KeyStyle::Bare;
                scheme.algorithm != Algorithm::Sglang && (is_bare || scheme.adapter_path(name).is_some())
            }
            // Some releases announce a number and hash a name.
            Some(Err(_)) => false,
        };
        let keys_are_placed =
            self.units_per_block(scheme) == Some(1) || self.keys.len() + self.lookahead.len() == 0;
        adapter_is_known && keys_are_placed
    }

    /// Starts a chain at the digest of its parent, or at the root.
    pub(super) fn begin(
        &self,
        chains: &mut Chains,
        scheme: &Scheme,
        style: KeyStyle,
        parent: Option<Digest>,
    ) {
        let (algorithm, salt) = (scheme.algorithm, self.salt.as_deref());
        chains.begin(algorithm, style, parent.unwrap_or_else(|| algorithm.root(&scheme.seed, salt)), salt);
    }

    /// Adds its links to the last chain, and returns whether all could be.
    pub(super) fn push(&self, chains: &mut Chains, scheme: &Scheme) -> bool {
        let Some(units) = self.units_per_block(scheme) else { return false };
        let adapter = self.adapter.as_ref().map(|adapter| match adapter {
            Ok(name) => scheme.adapter_key(name),
            Err(number) => Extra::AdapterNumber(*number),
        });
        let lookahead_per_block = self.lookahead.len().checked_div(self.hashes.len()).unwrap_or(0);
        let mut later_keys = self.keys.iter().peekable();
        self.tokens.chunks_exact(self.block_size / units).enumerate().all(|(link, tokens)| {
            let (block, mut keys) = (link / units, SmallVec::<[Extra; 4]>::from_iter(adapter));
            while let Some((_, text, offset)) = later_keys.next_if(|key| key.0 == block) {
                keys.push(if offset.is_some() {
                    Extra::Media { id: text, offset: *offset }
                } else {
                    Extra::Salt(text)
                });
            }
            let lookahead = &self.lookahead[block * lookahead_per_block..][..lookahead_per_block];
            let expected = (self.is_dense && (link + 1) % units == 0).then(|| self.hashes[block]);
            chains.push(tokens, Extras { keys: &keys, lookahead }, expected)
        })
    }
}
