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
use crate::transfer::Transfer;
use crate::{EngineApi, Identity, Quirks, RequestError, WorkerSpec};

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
            renders_like_sglang: true,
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
        identity.traits = Some(traits::of(&info, &api.json(MODEL_INFO).await?));
        identity.tells_hits = info["enable_cache_report"] == true;
        identity.prefill_waits_for_decode = info["prefill_answers_alone"] != true;
        if spec.role != Some(Role::Both) {
            note_factors(identity, &info);
        }
        Ok(())
    }

    fn declared_traits(&self, version: &Value) -> Traits {
        Traits { state_loss: StateLoss::Unknown, ..traits::of(&json!({"version": version}), &Value::Null) }
    }

    async fn weight_version(&self, api: EngineApi<'_>) -> Result<Option<String>, RequestError> {
        Ok(Some(api.json(MODEL_INFO).await?)
            .filter(Value::is_object)
            .map(|info| info["weight_version"].to_string()))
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
        request.text("lora_path")
    }

    fn is_uncached(&self, request: &ScopeFields) -> bool {
        (request.is_on("echo") && !request.is_chat() && request.members.has("logprobs"))
            || request.members.has("session_params")
            || request.is_list("lora_path")
    }

    fn transfer(&self) -> &'static dyn Transfer {
        &transfer::Bootstrap
    }
}

fn note_factors(identity: &mut Identity, info: &Value) {
    identity.role = match info["disaggregation_mode"].as_str() {
        Some("prefill") => Some(Role::Prefill),
        Some("decode") => Some(Role::Decode),
        _ => None,
    };
    identity.note("version", &info["version"]);
    identity.note("connector", &info["disaggregation_transfer_backend"]);
    identity.note("kv_cache_dtype", &info["kv_cache_dtype"]);
    identity.note("block_size", &info["page_size"]);
    identity.bootstrap_port = info["disaggregation_bootstrap_port"].as_u64();
}
