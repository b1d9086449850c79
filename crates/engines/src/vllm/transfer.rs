//! vLLM: prefill first, and then decode pulls the blocks with what prefill answered.

use kvatlas_wire::Failure;
use serde_json::{Value, json};

use crate::transfer::{HandOver, Opening, Pair, Transfer};

const PARAMS: &str = "kv_transfer_params";

pub(super) struct Nixl;

/// A chat that is being resumed has its prompt among these parameters, and both legs need it.
fn with_prompt(pair: &Pair, mut params: Value) -> Value {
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
        let set = [("stream", false.into()), ("max_tokens", 1.into()), (PARAMS, with_prompt(pair, params))];
        Ok(Opening {
            prefill: pair.with(&["stream_options", "max_completion_tokens", "min_tokens"], &set),
            decode: None,
        })
    }

    /// Without parameters, as from a worker that has no connector, decode computes the prompt itself.
    fn hand_over(&self, pair: &Pair, mut answer: Value) -> Result<HandOver, Failure> {
        let params = answer.get_mut(PARAMS).map(Value::take).filter(Value::is_object);
        Ok(HandOver::Decode(
            pair.with(&[], params.map(|params| (PARAMS, with_prompt(pair, params))).as_slice()),
        ))
    }
}
