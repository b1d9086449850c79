//! Memory follows the blocks held, not the history.

use std::collections::VecDeque;

use allocation_counter::measure;
use kvatlas_index::{HolderId, Holding};

use crate::{Chain, new_index};

const PREFIX: usize = 8;

/// Unique prompts under one prefix go through a cache of about 20,000 blocks. Every `gap_every`th
/// eviction is lost in a gap.
fn churn(holding: &mut Holding, requests: u64, longest: usize, gap_every: u64) {
    let (mut random, mut live, mut blocks) = (fastrand::Rng::with_seed(3), VecDeque::<Chain>::new(), 0);
    for request in 1..=requests {
        let chain = Chain::new((0..PREFIX as u64).chain(vec![100 + request; random.usize(1..=longest)]));
        chain.store(holding, if request == 1 { 0 } else { PREFIX }..chain.keys.len());
        blocks += chain.keys.len() - PREFIX;
        live.push_back(chain);
        while blocks > 20_000 {
            let oldest = live.pop_front().unwrap();
            blocks -= oldest.keys.len() - PREFIX;
            if random.u64(..gap_every) == 0 {
                holding.forget();
            } else {
                oldest.hashes[PREFIX..].iter().rev().for_each(|hash| holding.remove(&[*hash]));
            }
        }
        holding.settle(512, |_| false);
    }
}

/// The heap after churning, and the holding's own estimate of it.
fn heap_after(requests: u64, longest: usize, gap_every: u64) -> (usize, usize) {
    let mut holding = Holding::new(new_index(), HolderId(0));
    let heap = measure(|| churn(&mut holding, requests, longest, gap_every));
    (heap.bytes_current as usize, holding.heap_bytes())
}

#[test]
fn ten_times_the_churn_takes_no_more_memory() {
    for gap_every in [u64::MAX, 20] {
        let (short, long) = (heap_after(1000, 400, gap_every).0, heap_after(10_000, 400, gap_every).0);
        assert!(long < short * 13 / 10, "{short} bytes grew to {long}");
    }
}

#[test]
fn the_estimate_is_an_upper_bound_and_not_far_off() {
    for (requests, longest) in [(40_000, 1), (5000, 20), (500, 400), (100, 4000)] {
        let (heap, estimate) = heap_after(requests, longest, u64::MAX);
        assert!(heap <= estimate && estimate < 2 * heap, "{heap} bytes estimated as {estimate}");
    }
}

#[test]
fn a_departed_worker_leaves_nothing() {
    let index = new_index();
    let heap = measure(|| churn(&mut Holding::new(index.clone(), HolderId(0)), 500, 400, 50));
    assert_eq!(heap.bytes_current, 0);
}
