//! From a client's bytes to a request that can be dispatched, for the proxy and the picker alike.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use hyper::header::{self, HeaderMap};
use kvatlas_dispatcher::registry::Registry;
use kvatlas_dispatcher::text::Tokenized;
use kvatlas_dispatcher::trace::Parent;
use kvatlas_engines::scope::{ScopeFields, salt_for_extra_key};
use kvatlas_engines::{Quirks, priority, steering};
use kvatlas_prompt::{BYTES_PER_TOKEN, blind_estimate};
use kvatlas_route::FlowKey;
use kvatlas_wire::{Batch, Members, Route, is_list_of_prompts, stored_response_in_path};

use crate::body::{check_tokens, unreadable};
use crate::error::{ApiError, Code};
use crate::flows::FlowSettings;
use crate::memory::Budget;
use crate::request::ParsedRequest;
use crate::stored::StoredResponses;
use crate::traffic::Traffic;

/// Engines take their API key in one of these.
pub(crate) const KEY_HEADERS: [&str; 2] = ["authorization", "x-api-key"];
pub(crate) const REQUEST_ID: &str = "x-request-id";
/// The last ids of the text that a batch's prompts begin with may merge with what follows in each.
const UNSURE_IDS: usize = 8;
const MAX_FORM_FIELDS: usize = 256;
const MAX_NAME_BYTES: usize = 1024;

pub(crate) struct Intake {
    pub(crate) registry: Arc<Registry>,
    pub(crate) memory: Budget,
    pub(crate) stored: StoredResponses,
    pub(crate) flows: FlowSettings,
    pub(crate) traffic: Arc<Traffic>,
}

/// What comes before a request's body.
#[derive(Clone, Copy)]
pub(crate) struct Head<'a> {
    pub(crate) route: Route,
    pub(crate) path: &'a str,
    /// As a worker would get them.
    pub(crate) headers: &'a HeaderMap,
    pub(crate) flow: &'a FlowKey,
    pub(crate) span: &'a Parent,
}

pub(crate) fn new_request_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

pub(crate) fn credentials(headers: &HeaderMap) -> HeaderMap {
    let keys = headers.iter().filter(|(name, _)| KEY_HEADERS.contains(&name.as_str()));
    keys.map(|(name, value)| (name.clone(), value.clone())).collect()
}

impl Intake {
    /// While there is a queue, a client must not get around it in the engine's own.
    fn guards_priority(&self) -> bool {
        self.registry.queueing.timeout.is_some()
    }

    pub(crate) fn is_forged_priority(&self, header: &str) -> bool {
        priority::HEADERS.contains(&header) && self.guards_priority()
    }

    /// Drops what would steer a worker. Whatever cannot be read is left for the engine to judge, unless it may steer one.
    pub(crate) async fn read(&self, head: Head<'_>, body: Bytes) -> Result<ParsedRequest, ApiError> {
        let mut ids = Vec::new();
        let members = match head.route.ids_field() {
            Some(field) => Members::parse_with_ids(body.clone(), field, &mut ids),
            None => Members::parse(body.clone()),
        };
        check_tokens("prompt", ids.len())?;
        let mut parsed = match members {
            Ok(members) => ParsedRequest {
                route: head.route,
                name: members.get("model").unwrap_or_default(),
                members: steering::screen(&members, head.route).unwrap_or(members),
                has_ids: !ids.is_empty(),
                prompt: Tokenized { ids, ..Tokenized::default() },
                ..ParsedRequest::default()
            },
            Err(error) => Box::pin(opaque(head, body, unreadable(error), self.guards_priority())).await?,
        };
        if parsed.name.len() > MAX_NAME_BYTES {
            return Err(Code::UnknownModel.with(format!("`model` is longer than {MAX_NAME_BYTES} bytes")));
        }
        let mut share = self.memory.take(parsed.own_bytes()).await?;
        self.resolve(&mut parsed, head).await;
        share.resize(parsed.own_bytes()).await?;
        parsed.share = Some(share);
        parsed.flow = head.flow.clone();
        parsed.generates = head.route.generates() && parsed.members.body_bytes() > 0;
        if parsed.generates && !parsed.route.has_prompt() {
            parsed.prompt.unscored_tokens = blind_estimate(parsed.members.body_bytes());
        }
        Ok(parsed)
    }

