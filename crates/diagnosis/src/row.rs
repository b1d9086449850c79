//! What is known of one stream.

use std::collections::BTreeMap;
use std::time::Instant;

use kvatlas_dispatcher::outage::Outage;
use kvatlas_dispatcher::reuse::Reuse;
use kvatlas_dispatcher::worker::{Origin, Slot, Worker};
use kvatlas_engines::WorkerSpec;
use kvatlas_engines::discovery::DiscoveryFault;
use kvatlas_engines::trtllm::Resolution;
use kvatlas_fleet::{Caveat, ErrorKind, Fleet, Report, State, Stream};
use kvatlas_route::{Contact, Health, Load, Role, Standing};
use serde::Serialize;
use utoipa::ToSchema;

use crate::groups;

#[derive(Clone, Default, Serialize, ToSchema)]
pub struct WorkerRow {
    pub(crate) name: String,
    pub(crate) rank: u32,
    /// Null until it is discovered.
    pub(crate) model: Option<String>,
    /// The base models that the engine lists at `/v1/models`.
    pub(crate) listed_models: Vec<String>,
    /// `connecting`, `idle`, `exact`, `partial`, `recovering` or `down`.
    #[schema(value_type = String)]
    pub(crate) state: State,
    /// The last batch that scores reflect.
    pub(crate) last_seq: Option<u64>,
    /// Blocks held on the GPU.
    pub(crate) blocks: usize,
    /// Tokens in a block, once an event has shown it.
    pub(crate) block_size: Option<u32>,
    pub(crate) offloaded_blocks: usize,
    /// Blocks that wait for an unknown parent.
    pub(crate) orphan_blocks: usize,
    #[serde(skip)]
    pub(crate) has_turned_over: bool,
    /// What may make scores differ from the engine's although no batch was lost, each with its reason.
    #[schema(value_type = BTreeMap<String, String>)]
    pub(crate) caveats: BTreeMap<Caveat, &'static str>,
    /// Why the stream is not connected, or else what was last lost and why replay fails.
    pub(crate) error: Option<String>,
    #[serde(skip)]
    pub(crate) error_kind: ErrorKind,
    /// `request_failed`, `no_route`, `events_off`, `no_model` or `unusable_answer`.
    #[schema(value_type = Option<String>)]
    pub(crate) discovery_fault: Option<DiscoveryFault>,
    /// `healthy`, `unconfirmed`, `ejected`, `unheard` or `unhealthy`.
    #[schema(value_type = String)]
    pub(crate) health: Health,
    /// Why its last health check failed.
    pub(crate) health_error: Option<String>,
    #[serde(skip)]
    pub(crate) contact: Contact,
    #[serde(skip)]
    pub(crate) outage: Option<Outage>,
    #[serde(skip)]
    pub(crate) disconnected_since: Option<Instant>,
    #[serde(skip)]
    pub(crate) failing_since: Option<(Instant, bool)>,
    /// What its cache holds when it is full. Null until the engine has told it, or has evicted a block.
    pub(crate) capacity_tokens: Option<u64>,
    /// `leases`, `other_requests` and `queued_tokens`.
    #[schema(value_type = Object)]
    pub(crate) load: Load,
    pub(crate) role: Role,
    /// The hash of its group, if it has a role.
    pub(crate) group: Option<String>,
    pub(crate) transceiver: Option<Resolution>,
    /// Of the whole worker.
    pub(crate) reuse: Reuse,
    #[serde(skip)]
    pub(crate) recent_reuse: Reuse,
    /// Losses that made it forget its blocks.
    pub(crate) gaps: u64,
    pub(crate) unreadable_batches: u64,
    /// Since the last one that could not be read whole.
    #[serde(skip)]
    pub(crate) sound_batches: Option<u64>,
    pub(crate) hashes: Hashes,
    /// The event socket in use.
    pub(crate) events: Option<String>,
    /// The replay socket in use.
    pub(crate) replay: Option<String>,
    pub(crate) origin: Origin,
    pub(crate) registration: WorkerSpec,
}

