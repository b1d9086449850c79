//! The events as TensorRT-LLM writes them.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::EngineHash;

#[derive(Deserialize)]
pub(super) struct Envelope<'a> {
    pub(super) event_id: u64,
    pub(super) attention_dp_rank: Option<u32>,
    /// In tokens. It is negative for Mamba's states under cache manager V1.
    pub(super) window_size: Option<i64>,
    /// Only cache manager V2 has it.
    pub(super) layer_group_id: Option<u64>,
    #[serde(borrow)]
    pub(super) data: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(super) enum Data {
    Created {},
    Stored { parent_hash: Option<Id>, blocks: Vec<StoredBlock> },
    Updated { block_hash: Id, cache_level: Option<Change> },
    Removed { block_hashes: Vec<Id> },
}

#[derive(Deserialize)]
pub(super) struct Change {
    pub(super) old_value: u8,
    pub(super) new_value: u8,
}

#[derive(Deserialize)]
pub(super) struct StoredBlock {
    pub(super) block_hash: Id,
    tokens: Vec<Token>,
    pub(super) cache_level: Option<u8>,
    pub(super) cache_salt: Option<String>,
    mm_keys: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
struct Token {
    token_id: Id,
    token_extra_id: Option<u64>,
}

/// A block's hash or a token. A digest of media can stand in a token's place.
#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Id {
    Number(u64),
    Hex(String),
}

impl Id {
    pub(super) fn handle(&self) -> EngineHash {
        EngineHash(match self {
            Self::Number(number) => *number,
            Self::Hex(digest) => xxhash_rust::xxh3::xxh3_64(digest.as_bytes()),
        })
    }
}

impl StoredBlock {
    pub(super) fn length(&self) -> usize {
        self.tokens.len()
    }

    /// `None` for a block with media, which a prompt's ids do not tell.
    pub(super) fn text(&self) -> Option<Box<[u32]>> {
        let id = |token: &Token| match *token {
            Token { token_id: Id::Number(id), token_extra_id: None | Some(0) } => id.try_into().ok(),
            _ => None,
        };
        self.mm_keys.as_ref().is_none_or(Vec::is_empty).then(|| self.tokens.iter().map(id).collect())?
    }
}