    async fn resolve(&self, parsed: &mut ParsedRequest, head: Head<'_>) {
        let registry = &self.registry;
        let named = match parsed.name.is_empty() {
            true => registry.only_model().map(Into::into),
            false => registry.look_for(&parsed.name, || credentials(head.headers)).await,
        };
        let named = named.unwrap_or_else(|| parsed.name.clone().into());
        let engines = || registry.engines_of(&named.base);
        // Other engines ignore the key.
        let may_read_key =
            || named.base.is_empty() || engines().iter().any(|&it| Quirks::of(it).reads_extra_key);
        if let Some(salt) = salt_for_extra_key(&parsed.members).filter(|_| may_read_key()) {
            parsed.members = parsed.members.rewrite(|_| false, &[("cache_salt", salt)]);
        }
        if let Some(members) = priority::screen(&parsed.members, engines).filter(|_| self.guards_priority()) {
            parsed.members = members;
        }
        let named_adapter = named.is_adapter.then_some(&*parsed.name);
        parsed.scope = ScopeFields {
            members: &parsed.members,
            route: parsed.route,
            named_adapter,
            adapter_after_colon: named.after_colon.as_deref(),
        }
        .scope(engines);
        parsed.model = named.base;
    }

    /// Finds the prompt's ids, and the worker that has a stored response which the request names.
    pub(crate) async fn complete(&self, parsed: &mut ParsedRequest, head: Head<'_>) -> Result<(), ApiError> {
        let in_path = || stored_response_in_path(head.path).filter(|_| !head.route.has_prompt());
        if let Some(id) = head.route.stored_response(&parsed.members).or_else(|| in_path().map(str::to_owned))
        {
            let finding = self.stored.find(&self.registry, &id, &parsed.model, credentials(head.headers));
            if let Some((worker, model)) = Box::pin(finding).await? {
                parsed.holder = Some(worker);
                parsed.model = model;
            }
        }
        parsed.span = head.span.clone();
        if parsed.route.has_prompt() && !parsed.has_ids {
            parsed.prompt = Box::pin(head.span.tokenizing(self.tokenize(parsed))).await?;
        }
        let bytes = parsed.own_bytes();
        parsed.share.get_or_insert_with(|| self.memory.empty_share()).resize(bytes).await
    }

    /// A batch is routed by the start that its prompts have in common.
    async fn tokenize(&self, parsed: &mut ParsedRequest) -> Result<Tokenized, ApiError> {
        let registry = &self.registry;
        let ParsedRequest { route, ref members, .. } = *parsed;
        let list =
            |field: Option<&'static str>| field.filter(|&it| members.raw(it).is_some_and(is_list_of_prompts));
        if let Some(Batch { common: ids, prompts, rest }) =
            list(route.ids_field()).and_then(|it| members.get::<Batch<Vec<u32>>>(it))
        {
            check_tokens("prompt", ids.len())?;
            parsed.has_ids = true;
            return Ok(Tokenized { ids, unscored_tokens: rest + prompts - 1, ..Tokenized::default() });
        }
        let base =
            registry.fleet.base_model(&parsed.model).map_err(|it| ApiError::of_unserved(it, registry))?;
        let texts =
            list(route.text_field()).and_then(|field| Some((field, members.get::<Batch<String>>(field)?)));
        Ok(match texts.filter(|(_, batch)| batch.prompts > 1) {
            None => registry.tokenize(&base, route, members.clone(), None).await,
            Some((field, Batch { common, prompts, rest })) => {
                let start = members.rewrite(|_| false, &[(field, common.into())]);
                let mut prompt = registry.tokenize(&base, route, start, None).await;
                prompt.ids.truncate(prompt.ids.len().saturating_sub(UNSURE_IDS));
                prompt.unscored_tokens += rest / BYTES_PER_TOKEN + prompts * UNSURE_IDS;
                // Its marks would be spread over all the prompts' tokens.
                prompt.content = None;
                prompt
            }
        })
    }
}

/// A form, no body at all, or JSON that Python may read although we cannot.
async fn opaque(
    head: Head<'_>,
    body: Bytes,
    why: ApiError,
    guards_priority: bool,
) -> Result<ParsedRequest, ApiError> {
    let is_compressed = head.headers.get(header::CONTENT_ENCODING).is_some_and(|it| it != "identity");
    if is_compressed && !body.is_empty() {
        return Err(
            Code::InvalidRequest.with("a compressed body cannot be read; send it without Content-Encoding")
        );
    }
    if steering::may_steer(&body, head.route) || (guards_priority && priority::may_be_in(&body)) {
        let message =
            format!("the body names a field that only a router may set, and cannot be read: {}", why.message);
        return Err(Code::InvalidRequest.with(message));
    }
    let kind = head.headers.get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok());
    let (name, unreadable) = match kind.and_then(|kind| multer::parse_boundary(kind).ok()) {
        Some(boundary) => (model_in_form(body.clone(), boundary).await.unwrap_or_default(), None),
        None => (String::new(), Some(why.message)),
    };
    Ok(ParsedRequest { members: Members::opaque(body), name, unreadable, ..ParsedRequest::default() })
}

async fn model_in_form(body: Bytes, boundary: String) -> Option<String> {
    let mut form = multer::Multipart::new(futures_util::stream::iter([Ok::<_, Infallible>(body)]), boundary);
    for _ in 0..MAX_FORM_FIELDS {
        let field = form.next_field().await.ok()??;
        if field.name() == Some("model") {
            return field.text().await.ok();
        }
    }
    None
}
