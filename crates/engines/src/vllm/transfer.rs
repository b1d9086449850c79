//! vLLM: prefill first, and then decode pulls the blocks with what prefill answered.

use kvatlas_wire::{Failure, Route};
use serde_json::{Value, json};

use crate::transfer::{HandOver, Opening, Pair, Transfer};

const PARAMS: &str = "kv_transfer_params";

pub(super) struct Nixl;

/// Adds what both legs need: the id by which pushed blocks find their request, and a resumed chat's prompt.
fn for_both_legs(pair: &Pair, mut params: Value) -> Value {
    params["transfer_id"] = format!("xfer-{:032x}", pair.id).into();
    if let Some(ids) = pair
        .request
        .get::<Value>(PARAMS)
        .and_then(|mut ours| ours.get_mut("prompt_token_ids").map(Value::take))
    {
        params["prompt_token_ids"] = ids;
    }
    params
}

impl Transfer for Nixl {
    fn open(&self, pair: &Pair) -> Result<Opening, Failure> {
        let params = pair
            .earlier_turn
            .clone()
            .unwrap_or(json!({"do_remote_decode": true, "do_remote_prefill": false}));
        let mut set = vec![("stream", false.into()), (PARAMS, for_both_legs(pair, params))];
        match pair.route {
            Route::Responses => set.extend([("max_output_tokens", 1.into()), ("store", false.into())]),
            _ => set.push(("max_tokens", 1.into())),
        }
        Ok(Opening {
            prefill: pair.with(&["stream_options", "max_completion_tokens", "min_tokens"], &set),
            decode: None,
        })
    }

    /// Without parameters, as from a worker that has no connector, decode computes the prompt itself.
    fn hand_over(&self, pair: &Pair, mut answer: Value) -> Result<HandOver, Failure> {
        let params = answer.get_mut(PARAMS).map(Value::take).filter(Value::is_object);
        Ok(HandOver::Decode(
            pair.with(&[], params.map(|params| (PARAMS, for_both_legs(pair, params))).as_slice()),
        ))
    }
}
