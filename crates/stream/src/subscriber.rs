//! Following an engine that has bound its event socket.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use kvatlas_events::{Signal, Wants};
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use crate::replay::ReplayClient;
use crate::zmtp::{Connection, Role};
use crate::{Endpoint, LinkError, Published};

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// How many reads one stream gets before the thread's other streams have their turn.
const READS_PER_TURN: usize = 4;

/// The sockets of one rank of an engine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub events: Endpoint,
    pub replay: Option<Endpoint>,
}

/// Dials `source`, again whenever the connection fails, until the future is dropped. `consume`
/// hears of all that happens, and says each time what it needs.
pub async fn subscribe(
    source: &Source,
    consume: impl FnMut(Signal, std::time::Instant) -> Wants,
) -> Infallible {
    let mut consumer = Consumer { consume, wants: Wants::default() };
    let mut backoff = FIRST_BACKOFF;
    loop {
        let error = match Connection::dial(&source.events, Role::Subscriber).await {
            Ok(live) => {
                let began = Instant::now();
                consumer.tell(Signal::Connected { can_replay: source.replay.is_some() }, began);
                let replay = source.replay.as_ref().map(ReplayClient::new);
                let mut session = Session { live, replay, timer: pin!(sleep_until(began)) };
                let error = poll_fn(|context| session.poll(context, &mut consumer)).await;
                // A peer that hangs up right after each handshake is backed off from like any other.
                if began.elapsed() > MAX_BACKOFF {
                    backoff = FIRST_BACKOFF;
                }
                error
            }
            Err(error) => error,
        };
        consumer.tell(Signal::Disconnected { cause: &format!("{}: {error}", source.events) }, Instant::now());
        sleep(backoff).await;
        backoff = MAX_BACKOFF.min(backoff * 3 / 2);
    }
}

struct Consumer<F> {
    consume: F,
    wants: Wants,
}

impl<F: FnMut(Signal, std::time::Instant) -> Wants> Consumer<F> {
    #[inline]
    fn tell(&mut self, signal: Signal, now: Instant) -> Wants {
        self.wants = (self.consume)(signal, now.into_std());
        self.wants
    }
}

/// One connection to the event socket, and the replays made while it lasts.
struct Session<'a> {
    live: Connection,
    replay: Option<ReplayClient<'a>>,
    timer: Pin<&'a mut Sleep>,
}

impl Session<'_> {
    fn poll<F>(&mut self, context: &mut Context, consumer: &mut Consumer<F>) -> Poll<LinkError>
    where
        F: FnMut(Signal, std::time::Instant) -> Wants,
    {
        for _ in 0..READS_PER_TURN {
            match self.step(context, consumer) {
                Ok(true) => {}
                Ok(false) => return Poll::Pending,
                Err(error) => return Poll::Ready(error),
            }
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    /// Returns whether anything happened.
    fn step<F>(&mut self, context: &mut Context, consumer: &mut Consumer<F>) -> Result<bool, LinkError>
    where
        F: FnMut(Signal, std::time::Instant) -> Wants,
    {
        let mut superseded = false;
        let mut tell = |consumer: &mut Consumer<F>, signal: Signal, now| {
            let wants = consumer.tell(signal, now);
            superseded |= wants.reconnect;
            wants.replay
        };
        let received = self.live.poll_receive(context, |frames, now| {
            let live = |Published { seq, payload, .. }| Signal::Live { seq, payload };
            tell(consumer, Published::from_frames(frames).map_or(Signal::Malformed, live), now);
        });
        let mut busy = received?.is_ready();
        if let Some(replay) = &mut self.replay {
            busy |= replay
                .poll(context, consumer.wants.replay, |signal, now| tell(consumer, signal, now))
                .is_ready();
        }
        // Moving a timer is costly, and each batch puts the wanted time off. Waking early is free.
        let wanted = |consumer: &Consumer<F>| consumer.wants.wake_at.map(Instant::from_std);
        if let Some(due) = wanted(consumer).filter(|&due| due < self.timer.deadline()) {
            self.timer.as_mut().reset(due);
        }
        // The sockets come first, so that a stall of our own is not blamed on the engine.
        if self.timer.as_mut().poll(context).is_ready() {
            let now = Instant::now();
            let next_pulse = self.live.check_pulse(now)?;
            tell(consumer, Signal::Timer, now);
            self.timer.as_mut().reset(wanted(consumer).map_or(next_pulse, |due| due.min(next_pulse)));
            busy = true;
        }
        if superseded { Err(LinkError::Superseded) } else { Ok(busy) }
    }
}
