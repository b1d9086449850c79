//! The fields of one event, gathered by name or by position and then judged together.

use crate::error::Fault;
use crate::msgpack::{Head, Reader};
use crate::numbers::{hash, integer};
use crate::tokens::Tokens;
use crate::{Adapter, Attention, BatchError, EngineHash, ExtraKeys, Location, Removed, SkipReason, Stored};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Field {
    Hashes,
    Parent,
    Tokens,
    BlockSize,
    LoraId,
    Medium,
    LoraName,
    ExtraKeys,
    Group,
    Kind,
    Window,
    Locality,
    Owner,
    Salt,
    Lookahead,
}

impl Field {
    /// What follows the type name in an array event.
    pub(crate) const STORED_ORDER: &[Self] = &[
        Self::Hashes,
        Self::Parent,
        Self::Tokens,
        Self::BlockSize,
        Self::LoraId,
        Self::Medium,
        Self::LoraName,
        Self::ExtraKeys,
        Self::Group,
        Self::Kind,
        Self::Window,
    ];
    pub(crate) const REMOVED_ORDER: &[Self] = &[Self::Hashes, Self::Medium, Self::Group];

    #[inline]
    pub(crate) fn named(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"block_hashes" => Self::Hashes,
            b"parent_block_hash" => Self::Parent,
            b"token_ids" => Self::Tokens,
            b"block_size" => Self::BlockSize,
            b"lora_id" => Self::LoraId,
            b"medium" => Self::Medium,
            b"lora_name" => Self::LoraName,
            b"extra_keys" => Self::ExtraKeys,
            b"group_idx" => Self::Group,
            b"kv_cache_spec_kind" => Self::Kind,
            b"kv_cache_spec_sliding_window" => Self::Window,
            b"locality" => Self::Locality,
            b"ownership" => Self::Owner,
            b"cache_salt" => Self::Salt,
            b"lookahead_token_ids" => Self::Lookahead,
            _ => return None,
        })
    }

    const fn bit(self) -> u16 {
        1 << self as u16
    }
}

/// The lists of one event. They are reused, so that decoding does not allocate.
#[derive(Debug, Default)]
pub(crate) struct Lists {
    pub(crate) hashes: Vec<EngineHash>,
    pub(crate) tokens: Tokens,
    pub(crate) lookahead: Vec<u32>,
}

#[derive(Debug, Default)]
pub(crate) struct Fields<'a> {
    pub(crate) positional: bool,
    /// How much input was left before and after its hash, if it has just one.
    pub(crate) only_hash: Option<(usize, usize)>,
    present: u16,
    invalid: u16,
    parent: Option<EngineHash>,
    block_size: i64,
    lora_id: i64,
    lora_name: Option<&'a str>,
    salt: Option<&'a str>,
    extra_keys: ExtraKeys<'a>,
    extra_key_blocks: u32,
    lookahead_blocks: u32,
    location: Location<'a>,
    names_gpu: bool,
    kind: Option<&'a [u8]>,
    window: u32,
}

impl<'a> Fields<'a> {
    pub(crate) fn new(lists: &mut Lists) -> Self {
        lists.hashes.clear();
        lists.tokens.clear();
        lists.lookahead.clear();
        Self::default()
    }

    /// Reads one value. One that does not suit the field, or repeats it, is noted and stepped over.
    #[inline]
    pub(crate) fn read(
        &mut self,
        field: Field,
        reader: &mut Reader<'a>,
        lists: &mut Lists,
    ) -> Result<(), BatchError> {
        let start = *reader;
        let repeated = self.present & field.bit() != 0;
        self.present |= field.bit();
        match if repeated { Err(Fault::Invalid) } else { self.read_value(field, reader, lists) } {
            Ok(()) => Ok(()),
            Err(Fault::Broken(error)) => Err(error),
            Err(Fault::Invalid) => {
                self.invalid |= field.bit();
                *reader = start;
                reader.skip()
            }
        }
    }

    #[inline(always)]
    fn read_value(&mut self, field: Field, reader: &mut Reader<'a>, lists: &mut Lists) -> Result<(), Fault> {
        match (field, reader.head()?) {
            (_, Head::Nil) => {}
            (Field::Hashes, Head::Array(count)) => {
                let before = reader.rest.len();
                for _ in 0..count {
                    lists.hashes.push(hash(reader.head()?)?);
                }
                self.only_hash = (count == 1).then_some((before, reader.rest.len()));
            }
            (Field::Parent, head) => self.parent = Some(hash(head)?),
            (Field::Tokens, Head::Array(count)) => lists.tokens.read(reader, count)?,
            (Field::BlockSize, head) => self.block_size = integer(head)?,
            (Field::LoraId, head) => self.lora_id = integer(head)?,
            (Field::Medium, Head::Text(name)) if name.eq_ignore_ascii_case(b"gpu") => self.names_gpu = true,
            (Field::Medium, head) => self.location.medium = text(head)?,
            // SGLang 0.5.18 and 0.5.19 put their salt where vLLM's arrays have the adapter.
            (Field::LoraName, Head::Map(entries)) => self.read_salt_map(reader, entries)?,
            (Field::LoraName, head) => self.lora_name = text(head)?,
            (Field::ExtraKeys, Head::Array(blocks)) => {
                self.extra_keys = ExtraKeys::read(reader, blocks)?;
                self.extra_key_blocks = blocks;
            }
            (Field::Group, head) => self.location.group = integer(head)?,
            (Field::Kind, Head::Text(kind)) => self.kind = Some(kind),
            (Field::Window, head) => self.window = integer(head)?,
            (Field::Locality, Head::Text(name)) => {
                self.location.remote = name.eq_ignore_ascii_case(b"remote")
            }
            (Field::Owner, head) => self.location.owner = text(head)?,
            (Field::Salt, head) => self.salt = text(head)?,
            (Field::Lookahead, Head::Array(blocks)) => {
                read_lookahead(reader, blocks, &mut lists.lookahead)?;
                self.lookahead_blocks = blocks;
            }
            _ => return Err(Fault::Invalid),
        }
        Ok(())
    }

