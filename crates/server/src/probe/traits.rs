//! What an engine's own pages say of the ways in which its hits fall short of its events.

use kvatlas_fleet::{Drafter, StateLoss, Traits};
use serde_json::{Value, json};

use crate::spec::{Engine, WorkerSpec, release_of};

/// SGLang tells the size of a sliding-window cache only from 0.5.17. Until then these had one.
const WINDOW_ARCHITECTURES: [&str; 10] = [
    "Llama4",
    "GptOss",
    "MiMoV2",
    "Step3p5",
    "Step3p7",
    "Gemma4",
    "Laguna",
    "Mellum",
    "Inkling",
    "UnlimitedOCR",
];

/// A build from a checkout without tags has a version below any release that publishes events.
pub(super) fn vllm_release(version: &Value) -> Option<[u32; 3]> {
    release_of(version.as_str()?).filter(|&release| release >= [0, 9, 0])
}

/// From 0.35 every drafter hashes lookahead tokens in place of dropping a block.
pub(super) fn vllm_may_drop_block(release: Option<[u32; 3]>) -> bool {
    release.is_none_or(|release| release < [0, 35, 0])
}

/// `--disable-log-stats` leaves a page that cannot tell.
pub(super) fn vllm_may_speculate(metrics: &str) -> bool {
    let has = |start| metrics.lines().any(|line| line.starts_with(start));
    has("vllm:spec_decode_") || (!metrics.is_empty() && !has("vllm:"))
}

/// What a registration alone shows.
pub(super) fn declared(spec: &WorkerSpec) -> Traits {
    let version = Value::from(spec.engine_version.as_deref());
    match spec.engine {
        Some(Engine::Vllm) => {
            Traits { clear_may_empty_tiers: false, ..of_vllm(vllm_release(&version), false, &Value::Null) }
        }
        Some(Engine::Sglang) => {
            Traits { state_loss: StateLoss::Unknown, ..of_sglang(&json!({"version": version}), &Value::Null) }
        }
        _ => Traits::default(),
    }
}

/// `config` is null outside development mode.
pub(super) fn of_vllm(release: Option<[u32; 3]>, may_speculate: bool, config: &Value) -> Traits {
    let speculative = &config["speculative_config"];
    let drops_block = |method: &str| {
        let takes_hidden_states =
            ["eagle", "mtp", "dflash", "dspark"].iter().any(|name| method.contains(name));
        takes_hidden_states && speculative["disable_eagle_block_drop"] != true
    };
    let drafter = match speculative["method"].as_str() {
        _ if !vllm_may_drop_block(release) => Drafter::None,
        // In 0.33 and 0.34 these two may keep the block.
        Some("dflash" | "dspark") if release.is_none_or(|it| it >= [0, 33, 0]) => Drafter::MayDropBlock,
        Some(method) if drops_block(method) => Drafter::DropsBlock,
        None if may_speculate && !(config.is_object() && speculative.is_null()) => Drafter::MayDropBlock,
        _ => Drafter::None,
    };
    let hides_scopes = release.is_some_and(|release| release < [0, 17, 0]);
    Traits { drafter, hides_scopes, clear_may_empty_tiers: true, ..Traits::default() }
}

/// From `/server_info`, which an API key hides, and `/model_info`.
pub(super) fn of_sglang(server: &Value, model: &Value) -> Traits {
    let release = server["version"].as_str().and_then(release_of).filter(|&release| release >= [0, 5, 0]);
    let is_before = |other| release.is_some_and(|release| release < other);
    let scheduler_has_state = |scheduler: &Value| {
        let memory = &scheduler["memory_usage"];
        scheduler["uses_mamba_radix_cache"] == true
            || [&scheduler["max_mamba_cache_size"], &memory["token_capacity_swa"]]
                .iter()
                .any(|it| it.as_u64() > Some(0))
            || memory["token_capacity_window"].as_object().is_some_and(|windows| !windows.is_empty())
    };
    let hides_window = is_before([0, 5, 17]) && server["disable_hybrid_swa_memory"] != true;
    let has_window = |name: &str| {
        // Its hits end a window early, whatever cache it has.
        name.starts_with("DeepseekV4")
            || (hides_window && WINDOW_ARCHITECTURES.iter().any(|start| name.starts_with(start)))
    };
    let loses_state = server["uses_mamba_radix_cache"] == true
        || server["internal_states"].as_array().into_iter().flatten().any(scheduler_has_state)
        || model["architectures"].as_array().into_iter().flatten().filter_map(Value::as_str).any(has_window)
        // A diffusion model rounds its hits down, and elastic experts leave the cache behind when they resize.
        || ["dllm_algorithm", "elastic_ep_backend"].iter().any(|setting| !server[setting].is_null());
    Traits {
        is_sglang: true,
        state_loss: match (loses_state, server.is_object()) {
            (true, _) => StateLoss::Silent,
            (false, true) => StateLoss::Announced,
            (false, false) => StateLoss::Unknown,
        },
        hides_scopes: server["enable_lora"] == true && is_before([0, 5, 23]),
        would_hide_salts: release.map(|release| release < [0, 5, 18]),
        ..Traits::default()
    }
}
