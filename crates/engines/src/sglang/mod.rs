//! SGLang.

mod discovery;
mod traits;
mod transfer;

use async_trait::async_trait;
use kvatlas_fleet::{StateLoss, Traits};
use kvatlas_route::Role;
use kvatlas_wire::Route;
use serde_json::{Value, json};

use crate::discovery::{DiscoveryError, Sources};
use crate::engine::Integration;
use crate::scope::ScopeFields;
use crate::spec::check_model;
use crate::transfer::Transfer;
use crate::{EngineApi, Identity, LiveState, Quirks, RequestError, WorkerSpec};

const SERVER_INFO: &str = "/server_info";
const MODEL_INFO: &str = "/model_info";

pub(crate) struct Sglang;

#[async_trait]
impl Integration for Sglang {
    fn quirks(&self) -> Quirks {
        Quirks {
            owner: "sglang",
            needs_prefill: true,
            streams_ids: &[Route::Completions],
            keep_stop_field: Some("no_stop_trim"),
            may_count_ranks_locally: false,
            guards_every_route: true,
            renders_like_sglang: true,
            tokenize_path: Some("/v1/tokenize"),
            ..Quirks::UNKNOWN
        }
    }

    async fn sources(&self, api: EngineApi<'_>) -> Result<Option<Sources>, DiscoveryError> {
        api.get_json(SERVER_INFO).await?.map(|info| discovery::sources(info, api.url.host())).transpose()
    }

    async fn identify(
        &self,
        api: EngineApi<'_>,
        spec: &WorkerSpec,
        identity: &mut Identity,
    ) -> Result<(), RequestError> {
        let info = api.json(SERVER_INFO).await?;
        let model = api.json(MODEL_INFO).await?;
        identity.traits = Some(traits::of(&info, &model));
        let paths = [&model, &info].map(|page| [&page["tokenizer_path"], &page["model_path"]]);
        let mut paths = paths.as_flattened().iter().filter_map(|path| path.as_str());
        identity.tokenizer = paths.find(|path| check_model(path).is_ok()).map(str::to_owned);
        identity.has_untold_tier =
            ["enable_hierarchical_cache", "enable_lmcache"].iter().any(|&it| info[it] == true);
        identity.tells_hits = info["enable_cache_report"] == true;
        identity.prefill_waits_for_decode = info["prefill_answers_alone"] != true;
        if spec.role != Some(Role::Both) {
            // After a switch of roles, the top of `info` still has the one at launch.
            identity.role = [&model, &info["internal_states"][0], &info].into_iter().find_map(role_in);
            note_factors(identity, &info);
        }
        Ok(())
    }

    fn declared_traits(&self, version: &Value) -> Traits {
        Traits { state_loss: StateLoss::Unknown, ..traits::of(&json!({"version": version}), &Value::Null) }
    }

    async fn live_state(&self, api: EngineApi<'_>) -> Result<Option<LiveState>, RequestError> {
        let info = Some(api.json(MODEL_INFO).await?).filter(Value::is_object);
        Ok(info.map(|info| LiveState {
            weight_version: info["weight_version"].to_string(),
            role: role_in(&info),
        }))
    }

    async fn adapter_ids(&self, api: EngineApi<'_>) -> Result<Value, RequestError> {
        Ok(api.json(SERVER_INFO).await?["internal_states"][0]["loaded_lora_ids"].clone())
    }

    async fn caching_fix(&self, api: EngineApi<'_>) -> Result<Option<&'static str>, RequestError> {
        let is_off = api.json(SERVER_INFO).await?["disable_radix_cache"] == true;
        Ok(is_off.then_some("start SGLang without --disable-radix-cache"))
    }

    /// It runs the base model under an adapter's bare name.
    fn adapter_of(&self, request: &ScopeFields) -> Option<String> {
        request.adapter_after_colon.map(str::to_owned).or_else(|| request.text("lora_path"))
    }

    fn is_uncached(&self, request: &ScopeFields) -> bool {
        (request.is_on("echo") && !request.is_chat() && request.members.has("logprobs"))
            || request.members.has("session_params")
            || request.is_list("lora_path")
            || ["input_embeds", "image_data", "video_data", "audio_data"]
                .iter()
                .any(|it| request.members.has(it))
            || (request.is_on("return_logprob") && request.members.get::<u64>("logprob_start_len").is_some())
    }

    fn transfer(&self) -> &'static dyn Transfer {
        &transfer::Bootstrap
    }
}

fn role_in(info: &Value) -> Option<Role> {
    match info["disaggregation_mode"].as_str()? {
        "prefill" => Some(Role::Prefill),
        "decode" => Some(Role::Decode),
        _ => None,
    }
}

fn note_factors(identity: &mut Identity, info: &Value) {
    identity.note("version", &info["version"]);
    identity.note("connector", &info["disaggregation_transfer_backend"]);
    identity.note("kv_cache_dtype", &info["kv_cache_dtype"]);
    identity.note("block_size", &info["page_size"]);
    identity.bootstrap_port = info["disaggregation_bootstrap_port"].as_u64();
}
