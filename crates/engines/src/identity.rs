//! Which engine a worker is, what it has loaded, and how it hands KV blocks over.

use std::collections::BTreeMap;

use kvatlas_fleet::{Drafter, StateLoss, Traits};
use kvatlas_route::{Compat, Profile, Role};
use kvatlas_wire::Route;
use reqwest::StatusCode;
use serde_json::{Value, json};

use crate::spec::check_model;
use crate::steering::RANK_HEADER;
use crate::trtllm::transceiver::{self, Resolution, Runtime};
use crate::{Engine, EngineApi, Listing, LiveState, ModelList, Quirks, RequestError, WorkerSpec};

const MAX_FACTOR_CHARS: usize = 256;
const MAX_LISTED_MODELS: usize = 64;

#[derive(Clone, derive_more::Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// Another number whenever the worker may have restarted. 0 until it has answered.
    pub incarnation: u64,
    pub engine: Option<Engine>,
    /// The model as it was given to the engine, whatever name it is served under.
    pub root: Option<String>,
    /// Where it has its tokenizer from, if it tells that apart.
    pub tokenizer: Option<String>,
    /// Its cache has a tier whose size its load does not tell.
    pub has_untold_tier: bool,
    pub listed_models: Vec<String>,
    /// `None` if it hides its list of models, as with an API key.
    pub listing: Option<Listing>,
    pub context_tokens: Option<usize>,
    /// `None` until the worker has been asked.
    pub(crate) traits: Option<Traits>,
    has_told: bool,
    pub lists_adapters: bool,
    /// An adapter's old blocks go on hitting when another is loaded under its name.
    pub keeps_blocks_of_reloaded_adapters: bool,
    /// An answer without `cached_tokens` had no hit.
    pub tells_hits: bool,
    pub role: Option<Role>,
    factors: BTreeMap<&'static str, String>,
    /// SGLang's.
    pub(crate) bootstrap_port: Option<u64>,
    /// As a prefill worker it answers no request that lacks a decode leg.
    pub prefill_waits_for_decode: bool,
    /// Of TensorRT-LLM's Python runtime: its rank and its endpoint.
    pub(crate) context_info: Option<(Value, Value)>,
    /// Of its C++ runtime. It gives access to the cache, so it is never shown.
    #[debug(skip)]
    pub(crate) transceiver_state: Option<String>,
    pub(crate) takes_transfer_only: bool,
}

/// What a registration alone shows.
fn declared_traits(spec: &WorkerSpec) -> Traits {
    let version = Value::from(spec.engine_version.as_deref());
    spec.engine.map(|engine| engine.integration().declared_traits(&version)).unwrap_or_default()
}

fn unknown_model_kind() -> Traits {
    Traits { state_loss: StateLoss::Unknown, ..Traits::default() }
}

impl Identity {
    pub fn declared(spec: &WorkerSpec) -> Self {
        Self { engine: spec.engine, ..Self::default() }
    }

    /// Still good enough to tokenize by, but not to pair by.
    pub fn outdated(&self) -> Self {
        Self { incarnation: 0, transceiver_state: None, ..self.clone() }
    }

    /// For a worker that could not be asked. One that is out of reach has only its events to go by.
    pub fn untold(&self, spec: &WorkerSpec, is_reachable: bool) -> Self {
        let assumed =
            if is_reachable && spec.engine.is_none() { unknown_model_kind() } else { declared_traits(spec) };
        Self { traits: Some(self.traits.filter(|_| self.has_told).unwrap_or(assumed)), ..self.clone() }
    }

    /// What is declared has precedence. `None` while the worker is about to be asked.
    pub fn traits(&self, spec: &WorkerSpec, ranks: usize) -> Option<Traits> {
        let told = if spec.url.is_some() { self.traits? } else { declared_traits(spec) };
        let declared = |loses_state| if loses_state { StateLoss::Silent } else { StateLoss::Announced };
        Some(Traits {
            state_loss: spec.loses_state.map_or(told.state_loss, declared),
            drafter: spec
                .has_drafter
                .map_or(told.drafter, |has| if has { Drafter::DropsBlock } else { Drafter::None }),
            chooses_rank: self.quirks().chooses_rank && ranks > 1,
            ..told
        })
    }

