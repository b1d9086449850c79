//! An engine that batches continuously, as vLLM's scheduler does.

use std::collections::VecDeque;
use std::time::Duration;

use kvatlas_events::{BatchWriter, EngineHash};
use kvatlas_route::EngineLoad;

use super::Setup;
use crate::pool::Blocks;
use crate::{Arrival, BlockPool};

const MAX_RUNNING: usize = 256;
/// While it only decodes, so many steps are taken as one, unless a request arrives.
const MAX_STEPS_AT_ONCE: usize = 32;

struct Sequence {
    key: usize,
    /// The prompt, and then all of the reply.
    tokens: Vec<u32>,
    hashes: Vec<EngineHash>,
    /// The tokens of the prompt, and of the reply so far.
    known: usize,
    /// Those of them that have their KV.
    computed: usize,
    pinned: usize,
    /// Its tokens in the step under way.
    scheduled: usize,
    /// `None` until it has been scheduled.
    cached_tokens: Option<usize>,
    has_output: bool,
}

impl Sequence {
    fn is_decoding(&self) -> bool {
        self.has_output && self.known - self.computed == 1
    }

    fn blocks(&self) -> Blocks<'_> {
        Blocks { tokens: &self.tokens, hashes: &self.hashes }
    }
}

/// What a step has brought about, for the request with that key.
pub(super) enum Progress {
    FirstToken { key: usize, cached_tokens: usize },
    End { key: usize },
}

/// Equal steps in a row.
#[derive(Clone, Copy)]
pub(super) struct Steps {
    pub(super) each: Duration,
    pub(super) count: u32,
}

pub(super) struct Worker {
    setup: Setup,
    pool: BlockPool,
    /// It keeps a copy of every block that is computed.
    offload: Option<BlockPool>,
    waiting: VecDeque<Sequence>,
    /// In the order in which they were admitted.
    running: Vec<Sequence>,
    pub(super) events: BatchWriter,
    pub(super) preemptions: usize,
}

impl Worker {
    pub(super) fn new(setup: Setup, hash_seed: u64) -> Self {
        let pool = |tokens: usize| {
            BlockPool::new(setup.block_size, tokens / setup.block_size.get() as usize, hash_seed)
        };
        Self {
            setup,
            pool: pool(setup.cache_tokens),
            offload: Some(pool(setup.offload_tokens).in_cpu_memory()).filter(|it| it.capacity() > 0),
            waiting: VecDeque::new(),
            running: Vec::new(),
            events: BatchWriter::default(),
            preemptions: 0,
        }
    }

    pub(super) fn load(&self) -> EngineLoad {
        EngineLoad {
            running: self.running.len() as u32,
            waiting: self.waiting.len() as u32,
            waiting_tokens: None,
            capacity_tokens: self.offload.is_none().then_some(self.setup.cache_tokens as u64),
        }
    }

    /// As `vllm:kv_cache_usage_perc`.
    pub(super) fn cache_usage(&self) -> f64 {
        self.pool.pinned_share()
    }

    pub(super) fn preload(&mut self, tokens: &[u32]) {
        for pool in [&mut self.pool].into_iter().chain(&mut self.offload) {
            pool.admit(tokens, &mut self.events);
        }
    }

    pub(super) fn add(&mut self, key: usize, arrival: &Arrival) {
        let known = arrival.tokens.len().max(1);
        let mut tokens = [&arrival.tokens[..], &arrival.reply].concat();
        tokens.resize(tokens.len().max(known + 1), 0);
        let mut hashes = self.pool.hashes(&tokens);
        // A sequence that is longer than the cache runs as if the rest took no room.
        hashes.truncate(self.pool.capacity());
        let sequence = Sequence {
            key,
            tokens,
            hashes,
            known,
            computed: 0,
            pinned: 0,
            scheduled: 0,
            cached_tokens: None,
            has_output: false,
        };
        self.waiting.push_back(sequence);
    }

    /// Schedules the next step. `None` if there is nothing to do.
    pub(super) fn begin(&mut self) -> Option<Steps> {
        let count = self.steps_without_change();
        let preemptions = self.preemptions;
        let mut budget = self.setup.step_tokens;
        let mut at = 0;
        while let Some(sequence) = self.running.get(at) {
            let tokens =
                if sequence.is_decoding() { count } else { budget.min(sequence.known - sequence.computed) };
            if self.schedule(at, tokens) {
                budget = budget.saturating_sub(tokens.div_ceil(count));
                at += 1;
            } else {
                self.preempt_latest();
            }
        }
        let mut loaded = 0;
        while self.preemptions == preemptions
            && budget > 0
            && let Some(from_offload) = self.admit_next()
        {
            let at = self.running.len() - 1;
            let tokens = budget.min(self.running[at].known - self.running[at].computed);
            self.schedule(at, tokens);
            budget -= tokens;
            loaded += from_offload;
        }
        (!self.running.is_empty()).then(|| Steps { each: self.step_time(loaded), count: count as u32 })
    }