    fn read_salt_map(&mut self, reader: &mut Reader<'a>, entries: u32) -> Result<(), Fault> {
        for _ in 0..entries {
            if text(reader.head()?)? == Some("cache_salt") {
                self.salt = text(reader.head()?)?;
            } else {
                reader.skip()?;
            }
        }
        Ok(())
    }

    pub(crate) fn into_removed(self, lists: &'a Lists) -> Result<Removed<'a>, SkipReason> {
        const USED: u16 = Field::Hashes.bit()
            | Field::Medium.bit()
            | Field::Group.bit()
            | Field::Locality.bit()
            | Field::Owner.bit();
        if self.present & Field::Hashes.bit() == 0 {
            return Err(SkipReason::MissingField);
        }
        if self.invalid & USED != 0 {
            return Err(SkipReason::InvalidField);
        }
        Ok(Removed { hashes: &lists.hashes, location: self.location })
    }

    pub(crate) fn into_stored(self, lists: &'a mut Lists) -> Result<Stored<'a>, SkipReason> {
        const REQUIRED: u16 =
            Field::Hashes.bit() | Field::Parent.bit() | Field::Tokens.bit() | Field::BlockSize.bit();
        if self.present & REQUIRED != REQUIRED {
            return Err(SkipReason::MissingField);
        }
        if self.invalid & !Field::Tokens.bit() != 0 {
            return Err(SkipReason::InvalidField);
        }
        let block_size = u32::try_from(self.block_size).unwrap_or(0);
        if let Err(reason) = self.check_tokens(lists, block_size as usize) {
            // LMCache may fill `token_ids` with hashes. An offloaded block needs only its hash.
            self.location.medium.ok_or(reason)?;
            lists.tokens.clear();
        }
        let one_per_hash = |blocks: u32| blocks == 0 || blocks as usize == lists.hashes.len();
        if !one_per_hash(self.extra_key_blocks) || !one_per_hash(self.lookahead_blocks) {
            return Err(SkipReason::Ragged);
        }
        let paired = !lists.tokens.successors.is_empty();
        if paired {
            let blocks = lists.tokens.successors.chunks(block_size as usize).take(lists.hashes.len());
            lists.lookahead.clear();
            lists.lookahead.extend(blocks.filter_map(<[u32]>::last));
        }
        Ok(Stored {
            hashes: &lists.hashes,
            parent: self.parent,
            tokens: &lists.tokens.ids,
            block_size,
            lookahead: &lists.lookahead,
            paired,
            first_wide_token: lists.tokens.first_wide,
            adapter: self.adapter(),
            salt: self.salt,
            extra_keys: self.extra_keys,
            location: self.location,
            names_gpu: self.names_gpu,
            attention: self.attention(),
            old_layout: self.positional && self.present & Field::Group.bit() == 0,
            omits_extra_keys: self.positional
                && self.present & Field::ExtraKeys.bit() == 0
                && self.salt.is_none(),
        })
    }

    fn check_tokens(&self, lists: &Lists, block_size: usize) -> Result<(), SkipReason> {
        let (tokens, hashes) = (lists.tokens.ids.len(), lists.hashes.len());
        if self.invalid & Field::Tokens.bit() != 0 {
            Err(SkipReason::InvalidField)
        } else if tokens == 0 || hashes.checked_mul(block_size) == Some(tokens) {
            Ok(())
        } else if block_size == 0 {
            Err(SkipReason::BlockSize)
        } else if tokens % block_size != 0 || tokens / block_size < hashes {
            Err(SkipReason::Ragged)
        } else {
            Ok(())
        }
    }

    fn adapter(&self) -> Adapter<'a> {
        match self.lora_name {
            Some(name) => Adapter::Named(name),
            None if self.lora_id > 0 => Adapter::Numbered(self.lora_id.cast_unsigned()),
            None => Adapter::None,
        }
    }

    fn attention(&self) -> Attention {
        match self.kind {
            None => Attention::Unstated,
            Some(b"full_attention" | b"mla_attention" | b"sink_full_attention") => Attention::Full,
            Some(b"sliding_window" | b"sliding_window_mla") if self.window > 0 => {
                Attention::Window(self.window)
            }
            Some(b"mamba") => Attention::Mamba,
            Some(_) => Attention::Other,
        }
    }
}

/// Engines treat an empty name or salt as none.
fn text(head: Head<'_>) -> Result<Option<&str>, Fault> {
    match head {
        Head::Nil | Head::Text([]) => Ok(None),
        Head::Text(bytes) => str::from_utf8(bytes).map(Some).map_err(|_| Fault::Invalid),
        _ => Err(Fault::Invalid),
    }
}

fn read_lookahead(reader: &mut Reader, blocks: u32, tokens: &mut Vec<u32>) -> Result<(), Fault> {
    let mut first_count = None;
    for _ in 0..blocks {
        let Head::Array(count) = reader.head()? else { return Err(Fault::Invalid) };
        if count != *first_count.get_or_insert(count) {
            return Err(Fault::Invalid);
        }
        for _ in 0..count {
            tokens.push(integer(reader.head()?)?);
        }
    }
    Ok(())
}
