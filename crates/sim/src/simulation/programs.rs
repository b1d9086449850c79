//! ThunderAgent's admission of whole sessions, and llm-d's port of it. Both are told each request's session.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::Setup;
use super::dispatch::{Dispatcher, Scene};
use crate::Arrival;

const SPARE_TOKENS: f64 = 100.0;
const THUNDER_AGENT_INTERVAL: Duration = Duration::from_secs(5);
const LLM_D_IDLE_LIMIT: Duration = Duration::from_secs(30);
/// By then an idle session weighs nothing under either rule.
const FORGET_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum SessionRule {
    ThunderAgent,
    LlmDThunderAgent,
}

impl SessionRule {
    /// The share of its tokens that a session counts with, after it has been idle for so long.
    fn weight(self, idle: Duration) -> f64 {
        match self {
            Self::ThunderAgent => (-idle.as_secs_f64()).exp2(),
            Self::LlmDThunderAgent => f64::from(idle < LLM_D_IDLE_LIMIT),
        }
    }

    /// After which a request is sent whether or not it fits.
    fn patience(self) -> Duration {
        Duration::from_secs(if self == Self::ThunderAgent { 1800 } else { 300 })
    }
}

struct Program {
    worker: usize,
    tokens: f64,
    /// Otherwise it is paused, and takes no room.
    is_admitted: bool,
    /// `None` while it has a request under way.
    idle_since: Option<Instant>,
}

struct Waiting {
    key: usize,
    session: u64,
    tokens: f64,
    since: Instant,
}

pub(super) struct Programs {
    rule: SessionRule,
    workers: usize,
    room_tokens: f64,
    /// In a fixed order, so that sums do not depend on the run.
    programs: BTreeMap<u64, Program>,
    waiting: Vec<Waiting>,
    released: VecDeque<(usize, usize)>,
    /// The session and the reply's length of each request under way.
    running: HashMap<usize, (u64, usize)>,
    next_round: Option<Instant>,
    /// For requests that name no session.
    anonymous: u64,
}

impl Programs {
    pub(super) fn new(rule: SessionRule, setup: &Setup) -> Self {
        Self {
            rule,
            workers: setup.workers.get(),
            room_tokens: setup.room_tokens() as f64,
            programs: BTreeMap::new(),
            waiting: Vec::new(),
            released: VecDeque::new(),
            running: HashMap::new(),
            next_round: None,
            anonymous: 0,
        }
    }

    fn size(&self, program: &Program, now: Instant) -> f64 {
        let weight = program.idle_since.map_or(1.0, |since| self.rule.weight(now - since));
        (program.tokens + SPARE_TOKENS) * weight * f64::from(program.is_admitted)
    }

    fn usage(&self, now: Instant) -> Vec<f64> {
        let mut usage = vec![0.0; self.workers];
        self.programs.values().for_each(|it| usage[it.worker] += self.size(it, now));
        usage
    }

    fn send(&mut self, Waiting { key, session, tokens, .. }: Waiting, worker: usize) {
        self.programs.insert(session, Program { worker, tokens, is_admitted: true, idle_since: None });
        self.released.push_back((key, worker));
    }

    /// Pauses the smallest idle sessions of each worker that is too full.
    fn pause(&mut self, now: Instant) {
        let mut usage = self.usage(now);
        let idle = self.programs.iter().filter(|(_, it)| it.is_admitted && it.idle_since.is_some());
        let mut idle: Vec<_> = idle.map(|(&session, it)| (it.tokens, session, self.size(it, now))).collect();
        idle.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (_, session, size) in idle {
            if let Some(program) =
                self.programs.get_mut(&session).filter(|it| usage[it.worker] > self.room_tokens)
            {
                usage[program.worker] -= size;
                program.is_admitted = false;
            }
        }
    }

    /// Sessions that return come before new ones.
    fn resume(&mut self, now: Instant) {
        let mut usage = self.usage(now);
        let mut waiting = std::mem::take(&mut self.waiting);
        let is_smallest_first = self.rule == SessionRule::ThunderAgent;
        let size = |it: &Waiting| if is_smallest_first { it.tokens as u64 } else { 0 };
        waiting.sort_by_key(|it| (!self.programs.contains_key(&it.session), size(it), it.since));
        for request in waiting {
            let needed = request.tokens + SPARE_TOKENS;
            let fits = |worker: &usize| usage[*worker] + needed <= self.room_tokens || usage[*worker] < 1.0;
            let emptiest = (0..self.workers).min_by(|&a, &b| usage[a].total_cmp(&usage[b])).unwrap_or(0);
            let own = self.programs.get(&request.session).map(|it| it.worker).filter(|_| !is_smallest_first);
            let is_forced = now - request.since >= self.rule.patience();
            match own.into_iter().chain([emptiest]).find(fits).or(is_forced.then_some(emptiest)) {
                Some(worker) => {
                    usage[worker] += needed;
                    self.send(request, worker);
                }
                None => self.waiting.push(request),
            }
        }
    }
}

impl Dispatcher for Programs {
    fn submit(&mut self, key: usize, arrival: Arc<Arrival>, Scene { now, .. }: Scene) {
        self.anonymous += 1;
        let session = arrival.session.unwrap_or(self.anonymous);
        self.running.insert(key, (session, arrival.reply.len()));
        let request = Waiting { key, session, tokens: arrival.tokens.len() as f64, since: now };
        let keeps_room = |it: &&Program| self.rule == SessionRule::ThunderAgent || self.size(it, now) > 0.0;
        match self.programs.get(&session).filter(|it| it.is_admitted).filter(keeps_room).map(|it| it.worker) {
            Some(worker) => self.send(request, worker),
            None => {
                self.waiting.push(request);
                // With nobody before it, it need not wait for the next round.
                if self.waiting.len() == 1 {
                    self.resume(now);
                }
            }
        }
    }

    fn poll(&mut self, Scene { now, .. }: Scene) -> Option<(usize, usize)> {
        if self.released.is_empty() && self.rule == SessionRule::LlmDThunderAgent {
            self.resume(now);
        }
        self.released.pop_front()
    }

    fn first_token(&mut self, _: usize, _: Instant) {}

    fn release(&mut self, key: usize, now: Instant) {
        let Some((session, reply_tokens)) = self.running.remove(&key) else { return };
        if let Some(program) = self.programs.get_mut(&session) {
            program.tokens += reply_tokens as f64;
            program.idle_since = Some(now);
        }
    }

    fn upkeep(&mut self, now: Instant) {
        if self.next_round.is_some_and(|at| now < at) {
            return;
        }
        self.next_round = Some(now + THUNDER_AGENT_INTERVAL);
        self.programs.retain(|_, it| {
            it.idle_since.is_none_or(|since| now.saturating_duration_since(since) < FORGET_AFTER)
        });
        self.pause(now);
        self.resume(now);
    }
}
