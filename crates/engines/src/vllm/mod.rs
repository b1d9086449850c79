//! vLLM.

mod discovery;
mod traits;
mod transfer;

use async_trait::async_trait;
use kvatlas_fleet::Traits;
use kvatlas_wire::Route;
use serde_json::Value;

use crate::discovery::{DiscoveryError, Sources};
use crate::engine::Integration;
use crate::scope::ScopeFields;
use crate::transfer::Transfer;
use crate::{EngineApi, Identity, LoadRoute, Quirks, RequestError, WorkerSpec};

pub(crate) struct Vllm;

#[async_trait]
impl Integration for Vllm {
    fn quirks(&self) -> Quirks {
        Quirks {
            owner: "vllm",
            lowest_priority_is_first: true,
            load_routes: &[LoadRoute::NamedMetrics, LoadRoute::Metrics],
            keeps_turns: true,
            streams_ids: &[Route::Chat, Route::Completions],
            single_ids_end_characters: true,
            keep_stop_field: Some("include_stop_str_in_output"),
            reads_adapter_after_colon: false,
            reads_extra_key: false,
            tokenize_path: Some("/tokenize"),
            may_render: true,
            ..Quirks::UNKNOWN
        }
    }

    async fn sources(&self, api: EngineApi<'_>) -> Result<Option<Sources>, DiscoveryError> {
        api.get_json("/kv_event_sources")
            .await?
            .map(|ranks| discovery::sources(ranks, api.url.host()))
            .transpose()
    }

    async fn identify(
        &self,
        api: EngineApi<'_>,
        spec: &WorkerSpec,
        identity: &mut Identity,
    ) -> Result<(), RequestError> {
        let version = api.json("/version").await?["version"].clone();
        let release = traits::release(&version);
        // These releases hash only an adapter's name.
        identity.keeps_blocks_of_reloaded_adapters =
            release.is_some_and(|it| ([0, 11, 1]..[0, 31, 0]).contains(&it));
        let needs_metrics = spec.is_paired() || traits::may_drop_block(release);
        let metrics = if needs_metrics { api.page("/metrics").await } else { Ok(String::new()) };
        let may_speculate = metrics.as_deref().map_or(true, traits::may_speculate);
        // Only in development mode.
        let route = "/server_info?config_format=json";
        let info = if spec.is_paired() || may_speculate { api.json(route).await? } else { Value::Null };
        identity.traits = Some(traits::of(release, may_speculate, &info["vllm_config"]));
        if spec.is_paired() {
            identity.note("version", &version);
            note_factors(identity, &metrics?, &info["vllm_config"]);
        }
        Ok(())
    }

    fn declared_traits(&self, version: &Value) -> Traits {
        Traits { clear_may_empty_tiers: false, ..traits::of(traits::release(version), false, &Value::Null) }
    }

    /// `--disable-log-stats` takes the state out of the metrics.
    async fn is_asleep(&self, api: EngineApi<'_>) -> Result<bool, RequestError> {
        Ok(api.json("/is_sleeping").await?["is_sleeping"] == true)
    }

    async fn caching_fix(&self, api: EngineApi<'_>) -> Result<Option<&'static str>, RequestError> {
        let is_off = cache_setting(&api.page("/metrics").await?, "enable_prefix_caching") == Some("False");
        Ok(is_off.then_some("start vLLM with --enable-prefix-caching"))
    }

    fn adapter_of(&self, request: &ScopeFields) -> Option<String> {
        request.named_adapter.map(str::to_owned)
    }

    /// Logprobs of the prompt need all of it computed. A chat's `echo` implies them.
    fn is_uncached(&self, request: &ScopeFields) -> bool {
        ["prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens"]
            .iter()
            .any(|field| request.members.has(field))
            || (request.is_on("echo") && (request.is_chat() || request.members.has("logprobs")))
            || request.text("suffix").is_some()
            || !request.members.small("vllm_xargs")["prefix_lm_len"].is_null()
    }

    fn transfer(&self) -> &'static dyn Transfer {
        &transfer::Nixl
    }
}

fn cache_setting<'a>(metrics: &'a str, name: &str) -> Option<&'a str> {
    let line = metrics.lines().find_map(|line| line.strip_prefix("vllm:cache_config_info{"))?;
    crate::load::label(line.rsplit_once('}')?.0, name)
}

fn note_factors(identity: &mut Identity, metrics: &str, config: &Value) {
    identity.note("model", &identity.root.clone().into());
    identity.note("kv_cache_dtype", &cache_setting(metrics, "cache_dtype").into());
    let transfer = &config["kv_transfer_config"];
    let speculative = &config["speculative_config"];
    identity.note("connector", &transfer["kv_connector"]);
    identity.note("transfer_mode", &transfer["kv_connector_extra_config"]["transfer_mode"]);
    identity.note("dtype", &config["model_config"]["dtype"]);
    identity.note("attention_backend", &config["attention_config"]["backend"]);
    let is_off = config["scheduler_config"]["disable_hybrid_kv_cache_manager"].as_bool();
    identity.note("hybrid_kv_cache_manager", &is_off.map(|is_off| !is_off).into());
    // Only a drafter that takes hidden states has KV of its own to pass.
    let method = speculative["method"].as_str().filter(|it| it.contains("eagle") || it.contains("mtp"));
    identity.note("speculative", &config.is_object().then(|| method.unwrap_or("none")).into());
}
