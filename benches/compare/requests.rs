//! Requests in the form of Mooncake's traces: lengths, and an id for each 512 tokens of prefix.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

pub const CHUNK_TOKENS: usize = 512;
const GENERATED: usize = 12_000;
const OPEN_CHATS: usize = 600;
const MAX_PROMPT_TOKENS: usize = 120_000;

#[derive(Clone, Deserialize)]
pub struct Request {
    pub input_length: usize,
    pub output_length: usize,
    pub hash_ids: Vec<u64>,
}

pub struct Requests(pub Vec<Request>);

impl Requests {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
        let parsed = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
        let requests: Vec<Request> =
            parsed.collect::<Result<_, _>>().with_context(|| format!("in {path:?}"))?;
        let has_blocks =
            |request: &Request| request.input_length >= CHUNK_TOKENS && !request.hash_ids.is_empty();
        ensure!(requests.iter().any(has_blocks), "{path:?} has no prompt of {CHUNK_TOKENS} tokens or more");
        Ok(Self(requests))
    }

    /// Chats that share their first chunk, with long-tailed lengths. Two in five requests continue one.
    pub fn generated() -> Self {
        let (mut rng, mut fresh_ids) = (fastrand::Rng::with_seed(1), 1..);
        let first = Request { input_length: CHUNK_TOKENS, output_length: 0, hash_ids: vec![0] };
        let mut chats = vec![first.clone(); OPEN_CHATS];
        let mut next = || {
            let chat = &mut chats[rng.usize(..OPEN_CHATS)];
            let goes_on = rng.usize(..5) < 2 && chat.input_length < MAX_PROMPT_TOKENS / 2;
            let mut tokens = |mean: f64| (-mean * (1.0 - rng.f64()).ln()) as usize + 1;
            let added = if goes_on { chat.output_length + tokens(1500.0) } else { tokens(10_000.0) };
            if !goes_on {
                *chat = first.clone();
            }
            chat.hash_ids.truncate(chat.input_length / CHUNK_TOKENS);
            (chat.input_length, chat.output_length) =
                (MAX_PROMPT_TOKENS.min(chat.input_length + added), tokens(350.0));
            let missing = chat.input_length.div_ceil(CHUNK_TOKENS) - chat.hash_ids.len();
            chat.hash_ids.extend(fresh_ids.by_ref().take(missing));
            chat.clone()
        };
        Self((0..GENERATED).map(|_| next()).collect())
    }
}
