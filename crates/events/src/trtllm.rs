//! TensorRT-LLM's JSON events, rewritten as the batches that other engines publish.
//!
//! Its ids become sequence numbers that have a gap, or start again, where the ids do.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::{Attention, BatchWriter, EngineHash, Location, MAX_RANKS};

/// Past this a rank's further blocks are left out, which only lowers scores.
const MAX_BLOCKS: usize = 1 << 22;

#[derive(Deserialize)]
struct Envelope<'a> {
    event_id: u64,
    attention_dp_rank: Option<u32>,
    window_size: Option<u64>,
    layer_group_id: Option<u64>,
    #[serde(borrow)]
    data: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Data {
    Created {},
    Stored { parent_hash: Option<Hash>, blocks: Vec<StoredBlock> },
    Updated { block_hash: Hash, cache_level: Option<Change> },
    Removed { block_hashes: Vec<Hash> },
}

#[derive(Deserialize)]
struct Change {
    old_value: u8,
    new_value: u8,
}

#[derive(Deserialize)]
struct StoredBlock {
    block_hash: Hash,
    tokens: Vec<Token>,
    cache_level: Option<u8>,
    cache_salt: Option<String>,
    mm_keys: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
struct Token {
    token_id: u64,
    token_extra_id: Option<u64>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Hash {
    Number(u64),
    Hex(String),
}

impl Hash {
    fn handle(&self) -> EngineHash {
        EngineHash(match self {
            Self::Number(number) => *number,
            Self::Hex(digest) => xxhash_rust::xxh3::xxh3_64(digest.as_bytes()),
        })
    }
}

/// A move names neither its tokens nor, at its end, its level.
struct Block {
    parent: Option<EngineHash>,
    tokens: Box<[u32]>,
    salt: Option<String>,
    level: u8,
}

fn location(level: u8) -> Location<'static> {
    let medium = [None, Some("CPU")].get(usize::from(level)).copied().unwrap_or(Some("DISK"));
    Location { medium, ..Location::default() }
}

impl Block {
    fn announce(&self, hash: EngineHash, batch: &mut BatchWriter) {
        let (tokens, place) =
            ((&self.tokens[..], self.tokens.len() as u32), (location(self.level), Attention::Full));
        batch.stored_with_salt(self.parent, &[hash], tokens, place, self.salt.as_deref());
    }
}

#[derive(Default)]
struct Rank {
    next_id: u64,
    next_seq: u64,
    /// The largest window, and its first layer group. A smaller one's evictions lose no prefix.
    window: Option<(u64, Option<u64>)>,
    blocks: HashMap<EngineHash, Block>,
    /// Blocks with media, and those after them. Announced, their children would look like a loss.
    left_out: HashSet<EngineHash>,
    batch: BatchWriter,
    has_news: bool,
}

pub struct Translated {
    pub rank: u32,
    pub seq: u64,
    pub payload: Vec<u8>,
}

#[derive(Default)]
pub struct TrtllmTranslator {
    /// Events do not state it. If it is not given, it is learned from a block that is not a store's last.
    pub block_size: Option<usize>,
    ranks: BTreeMap<u32, Rank>,
}

impl TrtllmTranslator {
    /// Takes one answer of `POST /kv_cache_events`, at a time in seconds that never goes back.
    pub fn translate(&mut self, json: &[u8], time: f64) -> Result<Vec<Translated>, serde_json::Error> {
        let mut out = Vec::new();
        for event in serde_json::from_slice::<Vec<Envelope>>(json)? {
            let number @ ..MAX_RANKS = event.attention_dp_rank.unwrap_or(0) else { continue };
            let (rank, data) =
                (self.ranks.entry(number).or_default(), serde_json::from_str(event.data.get()).ok());
            if event.event_id != rank.next_id || data.is_none() {
                out.extend(rank.flush(number, time));
                if event.event_id < rank.next_id {
                    *rank = Rank::default();
                }
                // What is known may have moved or gone since.
                rank.blocks.clear();
                rank.left_out.clear();
                rank.next_seq += u64::from(event.event_id != rank.next_id || data.is_none());
            }
            (rank.next_id, rank.has_news) = (event.event_id.saturating_add(1), true);
            if let Some(data) = data.filter(|_| rank.follows(&event)) {
                rank.apply(data, &mut self.block_size);
            }
        }
        out.extend(self.ranks.iter_mut().filter_map(|(&number, rank)| rank.flush(number, time)));
        Ok(out)
    }
}

impl Rank {
    fn flush(&mut self, rank: u32, time: f64) -> Option<Translated> {
        std::mem::take(&mut self.has_news).then(|| {
            self.next_seq += 1;
            Translated {
                rank,
                seq: self.next_seq - 1,
                payload: std::mem::take(&mut self.batch).finish(time, rank),
            }
        })
    }

