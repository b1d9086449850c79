//! The obvious decoder, over a tree of `rmpv` values, that the fast one must agree with.

use std::collections::HashMap;

use kvatlas_events::{
    Adapter, Attention, EngineHash, Event, ExtraKey, Location, Removed, Skip, SkipReason, Stored,
};
use rmpv::Value;

use crate::comparable::{Decoded, describe};

pub(crate) const STORED_FIELDS: [&str; 11] = [
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
    "lora_name",
    "extra_keys",
    "group_idx",
    "kv_cache_spec_kind",
    "kv_cache_spec_sliding_window",
];
pub(crate) const REMOVED_FIELDS: [&str; 3] = ["block_hashes", "medium", "group_idx"];

pub(crate) fn decode(mut payload: &[u8]) -> Option<Decoded> {
    let batch =
        rmpv::decode::read_value_with_max_depth(&mut payload, 64).ok().filter(|_| payload.is_empty())?;
    let [timestamp, Value::Array(events), rest @ ..] = &batch.as_array()?[..] else { return None };
    let rank = optional(rest.first(), integer)?;
    Some((timestamp.as_f64().filter(|time| time.is_finite())?, events.iter().map(event).collect(), rank))
}

struct Fields<'a>(HashMap<&'a str, &'a Value>);

fn event(value: &Value) -> String {
    let skipped = |reason, may_remove| describe(Event::Skipped(Skip { reason, may_remove }));
    let (name, fields) = match value {
        Value::Array(items) => {
            let name = items.first().and_then(Value::as_str);
            let order = if name == Some("BlockStored") { &STORED_FIELDS[..] } else { &REMOVED_FIELDS };
            (name, Fields(order.iter().copied().zip(items.iter().skip(1)).collect()))
        }
        Value::Map(entries) => {
            let fields = Fields::of(entries);
            (fields.get("type").and_then(Value::as_str), fields)
        }
        _ => (None, Fields(HashMap::new())),
    };
    match name {
        Some("BlockStored") => {
            fields.stored(value.is_array()).unwrap_or_else(|reason| skipped(reason, false))
        }
        Some("BlockRemoved") => fields.removed().unwrap_or_else(|reason| skipped(reason, true)),
        Some("AllBlocksCleared") => describe(Event::Cleared),
        Some(name) => {
            let mut stems = "remov clear evict delet drop free reset invalid expir".split(' ');
            skipped(SkipReason::UnknownType, stems.any(|stem| name.to_ascii_lowercase().contains(stem)))
        }
        None => skipped(SkipReason::Untyped, true),
    }
}

impl<'a> Fields<'a> {
    fn of(entries: &'a [(Value, Value)]) -> Self {
        Self(entries.iter().filter_map(|(key, value)| Some((key.as_str()?, value))).collect())
    }

