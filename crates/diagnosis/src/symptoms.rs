//! From what is known of a stream to causes and their fixes.

use kvatlas_engines::WorkerSpec;
use kvatlas_fleet::{Caveat, ErrorKind, State};
use kvatlas_hash::Algorithm;

use crate::Severity::{Advice, Degraded, Outage};
use crate::{Finding, WorkerRow, reuse};

/// A fault in the events is over after so many sound batches, or so many verified blocks.
const SOUND_BATCHES: u64 = 200;
const SOUND_BLOCKS: u64 = 2000;

const ADD_REPLAY: &str = r#"add "replay_endpoint":"tcp://*:5657" to --kv-events-config, and `replay` to a worker that is not discovered"#;
pub const SAME_TOKENS: &str = "give kvatlas the engine's own tokens: doctor --prompt compares a text with its /tokenize; check the chat template, BOS, adapter and salt";

/// The time that findings are about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Span {
    Present,
    /// All that a capture holds.
    Whole,
}

impl WorkerRow {
    pub fn findings(&self, span: Span) -> Vec<Finding> {
        if let Some(only) = self.cordon().filter(|_| self.is_meant_to_be_out()).or_else(|| self.outage()) {
            return vec![only.on(&self.name)];
        }
        let caveats = self
            .caveats
            .iter()
            .filter_map(|(&it, &why)| Some(Degraded.finding(it.name(), why, fix_for(it)?)));
        let findings = [
            self.failing_requests(),
            self.cordon(),
            self.link(),
            self.unanswered_url(),
            self.name_of_model(),
            self.replay(),
            self.model_kind(),
            self.layout(span),
            self.losses(span),
            self.mismatch(span),
            self.seeds(),
            self.runtime(),
        ];
        let of_reuse = reuse::of_requests(self.recent_reuse);
        findings.into_iter().flatten().chain(caveats).chain(of_reuse).map(|it| it.on(&self.name)).collect()
    }

    fn name_of_model(&self) -> Option<Finding> {
        let ours = self.model.as_ref()?;
        let theirs = self.listed_models.first()?;
        let cause = format!("its model is given as {ours:?}, but the engine serves {theirs:?}");
        let fix = "correct --model or the worker's `model`, or leave it out so that it is learned";
        (self.rank == 0 && !self.listed_models.contains(ours))
            .then(|| Degraded.finding("model_differs", cause, fix))
    }

    fn replay(&self) -> Option<Finding> {
        let cause = "there is no replay socket, so a late start or a lost batch cannot be made good";
        (self.events.is_some() && self.replay.is_none())
            .then(|| Advice.finding("no_replay", cause, ADD_REPLAY))
    }

    fn model_kind(&self) -> Option<Finding> {
        let WorkerSpec { url, loses_state, .. } = &self.registration;
        let is_sglang = self.hashes.algorithm == Some(Algorithm::Sglang.name());
        let cause = "this SGLang cannot be asked whether its model has Mamba or sliding-window layers, so it is taken to have none";
        (is_sglang && self.rank == 0 && self.events.is_some() && url.is_none() && loses_state.is_none()).then(
            || Advice.finding("model_kind_assumed", cause, "give the worker's `url`, or its `loses_state`"),
        )
    }

    fn layout(&self, span: Span) -> Option<Finding> {
        let cause = format!(
            "some batches or events cannot be read: {}",
            self.error.as_deref().unwrap_or("see the metrics")
        );
        let fix =
            "check that the port carries KV events; if it does, this engine release needs a newer kvatlas";
        let is_unread = self.unreadable_batches > 0 || self.caveats.contains_key(&Caveat::SkippedEvents);
        let is_over = span == Span::Present && self.sound_batches.is_none_or(|it| it >= SOUND_BATCHES);
        (is_unread && !is_over).then(|| Degraded.finding("unknown_layout", cause, fix))
    }

