//! What a fleet of LRU caches stores and evicts for the requests, and what each prompt truly hits.
//!
//! Requests come in rounds, whose evictions all precede their stores. That lets each kind of
//! operation be timed as a whole.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use kvatlas_events::EngineHash;

use crate::requests::{CHUNK_TOKENS, Requests};

pub const BLOCK_TOKENS: usize = 16;
pub const WORKER_BLOCKS: usize = 16_384;
const CHUNK_BLOCKS: usize = CHUNK_TOKENS / BLOCK_TOKENS;
/// Prefill is announced in pieces of 8,192 tokens.
const PREFILL_BLOCKS: usize = 512;
/// Their replies are decoded in turn. A round ends sooner if one worker's would overflow its cache.
const ROUND_REQUESTS_PER_WORKER: usize = 4;
const PROBES: usize = 200;
const VOCABULARY: u64 = 128_000;

fn mix(number: u64) -> u64 {
    let number = (number ^ number >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let number = (number ^ number >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    number ^ number >> 31
}

pub fn block_hash(chunk: u64, block: usize) -> EngineHash {
    EngineHash(mix(chunk.wrapping_add(block as u64)))
}

pub fn tokens_of(blocks: &[EngineHash]) -> Vec<u32> {
    let mut tokens = Vec::with_capacity(blocks.len() * BLOCK_TOKENS + 1);
    for block in blocks {
        tokens.extend((0..BLOCK_TOKENS as u64).map(|at| (mix(block.0.wrapping_add(at)) % VOCABULARY) as u32));
    }
    tokens
}

/// One request, and its effect on the worker that it went to.
pub struct Served {
    pub worker: usize,
    /// The prompt's blocks, and then the reply's.
    pub blocks: Vec<EngineHash>,
    prompt_blocks: usize,
    hit: usize,
    /// Tail first.
    pub evicted: Vec<EngineHash>,
    /// How many blocks of the prompt each worker had when the round began, if that was asked for.
    pub truth: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct Store<'a> {
    pub worker: usize,
    pub parent: Option<EngineHash>,
    pub blocks: &'a [EngineHash],
}

impl Served {
    pub fn prompt(&self) -> &[EngineHash] {
        &self.blocks[..self.prompt_blocks]
    }

    pub fn prefill(&self) -> impl Iterator<Item = Store<'_>> {
        let starts = (self.hit..self.prompt_blocks).step_by(PREFILL_BLOCKS);
        starts.map(|start| self.store(start, self.prompt_blocks.min(start + PREFILL_BLOCKS)))
    }

    fn store(&self, start: usize, end: usize) -> Store<'_> {
        Store {
            worker: self.worker,
            parent: self.blocks[..start].last().copied(),
            blocks: &self.blocks[start..end],
        }
    }

    pub fn stored_blocks(&self) -> usize {
        self.blocks.len() - self.hit
    }
}

/// The replies' blocks one by one, with the round's requests taking turns.
pub fn decode_steps(round: &[Served]) -> impl Iterator<Item = Store<'_>> {
    let longest = round.iter().map(|served| served.blocks.len() - served.prompt_blocks).max();
    (0..longest.unwrap_or(0)).flat_map(move |step| {
        let decoding = round.iter().filter(move |served| served.prompt_blocks + step < served.blocks.len());
        decoding.map(move |served| served.store(served.prompt_blocks + step, served.prompt_blocks + step + 1))
    })
}

/// A chunk's id, and how many of its blocks are meant.
type Chunk = (u64, usize);

fn blocks_of(chunks: &[Chunk]) -> Vec<EngineHash> {
    chunks.iter().flat_map(|&(id, blocks)| (0..blocks).map(move |block| block_hash(id, block))).collect()
}

#[derive(Clone, Default)]
struct Cache {
    /// The blocks held of each chunk, and when it was last used.
    chunks: HashMap<u64, (usize, u64)>,
    by_last_use: BTreeMap<u64, u64>,
    blocks: usize,
    clock: u64,
}

impl Cache {
    fn hit(&self, prompt: &[Chunk]) -> usize {
        let mut hit = 0;
        for &(id, blocks) in prompt {
            let held = self.chunks.get(&id).map_or(0, |&(held, _)| held.min(blocks));
            hit += held;
            if held < blocks {
                break;
            }
        }
        hit
    }

