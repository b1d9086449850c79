//! Reading an answer that is passed on as it is.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;

use crate::sse::{self, DONE};
use crate::{Failure, Fault};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    More,
    Done,
}

/// What an engine says of a prompt.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Usage {
    pub prompt_tokens: Option<usize>,
    prompt_tokens_details: Option<Details>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
struct Details {
    cached_tokens: Option<usize>,
}

impl Usage {
    pub fn cached_tokens(self) -> Option<usize> {
        self.prompt_tokens_details?.cached_tokens
    }
}

/// A whole answer, or one chunk of a stream.
#[derive(Deserialize)]
struct Answer<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Usage>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    finish_reason: Option<Cow<'a, str>>,
}

#[derive(Default)]
pub struct Watcher {
    pub usage: Option<Usage>,
    has_finish: bool,
}

impl Watcher {
    /// What is not an OpenAI answer at all is left for the client to judge.
    pub fn read(&mut self, json: &[u8]) -> Result<(), Failure> {
        let Ok(Answer { choices, usage, error }) = serde_json::from_slice(json) else { return Ok(()) };
        if let Some(error) = error {
            return Err(Failure::of_error(&error));
        }
        for reason in choices.iter().flatten().filter_map(|choice| choice.finish_reason.as_ref()) {
            Failure::check_finish(reason)?;
            self.has_finish = true;
        }
        self.usage = usage.or(self.usage);
        Ok(())
    }

    /// Of an answer that is not streamed.
    pub fn usage_of(json: &[u8]) -> Result<Option<Usage>, Failure> {
        let mut watcher = Self::default();
        watcher.read(json).map(|()| watcher.usage)
    }

    /// For a stream that is not ours to judge. Only the few events with a usage are parsed.
    pub fn note_usage(&mut self, event: &[u8]) {
        if let Some(json) = memchr::memmem::find(event, b"\"prompt_tokens\"").and_then(|_| sse::data(event)) {
            self.read(&json).unwrap_or_default();
        }
    }

    /// Writes an event to `out`, unless it shows a failure.
    pub fn take(&mut self, event: &[u8], out: &mut Vec<u8>) -> Result<Flow, Failure> {
        let flow = match sse::data(event).as_deref() {
            Some(DONE) if self.has_finish => Flow::Done,
            Some(DONE) => return Err(Fault::Broken.with("the stream ended without a finish reason")),
            Some(json) => self.read(json).map(|()| Flow::More)?,
            None => Flow::More,
        };
        out.extend_from_slice(event);
        Ok(flow)
    }
}
