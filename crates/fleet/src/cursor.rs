//! Puts a stream's batches in order, and recovers the ones that were lost.
//!
//! Engines number their batches from zero in each process and send nothing else that tells two
//! processes apart. So every replay starts at the last batch applied: if the same bytes come back,
//! it is the same process.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kvatlas_events::{ReplayRequest, Signal, Wants, peek_timestamp};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::ledger::Ledger;

/// How long a replay may go without progress.
const REPLAY_PATIENCE: Duration = Duration::from_millis(1500);
/// How long a stream may be quiet before replay is asked whether its last batch was lost.
const IDLE_PROBE: Duration = Duration::from_secs(2);
/// A stream that stays quiet is asked less often in a large fleet.
const IDLE_PROBE_PER_STREAM: Duration = Duration::from_millis(10);
const LONGEST_IDLE_PROBE: Duration = Duration::from_secs(60);
/// After an unanswered request, gaps are given up at once for this long, so that live batches flow.
const MUTE_BACKOFF: Duration = Duration::from_secs(10);
/// How often to ask again for a hole that an answer failed to fill.
const MAX_RETRIES: u8 = 2;
/// Without a proof of continuity all blocks are lost, so it is worth more tries while no batch waits.
const PROOF_RETRIES: u8 = 5;
/// Batches held while an earlier one is missing. Past it the oldest go; replay can bring them back.
const MAX_PENDING_BYTES: usize = 16 << 20;
const PENDING_OVERHEAD_BYTES: usize = 64;

/// An interruption in the order of a stream's batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Break {
    /// The next batch is a process's first, so its cache is empty.
    Origin,
    /// The next batch is the first that is seen, but not the first that was sent.
    LateJoin,
    /// Batches are missing before the next one.
    Gap,
    /// What comes next may be from another process.
    Unproven,
    /// What comes next is from another process.
    Restart,
    /// The engine may have emptied its cache without saying so, as it does to sleep or to take new weights.
    Emptied,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Link {
    #[default]
    NeverUp,
    Up,
    Down,
}

/// The last batch applied.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Mark {
    pub(crate) seq: u64,
    digest: u64,
    /// The latest of all so far, in case the engine's clock was set back.
    pub(crate) timestamp: f64,
}

#[derive(Debug)]
struct Attempt {
    request: ReplayRequest,
    deadline: Instant,
    answered: bool,
    progressed: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Cursor {
    pub(crate) link: Link,
    pub(crate) last: Option<Mark>,
    pub(crate) duplicates: u64,
    /// In the whole fleet.
    pub(crate) streams: usize,
    can_replay: bool,
    /// `last` may belong to an earlier process than the one now connected.
    unproven: bool,
    /// Batches are known or likely to be missing, so the blocks must not be scored.
    recovering: bool,
    pending: BTreeMap<u64, (Vec<u8>, bool)>,
    pending_bytes: usize,
    /// The newest live batch that could not be applied at once. Reaching it ends the recovery.
    awaited: Option<u64>,
    attempt: Option<Attempt>,
    attempts: u64,
    retries: u8,
    probe_at: Option<Instant>,
    /// No batch has come since the last idle probe.
    is_quiet: bool,
    mute_until: Option<Instant>,
    reconnect: bool,
}

impl Cursor {
    pub(crate) fn is_recovering(&self) -> bool {
        self.recovering && (self.last.is_some() || !self.pending.is_empty())
    }

    pub(crate) fn is_replay_mute(&self) -> bool {
        self.mute_until.is_some()
    }

    #[inline]
    pub(crate) fn handle(&mut self, signal: Signal, now: Instant, ledger: &mut Ledger) -> Wants {
        match signal {
            Signal::Connected { can_replay } => self.handle_connected(can_replay, now, ledger),
            Signal::Disconnected { .. } | Signal::Refused { .. } => self.disconnect(),
            _ if self.link != Link::Up => {}
            Signal::Live { seq: u64::MAX, .. } | Signal::Malformed => self.handle_malformed(now, ledger),
            Signal::Live { seq, payload } => self.handle_live(seq, payload, now, ledger),
            Signal::ReplayEnded | Signal::Replayed { seq: u64::MAX, .. } => {
                self.end_attempt(true, now, ledger)
            }
            Signal::Replayed { seq, payload } => self.handle_replayed(seq, payload, now, ledger),
            // Waiting out the deadline spaces the tries for a proof.
            Signal::ReplayFailed { .. } if self.unproven => {}
            Signal::ReplayFailed { .. } => self.end_attempt(false, now, ledger),
            Signal::ReplayDelayed => {
                self.attempt.iter_mut().for_each(|it| it.deadline = now + REPLAY_PATIENCE)
            }
            Signal::Timer => match &self.attempt {
                Some(attempt) if attempt.deadline <= now => self.end_attempt(false, now, ledger),
                None if self.probe_at.is_some_and(|due| due <= now) => {
                    self.is_quiet = true;
                    self.ask(now)
                }
                _ => {}
            },
        }
        Wants {
            replay: self.attempt.as_ref().map(|attempt| attempt.request),
            wake_at: self.attempt.as_ref().map(|attempt| attempt.deadline).or(self.probe_at),
            reconnect: std::mem::take(&mut self.reconnect),
        }
    }

