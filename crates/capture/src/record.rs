//! What a capture holds. The serde names are the format.

use kvatlas_fleet::{Entry, MediaItem, Prompt, Scores, StreamId};
use serde::{Deserialize, Serialize};

use crate::Outcome;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Record<'a> {
    /// Comes first in each section. A section goes on from the one before if that has the same
    /// `run` and the preceding `number`.
    Begin {
        run: u64,
        number: u64,
        hash_seeds: Vec<String>,
        #[serde(default)]
        policy: Option<String>,
    },
    Stream(StreamId, #[serde(borrow)] Entry<'a>),
    Query(Query),
    Outcome(Outcome),
    /// The tokens that a stream's engine says its cache holds.
    Capacity(StreamId, u64),
}

/// The settings of the service that recorded.
#[derive(Clone, Debug, Default)]
pub struct Run {
    pub hash_seeds: Vec<String>,
    /// `None` in format 1.
    pub policy: Option<String>,
}

/// A prompt that was scored or routed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Query {
    /// The base model. A trace has only one, and does not name it here.
    pub model: Option<String>,
    #[serde(with = "little_endian")]
    pub token_ids: Vec<u32>,
    pub lora_name: Option<String>,
    pub cache_salt: Option<String>,
    pub mm: Vec<MediaItem>,
    /// The service's own, without the zeros.
    pub scores: Option<Vec<(StreamId, usize)>>,
    pub routed: Option<Routed>,
    /// It was to be routed, and no worker could take it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_refused: bool,
    /// The engine's answer.
    pub cached_tokens: Option<usize>,
    /// The streams whose batches overlapped the scoring, so that the order of records does not decide their scores.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changing: Vec<StreamId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Routed {
    /// The one that computes the prompt.
    pub stream: StreamId,
    /// No other decision of the run has the same.
    pub lease: u64,
    /// Another worker decodes.
    #[serde(default)]
    pub is_paired: bool,
    /// `None` if the request could not be held in the queue.
    #[serde(default)]
    pub queue_timeout_seconds: Option<f64>,
}

impl Query {
    pub(crate) fn answered(Scores { rows, model, prompt, .. }: &Scores) -> Self {
        Self {
            model: Some((*model).to_owned()),
            token_ids: prompt.tokens.to_vec(),
            lora_name: prompt.adapter.map(str::to_owned),
            cache_salt: prompt.salt.map(str::to_owned),
            mm: prompt.media.to_vec(),
            scores: Some(rows.iter().map(|row| (row.stream.id(), row.hit.total())).collect()),
            ..Self::default()
        }
    }

    pub fn prompt(&self) -> Prompt<'_> {
        Prompt::new(&self.token_ids, self.lora_name.as_deref(), self.cache_salt.as_deref(), &self.mm)
    }
}

mod little_endian {
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub(super) fn serialize<S: Serializer>(ids: &[u32], to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(bytemuck::cast_slice(ids))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u32>, D::Error> {
        match <&serde_bytes::Bytes>::deserialize(from)?.as_chunks() {
            (ids, []) => Ok(ids.iter().map(|&id| u32::from_le_bytes(id)).collect()),
            _ => Err(de::Error::custom("token ids take four bytes each")),
        }
    }
}
