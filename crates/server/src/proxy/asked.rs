//! A client's request, read once for all its attempts.

use axum::body::Body;
use bytes::Bytes;
use hyper::body::Incoming;
use hyper::{HeaderMap, Request};
use kvatlas_fleet::Prompt;
use kvatlas_openai::{Endpoint, Members};
use kvatlas_prompt::{Form, Tokenized};

use super::{Proxy, headers};
use crate::api::body::{MAX_JSON_BYTES, MAX_TOKENS, parse_object};
use crate::api::error::{ApiError, Code};
use crate::token_json;

/// These make a worker dial an address, or choose its rank or its prompt behind the router's back.
fn is_the_routers(field: &str) -> bool {
    field.starts_with("bootstrap_")
        || matches!(
            field,
            "kv_transfer_params"
                | "ec_transfer_params"
                | "disaggregated_params"
                | "prompt_token_ids"
                | "input_ids"
                | "data_parallel_rank"
                | "routed_dp_rank"
                | "disagg_prefill_dp_rank"
        )
}

pub(super) struct Asked {
    pub(super) endpoint: Endpoint,
    pub(super) headers: HeaderMap,
    /// The client's own bytes, unless a field had to go.
    pub(super) body: Bytes,
    pub(super) model: String,
    pub(super) adapter: Option<String>,
    pub(super) salt: Option<String>,
    pub(super) prompt: Tokenized,
    /// The client gave the ids itself.
    pub(super) has_ids: bool,
}

impl Asked {
    pub(super) async fn read(
        proxy: &Proxy,
        endpoint: Endpoint,
        request: Request<Incoming>,
    ) -> Result<Self, ApiError> {
        let (head, body) = request.into_parts();
        let mut body = proxy.bodies.read(Body::new(body), MAX_JSON_BYTES).await?;
        let mut ids = Vec::new();
        let without_ids = (endpoint == Endpoint::Completions)
            .then(|| token_json::extract(&body, br#""prompt""#, &mut ids, MAX_TOKENS))
            .flatten();
        let members: Members = parse_object(without_ids.as_ref().map_or(&body, |rest| rest))?;
        let model = match members.raw("model").map(|_| members.get("model")) {
            Some(model) => model.ok_or_else(|| Code::InvalidRequest.with("`model` must be a string"))?,
            None => {
                proxy.registry.only_model().ok_or_else(|| Code::InvalidRequest.with("`model` is missing"))?
            }
        };
        let salt = members.get("cache_salt").filter(|salt: &String| !salt.is_empty());
        let adapter = members.get("lora_path");
        if members.names().any(is_the_routers) {
            body.replace(parse_object::<Members>(&body)?.rewrite(is_the_routers, &[]));
        }
        let body = Bytes::from_owner(body);
        let prompt = if without_ids.is_some() {
            Tokenized { ids, ..Tokenized::default() }
        } else {
            let base = proxy
                .registry
                .fleet
                .base_model(&model)
                .map_err(|error| ApiError::of_model(error, &proxy.registry))?;
            let form = if endpoint == Endpoint::Chat { Form::Chat } else { Form::Text };
            Box::pin(proxy.text.tokenize(&base, form, body.clone(), proxy.text.settings.timeout)).await
        };
        Ok(Self {
            endpoint,
            headers: headers::for_worker(head.headers),
            body,
            model,
            adapter,
            salt,
            prompt,
            has_ids: without_ids.is_some(),
        })
    }

    pub(super) fn with_tokens<'a>(&'a self, tokens: &'a [u32]) -> Prompt<'a> {
        Prompt { tokens, adapter: self.adapter.as_deref(), salt: self.salt.as_deref(), media: &[] }
    }

    pub(super) fn members(&self) -> Result<Members<'_>, ApiError> {
        parse_object(&self.body)
    }
}
