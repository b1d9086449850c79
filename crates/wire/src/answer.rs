//! What an engine's answer says, on whatever route.

use serde::Deserialize;

use crate::sse::{self, DONE};
use crate::{Failure, Route};

/// What an engine says of a prompt and its reply.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Usage {
    #[serde(alias = "input_tokens")]
    pub prompt_tokens: Option<usize>,
    #[serde(alias = "output_tokens")]
    pub completion_tokens: Option<usize>,
    #[serde(alias = "input_tokens_details")]
    prompt_tokens_details: Option<Details>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
struct Details {
    cached_tokens: Option<usize>,
}

impl Usage {
    pub fn new(
        prompt_tokens: Option<usize>,
        cached_tokens: Option<usize>,
        completion_tokens: Option<usize>,
    ) -> Self {
        Self { prompt_tokens, completion_tokens, prompt_tokens_details: Some(Details { cached_tokens }) }
    }

    pub fn cached_tokens(self) -> Option<usize> {
        self.prompt_tokens_details?.cached_tokens
    }
}

/// An error of our own.
#[derive(Clone, Copy)]
pub struct Refusal<'a> {
    pub status: u16,
    pub code: &'a str,
    pub message: &'a str,
}

/// What one event does to a stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// An engine may send it before it has computed anything.
    Preamble,
    Output,
    /// The output is over, and only such things as the usage follow.
    Finish,
    /// The answer is whole.
    Last,
    /// The same, and nothing follows.
    Done,
    Error(Failure),
}

pub(crate) struct Reading {
    pub(crate) step: Step,
    pub(crate) usage: Option<Usage>,
    pub(crate) stored_id: Option<String>,
}

/// Reads an answer that is passed on as it is.
#[derive(Default)]
pub struct Watcher {
    route: Route,
    pub usage: Option<Usage>,
    /// The id under which the worker may have stored the answer.
    pub stored_id: Option<String>,
}

impl Watcher {
    pub fn new(route: Route) -> Self {
        Self { route, ..Self::default() }
    }

    /// Takes a whole answer, or an event's data. What has an unknown shape is left for the client to judge.
    pub fn read(&mut self, json: &[u8]) -> Step {
        let Some(Reading { step, usage, stored_id }) = self.route.schema().read(json) else {
            return Step::Output;
        };
        self.usage = usage.or(self.usage);
        self.stored_id = self.stored_id.take().or(stored_id);
        step
    }

    pub fn read_event(&mut self, event: &[u8]) -> Step {
        match sse::data(event).as_deref() {
            Some(DONE) => Step::Done,
            Some(json) => self.read(json),
            None => Step::Preamble,
        }
    }
}
