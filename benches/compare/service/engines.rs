//! A libzmq publisher for each worker, sending events in the layout of current vLLM.

use std::convert::identity;

use anyhow::{Context, Result};
use kvatlas_events::{Attention, BatchWriter, EngineHash, Location};

use super::indexer::Service;
use super::process::eventually;
use crate::workload::{BLOCK_TOKENS, Served, Store, Workload, block_hash, decode_steps, tokens_of};

/// After this many blocks the service catches up, so that its queues do not count as its index.
const WINDOW_BLOCKS: usize = 250_000;
const TIMESTAMP: f64 = 1.7e9;

pub struct Engines {
    sockets: Vec<(zmq::Socket, u64)>,
    markers: u64,
}

/// `name` gives the hash by which a block is announced.
fn stored(
    batch: &mut BatchWriter,
    Store { parent, blocks, .. }: Store,
    name: impl Fn(EngineHash) -> EngineHash,
) {
    let (hashes, tokens): (Vec<_>, _) = (blocks.iter().copied().map(&name).collect(), tokens_of(blocks));
    batch.stored(
        parent.map(name),
        &hashes,
        (&tokens, BLOCK_TOKENS as u32),
        (Location::default(), Attention::Full),
    );
}

pub fn payload(write: impl FnOnce(&mut BatchWriter)) -> Vec<u8> {
    let mut batch = BatchWriter::default();
    write(&mut batch);
    batch.finish(TIMESTAMP, 0)
}

/// A batch for each prefill, with an event for each block that its request evicts, and one for
/// each decoded block.
pub fn payloads(round: &[Served], name: impl Fn(EngineHash) -> EngineHash + Copy) -> Vec<(usize, Vec<u8>)> {
    let prefill = |served: &Served| {
        let write = |batch: &mut BatchWriter| {
            served.evicted.iter().for_each(|&hash| batch.removed(&[name(hash)], Location::default()));
            served.prefill().for_each(|store| stored(batch, store, name));
        };
        (served.worker, payload(write))
    };
    let steps = decode_steps(round).map(|store| (store.worker, payload(|batch| stored(batch, store, name))));
    round.iter().map(prefill).chain(steps).collect()
}

impl Engines {
    /// Registers the workers, and waits until the service has subscribed to all.
    pub fn join(service: &mut Service, workers: usize) -> Result<Self> {
        let mut sockets = Vec::new();
        let mut context = zmq::Context::new();
        for worker in 0..workers {
            // A context takes 1,023 sockets.
            if worker % 1000 == 999 {
                context = zmq::Context::new();
            }
            let socket = context.socket(zmq::XPUB)?;
            socket.set_sndhwm(0)?;
            socket.set_linger(0)?;
            socket.set_rcvtimeo(60_000)?;
            socket.bind("tcp://127.0.0.1:*")?;
            service.register(worker, &socket.get_last_endpoint()?.ok().context("no endpoint")?)?;
            sockets.push((socket, 0));
        }
        sockets.iter().try_for_each(|(socket, _)| socket.recv_bytes(0).map(drop))?;
        Ok(Self { sockets, markers: 0 })
    }

    pub fn send(&mut self, worker: usize, payload: &[u8]) -> Result<()> {
        let (socket, seq) = &mut self.sockets[worker];
        socket.send_multipart([&[][..], &seq.to_be_bytes(), payload], 0)?;
        *seq += 1;
        Ok(())
    }

    /// Gives each worker the first blocks of a new chain, as many as `shares` says, and waits until
    /// the service knows. By then it has applied all that was sent before. Returns the chain.
    pub fn share(&mut self, service: &mut Service, shares: &[usize]) -> Result<Vec<EngineHash>> {
        self.markers += 1;
        let longest = shares.iter().copied().max().unwrap_or(0);
        let chain: Vec<_> = (0..longest).map(|block| block_hash(self.markers << 32, block)).collect();
        for (worker, &blocks) in shares.iter().enumerate() {
            self.send(
                worker,
                &payload(|batch| {
                    stored(batch, Store { worker, parent: None, blocks: &chain[..blocks] }, identity)
                }),
            )?;
        }
        eventually(|| service.check(&tokens_of(&chain), shares))?;
        Ok(chain)
    }

    /// For kvatlas alone, which tells how far it is without a marker block.
    pub fn await_applied(&self, service: &mut Service) -> Result<()> {
        let sent: u64 = self.sockets.iter().map(|(_, next_seq)| next_seq).sum();
        eventually(|| {
            std::thread::sleep(std::time::Duration::from_millis(100));
            let applied = service.rows()?.into_iter().filter_map(|row| Some(row["last_seq"].as_u64()? + 1));
            (applied.sum::<u64>() == sent).then_some(()).context("the service is behind")
        })
    }

    pub fn catch_up(&mut self, service: &mut Service) -> Result<()> {
        let marker = self.share(service, &vec![1; self.sockets.len()])?;
        let removal = payload(|batch| batch.removed(&marker, Location::default()));
        (0..self.sockets.len()).try_for_each(|worker| self.send(worker, &removal))
    }

    /// Publishes the workload up to this many turnovers, and returns the blocks stored or removed.
    pub fn play(&mut self, service: &mut Service, workload: &mut Workload, turnovers: f64) -> Result<usize> {
        // Catching up costs two messages a worker, which must stay a small part of each window.
        let window = WINDOW_BLOCKS * self.sockets.len().div_ceil(64);
        let (mut blocks, mut windows) = (0, 0);
        while workload.turnovers() < turnovers {
            let round = workload.next_round(false);
            payloads(&round, identity)
                .iter()
                .try_for_each(|(worker, payload)| self.send(*worker, payload))?;
            blocks += round.iter().map(|served| served.stored_blocks() + served.evicted.len()).sum::<usize>();
            if blocks / window > windows {
                windows += 1;
                self.catch_up(service)?;
            }
        }
        self.catch_up(service)?;
        Ok(blocks)
    }
}

/// Compares the service's answers with the truth, for chains that are held, cut short and gone.
pub fn verify(service: &mut Service, workload: &Workload) -> Result<()> {
    workload.probes().try_for_each(|(blocks, truth)| service.check(&tokens_of(&blocks), &truth))
}
