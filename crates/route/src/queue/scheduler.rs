//! Calling the waiting requests whose turn has come.

use std::sync::atomic::Ordering;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::lanes::Rank;
use super::{LaneId, Queue, Reason, Status, WaiterId};
use crate::state::State;
use crate::target::Pool;
use crate::{FlowKey, Health, Role, Router};

/// While requests wait, time alone can bring their turn.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// For a request that is called to be submitted again. Then its worker goes to the next.
const RESERVATION_TIMEOUT: Duration = Duration::from_millis(100);

impl Router {
    /// It takes no lock.
    #[inline]
    pub fn has_waiters(&self) -> bool {
        self.has_waiters.load(Ordering::Acquire)
    }

    /// A request that is to be submitted again now. Call it until there is none, whenever a request has been
    /// submitted, has had its first token or has ended, and at each [`POLL_INTERVAL`].
    pub fn poll(&self, now: Instant) -> Option<WaiterId> {
        let State { queue, pools, .. } = &mut *self.state.lock();
        if let Some(&(_, id)) =
            queue.deadlines.first().filter(|(deadline, _)| *deadline <= now || queue.is_draining)
        {
            queue.call(id, None, pools);
        }
        if queue.called.is_empty() {
            let mut waited_for = pools.iter_mut().filter(|(_, pool)| !pool.lanes.is_empty());
            let (pool, (id, seat)) =
                waited_for.find_map(|(key, pool)| Some((key, queue.next_in(pool, now)?)))?;
            queue.call(id, seat, pools);
            if let Some(target) = seat.and_then(|seat| pools[pool].target(seat)) {
                target.reserved_for = Some((id, now + RESERVATION_TIMEOUT));
            }
        }
        let id = queue.called.pop_front()?;
        queue.waiters.get_mut(&id).and_then(|waiter| waiter.waker.take()).into_iter().for_each(Waker::wake);
        Some(id)
    }

    /// Ready once a poll has called it. Until then, that poll wakes `waker`.
    pub fn poll_called(&self, id: WaiterId, waker: &Waker) -> Poll<()> {
        match self.state.lock().queue.waiters.get_mut(&id).filter(|it| it.status == Status::InLane) {
            Some(waiter) => {
                waiter.waker = Some(waker.clone());
                Poll::Pending
            }
            None => Poll::Ready(()),
        }
    }

    /// Gives up a place. It does nothing for a request that has been booked or refused.
    pub fn leave(&self, id: WaiterId) {
        let State { queue, pools, .. } = &mut *self.state.lock();
        queue.remove(id, pools);
        self.has_waiters.store(!queue.is_empty(), Ordering::Release);
    }

    /// From now on every request is sent at once.
    pub fn drain(&self) {
        self.state.lock().queue.is_draining = true;
    }
}

impl Queue {
    /// The first request that some worker can take now, with that worker's seat.
    fn next_in(&self, pool: &mut Pool, now: Instant) -> Option<(WaiterId, Option<usize>)> {
        let mut best = None::<(Rank, Option<usize>)>;
        for id in pool.lanes.ids() {
            let Some(rank) = pool.lanes.first(id) else { continue };
            if best.as_ref().is_none_or(|(best, _)| rank < *best)
                && let Some(waiter) = self.waiters.get(&rank.position.1)
                && let Some(seat) = pool.seat_for(id, &rank.flow, waiter.hold.tokens, now)
            {
                best = Some((rank, seat));
            }
        }
        best.map(|(rank, seat)| (rank.position.1, seat))
    }
}

impl Pool {
    /// `Some(None)` if the lane's worker is gone or unwell, so that its requests must choose again.
    fn seat_for(&self, lane: LaneId, flow: &FlowKey, tokens: u32, now: Instant) -> Option<Option<usize>> {
        let needs_room = lane.reason == Reason::Room && !self.is_entitled(flow, tokens);
        let can_take = |&seat: &usize| {
            let Some(target) = &self.targets[seat] else { return false };
            target.is_free(now)
                && (!needs_room || self.has_room(seat, self.sessions.live_tokens(seat), tokens))
        };
        let health = |seat: usize| Some(self.targets.get(seat)?.as_ref()?.health());
        let computing = || {
            let computes =
                |&seat: &usize| self.targets[seat].as_ref().is_some_and(|it| it.profile.role != Role::Decode);
            (0..self.targets.len()).filter(computes)
        };
        match lane.seat {
            Some(seat) if health(seat).is_none_or(|health| health == Health::Unhealthy) => Some(None),
            Some(seat) => can_take(&seat).then_some(Some(seat)),
            None => match computing().filter_map(health).min() {
                None | Some(Health::Unhealthy) => Some(None),
                best => computing().filter(|&seat| health(seat) == best).find(can_take).map(Some),
            },
        }
    }
}
