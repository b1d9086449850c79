//! From what is known of a stream to causes and their fixes.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Finding;
use super::reuse::Reuse;

const TURN_EVENTS_ON: &str = r#"start the engine with --kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}' (SGLang: without the first key)"#;
const BIND_OR_LISTEN: &str = r#"set "endpoint":"tcp://*:PORT" in --kv-events-config, since an engine dials any other address; or let it dial kvatlas with --events-listen"#;
const ADD_REPLAY: &str = r#"add "replay_endpoint":"tcp://*:5657" to --kv-events-config, and `replay` to a worker that is not discovered"#;
pub const SAME_TOKENS: &str = "give kvatlas the engine's own tokens: doctor --prompt compares a text with its /tokenize; check the chat template, BOS, adapter and salt";

/// The fields of a row of `GET /v1/workers` that matter here.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Row {
    pub name: String,
    pub model: Option<String>,
    pub listed_models: Vec<String>,
    pub state: String,
    pub block_size: Option<usize>,
    pub caveats: BTreeMap<String, String>,
    pub error: Option<String>,
    pub discovery_fault: Option<String>,
    pub events: Option<String>,
    pub replay: Option<String>,
    pub gaps: u64,
    pub unreadable_batches: u64,
    pub hashes: Hashes,
    pub rank: u32,
    pub reuse: Reuse,
    pub transceiver: serde_json::Value,
    pub registration: Registration,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Hashes {
    pub algorithm: Option<String>,
    pub mismatched: u64,
    pub first_mismatched_batch: Option<u64>,
    pub differ_from: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Registration {
    pub url: Option<String>,
    pub loses_state: Option<bool>,
}

impl Row {
    pub fn findings(&self) -> Vec<Finding> {
        let caveats =
            self.caveats.iter().filter_map(|(name, why)| Some(Finding::new(name, why, fix_for(name)?)));
        let findings = [
            self.link(),
            self.name_of_model(),
            self.replay(),
            self.model_kind(),
            self.layout(),
            self.losses(),
            self.mismatch(),
            self.seeds(),
            self.runtime(),
        ];
        let about_it = |finding| Finding { worker: Some(self.name.clone()), ..finding };
        findings
            .into_iter()
            .flatten()
            .chain(caveats)
            .chain(self.reuse.finding().filter(|_| self.rank == 0))
            .map(about_it)
            .collect()
    }

    fn link(&self) -> Option<Finding> {
        let error = self.error.as_ref()?;
        Some(match (self.state.as_str(), self.discovery_fault.as_deref()) {
            (_, Some("events_off")) => {
                Finding::new("events_off", "the engine publishes no KV events", TURN_EVENTS_ON)
            }
            (_, Some(_)) => Finding::new(
                "discovery_failed",
                error,
                "check the worker's `url`, or give its `events` and `model`",
            ),
            ("connecting", _) if error.contains("refused") => Finding::new(
                "nobody_bound",
                format!("{error}; if the engine is running and has events on, both sides are dialling"),
                BIND_OR_LISTEN,
            ),
            ("connecting" | "down", _) => Finding::new(
                "unreachable",
                error,
                "check that the engine is running and that its event port is open",
            ),
            _ => return None,
        })
    }

    fn name_of_model(&self) -> Option<Finding> {
        let (ours, theirs) = (self.model.as_ref()?, self.listed_models.first()?);
        let cause = format!("its model is given as {ours:?}, but the engine serves {theirs:?}");
        let fix = "correct --model or the worker's `model`, or leave it out so that it is learned";
        (self.rank == 0 && !self.listed_models.contains(ours))
            .then(|| Finding::new("model_differs", cause, fix))
    }

    fn replay(&self) -> Option<Finding> {
        let cause = "there is no replay socket, so a late start or a lost batch cannot be made good";
        (self.events.is_some() && self.replay.is_none()).then(|| Finding::new("no_replay", cause, ADD_REPLAY))
    }

    fn model_kind(&self) -> Option<Finding> {
        let Registration { url, loses_state } = &self.registration;
        let is_sglang = self.hashes.algorithm.as_deref() == Some("sglang");
        let cause = "this SGLang cannot be asked whether its model has Mamba or sliding-window layers, so it is taken to have none";
        (is_sglang && self.rank == 0 && self.events.is_some() && url.is_none() && loses_state.is_none()).then(
            || Finding::new("model_kind_assumed", cause, "give the worker's `url`, or its `loses_state`"),
        )
    }

    fn layout(&self) -> Option<Finding> {
        let cause = format!(
            "some batches or events cannot be read: {}",
            self.error.as_deref().unwrap_or("see the metrics")
        );
        let fix =
            "check that the port carries KV events; if it does, this engine release needs a newer kvatlas";
        let is_unread = self.unreadable_batches > 0 || self.caveats.contains_key("skipped_events");
        is_unread.then(|| Finding::new("unknown_layout", cause, fix))
    }

    fn losses(&self) -> Option<Finding> {
        let cause =
            format!("scores are lower bounds: {}", self.error.as_deref().unwrap_or("blocks were dropped"));
        // A caveat that lowers scores has a finding of its own.
        let has_loss = self.error.is_some() || self.gaps > 0 || self.caveats.is_empty();
        (self.state == "partial" && has_loss).then(|| match self.gaps {
            0 if self.error.as_ref().is_some_and(|error| error.contains("emptied")) => {
                Finding::new("partial", cause, "nothing; hits count again as blocks are stored")
            }
            0 => Finding::new(
                "partial",
                cause,
                "start kvatlas with --state-dir or --peer, or raise buffer_steps",
            ),
            gaps => Finding::new(
                "gaps",
                format!("{cause} (gaps: {gaps})"),
                "give the engine a replay_endpoint, and raise hwm and buffer_steps in --kv-events-config",
            ),
        })
    }

    fn mismatch(&self) -> Option<Finding> {
        let (count, seq) = (self.hashes.mismatched, self.hashes.first_mismatched_batch?);
        let cause = format!(
            "hashes do not follow from their blocks' tokens (blocks: {count}; the first in batch {seq})"
        );
        let fix = "check `hash_algorithm`, `hash_seed` and `lora_paths`; vLLM before 0.17 leaves salts and media out of events";
        Some(Finding::new("hash_mismatch", cause, fix))
    }

    fn runtime(&self) -> Option<Finding> {
        let cause = format!(
            "{} (rule: {})",
            self.transceiver["problem"].as_str()?,
            self.transceiver["rule"].as_str()?
        );
        Some(Finding::new(
            "transceiver",
            cause,
            "change that in cache_transceiver_config, and in the worker's `transceiver`",
        ))
    }

    fn seeds(&self) -> Option<Finding> {
        let other = self.hashes.differ_from.as_ref()?;
        let cause =
            format!("it hashes equal blocks otherwise than {other:?}, so they cannot share or heal caches");
        let fix = "give every engine the same PYTHONHASHSEED and --prefix-caching-hash-algo";
        Some(Finding::new("differing_seeds", cause, fix))
    }
}

/// `None` for those that are chosen, that nothing can change, or that another finding covers.
fn fix_for(caveat: &str) -> Option<&'static str> {
    Some(match caveat {
        "repeats_ignored" | "skipped_events" | "silent_state_loss" | "unconfirmed_blocks" => return None,
        "old_layout" | "hidden_scopes" => "upgrade the engine: vLLM from 0.20, SGLang from 0.5.23",
        "numbered_adapter" => "upgrade vLLM to 0.20 or later; no release of TensorRT-LLM names its adapters",
        "no_full_attention" | "unknown_hit_rule" => {
            "set PYTHONHASHSEED on the engine, and give it as --hash-seed; a hybrid model's offloaded hits stay only likely"
        }
        "unknown_model_kind" => {
            "set the worker's `loses_state`: true for a model with Mamba or sliding-window layers, else false"
        }
        "possible_drafter" => "upgrade vLLM to 0.35 or later",
        "rank_not_chosen" => "run each rank as an engine of its own",
        "mixed_ranks" => "give each rank its own endpoint, and set `ranks`",
        "replay_unanswered" => {
            "check that the replay port is the engine's replay_endpoint, and that it is open"
        }
        "memory_limit" => "raise --memory-limit",
        "tier_expired" => "raise --silent-tier-blocks or --silent-tier-age",
        "unplaced_blocks" => "turn on self_describing_kv_events in the offloading connector, or start warm",
        _ => "see docs/accuracy.md",
    })
}
