//! What a caller asks to have scored.

use std::collections::HashSet;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::Query;
use axum::http::Uri;
use kvatlas_dispatcher::registry::Registry;
use kvatlas_fleet::{MediaItem, Scores};
use kvatlas_route::FlowKey;
use kvatlas_wire::{Members, Route, is_list_of_prompts, token_json};
use serde::Deserialize;
use serde::de::IgnoredAny;
use utoipa::{IntoParams, ToSchema};

use super::fields;
use crate::body::{WholeBody, bounded, check_tokens, parse_object, unreadable};
use crate::error::{ApiError, Code};
use crate::flows::MAX_TENANT_BYTES;

const MAX_WAIT_SECONDS: f64 = 86_400.0;
const MAX_MEDIA_HASH_BYTES: usize = 512;

/// Beside `prompt`, `messages` or `route`, the other fields of an OpenAI request are ignored.
#[derive(Debug, Default, PartialEq, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::api) struct ScoreRequest {
    /// A base model, or one of its adapters.
    pub(in crate::api) model: String,
    /// `/v1/messages` or `/v1/responses`, if the rest of the body is a request for that route.
    route: Option<String>,
    /// One of this, `prompt` and `messages` is needed.
    token_ids: Option<Vec<u32>>,
    #[schema(value_type = Option<String>)]
    prompt: Option<IgnoredAny>,
    #[schema(value_type = Option<Vec<Object>>)]
    messages: Option<IgnoredAny>,
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<IgnoredAny>,
    #[schema(value_type = Option<Value>)]
    tool_choice: Option<IgnoredAny>,
    #[schema(value_type = Option<Vec<Object>>)]
    documents: Option<IgnoredAny>,
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<IgnoredAny>,
    reasoning_effort: Option<String>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    add_special_tokens: Option<bool>,
    pub(super) lora_name: Option<String>,
    pub(super) cache_salt: Option<String>,
    /// SGLang's. Its events do not show it, so such a request has no hit that can be promised.
    extra_key: Option<String>,
    /// vLLM's. With any value, the request reads no cache.
    prompt_logprobs: Option<i64>,
    /// The prompt's images and other media.
    #[serde(default, deserialize_with = "bounded")]
    mm: Option<Vec<Media>>,
    /// Only these workers are candidates.
    #[serde(default, deserialize_with = "bounded")]
    workers: Option<Vec<String>>,
    /// Answer with at most this many scores or candidates.
    limit: Option<usize>,
    /// Have `/v1/route` show how each candidate stood.
    explain: Option<bool>,
    /// For how many seconds `/v1/route` may hold the request in the queue. By default it answers at once.
    wait: Option<f64>,
    /// Its class in the queue. The higher goes first.
    priority: Option<i32>,
    /// The tenants of one class have equal shares.
    tenant: Option<String>,
    /// With `false`, the lease's first token will not be reported.
    stream: Option<bool>,
    /// A field that only an engine reads keeps it from the cache.
    #[serde(skip)]
    is_uncached: bool,
}

#[derive(Debug, PartialEq, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Media {
    /// The engine's identifier for the item.
    hash: String,
    /// Where its placeholder tokens start.
    offset: u32,
    length: u32,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(in crate::api) struct RawOptions {
    /// Needed with a binary body, as the others are allowed only then.
    model: Option<String>,
    lora_name: Option<String>,
    cache_salt: Option<String>,
    /// Separated by commas.
    workers: Option<String>,
    limit: Option<usize>,
    explain: Option<bool>,
    wait: Option<f64>,
    priority: Option<i32>,
    tenant: Option<String>,
    stream: Option<bool>,
}

