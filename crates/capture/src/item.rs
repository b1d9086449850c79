//! What reading gives, whatever the form of the file.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use kvatlas_fleet::{Entry, StreamId};
use serde::Deserialize;

use crate::{Outcome, Query, Run};

#[derive(Debug)]
pub struct Item<'a> {
    pub place: Place,
    /// In seconds, from 1970 or from a trace's start.
    pub time: Option<f64>,
    pub content: Content<'a>,
}

#[derive(Debug)]
pub enum Content<'a> {
    /// A recorder started, or some of what it saw is missing. The streams before this have ended.
    Run(Run),
    /// A section that goes on from another repeats what opened each stream.
    Stream(StreamId, Entry<'a>),
    Query(Query),
    /// Of the query that was routed with its lease.
    Outcome(Outcome),
    /// The tokens that a stream's engine says its cache holds.
    Capacity(StreamId, u64),
    Meta(Meta),
    /// The frames of an engine's message, as they arrived.
    Message(Vec<Vec<u8>>),
    Request(Request),
    Session(Session),
    /// The file breaks off here, as after a crash.
    Cut,
}

/// What a trace's recorder knew of the engine.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Meta {
    pub model: Option<String>,
    pub hash_algo: Option<String>,
    pub hash_seed: Option<String>,
    pub lora_paths: Option<BTreeMap<String, String>>,
}

/// A line of a Mooncake trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub input_length: u32,
    pub output_length: u32,
    /// Equal ids stand for equal prefixes.
    pub hash_ids: Vec<u64>,
}

/// The requests of one agent, each sent after the answer to the one before.
#[derive(Clone, Debug)]
pub struct Session {
    pub tokens_per_id: NonZeroU32,
    /// The length of the tools' definitions, with which each prompt begins.
    pub tool_tokens: u32,
    /// Their ids mean nothing outside the session.
    pub turns: Vec<SessionTurn>,
}

#[derive(Clone, Debug)]
pub struct SessionTurn {
    pub request: Request,
    /// After the answer before it.
    pub pause: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub file: Arc<str>,
    /// From 1.
    pub number: u64,
    /// It counts lines, not records.
    pub(crate) is_line: bool,
}

impl Place {
    /// Without the file.
    pub fn within(&self) -> String {
        format!("{} {}", if self.is_line { "line" } else { "record" }, self.number)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, {}", self.file, self.within())
    }
}
