//! The two kinds of JSON Lines: an engine's messages, and Mooncake's requests.

use std::collections::BTreeMap;

use base64::prelude::*;
use kvatlas_fleet::MediaItem;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::{Content, Meta, Query, Request};

/// Every field of every kind of line.
#[derive(Deserialize)]
struct Line {
    kind: Option<String>,
    model: Option<String>,
    hash_algo: Option<String>,
    hash_seed: Option<String>,
    lora_paths: Option<BTreeMap<String, String>>,
    frames: Option<Vec<String>>,
    token_ids: Option<Vec<u32>>,
    cached_tokens: Option<usize>,
    lora_name: Option<String>,
    cache_salt: Option<String>,
    mm: Option<Vec<MediaItem>>,
    skip: Option<IgnoredAny>,
    timestamp: Option<f64>,
    input_length: Option<u32>,
    output_length: Option<u32>,
    hash_ids: Option<Vec<u64>>,
}

pub(crate) enum Fault {
    /// The JSON is sound as far as it goes.
    Unfinished,
    Other(String),
}

impl<T: Into<String>> From<T> for Fault {
    fn from(cause: T) -> Self {
        Self::Other(cause.into())
    }
}

/// Gives the line's time, if it has one.
pub(crate) fn parse(json: &[u8]) -> Result<(Option<f64>, Content<'static>), Fault> {
    if !json.starts_with(b"{") {
        return Err("it is not a JSON object; a trace has one on each line".into());
    }
    let line: Line = serde_json::from_slice(json).map_err(|error| explain(json, &error))?;
    let content = match line.kind.as_deref() {
        Some("meta") => {
            let Line { model, hash_algo, hash_seed, lora_paths, .. } = line;
            Content::Meta(Meta { model, hash_algo, hash_seed, lora_paths })
        }
        Some("message") => {
            let frames =
                needed(line.frames, "frames")?.into_iter().map(|frame| BASE64_STANDARD.decode(frame));
            Content::Message(
                frames.collect::<Result<_, _>>().map_err(|_| "`frames` is not an array of base64")?,
            )
        }
        Some("query") => {
            let mut mm = line.mm.unwrap_or_default();
            mm.sort_by_key(|item| item.offset);
            Content::Query(Query {
                token_ids: needed(line.token_ids, "token_ids")?,
                lora_name: line.lora_name,
                cache_salt: line.cache_salt,
                mm,
                cached_tokens: line.cached_tokens.filter(|_| line.skip.is_none()),
                ..Query::default()
            })
        }
        None if line.hash_ids.is_some() || line.input_length.is_some() => {
            let request = Request {
                input_length: needed(line.input_length, "input_length")?,
                output_length: needed(line.output_length, "output_length")?,
                hash_ids: needed(line.hash_ids, "hash_ids")?,
            };
            return Ok((Some(needed(line.timestamp, "timestamp")? / 1000.0), Content::Request(request)));
        }
        None => return Err("it has neither `kind` nor `hash_ids`".into()),
        Some(_) => return Err("`kind` is not meta, message or query".into()),
    };
    Ok((None, content))
}

fn needed<T>(value: Option<T>, field: &str) -> Result<T, String> {
    value.ok_or_else(|| format!("it has no `{field}`"))
}

fn explain(json: &[u8], error: &serde_json::Error) -> Fault {
    if error.is_eof() {
        return Fault::Unfinished;
    }
    if !error.is_data() {
        return format!("it is not UTF-8 JSON, from column {}", error.column()).into();
    }
    let traced = serde_path_to_error::deserialize::<_, Line>(&mut serde_json::Deserializer::from_slice(json));
    let field = traced.err().map(|error| error.path().to_string()).unwrap_or_default();
    let message = error.to_string();
    let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
    format!("`{field:.100}`: {message:.200}").into()
}