    fn handle_connected(&mut self, can_replay: bool, now: Instant, ledger: &mut Ledger) {
        self.disconnect();
        (self.link, self.can_replay, self.unproven) = (Link::Up, can_replay, self.last.is_some());
        if can_replay {
            self.recover(now);
        } else if self.unproven {
            self.start_over(Break::Unproven, ledger);
        }
    }

    fn disconnect(&mut self) {
        let link = if self.link == Link::NeverUp { Link::NeverUp } else { Link::Down };
        *self = Self {
            link,
            last: self.last,
            duplicates: self.duplicates,
            attempts: self.attempts,
            ..Self::default()
        };
    }

    #[inline]
    fn handle_live(&mut self, seq: u64, payload: &[u8], now: Instant, ledger: &mut Ledger) {
        if let Some(last) = self.last.filter(|last| seq <= last.seq && !self.unproven) {
            if !peek_timestamp(payload).is_ok_and(|timestamp| timestamp > last.timestamp) {
                self.duplicates += 1;
                return;
            }
            self.start_over(Break::Restart, ledger);
            self.finish(now);
        }
        if seq == self.next() && !self.unproven {
            self.apply(seq, payload, false, ledger);
            self.drain(ledger);
            if self.pending.is_empty() {
                self.finish(now);
            }
            return;
        }
        self.hold(seq, payload, false);
        self.awaited = self.awaited.max(Some(seq));
        if !self.may_ask(now) {
            self.give_up(now, ledger);
        } else if !self.recovering {
            self.recover(now);
        }
    }

    /// The message may have been a batch, and the last one for a while.
    fn handle_malformed(&mut self, now: Instant, ledger: &mut Ledger) {
        if self.recovering || self.last.is_none() {
            return;
        }
        if self.may_ask(now) { self.recover(now) } else { ledger.interrupt(Break::Gap) }
    }

    fn handle_replayed(&mut self, seq: u64, payload: &[u8], now: Instant, ledger: &mut Ledger) {
        let Some(attempt) = &mut self.attempt else { return };
        let is_first = !std::mem::replace(&mut attempt.answered, true);
        let may_retry = attempt.progressed || self.retries < MAX_RETRIES;
        self.mute_until = None;
        match self.last {
            Some(last) if seq == last.seq && xxh3_64(payload) == last.digest => self.unproven = false,
            Some(last) if seq == last.seq => return self.handle_other_process(now, ledger),
            Some(_) if self.unproven => {
                self.start_over(Break::Unproven, ledger);
                return self.recover(now);
            }
            Some(last) if seq < last.seq => return,
            // Without the proof, only a live batch shows that the link leads to the process that answers.
            last if seq == self.next() && (!is_first || last.is_none() || self.awaited.is_some()) => {
                self.apply(seq, payload, true, ledger);
                self.note_progress(now);
            }
            _ => {
                self.hold(seq, payload, true);
                self.recovering = true;
                // An answer that begins late will never reach further back. A hole in it may be filled.
                if !is_first && may_retry {
                    return self.ask_again(now);
                }
                let cause = if is_first && self.awaited.is_none() { Break::Unproven } else { Break::Gap };
                while self.next() <= seq && self.skip_gap(cause, ledger) {}
                self.note_progress(now);
            }
        }
        self.drain(ledger);
        if self.awaited.is_some_and(|awaited| awaited < self.next()) && self.pending.is_empty() {
            self.finish(now);
        }
    }

    fn handle_other_process(&mut self, now: Instant, ledger: &mut Ledger) {
        let link_is_stale = !self.unproven;
        self.start_over(Break::Restart, ledger);
        if link_is_stale {
            self.disconnect();
            self.reconnect = true;
        } else {
            self.recover(now);
        }
    }

    fn end_attempt(&mut self, complete: bool, now: Instant, ledger: &mut Ledger) {
        let Some(Attempt { answered, progressed, .. }) = self.attempt else { return };
        let proof_retries = if self.pending.is_empty() { PROOF_RETRIES } else { 1 };
        if self.unproven && !complete && self.retries < proof_retries {
            return self.ask_again(now);
        }
        self.mute_until = (!answered && !complete).then(|| now + MUTE_BACKOFF);
        let in_doubt = !self.pending.is_empty() || (self.recovering && !complete);
        if self.unproven {
            self.start_over(Break::Unproven, ledger);
            if complete { self.recover(now) } else { self.give_up(now, ledger) }
        } else if progressed || (in_doubt && (answered || complete) && self.retries < MAX_RETRIES) {
            // Even an answer with its end marker may have lost its last batches.
            self.ask_again(now);
        } else {
            if in_doubt && self.pending.is_empty() && self.last.is_some() {
                ledger.interrupt(Break::Gap);
            }
            self.give_up(now, ledger);
        }
    }

