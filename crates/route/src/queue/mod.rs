//! Requests that wait at the router. `docs/queue.md` gives the rules.
//!
//! The queue keeps no prompt. When a request's turn comes it is called, and its owner submits it
//! again with new scores. Its worker is kept free for it in between.

mod lanes;
mod report;
mod scheduler;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::Waker;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use serde::Serialize;
use slab::Slab;

use self::lanes::Position;
pub(crate) use self::lanes::{LaneId, Lanes};
pub use self::report::{FlowReport, QueueReport};
pub use self::scheduler::POLL_INTERVAL;
use crate::target::Pool;
use crate::{FlowKey, RouteError};

/// A request with this much to compute is passed by shorter ones for a quarter of its timeout, and none for more than half.
const LARGE_TOKENS: f32 = 32768.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WaiterId(u64);

/// What a request waits for.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    utoipa::ToSchema,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
#[schema(as = WaitReason)]
pub enum Reason {
    /// Its worker has a full step of prefill waiting.
    Prefill,
    /// It would evict sessions that are about to return.
    Room,
}

/// On what terms a request may wait.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    pub timeout: Duration,
    /// What it holds in memory meanwhile.
    pub bytes: usize,
    /// If it has been queued and called.
    pub waiter: Option<WaiterId>,
}

/// For all pools together.
#[derive(Clone, Copy, Debug)]
pub struct QueueLimits {
    pub requests: usize,
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Hold {
    pub(crate) lane: LaneId,
    /// Those that it would compute, or the room that it needs.
    pub(crate) tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Standing {
    InLane,
    /// With the seat that is kept for it.
    Called(Option<usize>),
    /// Another request has taken its place.
    Displaced,
}

#[derive(Debug)]
struct Waiter {
    pool: usize,
    flow: FlowKey,
    hold: Hold,
    standing: Standing,
    since: Instant,
    timeout: Duration,
    bytes: usize,
    waker: Option<Waker>,
}

impl Waiter {
    fn position(&self, id: WaiterId) -> Position {
        let tokens = self.hold.tokens as f32;
        (self.since + self.timeout.mul_f32(0.5 * tokens / (tokens + LARGE_TOKENS)), id)
    }

    fn deadline(&self) -> Instant {
        self.since + self.timeout
    }
}

/// What a request that is submitted again brings from the queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub(crate) hold: Hold,
    pub(crate) seat: Option<usize>,
    pub(crate) waited: Duration,
    pub(crate) is_overdue: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    waiters: HashMap<WaiterId, Waiter>,
    /// Of those that are in lanes.
    deadlines: BTreeSet<(Instant, WaiterId)>,
    /// Those that count against the limits, the oldest first.
    flows: BTreeMap<FlowKey, Backlog>,
    requests: usize,
    bytes: usize,
    /// Called, and not yet told by a poll.
    called: VecDeque<WaiterId>,
    next_id: u64,
    /// Nothing is held any longer.
    is_draining: bool,
}

#[derive(Debug, Default)]
struct Backlog {
    waiters: BTreeSet<WaiterId>,
    bytes: usize,
}

impl Queue {
    pub(crate) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining
    }

    /// Takes a waiter out of its lane, if it is still there, and frees the seat that was kept for it.
    pub(crate) fn answer_call(
        &mut self,
        id: WaiterId,
        pools: &mut Slab<Pool>,
        now: Instant,
    ) -> Result<Option<Call>, RouteError> {
        self.step_out(id, pools);
        let Some(waiter) = self.waiters.get_mut(&id) else { return Ok(None) };
        let Standing::Called(seat) = waiter.standing else { return Err(RouteError::QueueFull) };
        waiter.standing = Standing::Called(None);
        Ok(Some(Call {
            hold: waiter.hold,
            seat,
            waited: now.saturating_duration_since(waiter.since),
            is_overdue: now >= waiter.deadline(),
        }))
    }

