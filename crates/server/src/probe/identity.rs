//! Which engine a worker is, what it has loaded, and how it hands KV blocks over.

use std::collections::BTreeMap;

use kvatlas_fleet::{Drafter, StateLoss, Traits};
use kvatlas_route::{Compat, Profile, Role};
use reqwest::StatusCode;
use serde_json::Value;

use super::traits;
use crate::WorkerSpec;
use crate::engine_api::{EngineApi, RequestError};
use crate::spec::{Engine, check_model};
use crate::transceiver::{self, Resolution, Runtime};

const MAX_FACTOR_CHARS: usize = 256;
const MAX_LISTED_MODELS: usize = 64;

#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Identity {
    /// Another number whenever the worker may have restarted. 0 until it has answered.
    pub(crate) incarnation: u64,
    pub(crate) engine: Option<Engine>,
    /// The model as it was given to the engine, whatever name it is served under.
    pub(crate) root: Option<String>,
    pub(crate) listed_models: Vec<String>,
    pub(crate) context_tokens: Option<usize>,
    /// `None` until the worker has been asked.
    traits: Option<Traits>,
    has_told: bool,
    /// vLLM's.
    pub(super) release: Option<[u32; 3]>,
    /// An answer without `cached_tokens` had no hit.
    pub(crate) tells_hits: bool,
    role: Option<Role>,
    factors: BTreeMap<&'static str, String>,
    /// SGLang's.
    pub(crate) bootstrap_port: Option<u64>,
    pub(crate) prefill_answers_alone: bool,
    /// Of TensorRT-LLM's Python runtime: its rank and its endpoint.
    pub(crate) context_info: Option<(Value, Value)>,
    /// Of its C++ runtime. It gives access to the cache, so it is never shown.
    pub(crate) transceiver_state: Option<String>,
    pub(crate) takes_transfer_only: bool,
}

impl std::fmt::Debug for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Identity").field("engine", &self.engine).finish_non_exhaustive()
    }
}

/// A route that is absent or refused tells nothing. Any other failure spoils the whole answer.
async fn page(engine: EngineApi<'_>, route: &str) -> Result<String, RequestError> {
    match engine.get(route).await {
        Err(RequestError { status: Some(status), .. }) if status.is_client_error() => Ok(String::new()),
        answer => Ok(String::from_utf8_lossy(&answer?.unwrap_or_default()).into_owned()),
    }
}

pub(super) async fn json(engine: EngineApi<'_>, route: &str) -> Result<Value, RequestError> {
    Ok(serde_json::from_str(&page(engine, route).await?).unwrap_or_default())
}

fn unknown_model_kind() -> Traits {
    Traits { state_loss: StateLoss::Unknown, ..Traits::default() }
}

impl Identity {
    pub(crate) fn declared(spec: &WorkerSpec) -> Self {
        Self { engine: spec.engine, ..Self::default() }
    }

    /// Still good enough to tokenize by, but not to pair by.
    pub(super) fn outdated(&self) -> Self {
        Self { incarnation: 0, transceiver_state: None, ..self.clone() }
    }

    /// For a worker that could not be asked. One that is out of reach has only its events to go by.
    pub(super) fn untold(&self, spec: &WorkerSpec, is_reachable: bool) -> Self {
        let assumed =
            if is_reachable && spec.engine.is_none() { unknown_model_kind() } else { traits::declared(spec) };
        Self { traits: Some(self.traits.filter(|_| self.has_told).unwrap_or(assumed)), ..self.clone() }
    }

    /// What is declared has precedence. `None` while the worker is about to be asked.
    pub(crate) fn traits(&self, spec: &WorkerSpec, ranks: usize) -> Option<Traits> {
        let told = if spec.url.is_some() { self.traits? } else { traits::declared(spec) };
        let declared = |loses_state| if loses_state { StateLoss::Silent } else { StateLoss::Announced };
        Some(Traits {
            state_loss: spec.loses_state.map_or(told.state_loss, declared),
            drafter: spec
                .has_drafter
                .map_or(told.drafter, |has| if has { Drafter::DropsBlock } else { Drafter::None }),
            chooses_rank: self.engine == Some(Engine::Trtllm) && ranks > 1,
            ..told
        })
    }

