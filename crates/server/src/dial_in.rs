//! Engines that connect to us, and name themselves in their topic.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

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
use crate::spec::{check_model, check_name};
use crate::worker::{Origin, deliver};

const MAX_CALLERS: usize = 16_384;
/// More than one topic on a connection takes a relay.
const MAX_TOPICS: usize = 1024;
const MAX_TOPIC_BYTES: usize = 2048;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Which connection speaks for each worker and rank. The newest wins, since an engine that has
/// restarted may be back before its old connection is known to be dead.
pub(crate) struct Switchboard {
    registry: Arc<Registry>,
    /// Otherwise only registered workers may dial in.
    takes_strangers: bool,
    speakers: Mutex<HashMap<(String, u32), Arc<Jack>>>,
}

/// Empty once the connection has been superseded.
type Jack = Mutex<Option<Arc<Stream>>>;

struct Line {
    key: (String, u32),
    jack: Arc<Jack>,
}

impl Line {
    fn stream(&self) -> Option<MappedMutexGuard<'_, Arc<Stream>>> {
        // A connected stream is down only if its worker was deleted or replaced.
        MutexGuard::try_map(self.jack.lock(), |it| it.as_mut().filter(|stream| stream.state() != State::Down))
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

impl Switchboard {
    pub(crate) fn new(registry: Arc<Registry>, takes_strangers: bool) -> Arc<Self> {
        Arc::new(Self { registry, takes_strangers, speakers: Mutex::default() })
    }

    /// `calls` outlive a failure of this task, since nothing would end their streams.
    pub(crate) async fn listen(self: &Arc<Self>, listener: &Listener, calls: &AsyncMutex<JoinSet<()>>) {
        self.registry.warmed().await;
        let mut calls = calls.lock().await;
        loop {
            tokio::select! {
                Some(_) = calls.join_next() => {}
                caller = listener.accept(), if calls.len() < MAX_CALLERS => match caller {
                    Ok(caller) => drop(calls.spawn(self.clone().take_call(caller))),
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
            let (now, known) = (Instant::now(), std::mem::take(&mut absent_since));
            for worker in self.registry.workers().iter().filter(|worker| worker.origin() == Origin::DialIn) {
                let left = worker.retain(|slot, stream| {
                    if !matches!(stream.state(), State::Down | State::Connecting) {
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

    async fn take_call(self: Arc<Self>, caller: Caller) {
        let (mut lines, mut has_complained) = (HashMap::<Vec<u8>, Line>::new(), false);
        let mut next_sweep = Instant::now();
        let consume = |message: Option<Published>, now| {
            let Some(message @ Published { topic, seq, payload }) = message else {
                for line in lines.values() {
                    self.tell(line, Signal::Malformed, now);
                }
                return;
            };
            let signal = Signal::Live { seq, payload };
            match lines.get(topic) {
                Some(line) if self.tell(line, signal, now) => return,
                Some(line) if self.is_held_by_another(line) => return,
                None if lines.len() == MAX_TOPICS && now >= next_sweep => {
                    next_sweep = now + SWEEP_INTERVAL;
                    let is_gone = |line: &Line| {
                        let is_dead = line.stream().is_none();
                        is_dead && !self.is_held_by_another(line)
                    };
                    lines.extract_if(|_, line| is_gone(line)).for_each(|(_, line)| self.release(&line));
                }
                _ => {}
            }
            let has_room = lines.len() < MAX_TOPICS || lines.contains_key(topic);
            match if has_room { self.connect(message, now) } else { Err(Rejection::TooManyTopics) } {
                Ok(line) => {
                    self.tell(&line, signal, now);
                    lines.insert(topic.to_vec(), line);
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
        for line in lines.into_values() {
            match (&cause, line.stream()) {
                (Some(cause), Some(stream)) => {
                    deliver(&self.registry.fleet, &stream, Signal::Disconnected { cause }, Instant::now());
                }
                (None, Some(stream)) => self.registry.fleet.abandon(&stream, Instant::now()),
                (_, None) => {}
            }
            self.release(&line);
        }
    }

    fn release(&self, line: &Line) {
        if !self.is_held_by_another(line) {
            self.speakers.lock().remove(&line.key);
        }
    }

    /// Returns whether the line still leads to a stream.
    #[inline]
    fn tell(&self, line: &Line, signal: Signal, now: Instant) -> bool {
        line.stream().map(|stream| deliver(&self.registry.fleet, &stream, signal, now)).is_some()
    }

    fn is_held_by_another(&self, line: &Line) -> bool {
        self.speakers.lock().get(&line.key).is_some_and(|jack| !Arc::ptr_eq(jack, &line.jack))
    }

    fn connect(&self, message: Published, now: Instant) -> Result<Line, Rejection> {
        let (name, model) = parse_topic(message.topic).ok_or(Rejection::Topic)?;
        let rank = peek_rank(message.payload).map_err(|_| Rejection::Unreadable)?.unwrap_or(0);
        if rank >= MAX_RANKS {
            return Err(Rejection::Rank);
        }
        let worker = self.registry.admit(name, self.takes_strangers)?;
        // A registered worker's model is the one that it serves, whatever its topic says.
        let known = worker.streams().pop().filter(|_| worker.origin() != Origin::DialIn);
        let stream = worker
            .stream(rank, known.as_ref().map_or(model, |it| it.model()), None)
            .ok_or(Refusal::NameTaken)?;
        let line =
            Line { key: (worker.name.clone(), rank), jack: Arc::new(Mutex::new(Some(stream.clone()))) };
        if let Some(superseded) = self.speakers.lock().insert(line.key.clone(), line.jack.clone()) {
            superseded.lock().take();
        }
        deliver(&self.registry.fleet, &stream, Signal::Connected { can_replay: false }, now);
        Ok(line)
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
