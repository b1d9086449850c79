//! What each engine demands of a prefill and a decode leg, and tells about itself.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Llm;
use super::tokenizer::prompt_of;
use crate::PATIENCE;

pub(crate) const AUTH_KEY: &str = "k3y";
const STATE: &str = "c3RhdGU=";
const ENDPOINT: &str = "tcp://ctx:1";
/// Python's `hmac` of a request with the state, and of one with the endpoint.
const SIGNATURES: [&str; 2] = [
    "0ce82213efab883f367cb3c2c7f168695a7c99ee27e13af9252414e3b8c69dea",
    "5020b1ce5b509a38fd0ff29cf5ed48f5f3b6a4040e8ec63468a77085e1e9d60c",
];
const TRTLLM_FIELDS: &str = "model messages prompt prompt_token_ids stream stream_options max_tokens stop disaggregated_params \
    request_type disagg_request_id ctx_request_id first_gen_tokens encoded_opaque_state ctx_dp_rank ctx_info_endpoint schedule_style";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Make {
    #[default]
    Vllm,
    BidirectionalVllm,
    Sglang,
    CppTrtllm,
    /// It knows `transfer_only`.
    PatchedTrtllm,
    PythonTrtllm,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Kind {
    pub(crate) make: Make,
    /// Empty for both.
    pub(crate) role: &'static str,
    pub(crate) version: &'static str,
    pub(crate) adapter: Option<&'static str>,
}

/// Blocks that wait to be fetched, or a leg that waits for the other.
pub(crate) struct Offer {
    params: Value,
    tokens: Vec<u32>,
    version: &'static str,
}

/// A status, and the rule that was broken. 0 is for a request that was cancelled.
pub(super) type Refusal = (u16, &'static str);

fn demand(holds: bool, rule: &'static str) -> Result<(), Refusal> {
    holds.then_some(()).ok_or((400, rule))
}

impl Llm {
    pub(super) fn describe(&self, path: &str) -> Option<Value> {
        let Kind { make, role, version, adapter } = self.kind;
        let owner = match make {
            Make::Vllm | Make::BidirectionalVllm => "vllm",
            Make::Sglang => "sglang",
            _ => "tensorrt_llm",
        };
        Some(match (path, make) {
            ("/health", _) => json!({}),
            ("/version", _) => json!({"version": version}),
            ("/v1/models", _) => {
                let base = json!({"id": "m", "owned_by": owner, "max_model_len": 4096});
                let adapter = adapter.map(|name| json!({"id": name, "parent": "m"}));
                json!({"data": Vec::from_iter([base].into_iter().chain(adapter))})
            }
            ("/server_info", Make::Sglang) => json!({
                "version": version, "disaggregation_mode": role, "disaggregation_bootstrap_port": 9001, "page_size": 16,
                "tp_size": self.name.len(), "prefill_answers_alone": true,
            }),
            ("/server_info", Make::PythonTrtllm) => {
                json!({"disaggregated_params": {"ctx_dp_rank": 0, "ctx_info_endpoint": [ENDPOINT]}})
            }
            ("/v1/data_transceiver_state", Make::CppTrtllm | Make::PatchedTrtllm) => {
                json!({"data_transceiver_state": STATE})
            }
            ("/openapi.json", Make::PatchedTrtllm) => json!({"properties": {"transfer_only": {}}}),
            _ => return None,
        })
    }

    /// Does this server's part of a transfer, and gives the fields that its answer gains.
    pub(super) fn take_part(
        &self,
        socket: &TcpStream,
        head: &str,
        request: &mut Value,
    ) -> Result<Value, Refusal> {
        match self.kind.make {
            Make::Vllm | Make::BidirectionalVllm => self.nixl(request),
            _ if self.kind.role.is_empty() => Ok(json!({})),
            Make::Sglang => self.bootstrap(socket, request).map(|()| json!({})),
            _ => self.trtllm(socket, head, request),
        }
    }

    pub(super) fn offer(&self, key: String, params: Value, tokens: Vec<u32>) -> Value {
        self.script
            .offers
            .lock()
            .unwrap()
            .insert(key, Offer { params: params.clone(), tokens, version: self.kind.version });
        params
    }

    fn fetch(&self, key: &str, params: &Value) -> Result<Vec<u32>, Refusal> {
        let offer = self.script.offers.lock().unwrap().remove(key).ok_or((500, "a handle is used once"))?;
        demand(
            offer.params.as_object().unwrap().iter().all(|(name, value)| params[name] == *value),
            "the object is copied whole",
        )?;
        demand(offer.version == self.kind.version, "the versions must be the same")?;
        self.engine.lock().unwrap().serve(&offer.tokens);
        Ok(offer.tokens)
    }

    /// Neither goes on until the other has come.
    fn meet(&self, socket: &TcpStream, room: &Value) -> Result<(), Refusal> {
        let other = format!("{room} {}", if self.kind.role == "prefill" { "decode" } else { "prefill" });
        self.offer(format!("{room} {}", self.kind.role), json!({}), Vec::new());
        socket.set_read_timeout(Some(Duration::from_millis(2))).unwrap();
        let began = Instant::now();
        while !self.script.offers.lock().unwrap().contains_key(&other) {
            demand(began.elapsed() < PATIENCE / 2, "both legs are sent at once")?;
            if let Ok(0) = socket.peek(&mut [0]) {
                return Err((0, ""));
            }
        }
        socket.set_read_timeout(None).unwrap();
        self.fetch(&other, &json!({})).map(drop)
    }

    fn nixl(&self, request: &Value) -> Result<Value, Refusal> {
        let (params, prompt) = (&request["kv_transfer_params"], prompt_of(request));
        if let Some(id) = params["remote_request_id"].as_str() {
            demand(prompt.starts_with(&self.fetch(id, params)?), "the prompt extends the blocks")?;
            demand(
                params["do_remote_decode"] == true || params["transfer_id"] == id,
                "both legs have one id",
            )?;
        }
        if params["do_remote_decode"] != true {
            return Ok(json!({}));
        }
        demand(
            request["stream"] != true && request["max_tokens"] == 1 && request["stream_options"].is_null(),
            "prefill gives one token",
        )?;
        let id = params["transfer_id"].as_str().ok_or((400, "the prefill leg has an id"))?.to_owned();
        let params = json!({"do_remote_prefill": true, "do_remote_decode": false, "remote_request_id": id, "new_field": [[1]]});
        Ok(json!({"kv_transfer_params": self.offer(id, params, prompt)}))
    }

    fn bootstrap(&self, socket: &TcpStream, request: &Value) -> Result<(), Refusal> {
        demand(
            request["return_token_ids"] != true || request["messages"].is_null(),
            "a chat's stream has no ids",
        )?;
        if self.kind.role == "prefill" && request["bootstrap_host"].is_null() && request["max_tokens"] == 1 {
            return Ok(());
        }
        demand(
            request["bootstrap_host"] == "127.0.0.1" && request["bootstrap_port"] == 9001,
            "the prefill worker is named",
        )?;
        demand(request["bootstrap_room"].is_i64(), "there is a room below 2^63")?;
        self.meet(socket, &request["bootstrap_room"])
    }

    fn trtllm(&self, socket: &TcpStream, head: &str, request: &mut Value) -> Result<Value, Refusal> {
        let (params, prompt) = (request["disaggregated_params"].clone(), prompt_of(request));
        let names: Vec<_> =
            [&*request, &params].into_iter().filter_map(Value::as_object).flat_map(|it| it.keys()).collect();
        let is_patched = |name| name == "transfer_only" && self.kind.make == Make::PatchedTrtllm;
        demand(
            names.into_iter().all(|name| TRTLLM_FIELDS.split(' ').any(|it| it == name) || is_patched(name)),
            "no field is unknown",
        )?;
        let (Some(kind), id) = (params["request_type"].as_str(), &params["disagg_request_id"]) else {
            return Ok(json!({}));
        };
        demand(id.as_i64() >= Some(1 << 40), "the id is in its range")?;
        let is_python = self.kind.make == Make::PythonTrtllm;
        if kind == "context_only" {
            demand(
                request["stream"] != true && request["stream_options"].is_null(),
                "the context leg is not streamed",
            )?;
            if params["schedule_style"] == 1 {
                return self.meet(socket, id).map(|()| json!({}));
            }
            // A reply that begins with a stop ends at once.
            if request["stop"].is_null() {
                request["max_tokens"] = 1.into();
            }
            let (name, value) =
                if is_python { ("ctx_info_endpoint", ENDPOINT) } else { ("encoded_opaque_state", STATE) };
            let params =
                json!({"disagg_request_id": id, "ctx_request_id": 7, "first_gen_tokens": [111], name: value});
            return Ok(
                json!({"disaggregated_params": self.offer(id.to_string(), params, prompt.clone()), "prompt_token_ids": prompt}),
            );
        }
        demand(
            head.contains(&format!("x-trtllm-disagg-auth: sha256={}\n", SIGNATURES[usize::from(is_python)])),
            "it is signed",
        )?;
        if params["transfer_only"] == true {
            let computed = self.script.computed.lock().unwrap();
            demand(
                computed.iter().any(|it| it.starts_with(&prompt)) && prompt.len() % 16 == 0,
                "the source has every block",
            )?;
        } else if params["schedule_style"] == 1 {
            demand(
                params["ctx_request_id"] == *id && params["ctx_dp_rank"] == 0,
                "the context leg is named",
            )?;
            self.meet(socket, id)?;
        } else {
            demand(
                request["prompt_token_ids"].is_array() || request["prompt"].is_array(),
                "the ids are passed on",
            )?;
            self.fetch(&id.to_string(), &params)?;
        }
        Ok(json!({}))
    }
}
