//! Engines that connect to us, and name themselves in their topic.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvatlas_engines::spec::{check_model, check_name};
use kvatlas_events::{MAX_RANKS, Signal, peek_rank};
use kvatlas_fleet::{State, Stream};
use kvatlas_stream::{Caller, Listener, Published};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use thiserror::Error;
use tokio::sync::Mutex as AsyncMutex;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::{debug, warn};

use crate::registry::{Refusal, Registry};
use crate::worker::Origin;

const MAX_CONNECTIONS: usize = 16_384;
/// More than one topic on a connection takes a relay.
const MAX_TOPICS: usize = 1024;
const MAX_TOPIC_BYTES: usize = 2048;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Which connection publishes for each worker and rank. The newest wins, since an engine that has
/// restarted may be back before its old connection is known to be dead.
pub(crate) struct DialIn {
    registry: Arc<Registry>,
    /// Otherwise only registered workers may dial in.
    takes_strangers: bool,
    /// Held while a stream is connected or swept, since connections are on several threads.
    admitting: Mutex<()>,
    owners: Mutex<HashMap<(String, u32), Arc<StreamSlot>>>,
}

/// Empty once the connection has been superseded.
type StreamSlot = Mutex<Option<Arc<Stream>>>;

struct Topic {
    key: (String, u32),
    slot: Arc<StreamSlot>,
}

impl Topic {
    fn stream(&self) -> Option<MappedMutexGuard<'_, Arc<Stream>>> {
        // A connected stream is down only if its worker was deleted or replaced.
        MutexGuard::try_map(self.slot.lock(), |it| it.as_mut().filter(|stream| stream.state() != State::Down))
            .ok()
    }
}