    pub(super) async fn ask(
        engine: EngineApi<'_>,
        spec: &WorkerSpec,
        incarnation: u64,
    ) -> Result<Self, RequestError> {
        let list = json(engine, "/v1/models").await?;
        let cards = list["data"].as_array().map_or(&[][..], Vec::as_slice);
        let bases = || cards.iter().filter(|card| card["parent"].is_null());
        let (card, names) =
            (bases().next().unwrap_or(&Value::Null), bases().filter_map(|card| card["id"].as_str()));
        let mut this = Self {
            incarnation,
            traits: Some(Traits::default()),
            has_told: true,
            engine: spec.engine.or_else(|| Engine::of_owner(card["owned_by"].as_str()?)),
            root: card["root"].as_str().filter(|root| check_model(root).is_ok()).map(str::to_owned),
            listed_models: names
                .filter(|name| check_model(name).is_ok())
                .take(MAX_LISTED_MODELS)
                .map(str::to_owned)
                .collect(),
            context_tokens: card["max_model_len"].as_u64().map(|tokens| tokens as usize),
            ..Self::default()
        };
        // An API key hides the models, but not the metrics.
        if this.engine.is_none() {
            this.engine = page(engine, "/metrics")
                .await?
                .lines()
                .find_map(|line| Engine::of_owner(line.split_once(':')?.0));
        }
        let is_paired = spec.role.is_some_and(|role| role != Role::Both);
        match this.engine {
            Some(Engine::Sglang) => this.ask_sglang(engine, spec).await?,
            Some(Engine::Vllm) => this.ask_vllm(engine, is_paired).await?,
            Some(Engine::Trtllm) if is_paired => this.ask_trtllm(engine).await?,
            Some(Engine::Trtllm) => {}
            // SGLang's API key hides this route too, and it has no metrics by default.
            None if cards.is_empty() => {
                let refusal = engine.get("/server_info").await.err().and_then(|error| error.status);
                if refusal == Some(StatusCode::UNAUTHORIZED) {
                    this.traits = Some(unknown_model_kind());
                }
            }
            None => {}
        }
        Ok(this)
    }

    fn note(&mut self, factor: &'static str, value: &Value) {
        let text =
            value.as_str().map_or(value.to_string(), |text| text.trim_start_matches("torch.").to_owned());
        self.factors
            .extend((!value.is_null()).then(|| (factor, text.chars().take(MAX_FACTOR_CHARS).collect())));
    }

    async fn ask_vllm(&mut self, engine: EngineApi<'_>, is_paired: bool) -> Result<(), RequestError> {
        let version = json(engine, "/version").await?;
        self.release = traits::vllm_release(&version["version"]);
        let needs_metrics = is_paired || traits::vllm_may_drop_block(self.release);
        let metrics = if needs_metrics { page(engine, "/metrics").await } else { Ok(String::new()) };
        let may_speculate = metrics.as_deref().map_or(true, traits::vllm_may_speculate);
        // Only in development mode.
        let route = "/server_info?config_format=json";
        let info = if is_paired || may_speculate { json(engine, route).await? } else { Value::Null };
        self.traits = Some(traits::of_vllm(self.release, may_speculate, &info["vllm_config"]));
        if is_paired {
            self.note("version", &version["version"]);
            self.read_vllm_factors(&metrics?, &info["vllm_config"]);
        }
        Ok(())
    }

