//! TensorRT-LLM.

mod poll;
pub(crate) mod transceiver;
mod transfer;

use async_trait::async_trait;

pub use self::poll::{Polled, poll_events};
pub use self::transceiver::Resolution;
pub use self::transfer::{Schedule, fetch_request};
use crate::engine::Integration;
use crate::scope::ScopeFields;
use crate::transfer::Transfer;
use crate::{EngineApi, Identity, Quirks, RequestError, WorkerSpec};

pub(crate) struct Trtllm;

#[async_trait]
impl Integration for Trtllm {
    fn quirks(&self) -> Quirks {
        Quirks {
            owner: "tensorrt_llm",
            // Reading its metrics would take them away from their owner.
            load_routes: &[],
            is_polled: true,
            chooses_rank: true,
            may_count_ranks_locally: false,
            reads_adapter_after_colon: false,
            reads_extra_key: false,
            ..Quirks::UNKNOWN
        }
    }

    async fn identify(
        &self,
        api: EngineApi<'_>,
        spec: &WorkerSpec,
        identity: &mut Identity,
    ) -> Result<(), RequestError> {
        if !spec.is_paired() {
            return Ok(());
        }
        identity.note("version", &api.json("/version").await?["version"]);
        let info = api.json("/server_info").await?;
        identity.note("block_size", &info["tokens_per_block"]);
        let params = &info["disaggregated_params"];
        let endpoint = params["ctx_info_endpoint"].get(0).unwrap_or(&params["ctx_info_endpoint"]);
        identity.context_info =
            endpoint.is_string().then(|| (params["ctx_dp_rank"].clone(), endpoint.clone()));
        if identity.context_info.is_none() {
            let state = api.json("/v1/data_transceiver_state").await?;
            identity.transceiver_state = state["data_transceiver_state"].as_str().map(str::to_owned);
            identity.takes_transfer_only = api.page("/openapi.json").await?.contains("\"transfer_only\"");
        }
        Ok(())
    }

    /// Its events name no adapter, so the name only keeps the adapter's requests together.
    fn adapter_of(&self, request: &ScopeFields) -> Option<String> {
        let name = || format!("lora_request {}", request.members.small("lora_request")["lora_name"]);
        request.members.has("lora_request").then(name)
    }

    fn is_uncached(&self, request: &ScopeFields) -> bool {
        request.members.has("truncate_prompt_tokens") || request.is_on("return_context_logits")
    }

    fn transfer(&self) -> &'static dyn Transfer {
        &transfer::Disaggregated
    }
}
