//! A known worker and its streams.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use kvatlas_engines::discovery::DiscoveryFault;
use kvatlas_engines::spec::DynamoRank;
use kvatlas_engines::{HttpUrl, Identity, Listing, WorkerSpec};
use kvatlas_fleet::{Fleet, State, Stream};
use kvatlas_route::{Contact, Profile, Router};
use kvatlas_stream::Source;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tracing::warn;
use utoipa::ToSchema;

use crate::activity::Activity;
use crate::incidents::{Incident, Incidents, Restarts};
use crate::outage::Outage;
use crate::registry::Registry;
use crate::reuse::Comparisons;
use crate::text::Allowance;

/// How a worker came to be known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    #[default]
    Api,
    Config,
    DialIn,
    Kubernetes,
}

#[derive(Debug)]
pub struct Worker {
    pub name: String,
    fleet: Arc<Fleet>,
    pub router: Arc<Router>,
    pub(crate) amended: Notify,
    pub(crate) check_now: Notify,
    has_new_rank: Notify,
    /// Its next report of its load is worth having at full pace.
    pub(crate) report_wanted: Notify,
    /// One for all its streams, so that a reader has ended before the one that replaces it begins.
    pub(crate) ingest: Handle,
    /// The registry's.
    generation: Arc<AtomicU64>,
    pub(crate) is_doubted: AtomicBool,
    pub reuse: Mutex<Comparisons>,
    pub(crate) restarts: Mutex<Restarts>,
    incidents: Arc<Incidents>,
    pub(crate) activity: Activity,
    pub(crate) allowance: Allowance,
    inner: Mutex<Inner>,
}

#[derive(Debug)]
struct Inner {
    view: WorkerView,
    discovered_adapter_paths: BTreeMap<String, String>,
    task: Option<AbortHandle>,
    closed: bool,
}

/// A worker at one moment.
#[derive(Clone, Debug)]
pub struct WorkerView {
    pub origin: Origin,
    pub spec: WorkerSpec,
    /// By the rank that their sockets were expected to carry.
    pub slots: BTreeMap<u32, Slot>,
    /// Its kind, and its message.
    pub discovery_error: Option<(DiscoveryFault, String)>,
    pub identity: Arc<Identity>,
    pub contact: Contact,
    /// Where its URL leads.
    address: Option<SocketAddr>,
    /// While its health checks fail.
    pub outage: Option<Outage>,
    /// The last one that it has shown, be it to a client's key.
    listing: Option<Arc<Listing>>,
    numbering: Option<Numbering>,
}

/// How a node whose first rank is not 0 numbers its ranks in requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Numbering {
    AsInEvents,
    FromZero,
}

#[derive(Clone, Debug)]
pub struct Slot {
    pub stream: Arc<Stream>,
    pub source: Option<Source>,
}

impl WorkerView {
    pub fn streams(&self) -> impl Iterator<Item = &Arc<Stream>> {
        self.slots.values().map(|slot| &slot.stream)
    }

    pub fn listed_names(&self) -> Option<Arc<BTreeSet<String>>> {
        self.listing.as_ref().map(|it| it.all.clone())
    }

    /// Whether the first tries to reach it and its events have ended, well or badly.
    pub(crate) fn is_settled(&self) -> bool {
        let is_tried = |stream: &Arc<Stream>| match stream.state() {
            State::Connecting => self.spec.dials_in || stream.report().error.is_some(),
            state => state != State::Recovering,
        };
        let is_asked = self.spec.url.is_none() || self.contact != Contact::Never || self.outage.is_some();
        is_asked
            && (self.discovery_error.is_some() || (!self.slots.is_empty() && self.streams().all(is_tried)))
    }

    /// Whether a request's rank may mean another one than the events' rank of that number.
    fn has_two_numberings(&self) -> bool {
        self.identity.quirks().may_count_ranks_locally
            && self.slots.len() > 1
            && self.streams().zip(0..).any(|(stream, position)| stream.rank() != position)
    }

    fn contact_for_routing(&self) -> Contact {
        if self.spec.cordoned { Contact::Failing } else { self.contact }
    }
}

impl Inner {
    fn pass_on_hints(&self) {
        let hints = self.view.spec.hash_hints(&self.discovered_adapter_paths);
        self.view.slots.values().for_each(|slot| slot.stream.set_hash_hints(hints.clone()));
    }
}

