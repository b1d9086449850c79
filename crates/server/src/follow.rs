//! Keeps one subscription running for each rank of a registered worker.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvatlas_events::Signal;
use kvatlas_fleet::{Fleet, State, Stream};
use kvatlas_stream::{Source, subscribe};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::discovery::{self, DiscoveryError, ModelNames, Plan};
use crate::registry::Registry;
use crate::spec::Engine;
use crate::worker::{Worker, deliver};
use crate::{HttpUrl, Polled, poll_events};

/// The least and the most time between two looks at an engine's HTTP routes.
const DISCOVERY_PAUSE: Duration = Duration::from_secs(1);
const DISCOVERY_REFRESH: Duration = Duration::from_secs(60);

pub(crate) struct Follower {
    worker: Arc<Worker>,
    fleet: Arc<Fleet>,
    client: reqwest::Client,
    subscriptions: BTreeMap<u32, Subscription>,
    /// With its model, for an engine whose events are read over HTTP.
    polling: Option<(String, JoinSet<std::convert::Infallible>)>,
    link_changed: Arc<Notify>,
}

struct Subscription {
    source: Source,
    stream: Arc<Stream>,
    _task: JoinSet<std::convert::Infallible>,
}

impl Follower {
    pub(crate) fn new(worker: Arc<Worker>, registry: &Registry) -> Self {
        let (fleet, client) = (registry.fleet.clone(), registry.client.clone());
        Self {
            worker,
            fleet,
            client,
            subscriptions: BTreeMap::new(),
            polling: None,
            link_changed: Arc::default(),
        }
    }

    pub(crate) async fn run(mut self) {
        let mut pause = DISCOVERY_PAUSE;
        loop {
            let spec = self.worker.view().spec;
            let outcome =
                Box::pin(discovery::plan(&spec, &self.client)).await.and_then(|plan| self.adopt(plan));
            self.worker.note_discovery(outcome.as_ref().err().map(|error| (error.kind(), error.to_string())));
            if spec.events.is_some() && spec.model.is_some() {
                return std::future::pending().await;
            }
            // An engine without events may stay so for good, and SGLang's answer costs it work.
            let is_lasting = matches!(outcome, Err(DiscoveryError::NoRoute | DiscoveryError::EventsOff));
            pause = if is_lasting { DISCOVERY_REFRESH.min(pause * 9 / 8) } else { DISCOVERY_PAUSE };
            sleep(pause).await;
            // A restarted engine may have other ports, ranks or even another model.
            if outcome.is_ok() {
                timeout(DISCOVERY_REFRESH, self.link_changed.notified()).await.unwrap_or_default();
            }
        }
    }

    fn adopt(&mut self, Plan { names, sources }: Plan) -> Result<(), DiscoveryError> {
        names.adapters.iter().for_each(|paths| self.worker.note_adapter_paths(paths.clone()));
        let spec = self.worker.view().spec;
        if spec.dials_in {
            self.stand_in(&names);
            return Ok(());
        }
        // One failure to list its models must not end the polling.
        let is_polled =
            spec.engine.or(names.engine).map_or(self.polling.is_some(), |it| it == Engine::Trtllm);
        if let (Err(_), true, Some(url)) = (&sources, is_polled, spec.url) {
            self.stand_in(&names);
            if self.polling.as_ref().is_none_or(|(model, _)| *model != names.model) {
                self.polling = Some((names.model.clone(), self.poll(url, names.model)));
            }
            return Ok(());
        }
        self.polling = None;
        let sources = sources.inspect_err(|_| self.stand_in(&names))?;
        self.subscriptions.retain(|slot, _| sources.contains_key(slot));
        self.worker.retain(|slot, _| sources.contains_key(&slot));
        for (slot, source) in sources {
            let Some(stream) = self.worker.stream(slot, &names.model, Some(&source)) else { break };
            names.give_to(&stream);
            stream.doubt_address(false);
            let is_current = |old: &Subscription| old.source == source && Arc::ptr_eq(&old.stream, &stream);
            if !self.subscriptions.get(&slot).is_some_and(is_current) {
                self.subscriptions.remove(&slot);
                self.subscriptions.insert(slot, self.subscribe(source, stream));
            }
        }
        Ok(())
    }

    /// A stream that never connects makes the worker a target, which is then chosen by its load.
    fn stand_in(&mut self, names: &ModelNames) {
        if self.worker.retain(|_, stream| stream.model() == names.model) == 0 {
            self.subscriptions.clear();
            self.worker.stream(0, &names.model, None);
        }
        self.worker.streams().iter().for_each(|stream| names.give_to(stream));
    }

    fn poll(&self, url: HttpUrl, model: String) -> JoinSet<std::convert::Infallible> {
        let (worker, fleet, link_changed) =
            (self.worker.clone(), self.fleet.clone(), self.link_changed.clone());
        let (mut task, mut connected) = (JoinSet::new(), BTreeMap::<u32, Arc<Stream>>::new());
        let consume = move |polled: Polled| {
            let (rank, now) =
                (if let Polled::Batch(batch) = &polled { batch.rank } else { 0 }, Instant::now());
            if let Polled::Failed { cause } = polled {
                connected.clear();
                link_changed.notify_one();
                for stream in worker.streams() {
                    deliver(&fleet, &stream, Signal::Disconnected { cause }, now);
                }
                return;
            }
            if !connected.contains_key(&rank)
                && let Some(stream) = worker.stream(rank, &model, None)
            {
                deliver(&fleet, &stream, Signal::Connected { can_replay: false }, now);
                connected.insert(rank, stream);
            }
            if let (Polled::Batch(batch), Some(stream)) = (&polled, connected.get(&rank)) {
                deliver(&fleet, stream, Signal::Live { seq: batch.seq, payload: &batch.payload }, now);
            }
        };
        task.spawn(async move { poll_events(&url, consume).await });
        task
    }

    fn subscribe(&self, source: Source, stream: Arc<Stream>) -> Subscription {
        let (fleet, link_changed) = (self.fleet.clone(), self.link_changed.clone());
        let is_discovered = self.worker.view().spec.events.is_none();
        let (own_source, own_stream, mut task) = (source.clone(), stream.clone(), JoinSet::new());
        task.spawn(async move {
            let (source, stream, mut has_complained) = (own_source, own_stream, false);
            if stream.state() != State::Connecting {
                let moved = Signal::Disconnected { cause: "the engine has moved its event socket" };
                deliver(&fleet, &stream, moved, Instant::now());
            }
            let consume = |signal: Signal, now| {
                match signal {
                    Signal::Connected { .. } => link_changed.notify_one(),
                    Signal::Disconnected { cause } => {
                        // Another engine may take over a port that was chosen at random.
                        stream.doubt_address(is_discovered);
                        link_changed.notify_one();
                        if stream.state() == State::Connecting
                            && !std::mem::replace(&mut has_complained, true)
                        {
                            warn!(worker = stream.worker(), cause, "cannot connect yet; trying again");
                        }
                    }
                    _ => {}
                }
                deliver(&fleet, &stream, signal, now)
            };
            subscribe(&source, consume).await
        });
        Subscription { source, stream, _task: task }
    }
}
