//! An engine's process: a cache of plain counts that changes at random, and its own hit rule.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use kvatlas_events::{Attention, BatchWriter, EngineHash, Location};
use xxhash_rust::xxh3::xxh3_64;

const BLOCK: usize = 2;
const WINDOW_BLOCKS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layout {
    Plain,
    Window,
    Mamba,
    /// With chunks of this many blocks.
    Offload(usize),
}

/// What it means when an engine announces a prompt's first block although it has it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RootRepeats {
    Never,
    Copies,
    /// Of hits, for `kv_cache_report_mode=full`.
    Reports,
}

pub(super) struct Batch {
    pub(super) payload: Vec<u8>,
    /// Each prompt's `cached_tokens` after it.
    pub(super) truth: Vec<usize>,
}

type Counts = BTreeMap<u64, u32>;

pub(super) struct Process {
    layout: Layout,
    root_repeats: RootRepeats,
    /// Each prompt's tokens and hashes.
    chains: Vec<(Vec<u32>, Vec<EngineHash>)>,
    full: Counts,
    /// The other group, or the tier.
    second: Counts,
    pub(super) batches: Vec<Batch>,
    pub(super) was_cleared: bool,
}

/// Prompts that share many prefixes.
pub(super) fn prompts(rng: &mut Rng) -> Vec<Vec<u32>> {
    let mut prompts = vec![Vec::new()];
    for _ in 0..10 {
        let base = rng.choice(&prompts).unwrap();
        let mut prompt = base[..rng.usize(..=base.len())].to_vec();
        prompt.extend((0..rng.usize(1..12)).map(|_| rng.u32(..3)));
        prompts.push(prompt);
    }
    prompts
}

impl Process {
    pub(super) fn new(
        (layout, root_repeats): (Layout, RootRepeats),
        prompts: &[Vec<u32>],
        hash_seed: u64,
    ) -> Self {
        let hash = |prompt: &[u32], blocks: usize| {
            let bytes: Vec<u8> = prompt[..blocks * BLOCK].iter().map(|&token| token as u8).collect();
            // XXH3's own seed would not do: for short inputs, a change of seed can undo a change of token.
            EngineHash(xxh3_64(&[&hash_seed.to_le_bytes(), &bytes[..]].concat()))
        };
        let chain = |prompt: &Vec<u32>| {
            (prompt.clone(), (1..=prompt.len() / BLOCK).map(|at| hash(prompt, at)).collect())
        };
        let chains = prompts.iter().map(chain).collect();
        Self {
            layout,
            root_repeats,
            chains,
            full: Counts::new(),
            second: Counts::new(),
            batches: Vec::new(),
            was_cleared: false,
        }
    }

    pub(super) fn step(&mut self, rng: &mut Rng, timestamp: f64) -> &mut Batch {
        let mut events = BatchWriter::default();
        for _ in 0..rng.usize(1..4) {
            match rng.usize(..100) {
                0 => self.clear(&mut events),
                1..10 if self.root_repeats == RootRepeats::Reports => self.report(rng, &mut events),
                1..45 => self.compute(rng, &mut events),
                45..85 => self.evict(rng, &mut events),
                _ => self.evict_second(rng, &mut events),
            }
        }
        let truth =
            self.chains.iter().map(|(tokens, hashes)| self.cached_tokens(tokens.len(), hashes)).collect();
        self.batches.push_mut(Batch { payload: events.finish(timestamp, 0), truth })
    }