impl Worker {
    pub fn new(name: &str, origin: Origin, spec: WorkerSpec, registry: &Registry) -> Self {
        let view = WorkerView {
            origin,
            identity: Identity::declared(&spec).into(),
            address: spec.url.as_ref().and_then(HttpUrl::literal_address),
            spec,
            slots: BTreeMap::new(),
            discovery_error: None,
            contact: Contact::Never,
            outage: None,
            listing: None,
            numbering: None,
        };
        Self {
            name: name.to_owned(),
            fleet: registry.fleet.clone(),
            router: registry.router.clone(),
            amended: Notify::new(),
            check_now: Notify::new(),
            has_new_rank: Notify::new(),
            report_wanted: Notify::new(),
            ingest: registry.runtimes.next_ingest().clone(),
            generation: registry.generation.clone(),
            is_doubted: false.into(),
            reuse: Mutex::default(),
            restarts: Mutex::default(),
            incidents: registry.incidents.clone(),
            activity: Activity::default(),
            allowance: Allowance::default(),
            inner: Mutex::new(Inner {
                view,
                discovered_adapter_paths: BTreeMap::new(),
                task: None,
                closed: false,
            }),
        }
    }

    pub fn view(&self) -> WorkerView {
        self.inner.lock().view.clone()
    }

    pub fn origin(&self) -> Origin {
        self.inner.lock().view.origin
    }

    /// With its model, if it came by `/register`.
    pub fn dynamo_rank(&self) -> Option<(String, DynamoRank)> {
        let spec = &self.inner.lock().view.spec;
        spec.dynamo.clone().and_then(|rank| Some((spec.model.clone()?, rank)))
    }

    pub fn streams(&self) -> Vec<Arc<Stream>> {
        self.inner.lock().view.slots.values().map(|slot| slot.stream.clone()).collect()
    }

    pub fn identity_and_ranks(&self) -> (Arc<Identity>, usize) {
        let view = &self.inner.lock().view;
        (view.identity.clone(), view.slots.len())
    }

    /// What names this rank in a request. `None` leaves the choice to the engine, which may refuse a wrong number.
    pub fn rank_in_requests(&self, rank: u32) -> Option<u32> {
        let view = &self.inner.lock().view;
        match if view.has_two_numberings() { view.numbering? } else { Numbering::AsInEvents } {
            Numbering::AsInEvents => (view.slots.len() > 1).then_some(rank),
            Numbering::FromZero => Some(view.streams().position(|it| it.rank() == rank)? as u32),
        }
    }

    /// Its highest rank, while that may have either of two numbers.
    pub(crate) fn rank_of_unknown_numbering(&self) -> Option<Arc<Stream>> {
        let view = &self.inner.lock().view;
        let highest = view.streams().max_by_key(|stream| stream.rank())?;
        let is_unknown = view.numbering.is_none() && view.has_two_numberings();
        (is_unknown && highest.rank() as usize >= view.slots.len()).then(|| highest.clone())
    }

    pub(crate) async fn await_several_ranks(&self) {
        while self.identity_and_ranks().1 < 2 {
            self.has_new_rank.notified().await;
        }
    }

    pub(crate) fn note_numbering(&self, numbering: Option<Numbering>) {
        self.inner.lock().view.numbering = numbering;
    }

    pub(crate) fn note_listing(&self, listing: Listing) {
        let view = &mut self.inner.lock().view;
        // A model that is given may be meant to set this worker apart from others that list the same name.
        let takes_aliases = view.spec.model.is_none();
        if let Some(stream) = view.streams().next() {
            listing.all.difference(&listing.bases).for_each(|name| stream.add_adapter(name));
            let aliases = listing.bases.iter().filter(|&name| takes_aliases && name != stream.model());
            aliases
                .filter(|_| listing.bases.contains(stream.model()))
                .for_each(|name| stream.add_alias(name));
        }
        if view.listing.as_deref() != Some(&listing) {
            view.listing = Some(listing.into());
            self.enrol(view, view.streams());
        }
    }

    /// With the model that it serves. `None` unless it was registered, and has told one.
    pub(crate) fn served_identity(&self) -> Option<(String, Arc<Identity>)> {
        let view = &self.inner.lock().view;
        let stream = view.streams().next().filter(|_| view.origin != Origin::DialIn)?;
        Some((stream.model().into(), view.identity.clone()))
    }

    /// `None` unless it can be sent requests now.
    pub(crate) fn answering(&self) -> Option<(HttpUrl, Arc<Identity>)> {
        let view = &self.inner.lock().view;
        let url = view.spec.url.clone().filter(|_| view.contact_for_routing() == Contact::Answering)?;
        Some((url, view.identity.clone()))
    }

    pub(crate) fn note_identity(&self, identity: Identity) {
        let view = &mut self.inner.lock().view;
        if *view.identity != identity {
            view.identity = Arc::new(identity);
            self.generation.fetch_add(1, Ordering::Release);
            self.enrol(view, view.streams());
        }
    }

    pub(crate) fn note_address(&self, address: SocketAddr) {
        let view = &mut self.inner.lock().view;
        if view.address.replace(address) != Some(address) {
            self.enrol(view, view.streams());
        }
    }

    /// Has it asked again at once, as after a transfer that failed.
    pub fn doubt_identity(&self) {
        self.is_doubted.store(true, Ordering::Relaxed);
        self.check_now.notify_one();
    }

    pub fn contact(&self) -> Contact {
        self.inner.lock().view.contact
    }

