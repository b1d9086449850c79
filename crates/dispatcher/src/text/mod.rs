//! Prompts that come as text: whose tokenizer to use, and for how long.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kvatlas_engines::Identity;
use kvatlas_fleet::Fleet;
use kvatlas_prompt::{Dialect, Library, Model, Reason, Request, Shortfall, Tokenized};
use kvatlas_wire::{Members, Route};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::time::Instant;

use crate::Config;
use crate::counters::{Counters, Page};
use crate::dependencies::Dependencies;

/// A missing tokenizer counts as a fault for so long after a request has needed it.
const MISSED_FOR: Duration = Duration::from_secs(600);

pub struct Text {
    /// By model: a folder, or a Hugging Face name.
    pub sources: BTreeMap<String, String>,
    timeout: Duration,
    tokenizers: Library,
    seconds: Histogram,
    fallbacks: Counters,
    /// For each model that has no tokenizer: why, and when it was last needed. `None` until one is missed.
    missing: Mutex<Option<BTreeMap<String, (String, Instant)>>>,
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
            tokenizers: Library::new(config.thread_count()),
            seconds,
            fallbacks: Counters::register(
                page,
                "tokenize_fallbacks",
                "Prompts whose ids are not all known",
                "reason",
            ),
            missing: Mutex::default(),
        }
    }

    pub(crate) async fn tokenize(
        &self,
        model: &str,
        identity: Option<Arc<Identity>>,
        route: Route,
        members: Members,
        patience: Option<Duration>,
    ) -> Tokenized {
        let began = Instant::now();
        let is_sglang = identity.as_ref().is_some_and(|it| it.quirks().renders_like_sglang);
        // The engine cuts the start off a response's prompt that leaves no room for the output.
        let room = identity
            .as_ref()
            .and_then(|it| it.context_tokens)
            .filter(|_| members.get("truncation") == Some("auto"));
        let room = room.map(|most| most.saturating_sub(members.get("max_output_tokens").unwrap_or(0)));
        let request =
            Request { route, members, dialect: if is_sglang { Dialect::Sglang } else { Dialect::Vllm } };
        let mut tokenized = match self.sources_of(model, identity) {
            Ok(sources) => {
                self.tokenizers.tokenize(&sources, request, began + patience.unwrap_or(self.timeout)).await
            }
            Err(shortfall) => Tokenized::nothing(&request, shortfall),
        };
        if let Some(room) = room.filter(|&room| tokenized.ids.len() + tokenized.unscored_tokens > room) {
            let shortfall = Some(Reason::Unsupported.with("the engine will truncate the prompt"));
            tokenized = Tokenized { ids: Vec::new(), unscored_tokens: room, shortfall };
        }
        self.seconds.observe(began.elapsed().as_secs_f64());
        tokenized.shortfall.iter().for_each(|shortfall| self.fallbacks.count(shortfall.reason.name()));
        match &tokenized.shortfall {
            Some(Shortfall { reason: Reason::Loading, .. }) => None,
            Some(Shortfall { reason: Reason::NoTokenizer, message }) => {
                self.missing.lock().get_or_insert_default().insert(model.into(), (message.clone(), began))
            }
            _ => self.missing.lock().as_mut().and_then(|missing| missing.remove(model)),
        };
        tokenized
    }

    pub(crate) fn review(&self, fleet: &Fleet, dependencies: &Dependencies) {
        let Some(missing) = &mut *self.missing.lock() else { return };
        missing.retain(|model, (_, needed)| needed.elapsed() < MISSED_FOR && fleet.base_model(model).is_ok());
        let fault = missing
            .first_key_value()
            .map(|(model, (cause, _))| format!("{model:?} has no tokenizer: {cause}"));
        dependencies.note("tokenizer", fault);
    }

    pub(crate) async fn model(
        &self,
        model: &str,
        identity: Option<Arc<Identity>>,
        patience: Duration,
    ) -> Option<Arc<Model>> {
        self.tokenizers.model(&self.sources_of(model, identity).ok()?, Instant::now() + patience).await.ok()
    }

    fn sources_of(&self, model: &str, identity: Option<Arc<Identity>>) -> Result<Vec<String>, Shortfall> {
        match (self.sources.get(model), identity) {
            (Some(source), _) => Ok(vec![source.clone()]),
            (None, Some(identity)) => Ok(identity
                .root
                .iter()
                .filter(|root| *root != model)
                .cloned()
                .chain([model.into()])
                .collect()),
            // Anyone who can reach the event port can name a model, which must not make us download it.
            (None, None) => {
                Err(Reason::NoTokenizer.with("only a topic names this model; give --tokenizer MODEL=SOURCE"))
            }
        }
    }
}