impl ScoreRequest {
    /// The ids go to `tokens`. A request with text also gives its members, for the tokenizer.
    pub(in crate::api) fn from_json(
        json: WholeBody,
        tokens: &mut Vec<u32>,
    ) -> Result<(Self, Members), ApiError> {
        let quick = token_json::extract(&json, "token_ids", tokens);
        check_tokens("token_ids", tokens.len())?;
        if let Some(request) = quick.and_then(|(rest, _)| parse_object(&rest).ok()) {
            return Ok((request, Members::default()));
        }
        // Serde has the last word on whatever the quick path does not take, and words the error.
        let json = Bytes::from_owner(json);
        let members = Members::parse(json.clone())
            .map_err(|error| parse_object::<Self>(&json).err().unwrap_or_else(|| unreadable(error)))?;
        let is_for_engine = ["route", "prompt", "messages"].iter().any(|name| members.has(name));
        let own = if is_for_engine { fields::own(&members)? } else { members.clone() };
        let mut changes =
            Vec::from_iter(fields::LONG.into_iter().filter(|it| own.has(it)).map(|it| (it, true.into())));
        if let Some(prompt) = own.raw("prompt").filter(|it| !it.starts_with('"') && !is_list_of_prompts(it)) {
            let fault = || {
                Code::InvalidRequest.with("`prompt` must be a string, or a list of ids without `token_ids`")
            };
            let ids = Some(prompt).filter(|_| !own.has("token_ids")).ok_or_else(fault)?;
            *tokens = serde_json::from_str(ids).map_err(|_| fault())?;
            check_tokens("prompt", tokens.len())?;
            changes.retain(|(name, _)| *name != "prompt");
            let rest = own.rewrite(|name| name == "prompt", &changes);
            return Ok((Self { token_ids: Some(Vec::new()), ..parse_object(&rest.to_bytes())? }, members));
        }
        let rest = own.rewrite(|_| false, &changes);
        let mut request: Self = parse_object(&rest.to_bytes())?;
        *tokens = request.token_ids.as_mut().map(std::mem::take).unwrap_or_default();
        check_tokens("token_ids", tokens.len())?;
        Ok((request, members))
    }

    pub(super) fn from_raw(uri: &Uri, body: &[u8], tokens: &mut Vec<u32>) -> Result<Self, ApiError> {
        let Query(options) = Query::try_from_uri(uri).map_err(|error| Code::InvalidRequest.with(error))?;
        let RawOptions {
            model,
            lora_name,
            cache_salt,
            workers,
            limit,
            explain,
            wait,
            priority,
            tenant,
            stream,
        } = options;
        let model =
            model.ok_or_else(|| Code::InvalidRequest.with("a binary body needs `model` in the query"))?;
        let (ids, []) = body.as_chunks() else {
            return Err(Code::InvalidRequest
                .with(format!("the body has {} bytes, but each token takes 4", body.len())));
        };
        tokens.clear();
        tokens.extend(ids.iter().map(|&id| u32::from_le_bytes(id)));
        let workers = workers.map(|names| names.split_terminator(',').map(str::to_owned).collect());
        Ok(Self {
            token_ids: Some(Vec::new()),
            model,
            lora_name,
            cache_salt,
            workers,
            limit,
            explain,
            wait,
            priority,
            tenant,
            stream,
            ..Self::default()
        })
    }

    pub(super) fn heed_engine_fields(
        &mut self,
        members: &Members,
        registry: &Registry,
    ) -> Result<(), ApiError> {
        // A body that is binary, or that the quick path has read, has no members.
        if members.entries().next().is_none() {
            if self.hides_its_scope() {
                registry.fleet.expect_extra_key(&self.model);
            }
            return Ok(());
        }
        let route = self.text_route()?.unwrap_or(Route::Completions);
        let scope = registry.scope_of(&self.model, route, members);
        self.is_uncached = scope.is_uncached;
        self.lora_name = self.lora_name.take().or(scope.adapter);
        Ok(())
    }

    /// Whether the request can hit the blocks that events show.
    pub(super) fn is_cached(&self) -> bool {
        self.extra_key.as_deref().is_none_or(str::is_empty)
            && self.prompt_logprobs.is_none()
            && !self.is_uncached
    }

    /// SGLang would announce its blocks as plain ones.
    fn hides_its_scope(&self) -> bool {
        let is_given = |field: &Option<String>| field.as_ref().is_some_and(|it| !it.is_empty());
        is_given(&self.extra_key) && !is_given(&self.cache_salt)
    }

    /// `None` for ids.
    pub(in crate::api) fn text_route(&self) -> Result<Option<Route>, ApiError> {
        if let Some(path) = &self.route {
            let route = Route::at(path).filter(|it| it.has_prompt() && self.token_ids.is_none());
            return route.map(Some).ok_or_else(|| {
                Code::InvalidRequest
                    .with("`route` must be /v1/messages or /v1/responses, and goes without `token_ids`")
            });
        }
        match (&self.token_ids, self.prompt, self.messages) {
            (Some(_), None, None) => Ok(None),
            (None, Some(_), None) => Ok(Some(Route::Completions)),
            (None, None, Some(_)) => Ok(Some(Route::Chat)),
            _ => Err(Code::InvalidRequest.with("give exactly one of `token_ids`, `prompt` and `messages`")),
        }
    }

