//! How often workers are probed.
//!
//! Most reports only repeat what the router's own leases say. So a large fleet is asked less often, apart from the
//! workers of which a report may tell something new.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::registry::Registry;

/// Up to so many are all asked at full pace.
const FULL_PACE_WORKERS: u32 = 48;
/// A report counts for 15 s.
const LONGEST_INTERVAL: Duration = Duration::from_secs(12);
/// While nothing is routed, load and health are asked for no more often than this.
const IDLE_INTERVAL: Duration = Duration::from_secs(5);
const SETTINGS_INTERVAL: Duration = Duration::from_secs(60);
const SETTINGS_INTERVAL_PER_WORKER: Duration = Duration::from_millis(500);
const LONGEST_SETTINGS_INTERVAL: Duration = Duration::from_secs(600);
/// Probes that are made together cost less than those that each wake the thread.
const TICK: Duration = Duration::from_millis(250);

pub(crate) struct Pace {
    pub(super) load_interval: Duration,
    /// Whether anything was routed of late.
    is_routing: watch::Sender<bool>,
    /// Those that have a URL.
    workers: AtomicU32,
    origin: Instant,
}

impl Pace {
    pub(crate) fn new(load_interval: Duration) -> Self {
        Self { load_interval, is_routing: Default::default(), workers: 0.into(), origin: Instant::now() }
    }

    /// A worker counts for as long as the result lives.
    pub(super) fn count_worker(&self) -> impl Sized {
        struct Counted<'a>(&'a AtomicU32);

        impl Drop for Counted<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Ordering::Relaxed);
            }
        }

        self.workers.fetch_add(1, Ordering::Relaxed);
        Counted(&self.workers)
    }

    /// For a worker of which nothing new is expected.
    pub(super) fn for_quiet_worker(&self) -> Duration {
        let stretched = self.load_interval * self.workers.load(Ordering::Relaxed) / FULL_PACE_WORKERS;
        stretched.min(LONGEST_INTERVAL).max(self.load_interval)
    }

    /// For what changes only with a restart, which shows in other ways too.
    pub(crate) fn for_settings(&self) -> Duration {
        let interval = SETTINGS_INTERVAL_PER_WORKER * self.workers.load(Ordering::Relaxed);
        // Workers that were found together are not to be asked together.
        interval.min(LONGEST_SETTINGS_INTERVAL).mul_f32(0.5 + fastrand::f32() / 2.0).max(SETTINGS_INTERVAL)
    }

    /// Longer while nothing is routed, but no longer than until something is.
    pub(super) async fn pause(&self, interval: Duration, phase: Phase) {
        let began = Instant::now();
        sleep_until(self.due(began, interval, phase)).await;
        if interval < IDLE_INTERVAL {
            let mut is_routing = self.is_routing.subscribe();
            timeout_at(began + IDLE_INTERVAL, is_routing.wait_for(|&is| is)).await.map(drop).ok();
        }
    }

    /// The same, but only for `least` if it is `wanted` meanwhile.
    pub(super) async fn pause_unless(
        &self,
        interval: Duration,
        phase: Phase,
        wanted: &Notify,
        least: Duration,
    ) {
        let earliest = Instant::now() + least;
        tokio::select! {
            () = self.pause(interval, phase) => {}
            () = wanted.notified() => {}
        }
        sleep_until(earliest).await
    }

    /// A long pause ends at the probe's own tick, which comes once in each interval.
    fn due(&self, began: Instant, interval: Duration, Phase { share, ticks }: Phase) -> Instant {
        if interval < IDLE_INTERVAL {
            return began + interval;
        }
        let in_ticks = |time: Duration| (time.as_millis() / TICK.as_millis()) as u64;
        let (period, now) = (in_ticks(interval), in_ticks(began - self.origin));
        let own = ((share * period as f32) as u64 + ticks) % period;
        let due = now + period - (now + period - own) % period;
        self.origin + Duration::from_millis(due * TICK.as_millis() as u64)
    }
}

/// Where in each long interval a probe is made.
#[derive(Clone, Copy)]
pub(super) struct Phase {
    share: f32,
    ticks: u64,
}

impl Phase {
    /// Those of one worker's load and health. They lie so close that both use one connection.
    pub(super) fn random_pair() -> [Self; 2] {
        let share = fastrand::f32();
        [0, 1].map(|ticks| Self { share, ticks })
    }
}

impl Registry {
    /// Call it after the router's upkeep.
    pub(crate) fn review_pace(&self, is_routing: bool, now: std::time::Instant) {
        let pace = &self.pace;
        pace.is_routing.send_if_modified(|before| std::mem::replace(before, is_routing) != is_routing);
        if is_routing && pace.for_quiet_worker() > pace.load_interval {
            for stream in self.router.streams_to_ask(now) {
                self.get(stream.worker()).inspect(|worker| worker.report_wanted.notify_one());
            }
        }
    }
}
