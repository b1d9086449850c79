//! Prompts that come as text: whose tokenizer to use, and for how long.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kvatlas_prompt::{Dialect, Form, Job, Library, Model, Reason, Shortfall, Tokenized};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::time::Instant;

use crate::counters::{Counters, Page};
use crate::registry::Registry;

/// A missing tokenizer counts as a fault for so long after a request has needed it.
const MISSED_FOR: Duration = Duration::from_secs(600);

pub struct TextSettings {
    /// By model: a folder, or a Hugging Face name.
    pub tokenizers: BTreeMap<String, String>,
    pub timeout: Duration,
}

pub struct Text {
    pub settings: TextSettings,
    registry: Arc<Registry>,
    tokenizers: Library,
    seconds: Histogram,
    fallbacks: Counters,
    /// For each model that has no tokenizer: why, and when it was last needed.
    missing: Mutex<BTreeMap<String, (String, Instant)>>,
}

impl Text {
    pub fn new(settings: TextSettings, threads: usize, registry: Arc<Registry>, page: &mut Page) -> Self {
        let seconds = Histogram::new(exponential_buckets(64e-6, 4.0, 9));
        page.register(
            "tokenize_seconds",
            "Time to turn a text or chat into ids, with the wait",
            seconds.clone(),
        );
        let fallbacks =
            Counters::register(page, "tokenize_fallbacks", "Prompts whose ids are not all known", "reason");
        Self {
            settings,
            registry,
            tokenizers: Library::new(threads),
            seconds,
            fallbacks,
            missing: Mutex::default(),
        }
    }

    /// `model` is a base model.
    pub async fn tokenize(&self, model: &str, form: Form, body: Bytes, patience: Duration) -> Tokenized {
        let began = Instant::now();
        let tokenized = match self.sources(model) {
            Ok((sources, dialect)) => {
                self.tokenizers.tokenize(&sources, Job { body, form, dialect }, began + patience).await
            }
            Err(shortfall) => Tokenized::nothing(body.len(), shortfall),
        };
        self.seconds.observe(began.elapsed().as_secs_f64());
        if let Some(shortfall) = &tokenized.shortfall {
            self.fallbacks.count(shortfall.reason.name());
        }
        self.note_tokenizer(model, tokenized.shortfall.as_ref());
        tokenized
    }

    fn note_tokenizer(&self, model: &str, shortfall: Option<&Shortfall>) {
        let mut missing = self.missing.lock();
        match shortfall {
            Some(Shortfall { reason: Reason::Loading, .. }) => return,
            Some(Shortfall { reason: Reason::NoTokenizer, message }) => {
                missing.insert(model.into(), (message.clone(), Instant::now()))
            }
            _ if missing.is_empty() => return,
            _ => missing.remove(model),
        };
        self.report(&mut missing);
    }

    pub fn upkeep(&self) {
        let mut missing = self.missing.lock();
        if !missing.is_empty() {
            self.report(&mut missing);
        }
    }

    fn report(&self, missing: &mut BTreeMap<String, (String, Instant)>) {
        missing.retain(|model, (_, needed)| {
            needed.elapsed() < MISSED_FOR && self.registry.fleet.base_model(model).is_ok()
        });
        let fault = missing
            .first_key_value()
            .map(|(model, (cause, _))| format!("{model:?} has no tokenizer: {cause}"));
        self.registry.dependencies.note("tokenizer", fault);
    }

    pub async fn model(&self, model: &str, patience: Duration) -> Option<Arc<Model>> {
        self.tokenizers.model(&self.sources(model).ok()?.0, Instant::now() + patience).await.ok()
    }

    fn sources(&self, model: &str) -> Result<(Vec<String>, Dialect), Shortfall> {
        let identity = self.registry.identity_of(model);
        let is_sglang = identity.as_ref().is_some_and(|it| it.quirks().renders_like_sglang);
        let sources = match (self.settings.tokenizers.get(model), identity) {
            (Some(source), _) => vec![source.clone()],
            (None, Some(identity)) => {
                identity.root.iter().filter(|root| *root != model).cloned().chain([model.into()]).collect()
            }
            // Anyone who can reach the event port can name a model, which must not make us download it.
            (None, None) => {
                return Err(
                    Reason::NoTokenizer.with("only a topic names this model; give --tokenizer MODEL=SOURCE")
                );
            }
        };
        Ok((sources, if is_sglang { Dialect::Sglang } else { Dialect::Vllm }))
    }
}
