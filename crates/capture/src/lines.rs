//! The kinds of JSON Lines: an engine's messages, Mooncake's requests, and agents' sessions.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use base64::prelude::*;
use kvatlas_fleet::MediaItem;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::number::{Count, Real};
use crate::{Content, Meta, Query, Request, Session, SessionTurn};

const MAX_SESSION_OUTPUT_TOKENS: u32 = 1 << 21;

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
    timestamp: Option<Real>,
    input_length: Option<Count<u32>>,
    output_length: Option<Count<u32>>,
    hash_ids: Option<Vec<Count<u64>>>,
    block_size: Option<Count<u32>>,
    tool_tokens: Option<Count<u32>>,
    requests: Option<Vec<SessionRequest>>,
}

#[derive(Deserialize)]
struct SessionRequest {
    r#in: Option<Count<u32>>,
    out: Option<Count<u32>>,
    hash_ids: Option<Vec<Count<u64>>>,
    think_time: Option<Real>,
    /// Those of a subagent.
    requests: Option<IgnoredAny>,
}

impl SessionRequest {
    fn into_turn(self, tokens_per_id: NonZeroU32) -> Result<SessionTurn, String> {
        let request = Request {
            input_length: needed(self.r#in, "in")?.0,
            output_length: needed(self.out, "out")?.0,
            hash_ids: ids(self.hash_ids)?,
        };
        let whole = (request.input_length / tokens_per_id) as usize;
        if !(whole..=whole + 1).contains(&request.hash_ids.len()) {
            return Err("its `hash_ids`, each of `block_size` tokens, do not make its `in`".into());
        }
        if request.output_length > MAX_SESSION_OUTPUT_TOKENS {
            return Err(format!("`out` is above {MAX_SESSION_OUTPUT_TOKENS}"));
        }
        // Requests that overlapped have a negative one.
        let seconds = self.think_time.map_or(0.0, |it| it.0.max(0.0));
        Ok(SessionTurn { request, pause: Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX) })
    }
}

fn session(line: Line) -> Result<Session, String> {
    let tokens_per_id =
        NonZeroU32::new(needed(line.block_size, "block_size")?.0).ok_or("`block_size` is 0")?;
    let own = line.requests.into_iter().flatten().enumerate().filter(|(_, it)| it.requests.is_none());
    let turn = |(at, it): (usize, SessionRequest)| {
        it.into_turn(tokens_per_id).map_err(|cause| format!("`requests[{at}]`: {cause}"))
    };
    let turns = own.map(turn).collect::<Result<_, _>>()?;
    Ok(Session { tokens_per_id, tool_tokens: line.tool_tokens.map_or(0, |it| it.0), turns })
}

fn ids(given: Option<Vec<Count<u64>>>) -> Result<Vec<u64>, String> {
    Ok(needed(given, "hash_ids")?.into_iter().map(|it| it.0).collect())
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
        return Err("it is not a JSON object; a trace has one on each line, or an array of them".into());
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
                input_length: needed(line.input_length, "input_length")?.0,
                output_length: needed(line.output_length, "output_length")?.0,
                hash_ids: ids(line.hash_ids)?,
            };
            return Ok((Some(needed(line.timestamp, "timestamp")?.0 / 1000.0), Content::Request(request)));
        }
        None if line.requests.is_some() => Content::Session(session(line)?),
        None => return Err("it has neither `kind` nor `hash_ids` nor `requests`".into()),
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
