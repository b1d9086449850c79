//! Waiting in the router's queue.

use std::future::poll_fn;
use std::time::{Duration, Instant};

use kvatlas_route::{POLL_INTERVAL, Reason, RouteError, Wait, WaiterId};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::Ticket;
use crate::counters::{Counters, Page};
use crate::registry::{DispatchError, Registry};
use crate::trace::{Parent, text};

pub struct Queueing {
    /// `None` while the queue is off.
    pub timeout: Option<Duration>,
    has_begun: Notify,
    outcomes: Counters,
    wait_seconds: Histogram,
}

impl Queueing {
    pub(crate) fn new(timeout: Option<Duration>, page: &mut Page) -> Self {
        let wait_seconds = Histogram::new(exponential_buckets(1.0 / 64.0, 2.0, 14));
        page.register(
            "queue_wait_seconds",
            "How long the requests that were queued have waited",
            wait_seconds.clone(),
        );
        let outcomes = Counters::register(
            page,
            "queue_requests",
            "Requests that were queued, or that the queue refused",
            "outcome",
        );
        Self { timeout, has_begun: Notify::new(), outcomes, wait_seconds }
    }
}

/// How long a request was queued, and what it last waited for.
#[derive(Clone, Copy, Debug)]
pub struct Waited {
    pub time: Duration,
    pub reason: Reason,
}

/// A request's place in the queue, which it gives up when it is dropped.
struct Place<'a> {
    registry: &'a Registry,
    id: WaiterId,
    since: Instant,
    outcome: &'static str,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let Registry { router, queueing, .. } = self.registry;
        router.leave(self.id);
        queueing.outcomes.count(self.outcome);
        queueing.wait_seconds.observe(self.since.elapsed().as_secs_f64());
        self.registry.call_waiters();
    }
}

impl Registry {
    /// Calls `dispatch` again each time that the request's turn has come, until it is booked or refused.
    /// Without a `timeout` it is called once.
    pub async fn in_turn(
        &self,
        timeout: Option<Duration>,
        bytes: usize,
        parent: &Parent,
        mut dispatch: impl FnMut(Option<Wait>) -> Result<Ticket, DispatchError>,
    ) -> Result<Ticket, DispatchError> {
        let timeout = timeout.filter(|it| !it.is_zero() && self.queueing.timeout.is_some());
        let wait = |waiter| timeout.map(|timeout| Wait { timeout, bytes, waiter });
        let (id, mut reason) = match dispatch(wait(None)) {
            Err(DispatchError::Queued(id, reason)) => (id, reason),
            Err(error @ DispatchError::Route(RouteError::QueueFull)) => {
                self.queueing.outcomes.count("queue_full");
                return Err(error);
            }
            decided => return decided,
        };
        let mut place = Place { registry: self, id, since: Instant::now(), outcome: "left" };
        let span = parent.child("wait");
        let decided = loop {
            self.queueing.has_begun.notify_one();
            self.call_waiters();
            poll_fn(|context| self.router.poll_called(place.id, context.waker())).await;
            match dispatch(wait(Some(place.id))) {
                Err(DispatchError::Queued(id, again)) => (place.id, reason) = (id, again),
                decided => break decided,
            }
        };
        let time = place.since.elapsed();
        place.outcome = match &decided {
            Ok(_) if timeout.is_some_and(|timeout| time + POLL_INTERVAL >= timeout) => "sent_at_timeout",
            Ok(_) => "sent",
            Err(DispatchError::Route(RouteError::QueueFull)) => "queue_full",
            Err(DispatchError::Route(RouteError::QueueTimeout)) => "queue_timeout",
            Err(_) => "no_worker",
        };
        span.record(|| {
            [text("kvatlas.wait.reason", <&str>::from(reason)), text("kvatlas.wait.outcome", place.outcome)]
        });
        decided.map(|ticket| Ticket { waited: Some(Waited { time, reason }), ..ticket })
    }

    /// Wakes the requests whose turn has come. Call it when a worker may have become free.
    #[inline]
    pub fn call_waiters(&self) {
        while self.router.has_waiters() && self.router.poll(Instant::now()).is_some() {}
    }

    /// Runs until it is dropped.
    pub(crate) async fn poll_queue_periodically(&self) {
        loop {
            while self.router.has_waiters() {
                self.call_waiters();
                sleep(POLL_INTERVAL).await;
            }
            self.queueing.has_begun.notified().await;
        }
    }
}