    fn next(&self) -> u64 {
        self.last.map_or(0, |last| last.seq.saturating_add(1))
    }

    #[inline]
    fn apply(&mut self, seq: u64, payload: &[u8], replayed: bool, ledger: &mut Ledger) {
        if self.last.is_none() {
            ledger.interrupt(if seq == 0 { Break::Origin } else { Break::LateJoin });
        }
        self.apply_in_order(seq, payload, replayed, ledger);
    }

    /// Passes on a break that another cursor has found.
    pub(crate) fn repeat(&mut self, cause: Break, ledger: &mut Ledger) {
        self.last = self.last.filter(|_| !matches!(cause, Break::Restart | Break::Unproven));
        ledger.interrupt(cause);
    }

    #[inline]
    pub(crate) fn apply_in_order(&mut self, seq: u64, payload: &[u8], replayed: bool, ledger: &mut Ledger) {
        ledger.apply(seq, payload, replayed);
        self.is_quiet = false;
        let before = self.last.map_or(f64::MIN, |last| last.timestamp);
        let timestamp = peek_timestamp(payload).map_or(before, |timestamp| timestamp.max(before));
        self.last = Some(Mark { seq, digest: if self.can_replay { xxh3_64(payload) } else { 0 }, timestamp });
    }

    fn hold(&mut self, seq: u64, payload: &[u8], replayed: bool) {
        if self.pending.insert(seq, (payload.to_vec(), replayed)).is_none() {
            self.pending_bytes += payload.len() + PENDING_OVERHEAD_BYTES;
        }
        while self.pending_bytes > MAX_PENDING_BYTES && self.pending.len() > 1 {
            self.pop_pending();
        }
    }

    fn pop_pending(&mut self) -> Option<(u64, (Vec<u8>, bool))> {
        let first = self.pending.pop_first()?;
        self.pending_bytes = self.pending_bytes.saturating_sub(first.1.0.len() + PENDING_OVERHEAD_BYTES);
        Some(first)
    }

    /// Applies the held batches that are now in order.
    #[inline]
    fn drain(&mut self, ledger: &mut Ledger) {
        while self.pending.first_key_value().is_some_and(|(&seq, _)| seq <= self.next())
            && let Some((seq, (payload, replayed))) = self.pop_pending()
        {
            if seq == self.next() {
                self.apply(seq, &payload, replayed, ledger);
            }
        }
    }

    /// Goes on from the first held batch, if there is one.
    fn skip_gap(&mut self, cause: Break, ledger: &mut Ledger) -> bool {
        let Some((seq, (payload, replayed))) = self.pop_pending() else { return false };
        if self.last.is_some() {
            ledger.interrupt(cause);
        }
        self.apply(seq, &payload, replayed, ledger);
        self.drain(ledger);
        true
    }

    fn give_up(&mut self, now: Instant, ledger: &mut Ledger) {
        while self.skip_gap(Break::Gap, ledger) {}
        self.finish(now);
    }

    fn start_over(&mut self, cause: Break, ledger: &mut Ledger) {
        // Batches held while the link was trusted are from the old process.
        if !self.unproven {
            (self.pending, self.pending_bytes) = (BTreeMap::new(), 0);
        }
        (self.last, self.unproven) = (None, false);
        ledger.interrupt(cause);
    }

    fn may_ask(&self, now: Instant) -> bool {
        self.can_replay && self.mute_until.is_none_or(|until| until <= now)
    }

    fn recover(&mut self, now: Instant) {
        (self.recovering, self.retries) = (true, 0);
        self.ask(now);
    }

    fn ask_again(&mut self, now: Instant) {
        let progressed = self.attempt.as_ref().is_some_and(|attempt| attempt.progressed);
        self.retries = if progressed { 0 } else { self.retries + 1 };
        self.ask(now);
    }

    fn ask(&mut self, now: Instant) {
        self.attempts += 1;
        let request = ReplayRequest { attempt: self.attempts, from: self.last.map_or(0, |last| last.seq) };
        self.attempt =
            Some(Attempt { request, deadline: now + REPLAY_PATIENCE, answered: false, progressed: false });
    }

    fn note_progress(&mut self, now: Instant) {
        if let Some(attempt) = &mut self.attempt {
            (attempt.progressed, attempt.deadline) = (true, now + REPLAY_PATIENCE);
        }
    }

    #[inline]
    fn finish(&mut self, now: Instant) {
        (self.recovering, self.attempt, self.awaited, self.retries) = (false, None, None, 0);
        self.probe_at = self.can_replay.then(|| now + self.idle_probe());
    }

    #[inline]
    fn idle_probe(&self) -> Duration {
        match self.is_quiet {
            true => (IDLE_PROBE_PER_STREAM * self.streams as u32).clamp(IDLE_PROBE, LONGEST_IDLE_PROBE),
            false => IDLE_PROBE,
        }
    }
}
