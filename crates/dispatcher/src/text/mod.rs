//! Prompts that come as text: whose ids to use, and how long to wait for them.

mod agreement;
mod asking;
mod records;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kvatlas_engines::Identity;
use kvatlas_engines::tokenization::EngineIds;
use kvatlas_fleet::MediaItem;
use kvatlas_prompt::{Content, Dialect, Encoding, Library, Model, Reason, Request, Shortfall};
use kvatlas_route::Fingerprint;
use kvatlas_wire::{MAX_TOKENS, Members, Route};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::sync::Semaphore;
use tokio::time::Instant;

pub(crate) use self::asking::Allowance;
use self::asking::Inquiry;
pub use self::records::LengthCheck;
use self::records::{Kind, Records};
use crate::Config;
use crate::counters::{Counters, Page};
use crate::registry::Registry;

const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
/// Each comparison keeps its request, outside of any client's share of memory.
const MAX_CHECKED_BYTES: usize = 16 << 20;

/// What has made a prompt's ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Source {
    /// The model's tokenizer, and for a chat its template.
    #[default]
    Tokenizer,
    Harmony,
    /// A worker's twin of the request's route.
    Render,
    /// A worker's route for texts and plain chats.
    TokenizeRoute,
}

#[derive(Debug, Default)]
pub struct Tokenized {
    /// All of the prompt, or the start that is certain.
    pub ids: Vec<u32>,
    pub media: Vec<MediaItem>,
    /// An estimate of the tokens after the ids.
    pub unscored_tokens: usize,
    pub shortfall: Option<Shortfall>,
    pub source: Source,
    /// This and the rest are for a prompt that came as text.
    pub content: Option<Fingerprint>,
    pub has_media: bool,
    /// Engines have of late counted other lengths for such prompts.
    pub is_doubted: bool,
    pub check: Option<LengthCheck>,
}

impl Tokenized {
    fn of_engine((EngineIds { ids, media }, source): (EngineIds, Source)) -> Self {
        Self { ids, media, source, ..Self::default() }
    }
}

impl From<Encoding> for Tokenized {
    fn from(Encoding { ids, shortfall }: Encoding) -> Self {
        Self { ids, shortfall, ..Self::default() }
    }
}

pub struct Text {
    /// By model: a folder, or a Hugging Face name.
    pub sources: BTreeMap<String, String>,
    timeout: Duration,
    asks_engines: bool,
    tokenizers: Library,
    records: Records,
    checked_bytes: Arc<Semaphore>,
    seconds: Histogram,
    fallbacks: Counters,
    by_source: Counters,
}

impl Text {
    pub(crate) fn new(config: &Config, page: &mut Page) -> Self {
        let seconds = Histogram::new(exponential_buckets(64e-6, 4.0, 9));
        page.register(
            "tokenize_seconds",
            "Time to turn a text or chat into ids, with the wait",
            seconds.clone(),
        );
        Self {
            sources: config.tokenizers.clone(),
            timeout: config.tokenize_timeout,
            asks_engines: config.engine_tokenize,
            tokenizers: Library::new(config.thread_count(), crate::heap::trim),
            records: Records::default(),
            checked_bytes: Semaphore::new(MAX_CHECKED_BYTES).into(),
            seconds,
            fallbacks: Counters::register(
                page,
                "tokenize_fallbacks",
                "Prompts whose ids are not all known",
                "reason",
            ),
            by_source: Counters::register(
                page,
                "tokenized_prompts",
                "Prompts whose ids are all known",
                "source",
            ),
        }
    }

    async fn tokenizer(
        &self,
        model: &str,
        identity: Option<&Identity>,
        patience: Duration,
    ) -> Result<Arc<Model>, Shortfall> {
        let sources = match (self.sources.get(model), identity) {
            (Some(source), _) => vec![source.clone()],
            (None, Some(identity)) => {
                let own = identity.tokenizer.iter().chain(&identity.root).filter(|source| *source != model);
                own.cloned().chain([model.into()]).collect()
            }
            // Anyone who can reach the event port can name a model, which must not make us download it.
            (None, None) => {
                return Err(
                    Reason::NoTokenizer.with("only a topic names this model; give --tokenizer MODEL=SOURCE")
                );
            }
        };
        self.tokenizers.model(&sources, patience).await
    }

