//! Starting from a snapshot, on disk or at another replica.

mod disk;
mod peer;

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use kvatlas_engines::{HttpUrl, WorkerSpec};
use kvatlas_fleet::{Record, SnapshotError, SnapshotReader, SnapshotWriter};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

pub(crate) use self::disk::StateDir;
use crate::registry::Registry;
use crate::worker::{Origin, Slot, Worker};

/// Among however many peers, the next gets at least this part of the time that is left.
const MAX_SHARES: usize = 4;

/// A worker in a snapshot, as JSON. The field names are part of that format.
#[derive(Serialize, Deserialize)]
struct SavedWorker {
    name: String,
    origin: Origin,
    spec: WorkerSpec,
}

pub(crate) struct WarmStart {
    pub registry: Arc<Registry>,
    pub state_dir: Option<Arc<StateDir>>,
    pub peers: Vec<HttpUrl>,
    pub token: Option<String>,
    /// For all peers together.
    pub timeout: Duration,
    pub takes_dial_in: bool,
}

impl WarmStart {
    pub(crate) async fn run(self) {
        let registry = self.registry.clone();
        registry.supervisor.watch("warm_start", self.restore_all()).await;
        registry.readiness.end_warm_start();
    }

    /// A peer comes first, since its registrations are newer than the disk's.
    async fn restore_all(self) {
        let this = Arc::new(self);
        // Blocks are restored only for workers that are known by then.
        let mut readiness = this.registry.readiness.0.subscribe();
        timeout(this.timeout, readiness.wait_for(|it| !it.awaits_pods)).await.map(drop).ok();
        let deadline = Instant::now() + this.timeout;
        let peers = peer::replicas_behind(&this.peers, this.timeout / 4).await;
        for (at, url) in peers.iter().enumerate() {
            let own = this.clone();
            let peer = url.to_string();
            // A peer that never answers must leave time for the rest.
            let patience = (deadline - Instant::now()) / (peers.len() - at).min(MAX_SHARES) as u32;
            let asked = peer::download(&this.registry.client, url, this.token.as_deref(), patience, deadline);
            let outcome = match asked.await {
                Ok(body) => match spawn_blocking(move || own.restore(body)).await {
                    Ok(outcome) => outcome.map_err(|error| error.to_string()),
                    Err(error) => Err(error.to_string()),
                },
                Err(cause) => Err(cause),
            };
            match outcome {
                Ok(streams) => {
                    info!(peer, streams, "restored from a peer");
                    break;
                }
                Err(cause) => warn!(peer, cause, "cannot start from this peer's snapshot"),
            }
        }
        let own = this.clone();
        let from_disk = move || own.state_dir.as_ref().map(|folder| folder.load(|file| own.restore(file)));
        if let Ok(Some(Some(streams))) = spawn_blocking(from_disk).await {
            info!(streams, "restored from disk");
        }
    }

    /// Returns how many streams it found a worker for. Those before a fault stay.
    fn restore(&self, input: impl Read) -> Result<usize, SnapshotError> {
        let mut reader = SnapshotReader::new(input)?;
        let mut owner = None::<Arc<Worker>>;
        let mut streams = 0;
        while let Some(record) = reader.next_record()? {
            match (record, &owner) {
                (Record::Worker(json), _) => {
                    owner = match parse_worker(&json)? {
                        SavedWorker { origin: Origin::DialIn, .. } if !self.takes_dial_in => None,
                        SavedWorker { origin: Origin::DialIn, name, .. } => {
                            self.registry.admit(&name, true).ok()
                        }
                        SavedWorker { name, origin, spec } => self.registry.revive(&name, origin, spec),
                    };
                }
                (Record::Stream(saved), Some(worker)) => {
                    let is_taken = |slot: &Slot| slot.stream.model() != saved.model();
                    if !worker.view().slots.get(&saved.slot()).is_some_and(is_taken)
                        && let Some(stream) = worker.stream(saved.slot(), saved.model(), None)
                    {
                        self.registry.fleet.restore(&stream, *saved)?;
                        streams += 1;
                    }
                }
                (Record::Stream(_), None) => {}
            }
        }
        Ok(streams)
    }
}

/// Reads a whole snapshot, and keeps none of it.
fn verify(input: impl Read) -> Result<(), SnapshotError> {
    let mut reader = SnapshotReader::new(input)?;
    while let Some(record) = reader.next_record()? {
        if let Record::Worker(json) = record {
            parse_worker(&json)?;
        }
    }
    Ok(())
}

fn parse_worker(json: &[u8]) -> Result<SavedWorker, SnapshotError> {
    serde_json::from_slice(json).map_err(|error| SnapshotError::Undecodable(error.to_string()))
}

/// Writes every worker and its streams.
pub fn save<W: Write>(registry: &Registry, output: W) -> io::Result<W> {
    let mut writer = SnapshotWriter::new(output)?;
    for worker in registry.workers() {
        let view = worker.view();
        let saved = SavedWorker { name: worker.name.clone(), origin: view.origin, spec: view.spec };
        writer.worker(&serde_json::to_vec(&saved)?)?;
        view.slots.iter().try_for_each(|(&number, slot)| writer.stream(number, &slot.stream))?;
    }
    writer.finish()
}
