//! What engines and their sidecars take as the router's word, and so must not come from a client.
//! The proxy and the picker both go by these lists.

use kvatlas_openai::{Members, Operation};
use serde_json::Value;

pub(crate) const RANK_HEADER: &str = "x-data-parallel-rank";
/// llm-d's sidecar in a decode pod has this address prefill first.
pub(crate) const PREFILLER_HEADER: &str = "x-prefiller-host-port";

/// A name may begin or end with `*`.
const HEADERS: &[&str] = &[
    // llm-d's sidecar
    "x-prefiller-*",
    "x-encoder-*",
    "x-kv-cache-source-*",
    "*-host-port",
    "*-hosts-ports",
    // vLLM and SGLang
    "x-data-parallel-*",
    // SGLang. With the last it would read another body than the one that was screened.
    "x-override-*",
    "x-sgl-supernode-*",
    "x-body-compressed",
    // TensorRT-LLM
    "x-trtllm-disagg-*",
    // Dynamo's front end
    "*-worker-instance-id",
    "*-prefill-instance-id",
    "*-dp-rank",
];

/// These make a worker dial an address, or choose its rank or its cache behind the router's back.
const FIELDS: &[&str] = &[
    // vLLM
    "kv_transfer_params",
    "ec_transfer_params",
    // SGLang
    "bootstrap_*",
    "data_parallel_rank",
    "routed_dp_rank",
    "disagg_prefill_dp_rank",
    "supernode_peer",
    "kv_hints",
    "encoder_urls",
    "encoder_handoff",
    "http_worker_ipc",
    "lora_id",
    // TensorRT-LLM
    "disaggregated_params",
    // Dynamo's front end
    "backend_instance_id",
    "prefill_worker_id",
    "decode_worker_id",
    "dp_rank",
    "prefill_dp_rank",
    "metadata_upload",
];

/// These replace the prompt that was scored. On other routes they may be the only prompt.
const PROMPT_FIELDS: &[&str] = &["prompt_token_ids", "prompt_token_ids_b64", "input_ids", "token_data"];

/// Engines look for the same fields inside these.
const CONTAINERS: [&str; 4] = ["vllm_xargs", "sampling_params", "custom_params", "nvext"];

fn is_listed(name: &str, list: &[&str]) -> bool {
    list.iter().any(|pattern| match pattern.split_once('*') {
        Some((start, end)) => name.starts_with(start) && name.ends_with(end),
        None => name == *pattern,
    })
}

/// Two of vLLM's connectors read the address of their peer out of a request's id.
fn names_a_peer(id: &[u8]) -> bool {
    [&b"___prefill_addr_"[..], b"___decode_addr_"].iter().any(|mark| memchr::memmem::find(id, mark).is_some())
}

/// `name` is in lower case.
pub(crate) fn is_steering_header(name: &str, value: &[u8]) -> bool {
    is_listed(name, HEADERS) || (name == "x-request-id" && names_a_peer(value))
}

fn is_steering_field(name: &str, operation: Option<Operation>) -> bool {
    is_listed(name, FIELDS) || (operation.is_some() && is_listed(name, PROMPT_FIELDS))
}

/// How a body must change so that it steers no worker.
#[derive(Default)]
pub(crate) struct Removals {
    pub(crate) dropped: Vec<String>,
    pub(crate) replaced: Vec<(&'static str, Value)>,
}

impl Removals {
    pub(crate) fn of(members: &Members, operation: Option<Operation>) -> Self {
        let mut this = Self::default();
        let has_peer_in_id =
            members.get::<String>("request_id").is_some_and(|id| names_a_peer(id.as_bytes()));
        let steers =
            |name: &&str| is_steering_field(name, operation) || (has_peer_in_id && *name == "request_id");
        this.dropped.extend(members.names().filter(steers).map(str::to_owned));
        for name in CONTAINERS {
            if members.raw(name).is_some_and(|json| may_steer(json.as_bytes(), operation)) {
                match members.small(name) {
                    mut value @ (Value::Object(_) | Value::Array(_)) => {
                        remove_within(&mut value, operation);
                        this.replaced.push((name, value));
                    }
                    _ => this.dropped.push(name.to_owned()),
                }
            }
        }
        this
    }
}

fn remove_within(value: &mut Value, operation: Option<Operation>) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, _| !is_steering_field(name, operation));
            fields.values_mut().for_each(|inner| remove_within(inner, operation));
        }
        Value::Array(items) => items.iter_mut().for_each(|inner| remove_within(inner, operation)),
        _ => {}
    }
}

/// For bytes that an engine may read although we cannot, such as JSON in UTF-16 or with `NaN`, or a form.
/// It looks for the fields' names in quotes, however their letters are written.
pub(crate) fn may_steer(bytes: &[u8], operation: Option<Operation>) -> bool {
    let narrow: Vec<u8> = bytes.iter().copied().filter(|&byte| byte != 0).collect();
    let steers = |quoted: &[u8]| {
        let unescaped = || serde_json::from_slice::<String>(&[b"\"", quoted, b"\""].concat()).ok();
        let text = if quoted.contains(&b'\\') { unescaped() } else { None };
        let text = text.as_ref().map_or(quoted, String::as_bytes);
        names_a_peer(text) || str::from_utf8(text).is_ok_and(|name| is_steering_field(name, operation))
    };
    narrow.split(|&byte| byte == b'"').any(steers)
}
