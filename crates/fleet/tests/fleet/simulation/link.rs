//! The sockets between an engine and its stream, and all that can go wrong on them.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;
use kvatlas_events::{Signal, Wants};
use kvatlas_fleet::{Fleet, State, Stream};

use super::engine::Process;

/// How likely each fault is in one schedule.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Weather {
    pub(super) loss: f64,
    pub(super) repetition: f64,
    pub(super) corruption: f64,
    pub(super) replay_loss: f64,
    pub(super) replay_silence: f64,
}

pub(super) struct Link {
    pub(super) fleet: Rc<Fleet>,
    pub(super) stream: Arc<Stream>,
    /// The engine's processes so far. The last one is alive.
    pub(super) processes: Vec<Process>,
    /// The one that the event socket leads to, dead or not.
    pub(super) connected_to: Option<usize>,
    /// The one whose batches the stream took last. Replay may lead it to a later one than the socket's.
    pub(super) followed: usize,
    /// How many batches the engine keeps for replay, if it has such a socket.
    pub(super) replay_buffer: Option<usize>,
    /// The newest batch that has arrived on this connection.
    pub(super) newest_heard: Option<u64>,
    live: VecDeque<(u64, Vec<u8>)>,
    /// `None` is the end marker.
    answer: VecDeque<Option<(u64, Vec<u8>)>>,
    is_answered: bool,
    wants: Wants,
}

/// Damage that a reader can notice. No format without a checksum reveals a changed hash.
pub(super) fn corrupt(payload: &mut Vec<u8>, rng: &mut Rng) {
    let removed_hashes = payload.windows(25).position(|text| text == b"BlockRemoved\xacblock_hashes");
    match (rng.usize(..3), removed_hashes) {
        (0, Some(at)) => payload[at + 13] = b'x',
        (1, _) => payload[0] = 0xc1,
        _ => payload.truncate(rng.usize(..payload.len())),
    }
}

impl Link {
    pub(super) fn new(
        fleet: Rc<Fleet>,
        stream: Arc<Stream>,
        process: Process,
        replay_buffer: Option<usize>,
    ) -> Self {
        let (live, answer, wants) = Default::default();
        let (processes, connected_to, newest_heard) = (vec![process], None, None);
        Self {
            fleet,
            stream,
            processes,
            connected_to,
            followed: 0,
            replay_buffer,
            newest_heard,
            live,
            answer,
            is_answered: false,
            wants,
        }
    }

    pub(super) fn is_current(&self) -> bool {
        self.connected_to == Some(self.processes.len() - 1)
    }

    pub(super) fn publish(&mut self, weather: Weather, rng: &mut Rng, timestamp: f64) {
        let is_heard = self.is_current() && rng.f64() >= weather.loss;
        let process = self.processes.last_mut().unwrap();
        let (seq, batch) = (process.batches.len() as u64, process.step(rng, timestamp));
        if rng.f64() < weather.corruption && batch.payload.len() > 20 {
            corrupt(&mut batch.payload, rng);
        }
        for _ in 0..usize::from(is_heard) * (1 + usize::from(rng.f64() < weather.repetition)) {
            let mut payload = batch.payload.clone();
            if rng.f64() < weather.corruption && payload.len() > 20 {
                corrupt(&mut payload, rng);
            }
            self.live.push_back((seq, payload));
        }
    }

    pub(super) fn connect(&mut self, now: Instant) {
        if self.connected_to.is_none() {
            self.followed = self.processes.len() - 1;
            self.connected_to = Some(self.followed);
            self.signal(Signal::Connected { can_replay: self.replay_buffer.is_some() }, now);
        }
    }

    pub(super) fn disconnect(&mut self, now: Instant) {
        (self.connected_to, self.newest_heard) = (None, None);
        self.live.clear();
        self.signal(Signal::Disconnected { cause: "it hung up" }, now);
        assert!(matches!(self.stream.state(), State::Down | State::Connecting));
    }

    /// What the old process had under way is lost with it.
    pub(super) fn kill(&mut self) {
        self.live.clear();
        self.answer.clear();
    }

    /// Returns whether there was anything to deliver.
    pub(super) fn deliver_live(&mut self, weather: Weather, rng: &mut Rng, now: Instant) -> bool {
        let Some((seq, payload)) = self.live.pop_front() else { return false };
        if rng.f64() < weather.corruption {
            self.signal(Signal::Malformed, now);
        } else {
            self.newest_heard = Some(seq);
            self.signal(Signal::Live { seq, payload: &payload }, now);
        }
        true
    }

    /// Whichever process is alive answers, even if the event socket still leads to a dead one.
    pub(super) fn deliver_replay(&mut self, weather: Weather, rng: &mut Rng, now: Instant) -> bool {
        let (Some(request), Some(buffer)) = (self.wants.replay, self.replay_buffer) else { return false };
        if !std::mem::replace(&mut self.is_answered, true) && rng.f64() >= weather.replay_silence {
            let batches = &self.processes.last().unwrap().batches;
            let kept = batches.len().saturating_sub(buffer).max(request.from as usize)..batches.len();
            let parts = kept.map(|seq| Some((seq as u64, batches[seq].payload.clone()))).chain([None]);
            self.answer = parts.filter(|_| rng.f64() >= weather.replay_loss).collect();
        }
        match self.answer.pop_front() {
            None => return false,
            Some(_) if rng.f64() < weather.replay_silence / 8.0 => {
                self.signal(Signal::ReplayFailed { cause: "it hung up" }, now)
            }
            Some(Some((seq, payload))) => self.signal(Signal::Replayed { seq, payload: &payload }, now),
            Some(None) => self.signal(Signal::ReplayEnded, now),
        }
        true
    }

    pub(super) fn tick(&mut self, now: Instant) {
        if self.wants.wake_at.is_some_and(|due| due <= now) {
            self.signal(Signal::Timer, now);
        }
    }

    fn signal(&mut self, signal: Signal, now: Instant) {
        let replayed = |link: &Self| link.stream.report().counters.replayed_batches;
        let replayed_before = replayed(self);
        let before = std::mem::replace(&mut self.wants, self.fleet.handle(&self.stream, signal, now));
        if replayed(self) > replayed_before && matches!(signal, Signal::Replayed { .. }) && !self.is_current()
        {
            (self.followed, self.newest_heard) = (self.processes.len() - 1, None);
        }
        if self.wants.replay != before.replay {
            (self.answer, self.is_answered) = Default::default();
        }
        if self.wants.reconnect {
            self.disconnect(now);
        }
    }
}
