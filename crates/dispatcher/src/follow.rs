//! Keeps one subscription running for each rank of a registered worker.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvatlas_engines::discovery::{self, DiscoveryError, ModelNames, Plan};
use kvatlas_engines::trtllm::{Polled, poll_events};
use kvatlas_engines::{HttpUrl, Quirks};
use kvatlas_events::Signal;
use kvatlas_fleet::{Fleet, State, Stream};
use kvatlas_stream::{Source, subscribe};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::registry::Registry;
use crate::worker::Worker;

/// The least and the most time between two looks at an engine that has not told its sockets.
const DISCOVERY_PAUSE: Duration = Duration::from_secs(1);
const DISCOVERY_REFRESH: Duration = Duration::from_secs(60);

struct Follower<'a> {
    worker: &'a Arc<Worker>,
    registry: &'a Arc<Registry>,
    subscriptions: BTreeMap<u32, Subscription>,
    /// With its model, for an engine whose events are read over HTTP.
    polling: Option<(String, JoinSet<Infallible>)>,
    link_changed: Arc<Notify>,
}

struct Subscription {
    source: Source,
    stream: Arc<Stream>,
    _task: JoinSet<Infallible>,
}

/// Runs until it is dropped.
pub(crate) async fn follow(worker: &Arc<Worker>, registry: &Arc<Registry>) -> Infallible {
    let run = || {
        Follower {
            worker,
            registry,
            subscriptions: BTreeMap::new(),
            polling: None,
            link_changed: Arc::default(),
        }
        .run()
    };
    // Its subscriptions end with it.
    registry.supervisor.keep_or("discovery", run, || abandon_all(worker, &registry.fleet)).await
}

fn abandon_all(worker: &Worker, fleet: &Fleet) {
    worker.streams().iter().for_each(|stream| fleet.abandon(stream, Instant::now()))
}

