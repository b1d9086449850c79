//! A request as a simulation takes it.

use std::num::NonZeroU32;
use std::time::Duration;

use bytemuck::cast_slice;
use fastrand::Rng;
use kvatlas_capture::{Query, Request};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub(crate) const VOCABULARY: u32 = 128_000;
pub const MAX_PROMPT_TOKENS: u32 = 1 << 21;

#[derive(Clone, Debug)]
pub struct Arrival {
    /// From the simulation's start.
    pub time: Duration,
    pub tokens: Vec<u32>,
    /// What the engine will generate. No policy sees it.
    pub reply: Vec<u32>,
    /// Only the baselines that need a client to name its session see it.
    pub session: Option<u64>,
}

impl Arrival {
    /// Makes up `tokens_per_id` tokens for each id, the same wherever the id occurs.
    pub fn of_request(request: &Request, tokens_per_id: NonZeroU32, time: Duration) -> Result<Self, String> {
        let Request { input_length, output_length, ref hash_ids } = *request;
        if input_length.max(output_length) > MAX_PROMPT_TOKENS {
            return Err(format!("`input_length` or `output_length` is above {MAX_PROMPT_TOKENS}"));
        }
        let (whole, size) = ((input_length / tokens_per_id) as usize, tokens_per_id.get() as usize);
        if !(whole..=whole + 1).contains(&hash_ids.len()) {
            return Err(format!(
                "{} `hash_ids` of {size} tokens do not make an `input_length` of {input_length}; give --tokens-per-id",
                hash_ids.len()
            ));
        }
        // A last part without an id is shared only with a request that has the same ids and time.
        let seeds = hash_ids.iter().map(|id| xxh3_64(&id.to_le_bytes())).chain([time.as_nanos() as u64]);
        let mut tokens = vec![0; input_length as usize];
        tokens.chunks_mut(size).zip(seeds).for_each(|(chunk, seed)| make_up(chunk, seed));
        // Its reply takes room in a cache, but no later prompt has it, since a trace does not tell which would.
        let mut reply = vec![0; output_length as usize];
        make_up(&mut reply, !(time.as_nanos() as u64) ^ tokens.len() as u64);
        Ok(Self { time, tokens, reply, session: None })
    }
}

/// What sets equal tokens apart, such as a salt, is worked into the tokens.
pub(crate) fn scoped_tokens(
    Query { token_ids: mut tokens, lora_name, cache_salt, mm, .. }: Query,
) -> Vec<u32> {
    let names = [lora_name, cache_salt].into_iter().map(|name| (0, name.unwrap_or_default()));
    for (offset, name) in names.chain(mm.into_iter().map(|item| (item.offset as usize, item.id))) {
        if let Some(token) = tokens.get_mut(offset) {
            *token = xxh3_64_with_seed(name.as_bytes(), (*token).into()) as u32;
        }
    }
    tokens
}

pub(crate) fn make_up(tokens: &mut [u32], seed: u64) {
    let mut rng = Rng::with_seed(seed);
    tokens.fill_with(|| rng.u32(..VOCABULARY));
}

/// One prefix, to be put before a share of all requests.
#[derive(Debug)]
pub struct HotPrefix {
    tokens: Vec<u32>,
    share: f64,
}

impl HotPrefix {
    /// Chats that begin alike for this long are taken to be one, and all their turns are treated alike.
    const TELLING_TOKENS: usize = 1024;

    pub fn new(length: usize, share: f64) -> Self {
        let mut tokens = vec![0; length];
        make_up(&mut tokens, u64::MAX);
        Self { tokens, share }
    }

    pub fn apply(&self, arrival: &mut Arrival) {
        let start = &arrival.tokens[..arrival.tokens.len().min(Self::TELLING_TOKENS)];
        if Rng::with_seed(xxh3_64(cast_slice(start))).f64() < self.share {
            arrival.tokens.splice(..0, self.tokens.iter().copied());
        }
    }
}
