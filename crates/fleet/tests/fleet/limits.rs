//! What happens when there is more than may be kept.

use std::sync::Arc;

use kvatlas_fleet::{Caveat, Fleet, Limits, State};

use crate::layers::placeholder;
use crate::rig::{Chain, Worker};
use crate::snapshots::{restore, save};

fn offload(worker: &mut Worker, seed: u64) -> Chain {
    let chain = Chain::new(seed, 1);
    worker.send(&[chain.stored(0..1), placeholder(&chain, 0, "STORAGE"), chain.removed(0..1)]);
    chain
}

#[test]
fn a_tier_that_never_evicts_is_capped() {
    let fleet = Arc::new(Fleet::new(Limits { silent_tier_blocks: 100, ..Limits::default() }));
    let mut worker = Worker::join(&fleet, "a");
    let chains: Vec<_> = (0..1010).map(|seed| offload(&mut worker, seed)).collect();
    let report = worker.stream.report();
    assert!(report.offloaded_blocks <= 100 && report.caveats == [Caveat::TierExpired]);
    assert_eq!(report.counters.expired_blocks as usize + report.offloaded_blocks, 1010);
    assert_eq!((worker.blocks(&chains[0]), worker.blocks(&chains[1009])), (0, 1));
}

#[test]
fn a_tier_that_never_evicts_ages() {
    let mut worker = Worker::alone();
    let (chain, age) = (offload(&mut worker, 1), worker.fleet.limits().silent_tier_age);
    worker.fleet.upkeep(worker.now + age / 2);
    worker.expect(&chain, 1, State::Exact);
    worker.fleet.upkeep(worker.now + age);
    worker.expect(&chain, 0, State::Partial);
}

#[test]
fn a_warm_start_does_not_renew_such_a_tier() {
    let mut worker = Worker::alone();
    offload(&mut worker, 1);
    let report = restore(&Fleet::default(), &save(&worker.stream)).unwrap()[0].report();
    assert_eq!((report.offloaded_blocks, report.caveats), (0, vec![Caveat::TierExpired]));
}

#[test]
fn the_memory_limit_holds_at_the_cost_of_the_coldest_tails() {
    let memory_bytes = 1 << 20;
    let fleet = Arc::new(Fleet::new(Limits { memory_bytes, ..Limits::default() }));
    let (mut large, mut small) = (Worker::join(&fleet, "large"), Worker::join(&fleet, "small"));
    let chain = |seed| Chain::with_block_size(seed, 200, 1);
    small.send(&[chain(0).stored(0..200)]);
    let heap = allocation_counter::measure(|| {
        for seed in 0..1000 {
            large.send(&[chain(seed).stored(0..200)]);
            large.history.last_mut().map(std::mem::take);
            assert!(fleet.memory_bytes() <= memory_bytes);
        }
    });
    assert!(heap.bytes_current <= memory_bytes as i64, "{heap:?}");
    large.expect(&chain(0), 0, State::Partial);
    large.expect(&chain(999), 200, State::Partial);
    small.expect(&chain(0), 200, State::Exact);
    let report = large.stream.report();
    assert_eq!(report.counters.shed_blocks as usize + report.blocks, 200_000);
    assert_eq!(report.caveats, [Caveat::MemoryLimit]);
}