    fn read_vllm_factors(&mut self, metrics: &str, config: &Value) {
        self.note("model", &self.root.clone().into());
        let labels = metrics.lines().find_map(|line| line.strip_prefix("vllm:cache_config_info{"));
        self.note(
            "kv_cache_dtype",
            &labels.and_then(|labels| super::reading::label(labels, "cache_dtype")).into(),
        );
        let (transfer, speculative) = (&config["kv_transfer_config"], &config["speculative_config"]);
        self.note("connector", &transfer["kv_connector"]);
        self.note("transfer_mode", &transfer["kv_connector_extra_config"]["transfer_mode"]);
        self.note("dtype", &config["model_config"]["dtype"]);
        self.note("attention_backend", &config["attention_config"]["backend"]);
        let is_off = config["scheduler_config"]["disable_hybrid_kv_cache_manager"].as_bool();
        self.note("hybrid_kv_cache_manager", &is_off.map(|is_off| !is_off).into());
        // Only a drafter that takes hidden states has KV of its own to pass.
        let method = speculative["method"].as_str().filter(|it| it.contains("eagle") || it.contains("mtp"));
        self.note("speculative", &config.is_object().then(|| method.unwrap_or("none")).into());
    }

    async fn ask_sglang(&mut self, engine: EngineApi<'_>, spec: &WorkerSpec) -> Result<(), RequestError> {
        let info = json(engine, "/server_info").await?;
        self.traits = Some(traits::of_sglang(&info, &json(engine, "/model_info").await?));
        self.tells_hits = info["enable_cache_report"] == true;
        if spec.role != Some(Role::Both) {
            self.read_sglang_factors(&info);
        }
        Ok(())
    }

    fn read_sglang_factors(&mut self, info: &Value) {
        self.role = match info["disaggregation_mode"].as_str() {
            Some("prefill") => Some(Role::Prefill),
            Some("decode") => Some(Role::Decode),
            _ => None,
        };
        self.note("version", &info["version"]);
        self.note("connector", &info["disaggregation_transfer_backend"]);
        self.note("kv_cache_dtype", &info["kv_cache_dtype"]);
        self.note("block_size", &info["page_size"]);
        self.bootstrap_port = info["disaggregation_bootstrap_port"].as_u64();
        self.prefill_answers_alone = info["prefill_answers_alone"] == true;
    }

    async fn ask_trtllm(&mut self, engine: EngineApi<'_>) -> Result<(), RequestError> {
        self.note("version", &json(engine, "/version").await?["version"]);
        let info = json(engine, "/server_info").await?;
        self.note("block_size", &info["tokens_per_block"]);
        let params = &info["disaggregated_params"];
        let endpoint = params["ctx_info_endpoint"].get(0).unwrap_or(&params["ctx_info_endpoint"]);
        self.context_info = endpoint.is_string().then(|| (params["ctx_dp_rank"].clone(), endpoint.clone()));
        if self.context_info.is_none() {
            let state = json(engine, "/v1/data_transceiver_state").await?;
            self.transceiver_state = state["data_transceiver_state"].as_str().map(str::to_owned);
            self.takes_transfer_only = page(engine, "/openapi.json").await?.contains("\"transfer_only\"");
        }
        Ok(())
    }

    pub(crate) fn transceiver(&self, spec: &WorkerSpec) -> Option<Resolution> {
        let python = self.context_info.as_ref().map(|_| Runtime::Python);
        transceiver::resolve(
            python.or(self.transceiver_state.as_ref().map(|_| Runtime::Cpp)),
            spec.transceiver.as_ref(),
        )
    }

    /// What is declared has precedence over what the engine reports, but for its version and its runtime.
    pub(crate) fn profile(&self, spec: &WorkerSpec) -> Profile {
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
            role: spec.role.or(self.role).unwrap_or_default(),
            compat: Compat::of(|factor| {
                declared(factor).or_else(|| derived(factor)).or_else(|| self.factors.get(factor).cloned())
            }),
            is_identified: self.incarnation > 0,
            needs_prefill: self.engine == Some(Engine::Sglang),
        }
    }
}
