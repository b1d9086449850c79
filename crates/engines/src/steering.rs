//! What engines and their sidecars take as the router's word, and so must not come from a client.
//! The proxy and the picker both go by these lists.

use std::borrow::Cow;

use bytestring::ByteString;
use kvatlas_wire::{Members, Route};
use memchr::memmem;
use serde_json::value::RawValue;

pub const RANK_HEADER: &str = "x-data-parallel-rank";
/// llm-d's sidecar in a decode pod has this address prefill first.
pub const PREFILLER_HEADER: &str = "x-prefiller-host-port";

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
    "master_address",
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
const CONTAINERS: [&str; 6] =
    ["vllm_xargs", "extra_args", "sampling_params", "custom_params", "parameters", "nvext"];
/// A container that names such a field is dropped whole if it lies deeper, or is a longer list.
const MAX_DEPTH: usize = 4;
const MAX_LIST_BYTES: usize = 1 << 17;

fn is_listed(name: &str, list: &[&str]) -> bool {
    list.iter().any(|pattern| match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (Some(end), _) => name.ends_with(end),
        (_, Some(start)) => name.starts_with(start),
        _ => name == *pattern,
    })
}

/// Two of vLLM's connectors read the address of their peer out of a request's id.
fn names_a_peer(id: &[u8]) -> bool {
    [&b"___prefill_addr_"[..], b"___decode_addr_"].iter().any(|mark| memmem::find(id, mark).is_some())
}

/// `name` is in lower case.
pub fn is_steering_header(name: &str, value: &[u8]) -> bool {
    is_listed(name, HEADERS) || (name == "x-request-id" && names_a_peer(value))
}

fn is_steering_field(name: &str, route: Route) -> bool {
    is_listed(name, FIELDS)
        || (route.has_prompt() && route.ids_field() != Some(name) && is_listed(name, PROMPT_FIELDS))
}

/// Whether an engine would run on ids in the request, and not on its text.
pub fn replaces_prompt(members: &Members) -> bool {
    let transfer = members.raw("kv_transfer_params").unwrap_or_default();
    PROMPT_FIELDS.iter().any(|field| members.has(field) || transfer.contains(field))
}

/// The object without what would steer a worker, or `None` if it has nothing of the kind. The rest keeps its bytes.
pub fn screen(members: &Members, route: Route) -> Option<Members> {
    screen_object(members, route, 0)
}

fn screen_object(members: &Members, route: Route, depth: usize) -> Option<Members> {
    let names_peer = |json| serde_json::from_str::<String>(json).is_ok_and(|id| names_a_peer(id.as_bytes()));
    let mut kept = Vec::new();
    let mut is_changed = false;
    for (name, json) in members.entries() {
        if is_steering_field(name, route) || (name == "request_id" && names_peer(json)) {
            is_changed = true;
            continue;
        }
        let screened = CONTAINERS.contains(&name).then(|| screen_container(json, route, depth + 1)).flatten();
        is_changed |= screened.is_some();
        kept.push((name, screened.map_or(json.clone(), ByteString::from)));
    }
    is_changed.then(|| kept.into_iter().collect())
}

/// Only its own keys count, since deeper ones are the client's data, such as a schema's.
fn screen_container(json: &ByteString, route: Route, depth: usize) -> Option<String> {
    if !may_steer(json.as_ref(), route) {
        return None;
    }
    if depth <= MAX_DEPTH {
        if let Ok(members) = Members::parse(json.as_bytes().clone()) {
            return screen_object(&members, route, depth).map(|screened| screened.to_string());
        }
        // SGLang takes a list for a batch.
        if json.len() <= MAX_LIST_BYTES
            && let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(json)
        {
            let screen = |item: &&RawValue| {
                screen_container(&json.slice_ref(item.get()), route, depth + 1)
                    .unwrap_or_else(|| item.get().into())
            };
            return Some(format!("[{}]", items.iter().map(screen).collect::<Vec<_>>().join(",")));
        }
    }
    (!json.starts_with('"')).then(|| "null".into())
}

/// For bytes that an engine may read although we cannot, such as JSON in UTF-16 or with `NaN`, or a form.
/// It looks for the fields' names as keys, however their letters are written.
pub fn may_steer(bytes: &[u8], route: Route) -> bool {
    let narrow = without_zeros(bytes);
    let steers = |name: &[u8]| str::from_utf8(name).is_ok_and(|name| is_steering_field(name, route));
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let mut parts = memmem::find_iter(&narrow, b"name=")
        .filter(|&at| !narrow[..at].ends_with(b"file"))
        .filter_map(|at| {
            let rest = &narrow[at + b"name=".len()..];
            rest.strip_prefix(b"\"").unwrap_or(rest).split(|byte| !is_in_name(byte)).next()
        });
    names_a_peer(&narrow) || parts.any(steers) || keys(&narrow).any(|(key, _)| steers(&key))
}

/// ASCII in UTF-16 or UTF-32 reads the same afterwards.
pub(crate) fn without_zeros(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().copied().filter(|&byte| byte != 0).collect()
}

/// Whatever looks like a key of JSON at any depth, with the start of its value.
pub(crate) fn keys(json: &[u8]) -> impl Iterator<Item = (Cow<'_, [u8]>, &[u8])> {
    let pieces = || json.split(|&byte| byte == b'"');
    let unescaped =
        |key: &[u8]| serde_json::from_slice::<String>(&[b"\"", key, b"\""].concat()).unwrap_or_default();
    pieces().zip(pieces().skip(1)).filter_map(move |(key, after)| {
        let value = after.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start();
        Some((if key.contains(&b'\\') { unescaped(key).into_bytes().into() } else { key.into() }, value))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_levels_that_engines_read_are_screened() {
        let schema =
            r#"{"nvext":{"guided_json":{"properties":{"bootstrap_servers": 1.0}}},"user":"bootstrap_x"}"#;
        for (body, screened) in [
            (schema, None),
            (r#"{"parameters":{"bootstrap_host":"h","a": 1e2}}"#, Some(r#"{"parameters":{"a":1e2}}"#)),
            (
                r#"{"sampling_params":[{"custom_params":{"kv_hints":1}},2],"master_address":"h"}"#,
                Some(r#"{"sampling_params":[{"custom_params":{}},2]}"#),
            ),
        ] {
            assert_eq!(
                screen(&Members::parse(body).unwrap(), Route::Other).map(|it| it.to_string()).as_deref(),
                screened
            );
        }
    }

    #[test]
    fn unreadable_bytes_steer_only_by_their_keys() {
        for (bytes, steers) in [
            (r#"{"a":NaN,"kv_hint\u0073" :1}"#, true),
            (r#"{"a":NaN,"b":"kv_hints"}"#, false),
            (r#"form-data; name="kv_transfer_params""#, true),
            ("form-data; name=kv_transfer_params\r\n", true),
            (r#"form-data; name="file"; filename="bootstrap_talk.wav""#, false),
        ] {
            assert_eq!(may_steer(bytes.as_bytes(), Route::Other), steers, "{bytes}");
        }
    }
}
