//! Requests that wait at the router. `docs/queue.md` gives the rules.
//!
//! The queue keeps no prompt. When a request's turn comes it is called, and its owner submits it
//! again with new scores. Its worker is kept free for it in between.

mod fairness;
mod lanes;
mod limits;
mod report;
mod scheduler;

use std::collections::{BTreeSet, VecDeque};
use std::task::Waker;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use serde::Serialize;
use slab::Slab;

use self::lanes::Position;
pub(crate) use self::lanes::{LaneId, Lanes};
pub use self::limits::QueueLimits;
use self::limits::{BacklogKey, Backlogs};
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

#[derive(Clone, Copy, Debug)]
pub(crate) struct Hold {
    pub(crate) lane: LaneId,
    /// Those that it would compute, or the room that it needs.
    pub(crate) tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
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
    backlog: BacklogKey,
    hold: Hold,
    status: Status,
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
    pub(crate) timeout: Duration,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    waiters: HashMap<WaiterId, Waiter>,
    /// Of those that are in lanes.
    deadlines: BTreeSet<(Instant, WaiterId)>,
    backlogs: Backlogs,
    /// Called, and not yet told by a poll.
    called: VecDeque<WaiterId>,
    next_id: u64,
    /// Nothing is held any longer.
    is_draining: bool,
}

impl Queue {
    pub(crate) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining
    }

    /// Takes a waiter out of its lane, if it is still there, and frees the seat that was kept for it.
    pub(crate) fn resume(
        &mut self,
        id: WaiterId,
        pools: &mut Slab<Pool>,
        now: Instant,
    ) -> Result<Option<Call>, RouteError> {
        self.leave_lane(id, pools);
        let Some(waiter) = self.waiters.get_mut(&id) else { return Ok(None) };
        let Status::Called(seat) = waiter.status else { return Err(RouteError::QueueFull) };
        waiter.status = Status::Called(None);
        Ok(Some(Call {
            hold: waiter.hold,
            seat,
            waited: now.saturating_duration_since(waiter.since),
            timeout: waiter.timeout,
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
                let (status, backlog) = (Status::Called(None), (flow.clone(), pool));
                self.admit(
                    id,
                    Waiter { pool, flow, backlog, hold, status, since: now, timeout, bytes, waker: None },
                    limits,
                    pools,
                )?;
                id
            }
        };
        if let Some(waiter) = self.waiters.get_mut(&id) {
            (waiter.pool, waiter.hold, waiter.status) = (pool, hold, Status::InLane);
            pools[pool].lanes.insert(hold, &waiter.flow, waiter.position(id));
            self.deadlines.insert((waiter.deadline(), id));
        }
        Ok(id)
    }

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
        self.backlogs.add(waiter.backlog.clone(), id, waiter.bytes);
        self.waiters.insert(id, waiter);
        while let Some(latest) = self.backlogs.excess(limits) {
            if latest == id {
                self.remove(id, pools);
                return Err(RouteError::QueueFull);
            }
            self.call(latest, None, pools);
            self.leave_lane(latest, pools);
            self.uncount(latest);
            self.waiters.entry(latest).and_modify(|it| it.status = Status::Displaced);
        }
        Ok(())
    }

    fn call(&mut self, id: WaiterId, seat: Option<usize>, pools: &mut Slab<Pool>) {
        if self.waiters.get(&id).is_some_and(|it| it.status == Status::InLane) {
            self.leave_lane(id, pools);
            self.waiters.entry(id).and_modify(|it| it.status = Status::Called(seat));
            self.called.push_back(id);
        }
    }

    /// Before a pool ends.
    pub(crate) fn call_all_of(&mut self, pool: usize, pools: &mut Slab<Pool>) {
        let ids: BTreeSet<_> =
            self.waiters.iter().filter(|(_, it)| it.pool == pool).map(|(&id, _)| id).collect();
        ids.into_iter().for_each(|id| self.call(id, None, pools));
    }

    fn leave_lane(&mut self, id: WaiterId, pools: &mut Slab<Pool>) {
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        let pool = pools.get_mut(waiter.pool);
        match waiter.status {
            Status::InLane => {
                pool.into_iter()
                    .for_each(|pool| pool.lanes.remove(waiter.hold, &waiter.flow, waiter.position(id)));
                self.deadlines.remove(&(waiter.deadline(), id));
                waiter.status = Status::Called(None);
            }
            Status::Called(Some(seat)) => {
                let target = pool.and_then(|pool| pool.target(seat));
                target.and_then(|it| it.reserved_for.take_if(|&mut (waiter, _)| waiter == id));
            }
            Status::Called(None) | Status::Displaced => {}
        }
    }

    fn uncount(&mut self, id: WaiterId) {
        if let Some(waiter) = self.waiters.get(&id) {
            self.backlogs.remove(&waiter.backlog, id, waiter.bytes);
        }
    }

    pub(crate) fn remove(&mut self, id: WaiterId, pools: &mut Slab<Pool>) {
        self.leave_lane(id, pools);
        self.uncount(id);
        self.waiters.remove(&id);
    }
}