    /// Puts a request in its lane. One that has waited before keeps its age.
    pub(crate) fn hold(
        &mut self,
        (pool, hold): (usize, Hold),
        (flow, wait): (FlowKey, Wait),
        limits: QueueLimits,
        pools: &mut Slab<Pool>,
        now: Instant,
    ) -> Result<WaiterId, RouteError> {
        let id = match wait.waiter.filter(|id| self.waiters.contains_key(id)) {
            Some(id) => id,
            None => {
                let id = WaiterId(self.next_id);
                self.next_id += 1;
                let Wait { timeout, bytes, .. } = wait;
                let standing = Standing::Called(None);
                self.admit(
                    id,
                    Waiter { pool, flow, hold, standing, since: now, timeout, bytes, waker: None },
                    limits,
                    pools,
                )?;
                id
            }
        };
        if let Some(waiter) = self.waiters.get_mut(&id) {
            (waiter.pool, waiter.hold, waiter.standing) = (pool, hold, Standing::InLane);
            pools[pool].lanes.insert(hold, &waiter.flow, waiter.position(id));
            self.deadlines.insert((waiter.deadline(), id));
        }
        Ok(id)
    }

    /// Past a limit, the latest request goes of the flow that takes the most in the lowest class.
    fn admit(
        &mut self,
        id: WaiterId,
        waiter: Waiter,
        limits: QueueLimits,
        pools: &mut Slab<Pool>,
    ) -> Result<(), RouteError> {
        if waiter.bytes > limits.bytes {
            return Err(RouteError::QueueFull);
        }
        let backlog = self.flows.entry(waiter.flow.clone()).or_default();
        backlog.waiters.insert(id);
        backlog.bytes += waiter.bytes;
        self.requests += 1;
        self.bytes += waiter.bytes;
        self.waiters.insert(id, waiter);
        while self.requests > limits.requests || self.bytes > limits.bytes {
            let lowest = self.flows.keys().next().map(|flow| flow.priority);
            let backlogs =
                self.flows.iter().take_while(|(flow, _)| Some(flow.priority) == lowest).map(|it| it.1);
            let size = |it: &Backlog| if self.bytes > limits.bytes { it.bytes } else { it.waiters.len() };
            let latest =
                backlogs.filter_map(|it| Some((Reverse(size(it)), Reverse(*it.waiters.last()?)))).min();
            let Some((_, Reverse(latest))) = latest else { break };
            if latest == id {
                self.remove(id, pools);
                return Err(RouteError::QueueFull);
            }
            self.call(latest, None, pools);
            self.step_out(latest, pools);
            self.uncount(latest);
            self.waiters.entry(latest).and_modify(|it| it.standing = Standing::Displaced);
        }
        Ok(())
    }

    fn call(&mut self, id: WaiterId, seat: Option<usize>, pools: &mut Slab<Pool>) {
        if self.waiters.get(&id).is_some_and(|it| it.standing == Standing::InLane) {
            self.step_out(id, pools);
            self.waiters.entry(id).and_modify(|it| it.standing = Standing::Called(seat));
            self.called.push_back(id);
        }
    }

    /// Before a pool ends.
    pub(crate) fn call_all_of(&mut self, pool: usize, pools: &mut Slab<Pool>) {
        let ids: BTreeSet<_> =
            self.waiters.iter().filter(|(_, it)| it.pool == pool).map(|(&id, _)| id).collect();
        ids.into_iter().for_each(|id| self.call(id, None, pools));
    }

    fn step_out(&mut self, id: WaiterId, pools: &mut Slab<Pool>) {
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        let pool = pools.get_mut(waiter.pool);
        match waiter.standing {
            Standing::InLane => {
                pool.into_iter()
                    .for_each(|pool| pool.lanes.remove(waiter.hold, &waiter.flow, waiter.position(id)));
                self.deadlines.remove(&(waiter.deadline(), id));
                waiter.standing = Standing::Called(None);
            }
            Standing::Called(Some(seat)) => {
                let target = pool.and_then(|pool| pool.target(seat));
                target.and_then(|it| it.kept_for.take_if(|&mut (waiter, _)| waiter == id));
            }
            Standing::Called(None) | Standing::Displaced => {}
        }
    }

    fn uncount(&mut self, id: WaiterId) {
        let Some(waiter) = self.waiters.get(&id) else { return };
        let Some(backlog) = self.flows.get_mut(&waiter.flow) else { return };
        if backlog.waiters.remove(&id) {
            backlog.bytes -= waiter.bytes;
            self.requests -= 1;
            self.bytes -= waiter.bytes;
        }
        if backlog.waiters.is_empty() {
            self.flows.remove(&waiter.flow);
        }
    }

    pub(crate) fn remove(&mut self, id: WaiterId, pools: &mut Slab<Pool>) {
        self.step_out(id, pools);
        self.uncount(id);
        self.waiters.remove(&id);
    }
}