    /// Returns the blocks evicted.
    fn admit(&mut self, chunks: &[Chunk]) -> Vec<EngineHash> {
        for &(id, blocks) in chunks.iter().rev() {
            self.clock += 1;
            let (held, last_use) = self.chunks.entry(id).or_default();
            self.by_last_use.remove(last_use);
            self.by_last_use.insert(self.clock, id);
            self.blocks += blocks.saturating_sub(*held);
            (*held, *last_use) = (blocks.max(*held), self.clock);
        }
        let mut evicted = Vec::new();
        while self.blocks > WORKER_BLOCKS
            && let Some(oldest) = self.by_last_use.first_entry()
            && let Some((held, _)) = self.chunks.get_mut(oldest.get())
        {
            let left = held.saturating_sub(self.blocks - WORKER_BLOCKS);
            evicted.extend((left..*held).rev().map(|block| block_hash(*oldest.get(), block)));
            self.blocks -= std::mem::replace(held, left) - left;
            if left == 0 {
                self.chunks.remove(&oldest.remove());
            }
        }
        evicted
    }
}

/// Goes through the requests again and again, each time with new content but for the first chunk.
pub struct Workload<'a> {
    requests: &'a Requests,
    caches: Vec<Cache>,
    sent: usize,
    stored_blocks: usize,
}

impl<'a> Workload<'a> {
    pub fn new(requests: &'a Requests, workers: usize) -> Self {
        Self { requests, caches: vec![Cache::default(); workers], sent: 0, stored_blocks: 0 }
    }

    /// How many times over the fleet's capacity has been stored.
    pub fn turnovers(&self) -> f64 {
        self.stored_blocks as f64 / (self.caches.len() * WORKER_BLOCKS) as f64
    }

    pub fn held_blocks(&self) -> usize {
        self.caches.iter().map(|cache| cache.blocks).sum()
    }

    /// The next prompts, with what every worker has of them.
    pub fn next_round(&mut self, with_truth: bool) -> Vec<Served> {
        let (mut planned, mut touched) = (Vec::new(), vec![0; self.caches.len()]);
        while planned.len() < ROUND_REQUESTS_PER_WORKER * self.caches.len() {
            let (prompt, reply) = self.chunks_of(self.sent);
            // A chat stays with one worker.
            let home = prompt.get(1).map_or(self.sent as u64, |chunk| chunk.0);
            let worker = (mix(home) % self.caches.len() as u64) as usize;
            touched[worker] += prompt.iter().chain(&reply).map(|chunk| chunk.1).sum::<usize>();
            if touched[worker] > WORKER_BLOCKS {
                break;
            }
            let truth: Vec<_> =
                self.caches.iter().filter(|_| with_truth).map(|cache| cache.hit(&prompt)).collect();
            planned.push((worker, prompt, reply, truth));
            self.sent += 1;
        }
        let serve = |(worker, prompt, reply, truth): (usize, Vec<Chunk>, Vec<Chunk>, _)| {
            let (hit, chunks) = (self.caches[worker].hit(&prompt), [&prompt[..], &reply].concat());
            let blocks = blocks_of(&chunks);
            self.stored_blocks += blocks.len() - hit;
            let (prompt_blocks, evicted) =
                (prompt.iter().map(|chunk| chunk.1).sum(), self.caches[worker].admit(&chunks));
            Served { worker, blocks, prompt_blocks, hit, evicted, truth }
        };
        planned.into_iter().map(serve).collect()
    }

    /// Requests of every age with their replies, and what each worker still has of them.
    pub fn probes(&self) -> impl Iterator<Item = (Vec<EngineHash>, Vec<usize>)> {
        (0..self.sent).rev().step_by(self.sent.div_ceil(PROBES).max(1)).map(|number| {
            let (prompt, reply) = self.chunks_of(number);
            let chunks = [prompt, reply].concat();
            (blocks_of(&chunks), self.caches.iter().map(|cache| cache.hit(&chunks)).collect())
        })
    }

    /// A request's prompt and reply, each cut to half a cache.
    fn chunks_of(&self, number: usize) -> (Vec<Chunk>, Vec<Chunk>) {
        let (request, lap) =
            (&self.requests.0[number % self.requests.0.len()], number / self.requests.0.len());
        let sizes = |tokens: usize| {
            let blocks = (tokens / BLOCK_TOKENS).min(WORKER_BLOCKS / 2);
            (0..blocks).step_by(CHUNK_BLOCKS).map(move |start| CHUNK_BLOCKS.min(blocks - start))
        };
        let salt = |at: usize| if at == 0 { 1 } else { mix(lap as u64 + 1) };
        let prompt_ids = request.hash_ids.iter().enumerate().map(|(at, &id)| mix(id.wrapping_add(salt(at))));
        let reply_ids = (0..).map(|at| mix(mix(!(number as u64)).wrapping_add(at)));
        (
            prompt_ids.zip(sizes(request.input_length)).collect(),
            reply_ids.zip(sizes(request.output_length)).collect(),
        )
    }
}