    pub async fn ask(api: EngineApi<'_>, spec: &WorkerSpec, incarnation: u64) -> Result<Self, RequestError> {
        let list = ModelList::ask_if_shown(api).await?.unwrap_or_default();
        let card = list.bases().next();
        let mut this = Self {
            incarnation,
            traits: Some(Traits::default()),
            has_told: true,
            engine: spec.engine.or(list.engine()),
            root: card.and_then(|card| card.root.clone()).filter(|root| check_model(root).is_ok()),
            listed_models: list.names().take(MAX_LISTED_MODELS).collect(),
            listing: card.map(|_| list.listing()),
            lists_adapters: !list.adapter_paths().is_empty(),
            context_tokens: card.and_then(|card| card.max_model_len.as_u64()?.try_into().ok()),
            ..Self::default()
        };
        // An API key hides the models, but not the metrics.
        if this.engine.is_none() {
            let metrics = api.page("/metrics").await?;
            this.engine = metrics.lines().find_map(|line| Engine::of_owner(line.split_once(':')?.0));
        }
        if let Some(engine) = this.engine {
            engine.integration().identify(api, spec, &mut this).await?;
        } else if card.is_none() {
            // SGLang's API key hides this route too, and it has no metrics by default.
            let refusal = api.get("/server_info").await.err().and_then(|error| error.status);
            if refusal == Some(StatusCode::UNAUTHORIZED) {
                this.traits = Some(unknown_model_kind());
            }
        }
        Ok(this)
    }

    pub(crate) fn note(&mut self, factor: &'static str, value: &Value) {
        let text =
            value.as_str().map_or(value.to_string(), |text| text.trim_start_matches("torch.").to_owned());
        self.factors
            .extend((!value.is_null()).then(|| (factor, text.chars().take(MAX_FACTOR_CHARS).collect())));
    }

    pub fn quirks(&self) -> Quirks {
        Quirks::of(self.engine)
    }

    pub async fn live_state(&self, api: EngineApi<'_>) -> Option<LiveState> {
        self.engine?.integration().live_state(api).await.ok()?
    }

    /// Whether an engine takes `rank` in the header. `None` if its answer does not tell.
    pub async fn takes_rank(api: EngineApi<'_>, model: &str, rank: u32) -> Option<bool> {
        let request = api.client.post(api.url.join(Route::Completions.path())).header(RANK_HEADER, rank);
        let body = json!({"model": model, "prompt": [0], "max_tokens": 1});
        match request.json(&body).send().await.ok()?.status() {
            StatusCode::OK => Some(true),
            // Some releases fail on a rank that they do not have.
            StatusCode::BAD_REQUEST | StatusCode::INTERNAL_SERVER_ERROR => Some(false),
            _ => None,
        }
    }

    /// For when its load cannot be read.
    pub async fn is_asleep(&self, api: EngineApi<'_>) -> bool {
        let Some(engine) = self.engine else { return false };
        engine.integration().is_asleep(api).await.unwrap_or(false)
    }

    pub fn transceiver(&self, spec: &WorkerSpec) -> Option<Resolution> {
        let python = self.context_info.as_ref().map(|_| Runtime::Python);
        transceiver::resolve(
            python.or(self.transceiver_state.as_ref().map(|_| Runtime::Cpp)),
            spec.transceiver.as_ref(),
        )
    }

    /// What is declared has precedence over what the engine reports, but for its version and its runtime.
    pub fn profile(&self, spec: &WorkerSpec) -> Profile {
        let derived = |factor| match factor {
            "engine" => self.engine.map(|engine| format!("{engine:?}").to_lowercase()),
            // It may have been declared long ago, as a hint for hashing.
            "version" if !self.factors.contains_key("version") => {
                spec.engine_version.as_ref().map(|it| it.trim_start_matches('v').to_owned())
            }
            "connector" => spec.transceiver.as_ref()?.backend_name(),
            "transceiver_runtime" => Some(format!("{:?}", self.transceiver(spec)?.runtime?).to_uppercase()),
            _ => None,
        };
        let declared = |factor| spec.compat.as_ref()?.get(factor).cloned();
        Profile {
            url: spec.url.as_ref().map(ToString::to_string),
            address: None,
            names: None,
            role: spec.role.or(self.role).unwrap_or_default(),
            compat: Compat::of(|factor| {
                declared(factor).or_else(|| derived(factor)).or_else(|| self.factors.get(factor).cloned())
            }),
            is_identified: self.incarnation > 0,
            serves_alone: spec.serves_alone && self.role.is_none(),
            needs_prefill: self.quirks().needs_prefill,
        }
    }
}