    fn second_location(&self) -> Location<'static> {
        match self.layout {
            Layout::Offload(_) => Location { medium: Some("CPU"), ..Location::default() },
            _ => Location { group: 1, ..Location::default() },
        }
    }

    fn held(&self, hashes: &[EngineHash]) -> usize {
        hashes.iter().take_while(|hash| self.full.contains_key(&hash.0)).count()
    }

    fn cached_tokens(&self, prompt_tokens: usize, hashes: &[EngineHash]) -> usize {
        let most = self.held(hashes).min(prompt_tokens.saturating_sub(1) / BLOCK);
        let has = |blocks: Range<usize>| hashes[blocks].iter().all(|hash| self.second.contains_key(&hash.0));
        let needing = |last: usize| (0..=most).rfind(|&hit| has(hit.saturating_sub(last)..hit)).unwrap();
        BLOCK
            * match self.layout {
                Layout::Plain => most,
                Layout::Window => needing(WINDOW_BLOCKS),
                Layout::Mamba => needing(1),
                Layout::Offload(chunk) => {
                    let mut end = most / chunk * chunk;
                    while end + chunk <= hashes.len() && has(end + chunk - 1..end + chunk) {
                        end += chunk;
                    }
                    if end >= most + chunk { end } else { most }
                }
            }
    }

    /// Stores part of a prompt. What it recomputes although it has it becomes a second copy.
    fn compute(&mut self, rng: &mut Rng, events: &mut BatchWriter) {
        let (tokens, hashes) = rng.choice(&self.chains).unwrap().clone();
        let held = self.held(&hashes);
        let recomputes = rng.usize(..8) == 0 && (held > 1 || self.root_repeats == RootRepeats::Copies);
        let start = held.saturating_sub(recomputes.into());
        if start == hashes.len() {
            return;
        }
        let end = rng.usize(start + 1..=hashes.len());
        let repeats_root = start == 0 && hashes[..end].iter().any(|hash| self.full.contains_key(&hash.0));
        if repeats_root && self.root_repeats == RootRepeats::Reports {
            return;
        }
        let (parent, span) =
            (hashes[..start].last().copied(), (&tokens[start * BLOCK..end * BLOCK], BLOCK as u32));
        events.stored(parent, &hashes[start..end], span, (Location::default(), Attention::Full));
        hashes[start..end].iter().for_each(|hash| *self.full.entry(hash.0).or_default() += 1);
        let mut kept: Vec<_> = hashes[start..end].iter().copied().filter(|_| rng.usize(..4) > 0).collect();
        let place = self.second_location();
        match self.layout {
            Layout::Plain => kept.clear(),
            Layout::Mamba => events.stored(parent, &kept, span, (place, Attention::Mamba)),
            Layout::Window => {
                events.stored(parent, &kept, span, (place, Attention::Window((WINDOW_BLOCKS * BLOCK) as u32)))
            }
            Layout::Offload(chunk) => {
                // In order from the start, as the connector offloads.
                let last_blocks = hashes[..end].chunks_exact(chunk).map(|chunk| chunk[chunk.len() - 1]);
                kept = last_blocks.filter(|hash| !self.second.contains_key(&hash.0)).collect();
                kept.iter()
                    .for_each(|&hash| events.stored(None, &[hash], (&[], 0), (place, Attention::Unstated)));
            }
        }
        kept.iter().for_each(|hash| *self.second.entry(hash.0).or_default() += 1);
    }

    /// Announces a GPU hit again, with every block of every group, held or not.
    fn report(&self, rng: &mut Rng, events: &mut BatchWriter) {
        let (tokens, hashes) = rng.choice(&self.chains).unwrap();
        let blocks = (self.cached_tokens(tokens.len(), hashes) / BLOCK).min(self.held(hashes));
        // Every prompt is scored all the time, so a report of exactly one would be taken for its request.
        if blocks == 0 || self.chains.iter().any(|(other, _)| other[..] == tokens[..blocks * BLOCK]) {
            return;
        }
        let second = match self.layout {
            Layout::Mamba => Some(Attention::Mamba),
            Layout::Window => Some(Attention::Window((WINDOW_BLOCKS * BLOCK) as u32)),
            Layout::Plain | Layout::Offload(_) => None,
        };
        let places = [(Location::default(), Attention::Full)]
            .into_iter()
            .chain(second.map(|it| (self.second_location(), it)));
        for place in places {
            events.stored(None, &hashes[..blocks], (&tokens[..blocks * BLOCK], BLOCK as u32), place);
        }
    }

    /// Mostly a tail, and now and then a hole.
    fn evict(&mut self, rng: &mut Rng, events: &mut BatchWriter) {
        let hashes = &rng.choice(&self.chains).unwrap().1;
        let tail = hashes.iter().rev().filter(|hash| self.full.contains_key(&hash.0));
        let skipped = if rng.usize(..6) == 0 { rng.usize(..4) } else { 0 };
        for hash in tail.skip(skipped).take(rng.usize(1..5)).copied().collect::<Vec<_>>() {
            take_one(&mut self.full, hash.0);
            events.removed(&[hash], Location::default());
        }
    }

    fn evict_second(&mut self, rng: &mut Rng, events: &mut BatchWriter) {
        if let Some(&hash) = rng.choice(self.second.keys()) {
            take_one(&mut self.second, hash);
            events.removed(&[EngineHash(hash)], self.second_location());
        }
    }

    fn clear(&mut self, events: &mut BatchWriter) {
        self.was_cleared = true;
        self.full.clear();
        if !matches!(self.layout, Layout::Offload(_)) {
            self.second.clear();
        }
        events.cleared();
    }
}

fn take_one(counts: &mut Counts, hash: u64) {
    let left = counts.remove(&hash).unwrap() - 1;
    counts.extend((left > 0).then_some((hash, left)));
}
