//! How each engine has one worker prefill for another. These only shape requests; the exchange sends them.

mod nixl;
mod sglang;
pub(super) mod trtllm;

use bytes::Bytes;
use kvatlas_openai::{Failure, Fault, Members, Operation};
use serde_json::Value;

use super::ProxySettings;
use super::sending::Outgoing;
use crate::probe::Identity;
use crate::spec::Engine;

/// What a flow may know.
pub(super) struct Pair<'a> {
    pub(super) operation: Operation,
    pub(super) request: &'a Members<'a>,
    pub(super) settings: &'a ProxySettings,
    pub(super) prefill: &'a Identity,
    pub(super) prefill_url: &'a str,
    /// Only of a worker that has several.
    pub(super) prefill_rank: Option<u32>,
    /// Where the prefill worker can fetch the turn before.
    pub(super) earlier_turn: Option<Value>,
}

pub(super) struct Opening {
    pub(super) prefill: Outgoing,
    /// If the prefill waits for this one, so that both must go at once.
    pub(super) decode: Option<Outgoing>,
}

pub(super) enum HandOver {
    Decode(Outgoing),
    /// The prefill gave the whole answer. It is in the form that the client asked for.
    Complete {
        body: Bytes,
        is_stream: bool,
    },
}

pub(super) trait Transfer: Sync {
    fn open(&self, pair: &Pair) -> Result<Opening, Failure>;

    /// Called with the prefill's answer, if the opening had no decode leg.
    fn hand_over(&self, pair: &Pair, answer: Value) -> Result<HandOver, Failure>;
}

pub(super) fn transfer_of(engine: Option<Engine>) -> Result<&'static dyn Transfer, Failure> {
    match engine {
        Some(Engine::Vllm) => Ok(&nixl::Nixl),
        Some(Engine::Sglang) => Ok(&sglang::Bootstrap),
        Some(Engine::Trtllm) => Ok(&trtllm::Disaggregated),
        None => Err(Fault::Failed.with("it does not tell which engine it is; register it with `engine`")),
    }
}

impl Pair<'_> {
    fn with(&self, dropped: &[&str], set: &[(&str, Value)]) -> Outgoing {
        Outgoing::new(self.operation, self.request.rewrite(|name| dropped.contains(&name), set))
    }
}