    /// Takes the first `count` of the steps that were begun.
    pub(super) fn end(&mut self, count: u32, progress: &mut Vec<Progress>) {
        for sequence in &mut self.running {
            let tokens = if sequence.is_decoding() { count as usize } else { sequence.scheduled };
            sequence.computed += tokens;
            if sequence.computed < sequence.known {
                continue;
            }
            sequence.known = sequence.computed + 1;
            let is_first = !std::mem::replace(&mut sequence.has_output, true);
            if is_first {
                let cached_tokens = sequence.cached_tokens.unwrap_or(0);
                progress.push(Progress::FirstToken { key: sequence.key, cached_tokens });
            }
            if let Some(offload) =
                self.offload.as_mut().filter(|_| is_first || sequence.known == sequence.tokens.len())
            {
                let hashes = &sequence.hashes[..sequence.pinned];
                offload.admit_hashed(Blocks { hashes, ..sequence.blocks() }, &mut self.events);
            }
        }
        for sequence in self.running.extract_if(.., |it| it.known == it.tokens.len()) {
            self.pool.unpin(&sequence.hashes[..sequence.pinned]);
            progress.push(Progress::End { key: sequence.key });
        }
    }

    /// 1 unless all it has are requests that decode, with room for what they will add.
    fn steps_without_change(&self) -> usize {
        let left = |it: &Sequence| if it.is_decoding() { it.tokens.len() - it.known } else { 1 };
        let count = self.running.iter().map(left).min().unwrap_or(1).min(MAX_STEPS_AT_ONCE);
        let has_room =
            self.running.len() * count.div_ceil(self.pool.block_tokens()) <= self.pool.unpinned_blocks();
        if has_room && self.waiting.is_empty() { count } else { 1 }
    }

    /// Returns whether there was room for the blocks that these tokens fill.
    fn schedule(&mut self, at: usize, tokens: usize) -> bool {
        let sequence = &mut self.running[at];
        let filled = ((sequence.computed + tokens) / self.pool.block_tokens()).min(sequence.hashes.len());
        let range = sequence.pinned..filled.max(sequence.pinned);
        let has_room = self.pool.has_room_for(&sequence.hashes[range.clone()]);
        if has_room {
            self.pool.pin(sequence.blocks(), range.clone(), &mut self.events);
            (sequence.pinned, sequence.scheduled) = (range.end, tokens);
        }
        has_room
    }

    /// It will compute again whatever of it has been evicted by then.
    fn preempt_latest(&mut self) {
        let Some(sequence) = self.running.pop() else { return };
        self.pool.unpin(&sequence.hashes[..sequence.pinned]);
        self.waiting.push_front(Sequence { computed: 0, pinned: 0, ..sequence });
        self.preemptions += 1;
    }

    /// Admits the first waiting request if all of its prompt fits. Returns the tokens that it loads from the offload tier.
    fn admit_next(&mut self) -> Option<usize> {
        let size = self.pool.block_tokens();
        let up_to = |it: &Sequence, tokens: usize| (tokens / size).min(it.hashes.len());
        let has_place = self.running.len() < MAX_RUNNING;
        let mut sequence = self
            .waiting
            .pop_front_if(|it| has_place && self.pool.has_room_for(&it.hashes[..up_to(it, it.known)]))?;
        let reusable = &sequence.hashes[..up_to(&sequence, sequence.known - 1)];
        let on_gpu = self.pool.held(reusable) * size;
        sequence.computed = on_gpu.max(self.offload.as_ref().map_or(0, |it| it.held(reusable) * size));
        sequence.cached_tokens.get_or_insert(sequence.computed);
        let loaded = sequence.computed - on_gpu;
        self.running.push(sequence);
        Some(loaded)
    }

    fn step_time(&self, loaded: usize) -> Duration {
        let setup = &self.setup;
        let (decoding, prefilling): (Vec<_>, Vec<_>) = self.running.iter().partition(|it| it.is_decoding());
        let prefill =
            prefilling.iter().map(|it| it.scheduled).sum::<usize>() as f64 / setup.prefill_tokens_per_second;
        let decode = decoding.len().checked_sub(1).map_or(0.0, |others| {
            let context = decoding.iter().map(|it| it.known).sum::<usize>() as f64;
            setup.output_token_time.as_secs_f64() * (1.0 + setup.batch_slowdown * others as f64)
                + setup.context_token_time.as_secs_f64() * context
        });
        Duration::from_secs_f64(prefill + decode + loaded as f64 / setup.offload_tokens_per_second)
    }
}