impl Follower<'_> {
    async fn run(mut self) {
        let mut pause = DISCOVERY_PAUSE;
        loop {
            let spec = self.worker.view().spec;
            let outcome = Box::pin(discovery::plan(&spec, &self.registry.engine_client))
                .await
                .and_then(|plan| self.adopt(plan));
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
                timeout(self.registry.pace.for_settings(), self.link_changed.notified())
                    .await
                    .unwrap_or_default();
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
            spec.engine.or(names.engine).map_or(self.polling.is_some(), |it| Quirks::of(Some(it)).is_polled);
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
                let _task = self.subscribe(source.clone(), stream.clone());
                self.subscriptions.insert(slot, Subscription { source, stream, _task });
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

    fn poll(&self, url: HttpUrl, model: String) -> JoinSet<Infallible> {
        let worker = self.worker.clone();
        let registry = self.registry.clone();
        let link_changed = self.link_changed.clone();
        let _ingest = self.worker.ingest.enter();
        JoinSet::from_iter([async move {
            let run = || read_polled(&worker, &url, &model, &registry, &link_changed);
            registry.supervisor.keep_or("subscription", run, || abandon_all(&worker, &registry.fleet)).await
        }])
    }

    fn subscribe(&self, source: Source, stream: Arc<Stream>) -> JoinSet<Infallible> {
        let (registry, link_changed) = (self.registry.clone(), self.link_changed.clone());
        let is_discovered = self.worker.view().spec.events.is_none();
        let _ingest = self.worker.ingest.enter();
        JoinSet::from_iter([async move {
            if stream.state() != State::Connecting {
                let moved = Signal::Disconnected { cause: "the engine has moved its event socket" };
                registry.deliver(&stream, moved, Instant::now());
            }
            let run = || read_subscribed(&stream, &source, is_discovered, &registry, &link_changed);
            registry
                .supervisor
                .keep_or("subscription", run, || registry.fleet.abandon(&stream, Instant::now()))
                .await
        }])
    }
}

async fn read_polled(
    worker: &Worker,
    url: &HttpUrl,
    model: &str,
    registry: &Registry,
    link_changed: &Notify,
) -> Infallible {
    let mut connected = BTreeMap::<u32, Arc<Stream>>::new();
    let consume = |polled: Polled| {
        let rank = if let Polled::Batch(batch) = &polled { batch.rank } else { 0 };
        let now = Instant::now();
        if let Polled::Failed { cause } = polled {
            connected.clear();
            link_changed.notify_one();
            for stream in worker.streams() {
                registry.deliver(&stream, Signal::Disconnected { cause }, now);
            }
            return;
        }
        if !connected.contains_key(&rank)
            && let Some(stream) = worker.stream(rank, model, None)
        {
            registry.deliver(&stream, Signal::Connected { can_replay: false }, now);
            connected.insert(rank, stream);
        }
        if let (Polled::Batch(batch), Some(stream)) = (&polled, connected.get(&rank)) {
            registry.deliver(stream, Signal::Live { seq: batch.seq, payload: &batch.payload }, now);
        }
    };
    poll_events(url, &registry.engine_client, consume).await
}

async fn read_subscribed(
    stream: &Stream,
    source: &Source,
    is_discovered: bool,
    registry: &Registry,
    link_changed: &Notify,
) -> Infallible {
    let mut has_complained = false;
    let consume = |signal: Signal, now| {
        match signal {
            Signal::Connected { .. } => link_changed.notify_one(),
            Signal::Disconnected { cause } | Signal::Refused { cause } => {
                // Another engine may take over a port that was chosen at random.
                stream.doubt_address(is_discovered);
                link_changed.notify_one();
                if stream.state() == State::Connecting && !std::mem::replace(&mut has_complained, true) {
                    warn!(worker = stream.worker(), cause, "cannot connect yet; trying again");
                }
            }
            _ => {}
        }
        registry.deliver(stream, signal, now)
    };
    subscribe(source, consume).await
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use kvatlas_events::BatchWriter;
    use kvatlas_fleet::{Entry, Journal, StreamId};
    use kvatlas_stream::{Published, Publisher};

    use super::*;
    use crate::counters::Page;
    use crate::runtime::Runtimes;
    use crate::worker::Origin;
    use crate::{Config, WorkerSpec};

    /// Stands for a fault in applying a batch.
    #[derive(Debug, Default)]
    struct PanicsOnce(AtomicBool);

    impl Journal for PanicsOnce {
        fn note(&self, _: StreamId, entry: Entry) {
            assert!(!matches!(entry, Entry::Batch { seq: 1, .. }) || self.0.swap(true, Ordering::Relaxed));
        }
    }

    #[tokio::test]
    async fn a_subscription_that_panics_is_not_scored_until_it_has_started_afresh() {
        let any_port = || "tcp://127.0.0.1:0".parse().unwrap();
        let mut engine =
            Publisher::bind(&Source { events: any_port(), replay: Some(any_port()) }).await.unwrap();
        let mut page = Page::default();
        let this = tokio::runtime::Handle::current();
        let runtimes = Runtimes::new(vec![this.clone()], this);
        let mut registry =
            crate::lifecycle::new_registry(&Config::default(), None, None, runtimes, &mut page).unwrap();
        registry.fleet = Fleet::default().with_journal(Arc::new(PanicsOnce::default())).into();
        registry.readiness.end_warm_start();
        let registry = Arc::new(registry);
        let Source { events, replay } = engine.source().clone();
        let mut spec = WorkerSpec::default();
        (spec.model, spec.events, spec.replay) = (Some("m".into()), Some(events), replay);
        let stream = registry.register("w", Origin::Api, spec).unwrap().streams().remove(0);
        let reaches = async |expected| {
            let waiting = async {
                while (stream.state(), stream.report().last_seq) != expected {
                    sleep(Duration::from_millis(1)).await;
                }
            };
            assert!(timeout(Duration::from_secs(30), waiting).await.is_ok(), "{:?}", stream.report());
        };
        for (seq, expected) in [(0, (State::Exact, Some(0))), (1, (State::Down, None))] {
            engine.republish(Published { topic: b"", seq, payload: &BatchWriter::default().finish(0.0, 0) });
            reaches(expected).await;
        }
        reaches((State::Exact, Some(1))).await;
        let mut metrics = String::new();
        prometheus_client::encoding::text::encode(&mut metrics, &page).unwrap();
        assert!(metrics.contains("task_failures_total{task=\"subscription\"} 1\n"), "{metrics}");
    }
}
