//! One stream for the client, made of the streams of several workers.
//!
//! Ids are *committed* only with a chunk that carries text. Later ones may end inside a character,
//! and the client has seen nothing of them. Stop strings are cut off here, because an engine
//! that cuts them off sends ids whose text it holds back.

mod chunks;

use serde_json::{Map, Value};

use crate::resumable::SamplingParams;
use crate::stop::StopFilter;
use crate::{Flow, Members, Route, Usage, write_event};

/// Enough for a decoder to know the spacing and the character that the next id belongs to.
const CONTEXT_IDS: usize = 8;
/// Those of a chat that the completions route refuses or reads otherwise.
const CHAT_FIELDS: [&str; 6] =
    ["messages", "tools", "tool_choice", "logprobs", "top_logprobs", "chat_template_kwargs"];

/// Gives the text of ids, without special tokens if so told.
pub type Decode<'a> = &'a dyn Fn(&[u32], bool) -> Option<String>;

enum BreakEvent {
    Abort,
    Error(Vec<u8>),
}

pub struct Continuation {
    /// Of the first worker, as it told it.
    pub usage: Option<Usage>,
    /// The stream was ended here, while the worker was still generating.
    pub is_cut_short: bool,
    has_usage: bool,
    /// The worker is not the one with which the client's stream began.
    is_successor: bool,
    /// The event with which the worker broke off, if it sent one.
    break_event: Option<BreakEvent>,
    route: Route,
    params: SamplingParams,
    /// A chunk with one id and some text ends at a whole character, as in vLLM.
    trusts_single_ids: bool,
    /// The prompt, the committed ids, and then the others.
    ids: Vec<u32>,
    prompt_tokens: usize,
    committed: usize,
    /// How many were committed when this worker took over.
    inherited: usize,
    /// The last committed text and the ids that it came with, if they may go beyond it.
    doubt: Option<(String, usize)>,
    obstacle: Option<&'static str>,
    /// By [`chunks::TEXT_FIELDS`].
    filters: [StopFilter; 3],
    /// The first chunk's `id` and the like.
    identity: Option<Map<String, Value>>,
    awaits_first_chunk: bool,
    has_reasoned: bool,
    /// A worker ignored the ids on the chat route.
    avoids_chat_route: bool,
    has_finish: bool,
}

impl Continuation {
    /// The error names the field for which the request could not be continued.
    pub fn new(route: Route, request: &Members, trusts_single_ids: bool) -> Result<Self, &'static str> {
        Ok(Self {
            usage: None,
            route,
            params: SamplingParams::of(route, request)?,
            trusts_single_ids,
            ids: Vec::new(),
            prompt_tokens: 0,
            committed: 0,
            inherited: 0,
            doubt: None,
            obstacle: None,
            filters: Default::default(),
            identity: None,
            awaits_first_chunk: true,
            has_reasoned: false,
            avoids_chat_route: false,
            has_finish: false,
            has_usage: false,
            is_cut_short: false,
            is_successor: false,
            break_event: None,
        })
    }

    /// What the next worker will be given, if that is more than the client's prompt.
    pub fn longer_prompt(&self) -> Option<&[u32]> {
        (self.committed > 0).then_some(&self.ids)
    }

    /// Whether [`Continuation::after_break`] needs a tokenizer.
    pub fn needs_decoding(&self) -> bool {
        self.doubt.is_some() && self.obstacle.is_none() && !self.has_finish
    }

    /// Goes back to the committed ids, and ends the stream if nothing is left to generate. The error
    /// says why it cannot be continued.
    pub fn after_break(&mut self, decode: Option<Decode>, out: &mut Vec<u8>) -> Result<Flow, &'static str> {
        if self.has_finish {
            self.end_for_worker(out);
            return Ok(Flow::Done);
        }
        self.obstacle.map_or(Ok(()), Err)?;
        self.ids.truncate(self.prompt_tokens + self.committed);
        if let Some((text, came_with)) = self.doubt.take() {
            let decode = decode.ok_or("there is no tokenizer to find where its text ends")?;
            let tail = &self.ids[self.ids.len().saturating_sub(came_with + CONTEXT_IDS)..];
            let ends_there = |&surplus: &usize| {
                decode(&tail[..tail.len() - surplus], self.params.skips_special)
                    .is_some_and(|it| it.ends_with(&text))
            };
            // A client that has been given ids must not lose any.
            let surplus = (0..if self.params.ids { 1 } else { came_with }).find(ends_there);
            self.committed -= surplus.ok_or("its text does not end where a token does")?;
            self.ids.truncate(self.prompt_tokens + self.committed);
        }
        if self.params.max_tokens.is_some_and(|most| self.committed >= most) {
            self.write_finish("length", out);
            self.end_for_worker(out);
            return Ok(Flow::Done);
        }
        Ok(Flow::More)
    }

    /// For a stream that no other worker continues. Returns false unless the worker ended it in words of its own.
    pub fn end_as_worker_did(&mut self, out: &mut Vec<u8>) -> bool {
        match self.break_event.take() {
            Some(BreakEvent::Abort) => {
                self.write_finish("abort", out);
                self.end_for_worker(out);
            }
            Some(BreakEvent::Error(event)) => {
                self.write_held_text(out);
                out.extend(event);
                write_event(out, "[DONE]");
            }
            None => return false,
        }
        true
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        size_of_val(&self.ids[..])
    }

    /// Begins a worker's part, and gives its route and body. `context_tokens` is the most that it takes,
    /// and `keep_stop` its field for leaving a stop string in the text.
    pub fn begin(
        &mut self,
        request: &Members,
        context_tokens: Option<usize>,
        keep_stop: Option<&'static str>,
    ) -> Result<(Route, Members), &'static str> {
        (self.inherited, self.awaits_first_chunk) = (self.committed, true);
        self.is_successor = self.identity.is_some();
        self.break_event = None;
        let mut set = vec![("return_token_ids", true.into())];
        // An engine that stops by itself tells its usage, with the hit.
        let keep_stop = keep_stop.filter(|_| !self.params.stops.strings.is_empty());
        set.extend(keep_stop.map(|field| (field, true.into())));
        let is_withheld_stop = |name: &str| name == "stop" && keep_stop.is_none();
        if self.committed == 0 {
            return Ok((self.route, request.rewrite(is_withheld_stop, &set)));
        }
        let route = if self.avoids_chat_route { Route::Completions } else { self.route };
        let mut left = self.params.max_tokens.map(|most| most - self.committed);
        if self.avoids_chat_route {
            if self.has_reasoned {
                return Err("the worker cannot continue a chat, and its reasoning needs the chat route");
            }
            // A completion would otherwise end after 16 tokens.
            let room = context_tokens.map(|most| most.saturating_sub(self.ids.len()));
            left = Some(
                left.or(room)
                    .ok_or("the worker cannot continue a chat, and its context length is unknown")?,
            );
        }
        set.push(route.schema().continuing_from(&self.ids).ok_or("its route takes no ids")?);
        set.extend(left.map(|left| ("max_tokens", left.into())));
        set.push(("min_tokens", self.params.min_tokens.saturating_sub(self.committed).into()));
        let is_dropped = |name: &str| {
            is_withheld_stop(name)
                || name == "max_completion_tokens"
                || (self.avoids_chat_route && CHAT_FIELDS.contains(&name))
        };
        Ok((route, request.rewrite(is_dropped, &set)))
    }
}
