//! The index against a plain table of copy counts.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};

use kvatlas_events::EngineHash;
use kvatlas_index::{Claim, HolderId, Holding, Index};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{Chain, new_index};

const WORKERS: usize = 3;

#[derive(Clone, Debug)]
enum Action {
    Store,
    StoreOnce,
    RemoveForwards,
    RemoveBackwards,
    Settle(u64),
    Forget,
    Clear,
    Rebuild,
    Leave,
}

#[derive(Clone, Debug)]
struct Step {
    worker: usize,
    chain: prop::sample::Index,
    /// Sixteenths of the chain, so that ranges often meet.
    ends: (usize, usize),
    action: Action,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let action = prop_oneof![
        16 => Just(Action::Store),
        2 => Just(Action::StoreOnce),
        5 => Just(Action::RemoveForwards),
        5 => Just(Action::RemoveBackwards),
        6 => (0..8u64).prop_map(Action::Settle),
        2 => prop::sample::select(&[Action::Forget, Action::Clear, Action::Rebuild, Action::Leave][..]),
    ];
    let end = || prop_oneof![Just(0), Just(16), 0..=16usize];
    let step = (0..WORKERS, any::<prop::sample::Index>(), (end(), end()), action);
    vec(step.prop_map(|(worker, chain, ends, action)| Step { worker, chain, ends, action }), 1..120)
}

/// Prompts over two symbols, which share many prefixes. Some are longer than a run can be.
fn prompts() -> impl Strategy<Value = Vec<Vec<u64>>> {
    let stretch = prop_oneof![8 => Just(1), 2 => Just(13), 1 => Just(400)];
    (vec(vec(0..2u64, 1..8), 1..8), stretch).prop_map(|(prompts, stretch)| {
        prompts.iter().map(|prompt| prompt.iter().flat_map(|&key| vec![key; stretch]).collect()).collect()
    })
}

struct Worker {
    id: HolderId,
    holding: Holding,
    chains: Vec<Chain>,
    copies: HashMap<EngineHash, u32>,
}

impl Worker {
    fn all(index: &Arc<Index>, prompts: &[Vec<u64>]) -> Vec<Self> {
        let worker = |id| Self {
            id: HolderId(id),
            holding: Holding::new(index.clone(), HolderId(id)),
            chains: prompts.iter().map(|prompt| Chain::seeded((id / 2).into(), prompt.clone())).collect(),
            copies: HashMap::new(),
        };
        (0..WORKERS as u32).map(worker).collect()
    }

    fn apply(&mut self, step: &Step) {
        let chain = step.chain.get(&self.chains).clone();
        let at = |sixteenths| chain.keys.len() * sixteenths / 16;
        let blocks = at(step.ends.0.min(step.ends.1))..at(step.ends.0.max(step.ends.1));
        match step.action {
            Action::Store => self.store(&chain, blocks, Claim::AnotherCopy),
            // An orphan cannot know of a copy that lies in another orphan, so this starts at the root.
            Action::StoreOnce if self.holding.orphan_blocks() == 0 => {
                self.store(&chain, 0..blocks.end, Claim::Present)
            }
            Action::StoreOnce => {}
            Action::RemoveForwards => self.remove(chain.hashes[blocks].to_vec()),
            Action::RemoveBackwards => self.remove(chain.hashes[blocks].iter().rev().copied().collect()),
            Action::Settle(grace) => self.holding.settle(grace, |_| false),
            Action::Forget => self.holding.forget(),
            Action::Clear => self.holding.clear(|_| false),
            Action::Rebuild | Action::Leave => {
                let branches: Vec<_> = self.holding.branches().collect();
                self.holding = Holding::new(self.holding.index().clone(), self.id);
                if matches!(step.action, Action::Rebuild) {
                    branches.iter().for_each(|branch| self.holding.graft(branch));
                }
            }
        }
        if matches!(step.action, Action::Forget | Action::Clear | Action::Leave) {
            self.copies.clear();
        }
    }

    fn store(&mut self, chain: &Chain, blocks: Range<usize>, claim: Claim) {
        chain.claim(&mut self.holding, blocks.clone(), claim);
        for hash in &chain.hashes[blocks] {
            let copies = self.copies.entry(*hash).or_default();
            *copies = if claim == Claim::Present { (*copies).max(1) } else { *copies + 1 };
        }
    }

    fn remove(&mut self, hashes: Vec<EngineHash>) {
        self.holding.remove(&hashes);
        for hash in hashes {
            if let Some(copies @ 2..) = self.copies.remove(&hash) {
                self.copies.insert(hash, copies - 1);
            }
        }
    }

    fn expected(&self, prompt: usize) -> usize {
        self.chains[prompt].hashes.iter().take_while(|hash| self.copies.contains_key(hash)).count()
    }
}

fn expected(workers: &[Worker], prompt: usize) -> BTreeMap<u32, usize> {
    workers.iter().map(|worker| (worker.id.0, worker.expected(prompt))).filter(|score| score.1 > 0).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

    #[test]
    fn scores_equal_the_models(prompts in prompts(), steps in steps()) {
        let index = new_index();
        let mut workers = Worker::all(&index, &prompts);
        let mut hashes = Vec::new();
        for step in &steps {
            workers[step.worker].apply(step);
            let worker = &workers[step.worker];
            for (prompt, chain) in worker.chains.iter().enumerate() {
                prop_assert_eq!(chain.scores(&index), expected(&workers, prompt));
                prop_assert_eq!(worker.holding.trace(&chain.keys, &mut hashes), worker.expected(prompt));
                prop_assert!(chain.hashes.starts_with(&hashes));
            }
            prop_assert_eq!(worker.holding.held_blocks(), worker.copies.len());
        }
        for worker in &mut workers {
            worker.holding.clear(|_| false);
            prop_assert_eq!(worker.holding.known_blocks(), 0);
        }
    }

    /// Each worker has a writer of its own. One is filled first and then left alone: whatever the
    /// others do to the runs that it shares with them, a reader must see its score unchanged.
    #[test]
    fn concurrent_readers_see_true_scores(prompts in prompts(), steps in steps()) {
        let index = new_index();
        let mut workers = Worker::all(&index, &prompts);
        let steps_of = |id: HolderId| steps.iter().filter(move |step| step.worker == id.0 as usize);
        let (still, busy) = workers.split_first_mut().unwrap();
        steps_of(still.id).for_each(|step| still.apply(step));
        let (start, done) = (Barrier::new(WORKERS), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                start.wait();
                while !done.load(Ordering::Relaxed) {
                    for (prompt, chain) in still.chains.iter().enumerate() {
                        let scores = chain.scores(&index);
                        assert_eq!(scores.get(&still.id.0).copied().unwrap_or(0), still.expected(prompt));
                        assert!(scores.values().all(|&blocks| blocks <= chain.keys.len()));
                    }
                }
            });
            let writers: Vec<_> = busy.iter_mut().map(|worker| scope.spawn(|| {
                start.wait();
                steps_of(worker.id).for_each(|step| worker.apply(step));
            })).collect();
            let outcomes: Vec<_> = writers.into_iter().map(|writer| writer.join()).collect();
            done.store(true, Ordering::Relaxed);
            assert!(outcomes.iter().all(Result::is_ok));
        });
        for (prompt, chain) in workers[0].chains.iter().enumerate() {
            prop_assert_eq!(chain.scores(&index), expected(&workers, prompt));
        }
    }
}