    fn losses(&self, span: Span) -> Option<Finding> {
        // A prefix that is in constant use is never stored again, and its continuations then stay orphans.
        let is_felt = self.state == State::Partial && (!self.has_turned_over || self.orphan_blocks > 0);
        let cause = self.error.as_deref().unwrap_or("blocks were dropped");
        if self.gaps > 0 && (span == Span::Whole || (is_felt && self.error_kind != ErrorKind::Emptied)) {
            let fix =
                "give the engine a replay_endpoint, and raise hwm and buffer_steps in --kv-events-config";
            return Some(Degraded.finding(
                "gaps",
                format!("scores are lower bounds: {cause} (gaps: {})", self.gaps),
                fix,
            ));
        }
        let fix = match self.error_kind {
            ErrorKind::Emptied => "nothing; hits count again as blocks are stored",
            _ => "start kvatlas with --state-dir or --peer, or raise buffer_steps",
        };
        // A caveat that lowers scores has a finding of its own.
        let has_loss = self.error.is_some() || self.caveats.is_empty();
        (is_felt && has_loss)
            .then(|| Advice.finding("partial", format!("scores are lower bounds: {cause}"), fix))
    }

    fn mismatch(&self, span: Span) -> Option<Finding> {
        if span == Span::Present && self.hashes.sound_blocks.is_none_or(|it| it >= SOUND_BLOCKS) {
            return None;
        }
        let count = self.hashes.mismatched;
        let seq = self.hashes.first_mismatched_batch?;
        let cause = format!(
            "hashes do not follow from their blocks' tokens (blocks: {count}; the first in batch {seq})"
        );
        let fix = "check `hash_algorithm`, `hash_seed` and `lora_paths`; vLLM before 0.17 leaves salts and media out of events";
        Some(Degraded.finding("hash_mismatch", cause, fix))
    }

    fn runtime(&self) -> Option<Finding> {
        let resolution = self.transceiver?;
        let cause = format!("{} (rule: {})", resolution.problem?, resolution.rule);
        let fix = "change that in cache_transceiver_config, and in the worker's `transceiver`";
        Some(Outage.finding("transceiver", cause, fix))
    }

    fn seeds(&self) -> Option<Finding> {
        let other = self.hashes.differ_from.as_ref()?;
        let cause =
            format!("it hashes equal blocks otherwise than {other:?}, so they cannot share or heal caches");
        let fix = "give every engine the same PYTHONHASHSEED and --prefix-caching-hash-algo";
        Some(Advice.finding("differing_seeds", cause, fix))
    }
}

/// `None` for those that are chosen, that nothing can change, or that another finding covers.
fn fix_for(caveat: Caveat) -> Option<&'static str> {
    use Caveat::*;
    Some(match caveat {
        RepeatsIgnored | SkippedEvents | SilentStateLoss | UnconfirmedBlocks => return None,
        OldLayout | HiddenScopes => "upgrade the engine: vLLM from 0.20, SGLang from 0.5.23",
        NumberedAdapter => "upgrade vLLM to 0.20 or later; no release of TensorRT-LLM names its adapters",
        NoFullAttention | UnknownHitRule => {
            "set PYTHONHASHSEED on the engine, and give it as --hash-seed; a hybrid model's offloaded hits stay only likely"
        }
        UnknownModelKind => {
            "set the worker's `loses_state`: true for a model with Mamba or sliding-window layers, else false"
        }
        PossibleDrafter => "upgrade vLLM to 0.35 or later",
        RankNotChosen => "run each rank as an engine of its own",
        MixedRanks => "give each rank its own endpoint, and set `ranks`",
        ReplayUnanswered => "check that the replay port is the engine's replay_endpoint, and that it is open",
        MemoryLimit => "raise --memory-limit",
        TierExpired => "raise --silent-tier-blocks or --silent-tier-age",
        UnplacedBlocks => "turn on self_describing_kv_events in the offloading connector, or start warm",
    })
}
