//! The ways in which a vLLM's hits fall short of its events.

use kvatlas_fleet::{Drafter, Traits};
use serde_json::Value;

use crate::spec::release_of;

/// A build from a checkout without tags has a version below any release that publishes events.
pub(super) fn release(version: &Value) -> Option<[u32; 3]> {
    release_of(version.as_str()?).filter(|&release| release >= [0, 9, 0])
}

/// From 0.35 every drafter hashes lookahead tokens in place of dropping a block.
pub(super) fn may_drop_block(release: Option<[u32; 3]>) -> bool {
    release.is_none_or(|release| release < [0, 35, 0])
}

/// `--disable-log-stats` leaves a page that cannot tell.
pub(super) fn may_speculate(metrics: &str) -> bool {
    let has = |start| metrics.lines().any(|line| line.starts_with(start));
    has("vllm:spec_decode_") || (!metrics.is_empty() && !has("vllm:"))
}

/// `config` is null outside development mode.
pub(super) fn of(release: Option<[u32; 3]>, may_speculate: bool, config: &Value) -> Traits {
    let speculative = &config["speculative_config"];
    let drops_block = |method: &str| {
        let takes_hidden_states =
            ["eagle", "mtp", "dflash", "dspark"].iter().any(|name| method.contains(name));
        takes_hidden_states && speculative["disable_eagle_block_drop"] != true
    };
    let drafter = match speculative["method"].as_str() {
        _ if !may_drop_block(release) => Drafter::None,
        // In 0.33 and 0.34 these two may keep the block.
        Some("dflash" | "dspark") if release.is_none_or(|it| it >= [0, 33, 0]) => Drafter::MayDropBlock,
        Some(method) if drops_block(method) => Drafter::DropsBlock,
        None if may_speculate && !(config.is_object() && speculative.is_null()) => Drafter::MayDropBlock,
        _ => Drafter::None,
    };
    let hides_scopes = release.is_some_and(|release| release < [0, 17, 0]);
    Traits { drafter, hides_scopes, clear_may_empty_tiers: true, ..Traits::default() }
}
