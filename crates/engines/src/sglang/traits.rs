//! The ways in which an SGLang's hits fall short of its events.

use kvatlas_fleet::{StateLoss, Traits};
use serde_json::Value;

use crate::spec::release_of;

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

/// From `/server_info`, which an API key hides, and `/model_info`.
pub(super) fn of(server: &Value, model: &Value) -> Traits {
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
