//! Keeping tasks alive. One that ended unnoticed would leave what it looks after frozen, and trusted.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};
use tracing::error;

use crate::counters::{Counters, Page};

/// The pause before a task runs again doubles for as long as it keeps ending at once.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Counts failures by their task.
#[derive(Clone, Debug)]
pub struct Supervisor(Counters);

impl Supervisor {
    pub fn new(page: &mut Page) -> Self {
        Self(Counters::register(page, "task_failures", "Tasks that ended when they should not", "task"))
    }

    /// Runs a task that should never end, and again whenever it does.
    pub async fn keep<F: Future>(&self, task: &'static str, run: impl FnMut() -> F) -> Infallible {
        self.keep_or(task, run, || ()).await
    }

    /// The same, for a task whose work `distrust` must withdraw in between.
    pub(crate) async fn keep_or<F: Future>(
        &self,
        task: &'static str,
        mut run: impl FnMut() -> F,
        mut distrust: impl FnMut(),
    ) -> Infallible {
        let mut pause = FIRST_PAUSE;
        loop {
            let began = Instant::now();
            drop(AssertUnwindSafe(run()).catch_unwind().await);
            self.note_failure(task);
            // What made the task panic may still be there.
            catch_unwind(AssertUnwindSafe(&mut distrust)).unwrap_or_default();
            pause = if began.elapsed() > LONGEST_PAUSE { FIRST_PAUSE } else { pause };
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// For a task that does end. `None` if it panics.
    pub async fn watch<F: Future>(&self, task: &'static str, run: F) -> Option<F::Output> {
        AssertUnwindSafe(run).catch_unwind().await.inspect_err(|_| self.note_failure(task)).ok()
    }

    pub(crate) fn note_failure(&self, task: &'static str) {
        error!(task, "a task has failed, which is a fault in kvatlas; please report it");
        self.0.count(task);
    }
}