    pub fn note_contact(&self, contact: Contact, mut outage: Option<Outage>) {
        let view = &mut self.inner.lock().view;
        let note =
            |incident| self.incidents.note(incident, &self.name, None, outage.as_ref().map(|it| &*it.cause));
        match (std::mem::replace(&mut view.contact, contact), contact) {
            (Contact::Failing, Contact::Answering) => note(Incident::Recovery),
            (Contact::Never | Contact::Answering, Contact::Failing) => note(Incident::Outage),
            _ => {}
        }
        if let Some((now, before)) = outage.as_mut().zip(view.outage.as_ref()) {
            now.since = before.since;
        }
        view.outage = outage;
        view.streams().for_each(|stream| self.router.report_contact(stream, view.contact_for_routing()));
    }

    fn enrol<'a>(&self, view: &WorkerView, streams: impl IntoIterator<Item = &'a Arc<Stream>>) {
        let profile = Arc::new(Profile {
            address: view.address,
            names: view.listed_names(),
            ..view.identity.profile(&view.spec)
        });
        // A new rank changes the others' traits too.
        let traits = view.identity.traits(&view.spec, view.slots.len());
        view.slots.values().for_each(|slot| slot.stream.set_traits(traits));
        for stream in streams {
            self.router.enrol(stream, profile.clone());
            self.router.report_contact(stream, view.contact_for_routing());
        }
    }

    fn close_stream(&self, stream: &Stream) {
        self.generation.fetch_add(1, Ordering::Release);
        self.router.withdraw(stream);
        self.fleet.close(stream);
    }

    /// Takes the new registration if it leads to the same streams.
    pub(crate) fn amend(&self, origin: Origin, spec: &WorkerSpec) -> bool {
        let inner = &mut *self.inner.lock();
        let view = &mut inner.view;
        let is_same = view.origin != Origin::DialIn && view.spec.follows_like(spec);
        if is_same {
            if view.spec.url != spec.url {
                (view.contact, view.outage) = (Contact::Never, None);
                view.address = spec.url.as_ref().and_then(HttpUrl::literal_address);
            }
            if (&view.spec.url, view.spec.role, view.spec.engine) != (&spec.url, spec.role, spec.engine) {
                view.identity = Identity::declared(spec).into();
                view.listing = None;
                self.amended.notify_waiters();
            }
            (view.origin, view.spec) = (origin, spec.clone());
            self.enrol(view, view.streams());
            inner.pass_on_hints();
        }
        is_same
    }

    pub(crate) fn note_adapter_paths(&self, paths: BTreeMap<String, String>) {
        let inner = &mut *self.inner.lock();
        inner.discovered_adapter_paths = paths;
        inner.pass_on_hints();
    }

    /// The task ends with the worker.
    pub(crate) fn own_task(&self, task: AbortHandle) {
        self.inner.lock().task = Some(task);
    }

    /// The stream in a slot, a new one unless it has this model already. `None` once the worker is gone.
    pub fn stream(&self, slot: u32, model: &str, source: Option<&Source>) -> Option<Arc<Stream>> {
        let Inner { view, discovered_adapter_paths, closed: false, .. } = &mut *self.inner.lock() else {
            return None;
        };
        let stream = match view.slots.remove(&slot) {
            Some(Slot { stream, .. }) if stream.model() == model => stream,
            other => {
                other.inspect(|old| self.close_stream(&old.stream));
                self.generation.fetch_add(1, Ordering::Release);
                let stream = self.fleet.open(&self.name, slot, model, view.spec.options());
                stream.set_hash_hints(view.spec.hash_hints(discovered_adapter_paths));
                stream
            }
        };
        view.slots.insert(slot, Slot { stream: stream.clone(), source: source.cloned() });
        self.enrol(view, [&stream]);
        self.has_new_rank.notify_one();
        Some(stream)
    }

    /// Closes the other streams, and returns how many are left.
    pub fn retain(&self, mut keep: impl FnMut(u32, &Arc<Stream>) -> bool) -> usize {
        let slots = &mut self.inner.lock().view.slots;
        for (_, gone) in slots.extract_if(.., |&slot, Slot { stream, .. }| !keep(slot, stream)) {
            self.close_stream(&gone.stream);
        }
        slots.len()
    }

    pub(crate) fn note_discovery(&self, error: Option<(DiscoveryFault, String)>) {
        let before = std::mem::replace(&mut self.inner.lock().view.discovery_error, error.clone());
        if let Some((_, cause)) = error.filter(|(kind, _)| before.is_none_or(|(before, _)| before != *kind)) {
            warn!(worker = self.name, cause, "discovery failed; trying again");
        }
    }

    pub fn close(&self) {
        let task = {
            let mut inner = self.inner.lock();
            inner.closed = true;
            inner.task.take()
        };
        task.inspect(|task| task.abort());
        self.retain(|_, _| false);
    }
}