#[derive(Debug, Error)]
enum Rejection {
    #[error("its topic is not kv@NAME@MODEL")]
    Topic,
    #[error("its connection carries {MAX_TOPICS} topics already")]
    TooManyTopics,
    #[error("its rank is not below {MAX_RANKS}")]
    Rank,
    #[error("its first batch is unreadable")]
    Unreadable,
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl DialIn {
    pub(crate) fn new(registry: Arc<Registry>, takes_strangers: bool) -> Arc<Self> {
        Arc::new(Self { registry, takes_strangers, admitting: Mutex::default(), owners: Mutex::default() })
    }

    /// `connections` outlive a failure of this task, since nothing would end their streams.
    pub(crate) async fn listen(self: &Arc<Self>, listener: &Listener, connections: &AsyncMutex<JoinSet<()>>) {
        self.registry.readiness.restored().await;
        let mut connections = connections.lock().await;
        loop {
            tokio::select! {
                Some(_) = connections.join_next() => {}
                caller = listener.accept(), if connections.len() < MAX_CONNECTIONS => match caller {
                    Ok(caller) => drop(connections.spawn_on(self.clone().receive(caller), self.registry.runtimes.next_ingest())),
                    Err(error) => {
                        warn!(%error, "cannot accept an engine's connection");
                        sleep(ACCEPT_PAUSE).await;
                    }
                },
            }
        }
    }

    /// Removes the workers that have not been heard from for as long as blocks are kept.
    pub(crate) async fn sweep(&self) {
        let mut absent_since = HashMap::new();
        loop {
            sleep(SWEEP_INTERVAL).await;
            let now = Instant::now();
            let known = std::mem::take(&mut absent_since);
            for worker in self.registry.workers().iter().filter(|worker| worker.origin() == Origin::DialIn) {
                let _turn = self.admitting.lock();
                let left = worker.retain(|slot, stream| {
                    if stream.state().is_connected() {
                        return true;
                    }
                    let key = (worker.name.clone(), slot);
                    let since = known.get(&key).copied().unwrap_or(now);
                    absent_since.insert(key, since);
                    now - since < self.registry.fleet.limits().forget_after
                });
                if left == 0 {
                    let is_empty = |now: &crate::worker::Worker| now.view().slots.is_empty();
                    self.registry
                        .remove_if(&worker.name, |now| now.origin() == Origin::DialIn && is_empty(now));
                }
            }
        }
    }

    async fn receive(self: Arc<Self>, caller: Caller) {
        let mut topics = HashMap::<Vec<u8>, Topic>::new();
        let mut has_complained = false;
        let mut next_sweep = Instant::now();
        let consume = |message: Option<Published>, now| {
            let Some(message @ Published { topic, seq, payload }) = message else {
                for known in topics.values() {
                    self.tell(known, Signal::Malformed, now);
                }
                return;
            };
            let signal = Signal::Live { seq, payload };
            match topics.get(topic) {
                Some(known) if self.tell(known, signal, now) => return,
                Some(known) if self.is_held_by_another(known) => return,
                None if topics.len() == MAX_TOPICS && now >= next_sweep => {
                    next_sweep = now + SWEEP_INTERVAL;
                    let is_gone = |known: &Topic| {
                        let is_dead = known.stream().is_none();
                        is_dead && !self.is_held_by_another(known)
                    };
                    topics.extract_if(|_, known| is_gone(known)).for_each(|(_, known)| self.release(&known));
                }
                _ => {}
            }
            let has_room = topics.len() < MAX_TOPICS || topics.contains_key(topic);
            match if has_room { self.connect(message, now) } else { Err(Rejection::TooManyTopics) } {
                Ok(known) => {
                    self.tell(&known, signal, now);
                    topics.insert(topic.to_vec(), known);
                }
                Err(_) if std::mem::replace(&mut has_complained, true) => {}
                Err(cause) => {
                    let topic = format!("{:.200}", String::from_utf8_lossy(topic));
                    warn!(topic, %cause, "ignoring an engine that dialled in");
                }
            }
        };
        let ending = self.registry.supervisor.watch("subscription", caller.receive(consume)).await;
        let cause = ending.map(|error| error.to_string());
        debug!(cause, "an engine's connection has ended");
        for known in topics.into_values() {
            match (&cause, known.stream()) {
                (Some(cause), Some(stream)) => {
                    self.registry.deliver(&stream, Signal::Disconnected { cause }, Instant::now());
                }
                (None, Some(stream)) => self.registry.fleet.abandon(&stream, Instant::now()),
                (_, None) => {}
            }
            self.release(&known);
        }
    }

    fn release(&self, known: &Topic) {
        let _turn = self.admitting.lock();
        if !self.is_held_by_another(known) {
            self.owners.lock().remove(&known.key);
        }
    }

    /// Returns whether the topic still leads to a stream.
    #[inline]
    fn tell(&self, known: &Topic, signal: Signal, now: Instant) -> bool {
        known.stream().map(|stream| self.registry.deliver(&stream, signal, now)).is_some()
    }

    fn is_held_by_another(&self, known: &Topic) -> bool {
        self.owners.lock().get(&known.key).is_some_and(|slot| !Arc::ptr_eq(slot, &known.slot))
    }

    fn connect(&self, message: Published, now: Instant) -> Result<Topic, Rejection> {
        let (name, model) = parse_topic(message.topic).ok_or(Rejection::Topic)?;
        let rank = peek_rank(message.payload).map_err(|_| Rejection::Unreadable)?.unwrap_or(0);
        if rank >= MAX_RANKS {
            return Err(Rejection::Rank);
        }
        let _turn = self.admitting.lock();
        let worker = self.registry.admit(name, self.takes_strangers)?;
        // A registered worker's model is the one that it serves, whatever its topic says.
        let served = worker.streams().pop().filter(|_| worker.origin() != Origin::DialIn);
        let stream = worker
            .stream(rank, served.as_ref().map_or(model, |it| it.model()), None)
            .ok_or(Refusal::NameTaken)?;
        let known =
            Topic { key: (worker.name.clone(), rank), slot: Arc::new(Mutex::new(Some(stream.clone()))) };
        let superseded = self.owners.lock().insert(known.key.clone(), known.slot.clone());
        superseded.inspect(|slot| drop(slot.lock().take()));
        self.registry.deliver(&stream, Signal::Connected { can_replay: false }, now);
        Ok(known)
    }
}

fn parse_topic(topic: &[u8]) -> Option<(&str, &str)> {
    let topic = str::from_utf8(topic).ok().filter(|topic| topic.len() <= MAX_TOPIC_BYTES)?;
    let (name, model) = topic.strip_prefix("kv@")?.split_once('@')?;
    // SGLang may append the id of the process that owns the cache.
    let is_owner = |id: &str| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let model = model.rsplit_once("/owner/").filter(|(_, id)| is_owner(id)).map_or(model, |(model, _)| model);
    check_name(name).and(check_model(model)).ok().map(|()| (name, model))
}

#[cfg(test)]
mod tests {
    use super::parse_topic;

    #[test]
    fn topics_name_a_worker_and_a_model() {
        assert_eq!(parse_topic(b"kv@10.0.0.1:8000@org/m@v2"), Some(("10.0.0.1:8000", "org/m@v2")));
        assert_eq!(parse_topic(b"kv@a@org/m/owner/1f3c"), Some(("a", "org/m")));
        assert_eq!(parse_topic(b"kv@a@org/owner/model"), Some(("a", "org/owner/model")));
        for topic in [&b""[..], b"kv@a", b"kv@@m", b"kv@a@", b"x@a@m", b"kv@a\n@m", b"kv@\xff@m"] {
            assert_eq!(parse_topic(topic), None);
        }
    }
}
