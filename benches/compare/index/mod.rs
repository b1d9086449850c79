//! The indexes alone, on one thread.

#[cfg(feature = "peers")]
mod dynamo;
mod floor;
mod ours;
#[cfg(feature = "peers")]
mod smg;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kvatlas_events::EngineHash;
use kvatlas_index::{BlockKey, KeySeed};

use crate::requests::Requests;
use crate::results::{Results, print_head};
use crate::workload::{BLOCK_TOKENS, Served, Store, Workload, decode_steps, tokens_of};

/// Timing starts once the caches are full and have begun to age.
const WARM_UP_TURNOVERS: f64 = 1.5;
const MEASURED_BLOCKS: f64 = 4e6;

const FIGURES: [(&str, f64); 6] = [
    ("store, ns per block", 1.5),
    ("one-block store, ns", 1.5),
    ("remove, ns per block", 1.5),
    ("lookup with hashes ready, ns", 1.5),
    ("lookup from token ids, ns", 1.3),
    ("heap, bytes per held block", 1.5),
];

/// Each worker that has some of a prompt, and how many blocks. A lookup is timed until its answer
/// lies in memory, here or in the index's own form.
type Answer = Vec<(u32, u32)>;

/// Each method builds its index's own arguments first, and returns the time of the calls alone.
trait Contender {
    fn new(workers: usize) -> Self;
    fn store(&mut self, stores: &[(Store, Vec<BlockKey>)]) -> Duration;
    /// All of a request's evictions come merged, which is every peer's best case.
    fn remove(&mut self, removals: &[(usize, &[EngineHash])]) -> Duration;
    fn lookup(&mut self, keys: &[BlockKey], answer: &mut Answer) -> Duration;
    fn lookup_tokens(&mut self, tokens: &[u32], answer: &mut Answer) -> Duration;
    /// Called before the heap is measured.
    fn tidy(&mut self) {}
    /// Only the floor listens.
    fn foretell(&mut self, _keys: &[BlockKey], _truth: &[usize]) {}
}

fn timed(work: impl FnOnce()) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

pub fn run(requests: &Requests, workers: usize, results: &mut Results) -> Result<()> {
    type Measure = fn(&Requests, usize) -> Result<[f64; FIGURES.len()]>;
    let contenders: &[(&str, Measure)] = &[
        #[cfg(feature = "peers")]
        ("SMG", measure::<smg::Chain>),
        #[cfg(feature = "peers")]
        ("Dynamo, concurrent", measure::<dynamo::Concurrent>),
        #[cfg(feature = "peers")]
        ("Dynamo, one thread", measure::<dynamo::Single>),
        ("kvatlas", measure::<ours::Kvatlas>),
        ("Floor", measure::<floor::Floor>),
    ];
    let medians = results.medians(contenders, |(_, measure)| measure(requests, workers))?;
    let columns: Vec<_> = contenders.iter().map(|(name, _)| *name).chain(["Ratio", "Target"]).collect();
    let group = format!("{workers} workers");
    print_head(&group, &columns);
    for (at, (name, target)) in FIGURES.into_iter().enumerate() {
        if let [peers @ .., ours, floor] = &medians.iter().map(|figures| figures[at]).collect::<Vec<_>>()[..]
        {
            results.compare((&group, name), peers, *ours, *floor, target);
        }
    }
    Ok(())
}

/// Time, and the number of things done in it.
#[derive(Clone, Copy, Default)]
struct Tally(Duration, usize);

impl Tally {
    fn add(&mut self, time: Duration, count: usize) {
        *self = Self(self.0 + time, self.1 + count);
    }
}

fn measure<C: Contender>(requests: &Requests, workers: usize) -> Result<[f64; FIGURES.len()]> {
    let (mut workload, mut index) = (Workload::new(requests, workers), C::new(workers));
    while workload.turnovers() < WARM_UP_TURNOVERS {
        write(&mut index, &workload.next_round(false), &mut Default::default());
    }
    // A whole turnover at least, so that the periodic upkeep of every index is paid for.
    let end = WARM_UP_TURNOVERS + (MEASURED_BLOCKS / workload.held_blocks() as f64).max(1.0);
    let (mut writes, mut reads) = ([Tally::default(); 3], [Tally::default(); 2]);
    while workload.turnovers() < end {
        let round = workload.next_round(true);
        round.iter().try_for_each(|served| read(&mut index, served.prompt(), &served.truth, &mut reads))?;
        write(&mut index, &round, &mut writes);
    }
    workload
        .probes()
        .try_for_each(|(blocks, truth)| read(&mut index, &blocks, &truth, &mut Default::default()))?;
    index.tidy();
    let with_index = heap_bytes();
    drop(index);
    let heap = (with_index - heap_bytes()) / workload.held_blocks() as f64;
    let mean = |Tally(time, count)| time.as_nanos() as f64 / count as f64;
    let ([store, one_block, remove], [from_keys, from_tokens]) = (writes.map(mean), reads.map(mean));
    Ok([store, one_block, remove, from_keys, from_tokens, heap])
}

fn keys_of(tokens: &[u32]) -> Vec<BlockKey> {
    let mut keys = Vec::new();
    BlockKey::extend(&mut keys, tokens, BLOCK_TOKENS, KeySeed::BASE);
    keys
}

fn write(index: &mut impl Contender, round: &[Served], [store, one_block, remove]: &mut [Tally; 3]) {
    let removals = round.iter().map(|served| (served.worker, &served.evicted[..]));
    let removals: Vec<_> = removals.filter(|(_, hashes)| !hashes.is_empty()).collect();
    remove.add(index.remove(&removals), removals.iter().map(|(_, hashes)| hashes.len()).sum());
    let prefills: Vec<_> = round.iter().flat_map(Served::prefill).collect();
    for (tally, stores) in [(store, prefills), (one_block, decode_steps(round).collect())] {
        let keyed: Vec<_> = stores.iter().map(|&store| (store, keys_of(&tokens_of(store.blocks)))).collect();
        tally.add(index.store(&keyed), stores.iter().map(|store| store.blocks.len()).sum());
    }
}

/// The two kinds take turns, so that neither warms the processor's cache for the other.
fn read<C: Contender>(
    index: &mut C,
    blocks: &[EngineHash],
    truth: &[usize],
    [from_keys, from_tokens]: &mut [Tally; 2],
) -> Result<()> {
    let tokens = tokens_of(blocks);
    // Written once beforehand, like a buffer that a service reuses.
    let (keys, mut answer) = (keys_of(&tokens), vec![(1, 1); truth.len()]);
    std::hint::black_box(&mut answer).clear();
    index.foretell(&keys, truth);
    if from_keys.1 == from_tokens.1 {
        from_keys.add(index.lookup(&keys, &mut answer), 1);
    } else {
        from_tokens.add(index.lookup_tokens(&tokens, &mut answer), 1);
    }
    let mut hits = vec![0; truth.len()];
    answer.into_iter().for_each(|(worker, blocks)| hits[worker as usize] += blocks as usize);
    ensure!(hits == truth, "{} answered {hits:?}, not {:?}", std::any::type_name::<C>(), truth);
    Ok(())
}

/// With the allocator's own overhead, and without slowing it as a counting allocator would.
fn heap_bytes() -> f64 {
    // SAFETY: it takes no argument and only reads the allocator's counters, under their locks.
    let info = unsafe { libc::mallinfo2() };
    (info.uordblks + info.hblkhd) as f64
}