/// Counts are in blocks.
#[derive(Clone, Default, Serialize, ToSchema)]
pub(crate) struct Hashes {
    /// Null until it is detected or given.
    pub(crate) algorithm: Option<&'static str>,
    pub(crate) seed: Option<String>,
    pub(crate) verified: u64,
    pub(crate) mismatched: u64,
    pub(crate) unverifiable: u64,
    pub(crate) first_mismatched_batch: Option<u64>,
    /// Verified since the last mismatch.
    #[serde(skip)]
    pub(crate) sound_blocks: Option<u64>,
    /// A worker of the same model that gives equal blocks other hashes.
    pub(crate) differ_from: Option<String>,
}

impl WorkerRow {
    /// One for each stream, or one without a model if its ranks are not known yet.
    pub(crate) fn all_of(worker: &Worker, fleet: &Fleet) -> Vec<Self> {
        let view = worker.view();
        let (discovery_fault, error) = view.discovery_error.unzip();
        let profile = view.identity.profile(&view.spec);
        let (reuse, recent_reuse) = {
            let comparisons = worker.reuse.lock();
            (comparisons.total, comparisons.recent.sum(Instant::now()))
        };
        let undiscovered = Self {
            name: worker.name.clone(),
            listed_models: view.identity.listed_models.clone(),
            error,
            discovery_fault,
            health_error: view
                .spec
                .cordoned
                .then(|| "it is cordoned".to_owned())
                .or(view.outage.as_ref().map(|it| it.cause.clone())),
            contact: view.contact,
            outage: view.outage,
            role: profile.role,
            group: (profile.role != Role::Both && profile.is_ready())
                .then(|| groups::hash_of(&profile.compat)),
            transceiver: view.identity.transceiver(&view.spec),
            reuse,
            recent_reuse,
            origin: view.origin,
            registration: view.spec,
            ..Self::default()
        };
        let row = |Slot { stream, source }: &Slot| {
            let Standing { health, load, failing_since, capacity_tokens } =
                worker.router.standing(stream, Instant::now()).unwrap_or_default();
            let events = source.as_ref().map(|source| source.events.to_string());
            let replay = source.as_ref().and_then(|source| Some(source.replay.as_ref()?.to_string()));
            Self { health, load, failing_since, capacity_tokens, events, replay, ..undiscovered.clone() }
                .with(stream, stream.report(), Some(fleet))
        };
        if view.slots.is_empty() { vec![undiscovered] } else { view.slots.values().map(row).collect() }
    }

    /// Adds what a stream shows. With its fleet, its hashes are compared with its siblings'.
    pub fn with(self, stream: &Stream, report: Report, fleet: Option<&Fleet>) -> Self {
        let (algorithm, seed) = report.hashes.scheme.unzip();
        let sibling = fleet.and_then(|fleet| fleet.sibling_with_other_hashes(stream));
        Self {
            name: stream.worker().to_owned(),
            rank: report.rank,
            model: Some(stream.model().to_owned()),
            state: report.state,
            last_seq: report.last_seq,
            blocks: report.blocks,
            block_size: report.block_size,
            offloaded_blocks: report.offloaded_blocks,
            orphan_blocks: report.orphan_blocks,
            has_turned_over: report.has_turned_over,
            caveats: report.caveats.iter().map(|&caveat| (caveat, caveat.explanation())).collect(),
            error: report.error.or(self.error),
            error_kind: report.error_kind,
            disconnected_since: report.disconnected_since,
            sound_batches: report.counters.batches_at_unreadable.map(|then| report.counters.batches - then),
            gaps: report.counters.gaps,
            unreadable_batches: report.counters.unreadable_batches,
            hashes: Hashes {
                algorithm: algorithm.map(|it| it.name()),
                seed: seed.filter(|seed| !seed.is_empty()),
                verified: report.hashes.verified,
                mismatched: report.hashes.mismatched,
                unverifiable: report.hashes.unverifiable,
                first_mismatched_batch: report.hashes.first_mismatch.map(|it| it.seq),
                sound_blocks: report.hashes.verified_at_mismatch.map(|then| report.hashes.verified - then),
                differ_from: sibling.map(|other| other.worker().to_owned()),
            },
            ..self
        }
    }
}
