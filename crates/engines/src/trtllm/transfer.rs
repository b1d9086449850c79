//! TensorRT-LLM: the context leg first, or with its Python runtime both at once.

use hmac::{Hmac, KeyInit, Mac};
use kvatlas_wire::{Failure, Fault, Members, Route, write_event};
use reqwest::header::HeaderValue;
use serde_json::{Map, Value, json};
use sha2::Sha256;

use crate::Identity;
use crate::transfer::{HandOver, Opening, Outgoing, Pair, Transfer, TransferSettings};

const PARAMS: &str = "disaggregated_params";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Schedule {
    #[default]
    ContextFirst,
    GenerationFirst,
}

pub(super) struct Disaggregated;

/// The engine keeps lower ones for itself.
fn new_id() -> u64 {
    fastrand::u64(1 << 40..1 << 63)
}

/// Of the fields that make a worker dial another, as compact JSON with sorted keys.
fn signature(settings: TransferSettings, params: &Value) -> Option<(&'static str, HeaderValue)> {
    let mut signed = json!({"ctx_info_endpoint": params["ctx_info_endpoint"], "encoded_opaque_state": params["encoded_opaque_state"]});
    if let Some(salt) = params.get("multimodal_cache_salt").filter(|salt| !salt.is_null()) {
        signed["multimodal_cache_salt"] = salt.clone();
    }
    let mut mac = Hmac::<Sha256>::new_from_slice(settings.trtllm_auth_key?.as_bytes()).ok()?;
    mac.update(signed.to_string().as_bytes());
    let text = format!("sha256={}", hex::encode(mac.finalize().into_bytes()));
    Some(("x-trtllm-disagg-auth", text.try_into().ok()?))
}

fn generation_leg(pair: &Pair, mut params: Value, prompt: Option<(&str, Value)>) -> Outgoing {
    params["request_type"] = "generation_only".into();
    let signature = signature(pair.settings, &params);
    Outgoing {
        signature,
        ..pair.with(&[], &prompt.into_iter().chain([(PARAMS, params)]).collect::<Vec<_>>())
    }
}

/// Has a context worker pull a prompt's blocks from `source`, as a generation worker would. `body` has the
/// model, the prompt and any salt. `None` if either worker lacks what that takes.
pub fn fetch_request(
    source: &Identity,
    target: &Identity,
    settings: TransferSettings,
    body: &Members,
) -> Option<Outgoing> {
    let state = source.transceiver_state.as_ref().filter(|_| target.takes_transfer_only)?;
    let params = json!({
        "request_type": "generation_only", "encoded_opaque_state": state, "disagg_request_id": new_id(),
        "first_gen_tokens": [0], "transfer_only": true,
    });
    let signature = signature(settings, &params);
    let body =
        body.rewrite(|_| false, &[("max_tokens", 1.into()), ("stream", false.into()), (PARAMS, params)]);
    Some(Outgoing { route: Route::Completions, body, signature })
}

impl Transfer for Disaggregated {
    fn carries(&self, route: Route) -> bool {
        matches!(route, Route::Chat | Route::Completions)
    }

    fn open(&self, pair: &Pair) -> Result<Opening, Failure> {
        let id = new_id();
        let mut params = json!({"request_type": "context_only", "disagg_request_id": id});
        let decode = match (pair.settings.trtllm_schedule, &pair.prefill.context_info) {
            // The C++ runtime has only this order.
            (Schedule::ContextFirst, _) | (_, None) => None,
            (Schedule::GenerationFirst, Some((rank, endpoint))) => {
                params["schedule_style"] = 1.into();
                let mut params = params.clone();
                (params["ctx_request_id"], params["ctx_dp_rank"], params["ctx_info_endpoint"]) =
                    (id.into(), rank.clone(), endpoint.clone());
                Some(generation_leg(pair, params, None))
            }
        };
        Ok(Opening {
            prefill: pair.with(&["stream_options"], &[("stream", false.into()), (PARAMS, params)]),
            decode,
        })
    }

    fn hand_over(&self, pair: &Pair, answer: Value) -> Result<HandOver, Failure> {
        let malformed =
            || Fault::Malformed.with("its answer has no `disaggregated_params` with the request's ids");
        let Value::Object(mut answer) = answer else { return Err(malformed()) };
        let prompt = answer.shift_remove("prompt_token_ids").filter(Value::is_array);
        let choice =
            answer.get_mut("choices").and_then(|it| it.get_mut(0)?.as_object_mut()).ok_or_else(malformed)?;
        let params = choice.shift_remove(PARAMS).unwrap_or_default();
        let goes_on =
            matches!(choice.get("finish_reason").and_then(Value::as_str), Some("length" | "not_finished"));
        if !goes_on && params["remote_tail_start"].is_null() {
            let is_stream = pair.request.small("stream") == true;
            let body =
                if is_stream { as_stream(pair, answer) } else { Value::Object(answer).to_string().into() };
            return Ok(HandOver::Complete { body: body.into(), is_stream });
        }
        if params["ctx_request_id"].is_null() || params["disagg_request_id"].is_null() {
            return Err(malformed());
        }
        let field = if pair.route == Route::Chat { "prompt_token_ids" } else { "prompt" };
        Ok(HandOver::Decode(generation_leg(pair, params, prompt.map(|ids| (field, ids)))))
    }
}

fn as_stream(pair: &Pair, mut answer: Map<String, Value>) -> Vec<u8> {
    let usage = answer.shift_remove("usage");
    let mut out = Vec::new();
    let mut chunk = Value::Object(answer);
    if let Some(message) =
        chunk["choices"][0].as_object_mut().and_then(|choice| choice.shift_remove("message"))
    {
        (chunk["choices"][0]["delta"], chunk["object"]) = (message, "chat.completion.chunk".into());
    }
    write_event(&mut out, &chunk);
    if pair.request.small("stream_options")["include_usage"] == true {
        (chunk["choices"], chunk["usage"]) = (json!([]), usage.into());
        write_event(&mut out, chunk);
    }
    write_event(&mut out, "[DONE]");
    out
}