    fn get(&self, name: &str) -> Option<&'a Value> {
        self.0.get(name).copied()
    }

    fn read<T>(&self, name: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>, SkipReason> {
        optional(self.get(name), read).ok_or(SkipReason::InvalidField)
    }

    fn name(&self, field: &str) -> Result<Option<&'a str>, SkipReason> {
        Ok(self.read(field, Value::as_str)?.filter(|name| !name.is_empty()))
    }

    fn hashes(&self) -> Result<Vec<EngineHash>, SkipReason> {
        Ok(self.read("block_hashes", |value| list(value, hash))?.unwrap_or_default())
    }

    fn location(&self) -> Result<Location<'a>, SkipReason> {
        Ok(Location {
            medium: self.name("medium")?.filter(|name| name.to_lowercase() != "gpu"),
            owner: self.name("ownership")?,
            remote: self.name("locality")?.is_some_and(|it| it.eq_ignore_ascii_case("remote")),
            group: self.read("group_idx", integer)?.unwrap_or(0),
        })
    }

    fn removed(&self) -> Result<String, SkipReason> {
        self.get("block_hashes").ok_or(SkipReason::MissingField)?;
        Ok(describe(Event::Removed(Removed { hashes: &self.hashes()?, location: self.location()? })))
    }

    fn stored(&self, positional: bool) -> Result<String, SkipReason> {
        if STORED_FIELDS[..4].iter().any(|name| self.get(name).is_none()) {
            return Err(SkipReason::MissingField);
        }
        let hashes = self.hashes()?;
        let (lora_name, salt) = match self.get("lora_name") {
            Some(Value::Map(entries)) if entries.iter().all(|(key, _)| key.is_str() || key.is_nil()) => {
                (None, Fields::of(entries).name("cache_salt")?)
            }
            _ => (self.name("lora_name")?, self.name("cache_salt")?),
        };
        let window = self.read("kv_cache_spec_sliding_window", integer)?.unwrap_or(0);
        let mut stored = Stored {
            hashes: &hashes,
            parent: self.read("parent_block_hash", hash)?,
            block_size: self
                .read("block_size", integer::<i64>)?
                .and_then(|size| size.try_into().ok())
                .unwrap_or(0),
            adapter: match (lora_name, self.read("lora_id", integer::<i64>)?) {
                (Some(name), _) => Adapter::Named(name),
                (None, Some(id @ 1..)) => Adapter::Numbered(id as u64),
                _ => Adapter::None,
            },
            salt,
            location: self.location()?,
            attention: match self.read("kv_cache_spec_kind", Value::as_str)? {
                None => Attention::Unstated,
                Some("full_attention" | "mla_attention" | "sink_full_attention") => Attention::Full,
                Some("sliding_window" | "sliding_window_mla") if window > 0 => Attention::Window(window),
                Some("mamba") => Attention::Mamba,
                Some(_) => Attention::Other,
            },
            names_gpu: self
                .get("medium")
                .and_then(|it| it.as_str())
                .is_some_and(|it| it.to_lowercase() == "gpu"),
            old_layout: positional && self.get("group_idx").is_none(),
            omits_extra_keys: positional && self.get("extra_keys").is_none() && salt.is_none(),
            ..Stored::default()
        };
        let keys = self.read("extra_keys", |value| list(value, block_keys))?.unwrap_or_default();
        let lookahead = self.read("lookahead_token_ids", equal_lists)?.unwrap_or_default();
        let size = stored.block_size as usize;
        let tokens = match self.tokens(size, hashes.len()) {
            Err(_) if stored.location.medium.is_some() => Vec::new(),
            tokens => tokens?,
        };
        if [keys.len(), lookahead.len()].iter().any(|&blocks| blocks != 0 && blocks != hashes.len()) {
            return Err(SkipReason::Ragged);
        }
        let narrow = |id: u64| u32::try_from(id).unwrap_or(u32::MAX);
        let ids: Vec<_> = tokens.iter().map(|token| narrow(token[0])).collect();
        stored.tokens = &ids;
        stored.first_wide_token = tokens.iter().position(|token| token.iter().any(|&id| id >> 32 != 0));
        stored.paired = tokens.first().is_some_and(|token| token.len() == 2);
        let lookahead = match stored.paired {
            true => (1..=hashes.len()).map(|block| narrow(tokens[block * size - 1][1])).collect(),
            false => lookahead.concat(),
        };
        stored.lookahead = &lookahead;
        let keys = keys.iter().enumerate().flat_map(|(block, keys)| keys.iter().map(move |key| (block, key)));
        Ok(format!("{stored:?} {:?}", keys.collect::<Vec<_>>()))
    }

    /// Each token as a list of one id, or of two for EAGLE.
    fn tokens(&self, size: usize, hashes: usize) -> Result<Vec<Vec<u64>>, SkipReason> {
        let single = |value| Some(vec![integer(value)?]);
        let pair = |value| list(value, integer).filter(|pair| pair.len() == 2);
        let tokens =
            self.read("token_ids", |value| list(value, single).or(list(value, pair)))?.unwrap_or_default();
        match tokens.len() {
            0 => Ok(tokens),
            _ if size == 0 => Err(SkipReason::BlockSize),
            count if count % size != 0 || count < hashes * size => Err(SkipReason::Ragged),
            _ => Ok(tokens),
        }
    }
}

/// `Some(None)` for a nil or absent value, and `None` for one that `read` refuses.
fn optional<'a, T>(value: Option<&'a Value>, read: impl Fn(&'a Value) -> Option<T>) -> Option<Option<T>> {
    value.filter(|value| !value.is_nil()).map_or(Some(None), |value| read(value).map(Some))
}

fn list<'a, T>(value: &'a Value, read: impl Fn(&'a Value) -> Option<T>) -> Option<Vec<T>> {
    value.as_array()?.iter().map(read).collect()
}

fn equal_lists(value: &Value) -> Option<Vec<Vec<u32>>> {
    list(value, |item| list(item, integer))
        .filter(|lists| lists.iter().all(|one| one.len() == lists[0].len()))
}

fn integer<T: TryFrom<i128>>(value: &Value) -> Option<T> {
    let whole = || {
        value
            .as_f64()
            .filter(|float| float.fract() == 0.0 && float.abs() <= 2_f64.powi(53))
            .map(|float| float as i128)
    };
    value.as_u64().map(i128::from).or(value.as_i64().map(i128::from)).or_else(whole)?.try_into().ok()
}

fn hash(value: &Value) -> Option<EngineHash> {
    Some(EngineHash(match value {
        Value::Binary(bytes) if !bytes.is_empty() => {
            bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
        }
        Value::String(text) if !text.as_bytes().is_empty() => xxhash_rust::xxh3::xxh3_64(text.as_bytes()),
        _ => integer::<i128>(value)? as u64,
    }))
}

fn block_keys(value: &Value) -> Option<Vec<ExtraKey<'_>>> {
    let keys = optional(Some(value), Value::as_array)?.into_iter().flatten();
    Some(keys.map(|key| known_key(key).unwrap_or(ExtraKey::Opaque)).collect())
}

fn known_key(key: &Value) -> Option<ExtraKey<'_>> {
    match key.as_array().map(Vec::as_slice) {
        Some([id, offset]) => Some(ExtraKey::Media { id: id.as_str()?.as_bytes(), offset: integer(offset)? }),
        _ => Some(ExtraKey::Text(key.as_str()?.as_bytes())),
    }
}