    /// Takes in what an answer has counted.
    pub(crate) fn note_length(&self, model: &str, check: LengthCheck, prompt_tokens: usize) {
        self.records.of(model).note_length(check, prompt_tokens, Instant::now().into_std());
    }

    /// The same for a lease, of whose request nothing else is known.
    pub fn note_lease_length(&self, model: &str, is_right: bool) {
        self.records.of(model).note_any_length(is_right);
    }
}

impl Registry {
    /// `model` is a base model. By default it waits for as long as a request may.
    pub async fn tokenize(
        self: &Arc<Self>,
        model: &str,
        route: Route,
        members: Members,
        patience: Option<Duration>,
    ) -> Tokenized {
        let text = &self.text;
        let began = Instant::now();
        let patience = patience.unwrap_or(text.timeout);
        let identity = self.identity_of(model);
        let is_sglang = identity.as_ref().is_some_and(|it| it.quirks().renders_like_sglang);
        let room = identity.as_ref().and_then(|identity| room_before_truncation(identity, &members));
        let request =
            Request { route, members, dialect: if is_sglang { Dialect::Sglang } else { Dialect::Vllm } };
        let (kind, content) = (Kind::of(&request), Content::of(&request));
        let tokenizer = text.tokenizer(model, identity.as_deref(), patience).await;
        let own = match &tokenizer {
            Ok(tokenizer) => {
                text.tokenizers.tokenize(tokenizer.clone(), request.clone(), began + patience).await
            }
            Err(shortfall) => Encoding::nothing(shortfall.clone()),
        };
        let is_harmony = tokenizer.as_ref().is_ok_and(|it| it.uses_harmony(&request));
        let source = if is_harmony { Source::Harmony } else { Source::Tokenizer };
        let trusts_tokenize_route =
            text.records.of(model).agreement(kind).trusts_tokenize_route(began.into_std());
        let inquiry = Inquiry {
            model: model.into(),
            request,
            media: content.media,
            tokenizer: tokenizer.as_ref().ok().cloned(),
            trusts_tokenize_route,
        };
        let own_length = own.shortfall.is_none().then_some(own.ids.len());
        let own = Tokenized { source, ..own.into() };
        let mut tokenized = self.settle(own, inquiry, &content.fingerprint, began + patience).await;
        let context_tokens = identity.and_then(|it| it.context_tokens).unwrap_or(MAX_TOKENS).min(MAX_TOKENS);
        text.records.of(model).complete(&mut tokenized, (kind, content), own_length, context_tokens);
        if let Some(room) = room.filter(|&room| tokenized.ids.len() + tokenized.unscored_tokens > room) {
            let shortfall = Some(Reason::Unsupported.with("the engine will truncate the prompt"));
            tokenized = Tokenized {
                unscored_tokens: room,
                shortfall,
                content: tokenized.content,
                ..Tokenized::default()
            };
        }
        text.seconds.observe(began.elapsed().as_secs_f64());
        match &tokenized.shortfall {
            Some(shortfall) => text.fallbacks.count(shortfall.reason.name()),
            None => text.by_source.count(tokenized.source.into()),
        }
        self.note_lack(model, tokenizer.as_ref().err().or(tokenized.shortfall.as_ref()));
        tokenized
    }

