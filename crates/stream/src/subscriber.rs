//! Following an engine that has bound its event socket.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::LazyLock;
use std::task::{Context, Poll};
use std::time::Duration;

use kvatlas_events::{ReplayRequest, Signal, Wants};
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use crate::replay::ReplayClient;
use crate::zmtp::{Connection, Role};
use crate::{Endpoint, LinkError, Published};

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// How many reads one stream gets before the thread's other streams have their turn.
const READS_PER_TURN: usize = 4;

/// Timers end on a multiple of this, since waking a thread costs more than what one stream then does.
const TICK: Duration = Duration::from_millis(100);
/// A timer that is seen so late shows that the thread is overloaded.
const LATE_TIMER: Duration = Duration::from_millis(50);
const MAX_EXCUSES: u8 = 8;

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
    let mut consumer = Consumer { consume, wants: Wants::default(), is_superseded: false };
    let mut backoff = FIRST_BACKOFF;
    loop {
        let error = match Connection::dial(&source.events, Role::Subscriber).await {
            Ok(live) => {
                let began = Instant::now();
                consumer.tell(Signal::Connected { can_replay: source.replay.is_some() }, began);
                let replay = source.replay.as_ref().map(ReplayClient::new);
                let timer = pin!(sleep_until(began));
                let mut session = Session { consumer: &mut consumer, live, replay, timer, excuses: 0 };
                let error = poll_fn(|context| session.poll(context)).await;
                // A peer that hangs up right after each handshake is backed off from like any other.
                if began.elapsed() > MAX_BACKOFF {
                    backoff = FIRST_BACKOFF;
                }
                error
            }
            Err(error) => error,
        };
        let cause = &format!("{}: {error}", source.events);
        let is_refused =
            matches!(error, LinkError::Io(error) if error.kind() == std::io::ErrorKind::ConnectionRefused);
        consumer.tell(
            if is_refused { Signal::Refused { cause } } else { Signal::Disconnected { cause } },
            Instant::now(),
        );
        sleep(backoff).await;
        backoff = MAX_BACKOFF.min(backoff * 3 / 2);
    }
}

fn next_tick(due: Instant) -> Instant {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    let past_tick = due.saturating_duration_since(*ORIGIN).as_nanos() % TICK.as_nanos();
    due + Duration::from_nanos_u128((TICK.as_nanos() - past_tick) % TICK.as_nanos())
}

struct Consumer<F> {
    consume: F,
    wants: Wants,
    /// Some answer in this step has asked for a new connection.
    is_superseded: bool,
}

impl<F: FnMut(Signal, std::time::Instant) -> Wants> Consumer<F> {
    #[inline]
    fn tell(&mut self, signal: Signal, now: Instant) -> Option<ReplayRequest> {
        self.wants = (self.consume)(signal, now.into_std());
        self.is_superseded |= self.wants.reconnect;
        self.wants.replay
    }
}

/// One connection to the event socket, and the replays made while it lasts.
struct Session<'a, F> {
    consumer: &'a mut Consumer<F>,
    live: Connection,
    replay: Option<ReplayClient<'a>>,
    timer: Pin<&'a mut Sleep>,
    /// How often in a row a late timer has given a replay more time.
    excuses: u8,
}

impl<F: FnMut(Signal, std::time::Instant) -> Wants> Session<'_, F> {
    fn poll(&mut self, context: &mut Context) -> Poll<LinkError> {
        for _ in 0..READS_PER_TURN {
            match self.step(context) {
                Ok(true) => {}
                Ok(false) => return Poll::Pending,
                Err(error) => return Poll::Ready(error),
            }
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    /// Returns whether anything happened.
    fn step(&mut self, context: &mut Context) -> Result<bool, LinkError> {
        let consumer = &mut *self.consumer;
        consumer.is_superseded = false;
        let received = self.live.poll_receive(context, |frames, now| {
            let live = |Published { seq, payload, .. }| Signal::Live { seq, payload };
            consumer.tell(Published::from_frames(frames).map_or(Signal::Malformed, live), now);
        });
        let mut busy = received?.is_ready();
        if let Some(replay) = &mut self.replay {
            busy |= replay
                .poll(context, consumer.wants.replay, |signal, now| consumer.tell(signal, now))
                .is_ready();
        }
        // Moving a timer is costly, and each batch puts the wanted time off. Waking early is free.
        let wanted = |consumer: &Consumer<F>| consumer.wants.wake_at.map(Instant::from_std);
        if let Some(due) = wanted(consumer).filter(|&due| due + TICK <= self.timer.deadline()) {
            self.timer.as_mut().reset(next_tick(due));
        }
        // The sockets come first, so that a stall of our own is not blamed on the engine.
        if self.timer.as_mut().poll(context).is_ready() {
            let now = Instant::now();
            let next_pulse = self.live.check_pulse(now)?;
            let is_waiting = self.replay.as_ref().is_some_and(ReplayClient::is_waiting);
            // When thousands of streams recover at once, an answer may lie unread behind the others'.
            let is_late = now > self.timer.deadline() + LATE_TIMER && self.excuses < MAX_EXCUSES;
            let is_excused = consumer.wants.replay.is_some() && (is_waiting || is_late);
            self.excuses = if is_excused { self.excuses + u8::from(!is_waiting) } else { 0 };
            consumer.tell(if is_excused { Signal::ReplayDelayed } else { Signal::Timer }, now);
            self.timer
                .as_mut()
                .reset(next_tick(wanted(consumer).map_or(next_pulse, |due| due.min(next_pulse))));
            busy = true;
        }
        if consumer.is_superseded { Err(LinkError::Superseded) } else { Ok(busy) }
    }
}
