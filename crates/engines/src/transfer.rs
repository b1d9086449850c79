//! How each engine has one worker prefill for another. These only shape requests; the proxy sends them.

use bytes::Bytes;
use kvatlas_wire::{Failure, Fault, Members, Route};
use reqwest::header::HeaderValue;
use serde_json::Value;

use crate::trtllm::Schedule;
use crate::{Engine, Identity};

#[derive(Clone, Copy)]
pub struct TransferSettings<'a> {
    pub trtllm_schedule: Schedule,
    pub trtllm_auth_key: Option<&'a str>,
}

pub struct Outgoing {
    pub route: Route,
    pub body: Members,
    /// A header's name and value.
    pub signature: Option<(&'static str, HeaderValue)>,
}

impl Outgoing {
    pub fn new(route: Route, body: Members) -> Self {
        Self { route, body, signature: None }
    }
}

/// What a flow may know.
pub struct Pair<'a> {
    /// A random number that no other hand-off has.
    pub id: u128,
    pub route: Route,
    pub request: &'a Members,
    pub settings: TransferSettings<'a>,
    pub prefill: &'a Identity,
    pub prefill_url: &'a str,
    /// Only of a worker that has several.
    pub prefill_rank: Option<u32>,
    /// Where the prefill worker can fetch the turn before.
    pub earlier_turn: Option<Value>,
}

pub struct Opening {
    pub prefill: Outgoing,
    /// If the prefill waits for this one, so that both must go at once.
    pub decode: Option<Outgoing>,
}

pub enum HandOver {
    Decode(Outgoing),
    /// The prefill gave the whole answer. It is in the form that the client asked for.
    Complete {
        body: Bytes,
        is_stream: bool,
    },
}

pub trait Transfer: Sync {
    /// On other routes the decode worker computes the prompt itself.
    fn carries(&self, route: Route) -> bool {
        route.has_prompt()
    }

    fn open(&self, pair: &Pair) -> Result<Opening, Failure>;

    /// Called with the prefill's answer, if the opening had no decode leg.
    fn hand_over(&self, pair: &Pair, answer: Value) -> Result<HandOver, Failure>;
}

pub fn transfer_of(engine: Option<Engine>) -> Result<&'static dyn Transfer, Failure> {
    let unknown = || Fault::Failed.with("it does not tell which engine it is; register it with `engine`");
    engine.map(|engine| engine.integration().transfer()).ok_or_else(unknown)
}

impl Pair<'_> {
    pub fn with(&self, dropped: &[&str], set: &[(&str, Value)]) -> Outgoing {
        Outgoing::new(self.route, self.request.rewrite(|name| dropped.contains(&name), set))
    }
}
