//! How long a request waits for its worker.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use kvatlas_route::Outcome;
use kvatlas_wire::{Failure, Fault};
use tokio::time::sleep_until;

use crate::Leg;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A worker that has a request and shows no progress for so long counts as failing it. The request still waits.
const HANG_AFTER: Duration = Duration::from_secs(30);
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

#[doc(hidden)]
impl Leg {
    /// Ready once a request that has had nothing from its worker `since` then is to wait no longer.
    pub async fn given_up(&self, awaited: Awaited, since: Instant) -> Failure {
        let (Awaited::Output(patience) | Awaited::Whole(patience)) = awaited;
        let interval = LOOK_INTERVAL.min(patience / 4);
        // Comments in a stream make its reader begin this anew, which must not put off the first look.
        let mut next_look = since + interval;
        loop {
            sleep_until(next_look.into()).await;
            next_look = Instant::now() + interval;
            let waited = since.elapsed();
            let activity = self.registration().map(|worker| &worker.activity);
            let idle = activity.map_or(waited, |it| waited.min(it.last_progress().elapsed()));
            // Without a counter, an answer that is not streamed looks the same whether or not it is being made.
            let is_seen_idle = matches!(awaited, Awaited::Output(_))
                || activity.is_some_and(|it| it.tells_progress.load(Ordering::Relaxed));
            if idle >= SILENCE && activity.is_some_and(|it| it.is_silent.load(Ordering::Relaxed)) {
                return Fault::Stalled.with("it has gone silent");
            }
            if is_seen_idle && idle >= HANG_AFTER {
                self.report(Outcome::Failure);
            }
            match awaited {
                Awaited::Output(_) if waited >= patience => {
                    return Fault::Stalled.with("nothing came in time");
                }
                Awaited::Whole(_) if idle >= patience && is_seen_idle => {
                    return Fault::Stalled.with("its engine has computed nothing for too long");
                }
                Awaited::Whole(_) if idle >= patience || waited >= patience * MOST_PATIENCES => {
                    return Fault::TimedOut.with("the answer did not come in time");
                }
                _ => {}
            }
        }
    }
}
