//! How long a request waits for its worker.

use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use kvatlas_route::Outcome;
use kvatlas_wire::{Failure, Fault};
use tokio::time::{Sleep, sleep_until};

use crate::Leg;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A worker that has requests and shows no progress for so long counts as failing them. They still wait.
const HANG_AFTER: Duration = Duration::from_secs(30);
/// Without a counter, a long prefill shows no progress either.
const HANG_WITHOUT_COUNTER_AFTER: Duration = Duration::from_secs(120);
/// A request that has heard from its worker since then is not given up because the probes have not.
const SILENCE: Duration = Duration::from_secs(5);
/// A busy engine may have lost one request, so a whole answer waits for at most so many times its patience.
const MOST_PATIENCES: u32 = 10;

/// What a request waits for, and for how long.
#[derive(Clone, Copy)]
pub enum Awaited {
    /// The next output of a stream.
    Output(Duration),
    /// An answer that is not streamed. The time counts from the worker's last progress.
    Whole(Duration),
}

/// The timer of a wait. A stream keeps one, since setting a new one for each chunk is costly.
#[derive(Default)]
pub struct LookTimer(Option<(Pin<Box<Sleep>>, Duration)>);

#[doc(hidden)]
impl Leg {
    /// Ready once a request that has had nothing from its worker `since` then is to wait no longer.
    pub async fn given_up(
        &self,
        awaited: Awaited,
        since: Instant,
        LookTimer(timer): &mut LookTimer,
    ) -> Failure {
        let (Awaited::Output(patience) | Awaited::Whole(patience)) = awaited;
        let interval = LOOK_INTERVAL.min(patience / 4);
        let first_look = since + interval;
        timer.take_if(|(_, other)| *other != interval);
        let (timer, _) = timer.get_or_insert_with(|| (Box::pin(sleep_until(first_look.into())), interval));
        loop {
            timer.as_mut().await;
            let now = Instant::now();
            let is_due = now >= first_look;
            timer.as_mut().reset(if is_due { now + interval } else { first_look }.into());
            if is_due && let Some(failure) = self.look(awaited, since, now) {
                return failure;
            }
        }
    }

    fn look(&self, awaited: Awaited, since: Instant, now: Instant) -> Option<Failure> {
        let (Awaited::Output(patience) | Awaited::Whole(patience)) = awaited;
        let waited = now.saturating_duration_since(since);
        let worker = self.registration();
        let activity = worker.map(|it| &it.activity);
        let own_progress = worker.map(|it| it.last_progress());
        let idle_after = |began: Instant, progress: Option<Instant>| {
            now.saturating_duration_since(progress.map_or(began, |at| at.max(began)))
        };
        let is_silent = activity.is_some_and(|it| it.is_silent.load(Ordering::Relaxed));
        if is_silent && idle_after(since, own_progress) >= SILENCE {
            return Some(Fault::Stalled.with("it has gone silent"));
        }
        // A decode worker may have nothing to do until its partner has prefilled.
        let partner = self.awaited_partner();
        let progress = own_progress.max(partner.as_ref().map(|it| it.last_progress()));
        let idle = idle_after(since, progress);
        let has_counter = activity.is_some_and(|it| it.tells_progress.load(Ordering::Relaxed));
        let hang_after = match awaited {
            _ if has_counter => HANG_AFTER,
            Awaited::Output(_) => HANG_WITHOUT_COUNTER_AFTER,
            // It looks the same whether or not it is being made.
            Awaited::Whole(_) => Duration::MAX,
        };
        if activity.is_some_and(|it| idle_after(it.note_wait(since, now), progress) >= hang_after) {
            self.report(if partner.is_some() { Outcome::Doubtful } else { Outcome::Failure });
        }
        Some(match awaited {
            Awaited::Output(_) if waited >= patience => Fault::Stalled.with("nothing came in time"),
            Awaited::Whole(_) if idle >= patience && has_counter => {
                Fault::Stalled.with("its engine has computed nothing for too long")
            }
            Awaited::Whole(_) if idle >= patience || waited >= patience * MOST_PATIENCES => {
                Fault::TimedOut.with("the answer did not come in time")
            }
            _ => return None,
        })
    }
}