    fn follows(&mut self, event: &Envelope) -> bool {
        let window = (event.window_size.unwrap_or(0), event.layer_group_id);
        if self.window.is_some_and(|(largest, _)| largest < window.0) {
            self.window = None;
            self.forget_all();
        }
        *self.window.get_or_insert(window) == window
    }

    fn forget_all(&mut self) {
        self.left_out.clear();
        self.blocks.drain().for_each(|(hash, block)| self.batch.removed(&[hash], location(block.level)));
    }

    fn apply(&mut self, data: Data, block_size: &mut Option<usize>) {
        match data {
            Data::Created {} => self.forget_all(),
            Data::Stored { parent_hash, blocks } => {
                self.store(parent_hash.as_ref().map(Hash::handle), blocks, block_size)
            }
            Data::Updated { block_hash, cache_level: Some(Change { old_value, new_value }) }
                if old_value != new_value =>
            {
                let hash = block_hash.handle();
                let mut old = old_value;
                if let Some(block) = self.blocks.get_mut(&hash) {
                    old = std::mem::replace(&mut block.level, new_value);
                    block.announce(hash, &mut self.batch);
                }
                self.batch.removed(&[hash], location(old));
            }
            Data::Updated { .. } => {}
            Data::Removed { block_hashes } => {
                for hash in block_hashes.iter().map(Hash::handle) {
                    self.left_out.remove(&hash);
                    // After a gap, an index takes the ancestors of a new block to be on the GPU.
                    let level = self.blocks.remove(&hash).map_or(0, |block| block.level);
                    self.batch.removed(&[hash], location(level));
                }
            }
        }
    }

    /// A short block is a leaf that no whole block matches. Media ends the chain too, since a prompt's ids do not tell it.
    fn store(
        &mut self,
        mut parent: Option<EngineHash>,
        blocks: Vec<StoredBlock>,
        block_size: &mut Option<usize>,
    ) {
        if let (None, [first, _, ..]) = (*block_size, &blocks[..]) {
            *block_size = Some(first.tokens.len()).filter(|&size| size > 0);
        }
        for stored in blocks {
            let plain =
                |it: &Token| it.token_id.try_into().ok().filter(|_| it.token_extra_id.unwrap_or(0) == 0);
            let tokens: Option<Box<[u32]>> = stored.tokens.iter().map(plain).collect();
            let has_media = stored.mm_keys.is_some_and(|keys| !keys.is_empty());
            let hash = stored.block_hash.handle();
            let has_room = self.blocks.len() + self.left_out.len() < MAX_BLOCKS;
            let tokens = match tokens
                .filter(|_| !has_media && !parent.is_some_and(|it| self.left_out.contains(&it)))
            {
                None if has_room => {
                    self.left_out.insert(hash);
                    parent = Some(hash);
                    continue;
                }
                Some(tokens) if has_room && Some(tokens.len()) == *block_size => tokens,
                _ => return,
            };
            let block = Block {
                parent: parent.replace(hash),
                tokens,
                salt: stored.cache_salt,
                level: stored.cache_level.unwrap_or(0),
            };
            block.announce(hash, &mut self.batch);
            if let Some(repeated) = self.blocks.insert(hash, block) {
                self.batch.removed(&[hash], location(repeated.level));
            }
        }
    }
}
