//! The ranks that one model's requests can go to.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashMap;
use kvatlas_fleet::{State, Stream};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use utoipa::ToSchema;

use crate::affinity::Affinity;
use crate::ejection::Record;
use crate::load::Books;
use crate::queue::Lanes;
use crate::sessions::Sessions;
use crate::usage::PoolUsage;
use crate::{Compat, Reason, WaiterId};

/// Until a request has shown what is usual.
const FIRST_USUAL_TOKENS: f32 = 1024.0;
const MAX_PRESSURE: f32 = 2.0;

/// What is known of a worker apart from its events.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile {
    pub url: Option<String>,
    /// Where that leads.
    pub address: Option<SocketAddr>,
    pub role: Role,
    pub compat: Compat,
    /// It has answered the questions about its factors.
    pub is_identified: bool,
    /// As a decode worker it cannot compute a prompt itself.
    pub needs_prefill: bool,
    /// As a decode worker it takes whole requests while its model has no prefill worker.
    pub serves_alone: bool,
    /// Those in its list of models, adapters included. `None` if it has not shown the list.
    pub names: Option<Arc<BTreeSet<String>>>,
}

impl Profile {
    pub fn lists(&self, name: &str) -> Option<bool> {
        self.names.as_ref().map(|names| names.contains(name))
    }

    /// Until a worker has been asked, all its factors are unknown and it would pair with any.
    pub fn is_ready(&self) -> bool {
        self.role == Role::Both || self.is_identified || self.url.is_none()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    #[default]
    Both,
    Prefill,
    Decode,
}

/// What has come of asking a worker over HTTP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Contact {
    /// It has never answered, so it may be starting, or out of our reach alone.
    #[default]
    Never,
    Answering,
    /// It has stopped answering, or says that it cannot serve.
    Failing,
}

/// Requests go only to the best of these that any candidate has, and never to the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Health {
    /// It answers over HTTP, or has no URL and its stream is connected.
    Healthy,
    /// Its stream is connected, but its URL has never answered.
    Unconfirmed,
    /// It passes its checks, but its requests have failed.
    Ejected,
    /// Nothing has ever been heard from it.
    #[default]
    Unheard,
    Unhealthy,
}

impl Health {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Debug)]
pub(crate) struct Target {
    pub(crate) stream: Arc<Stream>,
    pub(crate) profile: Arc<Profile>,
    pub(crate) contact: Contact,
    /// No other target, nor this one after a restart, has the same.
    pub(crate) incarnation: u64,
    pub(crate) restarts: u64,
    pub(crate) clears: u64,
    pub(crate) books: Books,
    pub(crate) record: Record,
    /// How young the blocks are that it evicts: 1 for the pool's mean, and 0 while it has room.
    pub(crate) pressure: f32,
    /// `None` until its cache has been full.
    pub(crate) capacity_tokens: Option<u64>,
    /// What its engine says of that.
    pub(crate) told_capacity_tokens: Option<u64>,
    /// A request that has been called from the queue, and until when.
    pub(crate) reserved_for: Option<(WaiterId, Instant)>,
}

impl Target {
    #[inline]
    pub(crate) fn has_events(&self) -> bool {
        self.stream.state().is_scored()
    }

    /// Whether it can be given the next request of the queue.
    pub(crate) fn is_free(&self, now: Instant) -> bool {
        self.reserved_for.is_none_or(|(_, until)| now >= until) && !self.books.is_busy(now)
    }

    #[inline]
    pub(crate) fn health(&self) -> Health {
        let checked = match self.contact {
            Contact::Answering => Health::Healthy,
            Contact::Failing => Health::Unhealthy,
            Contact::Never => match self.stream.state() {
                State::Down => Health::Unhealthy,
                State::Connecting => Health::Unheard,
                _ if self.profile.url.is_some() => Health::Unconfirmed,
                _ => Health::Healthy,
            },
        };
        if self.record.is_ejected() { checked.max(Health::Ejected) } else { checked }
    }
}

#[derive(Debug)]
pub(crate) struct Pool {
    /// By their streams' seats.
    pub(crate) targets: Vec<Option<Target>>,
    /// Those of each worker's ranks, for what peers say of it.
    pub(crate) seats: HashMap<String, SmallVec<[usize; 1]>>,
    /// The seat from which round robin goes on.
    pub(crate) next_seat: usize,
    /// A fading mean of the tokens that a request has to compute.
    pub(crate) usual_tokens: f32,
    /// Some target only prefills or only decodes.
    pub(crate) is_split: bool,
    /// Some target had no events at the last upkeep, or has been added since.
    pub(crate) may_lack_events: bool,
    pub(crate) affinity: Affinity,
    pub(crate) sessions: Sessions,
    pub(crate) lanes: Lanes,
    pub(crate) usage: PoolUsage,
}

impl Pool {
    pub(crate) fn new(next_seat: usize) -> Self {
        Self {
            targets: Vec::new(),
            seats: HashMap::new(),
            next_seat,
            usual_tokens: FIRST_USUAL_TOKENS,
            is_split: false,
            may_lack_events: true,
            affinity: Affinity::default(),
            sessions: Sessions::default(),
            lanes: Lanes::default(),
            usage: PoolUsage::default(),
        }
    }

    /// Call it after its targets' upkeep. The `replicas` that share leases are taken to hold as many requests as this one.
    pub(crate) fn review_room(&mut self, replicas: usize, now: Instant) {
        let computes = |it: &&Target| it.profile.role != Role::Decode && it.health() != Health::Unhealthy;
        let [for_prefill, for_room] =
            [Reason::Prefill, Reason::Room].map(|reason| self.lanes.total(reason).0);
        self.usage =
            PoolUsage::of(self.targets.iter().flatten().filter(computes), for_prefill + for_room, replicas);
        self.lanes.upkeep();
        self.sessions.upkeep(&self.usage, for_room > 0, now);
    }

    pub(crate) fn review_roles(&mut self) {
        self.is_split = self.targets.iter().flatten().any(|target| target.profile.role != Role::Both);
    }

    pub(crate) fn target(&mut self, seat: usize) -> Option<&mut Target> {
        self.targets.get_mut(seat)?.as_mut()
    }

    /// `evicted_last_used` has an item for each target.
    pub(crate) fn weigh_evictions(&mut self, evicted_last_used: &[Option<Instant>], now: Instant) {
        let age = |time: Instant| now.saturating_duration_since(time).as_secs_f32().max(1.0);
        let ages = || evicted_last_used.iter().flatten().copied().map(age);
        // The harmonic mean, so that one cache which has long been idle does not set the scale.
        let mean = ages().count() as f32 / ages().map(f32::recip).sum::<f32>().max(f32::MIN_POSITIVE);
        for (target, &last_used) in self.targets.iter_mut().flatten().zip(evicted_last_used) {
            target.pressure = match (last_used, target.stream.state()) {
                (Some(time), _) => (mean / age(time)).min(MAX_PRESSURE),
                (None, State::Idle | State::Exact) => 0.0,
                // Its cache may be as full as the others'.
                (None, _) => mean.min(1.0),
            };
        }
    }
}