    /// Keeps our own ids, or takes the engine's in their place.
    async fn settle(
        self: &Arc<Self>,
        own: Tokenized,
        inquiry: Inquiry,
        content: &Fingerprint,
        deadline: Instant,
    ) -> Tokenized {
        use Reason::{Deadline, Invalid, Overloaded, TooLong};

        if !self.text.asks_engines {
            return own;
        }
        let kind = Kind::of(&inquiry.request);
        let (differs, is_suspect) = {
            let mut record = self.text.records.of(&inquiry.model);
            let agreement = record.agreement(kind);
            (agreement.difference().is_some(), agreement.is_suspect(content))
        };
        let answer = match own.shortfall.as_ref().map(|it| it.reason) {
            None if !differs && !is_suspect => {
                self.check_if_due(inquiry, &own.ids);
                return own;
            }
            Some(Deadline | Invalid | Overloaded | TooLong) => None,
            _ => Box::pin(inquiry.ask(self, deadline)).await,
        };
        match (answer, &own.shortfall) {
            (Some(answer), None) => {
                let mut record = self.text.records.of(&inquiry.model);
                if own.ids == answer.0.ids {
                    record.agreement(kind).acquit(content);
                }
                // A suspect that is compared out of turn would stand for too much.
                if differs || record.agreement(kind).begin_check(Instant::now().into_std()) {
                    record.agreement(kind).compare(&own.ids, &answer.0.ids);
                }
                Tokenized::of_engine(answer)
            }
            (Some(answer), Some(_)) => Tokenized::of_engine(answer),
            (None, _) if differs => {
                let unknown =
                    || Reason::Differs.with("the engine makes other ids, and has not told them in time");
                Tokenized { shortfall: Some(own.shortfall.unwrap_or_else(unknown)), ..Tokenized::default() }
            }
            (None, _) => own,
        }
    }

    /// In the background, so that the request does not wait.
    fn check_if_due(self: &Arc<Self>, inquiry: Inquiry, ids: &[u32]) {
        let kind = Kind::of(&inquiry.request);
        let now = Instant::now();
        if !self.text.records.of(&inquiry.model).agreement(kind).begin_check(now.into_std()) {
            return;
        }
        let bytes = inquiry.request.members.body_bytes() + size_of_val(ids);
        let Ok(share) = self.text.checked_bytes.clone().try_acquire_many_owned(bytes as u32) else { return };
        let (registry, ids) = (self.clone(), ids.to_vec());
        self.runtimes.control.spawn(async move {
            if let Some((theirs, _)) = inquiry.ask(&registry, now + CHECK_TIMEOUT).await {
                registry.text.records.of(&inquiry.model).agreement(kind).compare(&ids, &theirs.ids);
            }
            drop(share);
        });
    }

    fn note_lack(&self, model: &str, shortfall: Option<&Shortfall>) {
        let missing = match shortfall {
            Some(Shortfall { reason: Reason::Loading, .. }) => return,
            Some(Shortfall { reason: Reason::NoTokenizer, message }) => {
                Some(format!("it has no tokenizer: {message}"))
            }
            Some(Shortfall { reason: Reason::InCode, message }) => {
                Some(format!("{message}, and no worker tells the ids"))
            }
            _ => None,
        };
        let is_missing = missing.is_some();
        let missing = missing.map(|cause| (cause, Instant::now().into_std()));
        let was_missing = std::mem::replace(&mut self.text.records.of(model).missing, missing).is_some();
        if is_missing != was_missing {
            self.review_text();
        }
    }

    pub(crate) fn review_text(&self) {
        let faults = self.text.records.review(&self.fleet.models());
        for (dependency, fault) in ["tokenizer", "prompt_format"].into_iter().zip(faults) {
            self.dependencies.note_once_faulty(dependency, fault);
        }
    }

    pub async fn tokenizer(&self, model: &str, patience: Duration) -> Option<Arc<Model>> {
        self.text.tokenizer(model, self.identity_of(model).as_deref(), patience).await.ok()
    }
}

/// The engine cuts the start off a response's prompt that leaves no room for the output.
fn room_before_truncation(identity: &Identity, members: &Members) -> Option<usize> {
    let most = identity.context_tokens.filter(|_| members.get("truncation") == Some("auto"))?;
    Some(most.saturating_sub(members.get("max_output_tokens").unwrap_or(0)))
}
