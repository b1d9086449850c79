//! Asking an engine for a prompt's ids.

use std::collections::BTreeMap;
use std::time::Duration;

use kvatlas_fleet::MediaItem;
use kvatlas_wire::{MAX_TOKENS, Members, Route};
use reqwest::header::CONTENT_TYPE;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{EngineApi, RequestError};

/// It tells these requests from clients' in an engine's log.
pub const REQUEST_ID_PREFIX: &str = "kvatlas-tokenize-";
const LEAST_THINKING_BUDGET: u32 = 1024;
const MAX_MEDIA_ITEMS: usize = 4096;
/// Those that shape a prompt. Any other could only make the engine refuse the request.
const PROMPT_FIELDS: [&str; 21] = [
    "add_generation_prompt",
    "add_special_tokens",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
    "documents",
    "input",
    "instructions",
    "media_io_kwargs",
    "messages",
    "mm_processor_kwargs",
    "output_config",
    "previous_input_messages",
    "prompt",
    "reasoning",
    "reasoning_effort",
    "response_format",
    "system",
    "thinking",
    "tool_choice",
    "tools",
];

pub struct EngineIds {
    pub ids: Vec<u32>,
    /// In the order of their offsets.
    pub media: Vec<MediaItem>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// It lacks the route, or guards it with a key.
    NoRoute,
    /// The answer has another form, or is too long.
    Unreadable,
    /// It does not take this request.
    Refused,
    NoAnswer,
}

#[derive(Deserialize)]
struct Tokens {
    tokens: Vec<u32>,
}

#[derive(Deserialize)]
struct Rendered {
    token_ids: Vec<u32>,
    features: Option<Features>,
}

/// Both are by the kind of media.
#[derive(Default, Deserialize)]
struct Features {
    mm_hashes: BTreeMap<String, Vec<String>>,
    mm_placeholders: BTreeMap<String, Vec<Placeholder>>,
}

#[derive(Deserialize)]
struct Placeholder {
    offset: u32,
    length: u32,
}

/// `None` for a route that has no such twin, or needs none.
pub fn render_path(route: Route) -> Option<&'static str> {
    match route {
        Route::Chat => Some("/v1/chat/completions/render"),
        Route::Responses => Some("/v1/responses/render"),
        Route::Messages => Some("/v1/messages/render"),
        _ => None,
    }
}

impl EngineApi<'_> {
    /// `body` has a `prompt` or `messages`.
    pub async fn tokenize(self, path: &str, body: &Members, timeout: Duration) -> Result<EngineIds, Failure> {
        let Tokens { tokens } = self.post(path, body, timeout).await?;
        checked(EngineIds { ids: tokens, media: Vec::new() })
    }

    /// `request` is a client's, for the route whose twin is at `path`.
    pub async fn render(
        self,
        path: &str,
        (model, request): (&str, &Members),
        timeout: Duration,
    ) -> Result<EngineIds, Failure> {
        let mut own = vec![("model", model.into()), ("mm_payload", "none".into())];
        let mut thinking = request.small("thinking");
        // The output must be longer than the budget, and must fit the context.
        match thinking.get_mut("budget_tokens") {
            Some(budget) => {
                *budget = LEAST_THINKING_BUDGET.into();
                own.extend([("thinking", thinking), ("max_tokens", (LEAST_THINKING_BUDGET + 1).into())]);
            }
            None => own.push(("max_tokens", 1.into())),
        }
        let body = request.rewrite(|name| !PROMPT_FIELDS.contains(&name), &own);
        let Rendered { token_ids, features } = self.post(path, &body, timeout).await?;
        let Features { mut mm_hashes, mm_placeholders } = features.unwrap_or_default();
        let mut media = Vec::new();
        for (kind, places) in mm_placeholders {
            let hashes =
                mm_hashes.remove(&kind).filter(|it| it.len() == places.len()).ok_or(Failure::Refused)?;
            let item = |(id, Placeholder { offset, length })| MediaItem { id, offset, length };
            media.extend(hashes.into_iter().zip(places).map(item));
        }
        media.sort_by_key(|item| item.offset);
        checked(EngineIds { ids: token_ids, media })
    }

    async fn post<T: DeserializeOwned>(
        self,
        path: &str,
        body: &Members,
        timeout: Duration,
    ) -> Result<T, Failure> {
        let request = self
            .client
            .post(self.url.join(path))
            .header(CONTENT_TYPE, "application/json")
            .header("x-request-id", format!("{REQUEST_ID_PREFIX}{:016x}", fastrand::u64(..)))
            .timeout(timeout)
            .body(body.to_bytes());
        // The error is dropped, since it may quote the prompt.
        let failure = |error: RequestError| match error.status.map(|it| it.as_u16()) {
            Some(200) => Failure::Unreadable,
            Some(401 | 403 | 405 | 501) => Failure::NoRoute,
            None | Some(429 | 502..=504) => Failure::NoAnswer,
            Some(_) => Failure::Refused,
        };
        self.read_json(path, request).await.map_err(failure)?.ok_or(Failure::NoRoute)
    }
}

fn checked(answer: EngineIds) -> Result<EngineIds, Failure> {
    let EngineIds { ids, media } = &answer;
    let fits =
        |it: &MediaItem| it.length > 0 && u64::from(it.offset) + u64::from(it.length) <= ids.len() as u64;
    let is_sound =
        (1..=MAX_TOKENS).contains(&ids.len()) && media.len() <= MAX_MEDIA_ITEMS && media.iter().all(fits);
    is_sound.then_some(answer).ok_or(Failure::Refused)
}