    /// In the order of their offsets.
    pub(super) fn media(&self, prompt_tokens: usize) -> Result<Vec<MediaItem>, ApiError> {
        let given = self.mm.as_deref().unwrap_or_default();
        let mut items = Vec::with_capacity(given.len());
        for (at, &Media { ref hash, offset, length }) in given.iter().enumerate() {
            let fault = if hash.len() > MAX_MEDIA_HASH_BYTES {
                format!("has a hash of more than {MAX_MEDIA_HASH_BYTES} bytes")
            } else if length == 0 || u64::from(offset) + u64::from(length) > prompt_tokens as u64 {
                format!("must cover one or more of the prompt's {prompt_tokens} tokens")
            } else {
                items.push(MediaItem { id: hash.clone(), offset, length });
                continue;
            };
            return Err(Code::InvalidRequest.with(format!("`mm[{at}]` {fault}")));
        }
        items.sort_by_key(|item| item.offset);
        // Items may interleave, as a video and its sound do. Each costs a pass over its blocks.
        if items.iter().map(|item| u64::from(item.length)).sum::<u64>() > 4 * prompt_tokens as u64 {
            return Err(
                Code::InvalidRequest.with("the items of `mm` cover the prompt more than four times over")
            );
        }
        Ok(items)
    }

    pub(in crate::api) fn wanted_workers(&self) -> Option<HashSet<&str>> {
        Some(self.workers.as_ref()?.iter().map(String::as_str).collect())
    }

    /// Those of `workers` that do not serve the model.
    pub(in crate::api) fn unknown_workers(&self, scores: &Scores) -> Vec<&str> {
        let Some(mut unknown) = self.wanted_workers() else { return Vec::new() };
        for worker in scores.workers() {
            unknown.remove(worker);
        }
        self.workers.iter().flatten().map(String::as_str).filter(|name| unknown.remove(name)).collect()
    }

    pub(in crate::api) fn limit(&self) -> usize {
        self.limit.unwrap_or(usize::MAX)
    }

    pub(in crate::api) fn wait(&self) -> Result<Duration, ApiError> {
        let seconds = Some(self.wait.unwrap_or(0.0)).filter(|it| (0.0..=MAX_WAIT_SECONDS).contains(it));
        let fault =
            || Code::InvalidRequest.with(format!("`wait` must be from 0 to {MAX_WAIT_SECONDS} seconds"));
        seconds.map(|it| Duration::from_secs_f64(it.abs())).ok_or_else(fault)
    }

    pub(in crate::api) fn flow(&self) -> Result<FlowKey, ApiError> {
        if self.tenant.as_ref().is_some_and(|it| it.len() > MAX_TENANT_BYTES) {
            return Err(
                Code::InvalidRequest.with(format!("`tenant` is longer than {MAX_TENANT_BYTES} bytes"))
            );
        }
        Ok(FlowKey {
            priority: self.priority.unwrap_or(0),
            tenant: self.tenant.as_deref().map(Into::into).unwrap_or_default(),
        })
    }

    pub(in crate::api) fn hides_first_token(&self) -> bool {
        self.stream == Some(false)
    }

    pub(in crate::api) fn explains(&self) -> bool {
        self.explain == Some(true)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn bodies() -> impl Strategy<Value = Vec<u8>> {
        let id = prop_oneof![40 => "[1-9][0-9]{0,5}", 4 => "0|[1-3][0-9]{6,9}"];
        let comma = prop_oneof![Just(","), Just(", "), Just(",\n\t "), Just(" ,")];
        let field = r#"("lora_name":"(x|\\"token_ids\\":\[1\]|\\\\)",|"workers":\["token_ids"\],|"limit" : 3 ,){0,2}"#;
        let noise = prop::collection::vec(
            (any::<prop::sample::Index>(), r#"[-0-9eE.,\[\]" :x{}\x0c]|0|4294967296"#),
            0..3,
        );
        (field, prop::collection::vec(id, 0..120), comma, noise).prop_map(|(field, ids, comma, noise)| {
            let mut json = format!(r#"{{{field}"token_ids": [{}],"model":"m"}}"#, ids.join(comma));
            noise.iter().for_each(|(at, text)| json.insert_str(at.index(json.len()), text));
            json.into_bytes()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn the_quick_path_agrees_with_serde(json in bodies()) {
            let mut token_ids = vec![7];
            let quick = ScoreRequest::from_json(Bytes::from(json.clone()).into(), &mut token_ids).ok();
            let plain = parse_object::<ScoreRequest>(&json).ok();
            prop_assert_eq!(&quick.map(|(request, _)| ScoreRequest { token_ids: request.token_ids.as_ref().map(|_| token_ids), ..request }), &plain);
            if plain.is_some_and(|request| request.token_ids.is_some()) {
                prop_assert!(token_json::extract(&json, "token_ids", &mut Vec::new()).is_some());
            }
        }
    }
}
