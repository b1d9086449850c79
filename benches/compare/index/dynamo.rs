use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use dynamo_kv_router::indexer::{SyncIndexer, WorkerTask};
use dynamo_kv_router::protocols::{
    ExternalSequenceBlockHash, KvCacheEvent, KvCacheEventData, KvCacheRemoveData, KvCacheStoreData,
    KvCacheStoredBlockData, LocalBlockHash, OverlapScores, RouterEvent, compute_block_hash_for_seq,
};
use dynamo_kv_router::{ConcurrentRadixTreeCompressed, RadixTree};
use kvatlas_events::EngineHash;
use kvatlas_index::BlockKey;

use super::{Answer, Contender, timed};
use crate::workload::{BLOCK_TOKENS, Store};

/// What its two trees differ in.
trait Tree {
    fn start() -> Self;
    fn apply(&mut self, events: Vec<RouterEvent>) -> Duration;
    fn find(&self, keys: Vec<LocalBlockHash>) -> OverlapScores;
    fn sweep(&self) {}
}

pub struct Single(RadixTree);

impl Tree for Single {
    fn start() -> Self {
        Self(RadixTree::new())
    }

    fn apply(&mut self, events: Vec<RouterEvent>) -> Duration {
        timed(|| events.into_iter().for_each(|event| self.0.apply_event(event).expect("the event is sound")))
    }

    fn find(&self, keys: Vec<LocalBlockHash>) -> OverlapScores {
        self.0.find_matches(keys, false)
    }
}

/// It takes writes only from a queue, on a thread that it keeps.
pub struct Concurrent {
    tree: Arc<ConcurrentRadixTreeCompressed>,
    queue: flume::Sender<WorkerTask>,
    writer: Option<JoinHandle<()>>,
}

impl Tree for Concurrent {
    fn start() -> Self {
        let (tree, (queue, tasks)) = (Arc::new(ConcurrentRadixTreeCompressed::new()), flume::unbounded());
        let own = tree.clone();
        Self {
            tree,
            queue,
            writer: Some(std::thread::spawn(move || own.worker(tasks, None).expect("it ends cleanly"))),
        }
    }

    /// Counts the writer's processor time, which includes taking events off its queue.
    fn apply(&mut self, events: Vec<RouterEvent>) -> Duration {
        use nix::time::ClockId;
        let now = |clock: ClockId| Duration::from(clock.now().expect("Linux has this clock"));
        let others =
            || now(ClockId::CLOCK_PROCESS_CPUTIME_ID).saturating_sub(now(ClockId::CLOCK_THREAD_CPUTIME_ID));
        let (before, (flushed, wait)) = (others(), tokio::sync::oneshot::channel());
        for task in events.into_iter().map(WorkerTask::Event).chain([WorkerTask::Flush(flushed)]) {
            self.queue.send(task).expect("the writer lives");
        }
        wait.blocking_recv().expect("the writer lives");
        // Another thread's time is booked when it goes to sleep.
        std::thread::sleep(Duration::from_micros(50));
        others().saturating_sub(before)
    }

    fn find(&self, keys: Vec<LocalBlockHash>) -> OverlapScores {
        SyncIndexer::find_matches(&*self.tree, &keys, false)
    }

    fn sweep(&self) {
        self.tree.run_cleanup_task();
    }
}

impl Drop for Concurrent {
    fn drop(&mut self) {
        if let (Ok(()), Some(writer)) = (self.queue.send(WorkerTask::Terminate), self.writer.take()) {
            writer.join().expect("it ends cleanly");
        }
    }
}

fn event(worker: usize, data: KvCacheEventData) -> RouterEvent {
    RouterEvent::new(worker as u64, KvCacheEvent { event_id: 0, data, dp_rank: 0 })
}

fn external(hash: &EngineHash) -> ExternalSequenceBlockHash {
    ExternalSequenceBlockHash(hash.0)
}

fn timed_lookup(find: impl FnOnce() -> OverlapScores, answer: &mut Answer) -> Duration {
    let began = Instant::now();
    let (found, took) = (find(), began.elapsed());
    answer.extend(found.scores.iter().map(|(worker, &blocks)| (worker.worker_id as u32, blocks)));
    took
}

impl<T: Tree> Contender for T {
    fn new(_: usize) -> Self {
        T::start()
    }

    fn store(&mut self, stores: &[(Store, Vec<BlockKey>)]) -> Duration {
        let block = |(hash, key): (&EngineHash, &BlockKey)| KvCacheStoredBlockData {
            block_hash: external(hash),
            tokens_hash: LocalBlockHash(key.0),
            mm_extra_info: None,
        };
        let stored = |(store, keys): &(Store, Vec<BlockKey>)| {
            let (parent_hash, blocks) = (store.parent.as_ref().map(external), store.blocks.iter().zip(keys));
            let data =
                KvCacheStoreData { parent_hash, start_position: None, blocks: blocks.map(block).collect() };
            event(store.worker, KvCacheEventData::Stored(data))
        };
        self.apply(stores.iter().map(stored).collect())
    }

    fn remove(&mut self, removals: &[(usize, &[EngineHash])]) -> Duration {
        let removed = |&(worker, hashes): &(usize, &[EngineHash])| {
            let block_hashes = hashes.iter().map(external).collect();
            event(worker, KvCacheEventData::Removed(KvCacheRemoveData { block_hashes }))
        };
        self.apply(removals.iter().map(removed).collect())
    }

    fn lookup(&mut self, keys: &[BlockKey], answer: &mut Answer) -> Duration {
        let keys = keys.iter().map(|key| LocalBlockHash(key.0)).collect();
        timed_lookup(|| self.find(keys), answer)
    }

    fn lookup_tokens(&mut self, tokens: &[u32], answer: &mut Answer) -> Duration {
        timed_lookup(
            || self.find(compute_block_hash_for_seq(tokens, BLOCK_TOKENS as u32, Default::default())),
            answer,
        )
    }

    fn tidy(&mut self) {
        self.sweep();
    }
}
