//! The threads that tokenize.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use kvatlas_wire::MAX_TOKENS;
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, timeout_at};

use crate::loader::Loader;
use crate::{Model, Reason, Request, Shortfall};

const QUEUED_BYTES: usize = 64 << 20;
/// Each job counts for at least this, so that at most 256 wait.
const LEAST_JOB_BYTES: usize = QUEUED_BYTES / 256;
pub const BYTES_PER_TOKEN: usize = 4;
/// A body that was never rendered may be mostly an image.
const MAX_BLIND_ESTIMATE: usize = 32_768;
/// A job that has begun goes on for so long past its deadline, since the next turn gains by it.
const OVERTIME: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Encoding {
    /// All of the prompt, or the start that is certain.
    pub ids: Vec<u32>,
    pub shortfall: Option<Shortfall>,
}

/// The tokens of a body that has not been rendered.
pub fn blind_estimate(bytes: usize) -> usize {
    (bytes / BYTES_PER_TOKEN).min(MAX_BLIND_ESTIMATE)
}

impl Encoding {
    pub fn nothing(shortfall: Shortfall) -> Self {
        Self { ids: Vec::new(), shortfall: Some(shortfall) }
    }
}

pub struct Library {
    loader: Loader,
    threads: usize,
    /// Its threads start with the first job.
    pool: OnceLock<Result<ThreadPool, ThreadPoolBuildError>>,
    queued_bytes: Arc<Semaphore>,
}

impl Library {
    /// Loading a tokenizer frees hundreds of megabytes, which `after_load` can give back.
    pub fn new(threads: usize, after_load: fn()) -> Self {
        Self {
            loader: Loader::new(after_load),
            threads,
            pool: OnceLock::new(),
            queued_bytes: Semaphore::new(QUEUED_BYTES).into(),
        }
    }

    /// The first of `sources` that is there. Loading goes on when the patience has run out.
    pub async fn model(&self, sources: &[String], patience: Duration) -> Result<Arc<Model>, Shortfall> {
        self.loader.model(sources, patience).await
    }

    /// Returns by the deadline, with as much as is known by then.
    pub async fn tokenize(&self, model: Arc<Model>, request: Request, deadline: Instant) -> Encoding {
        let late = Reason::Deadline.with("tokenizing took too long");
        let progress = Arc::new(Mutex::new(Encoding::nothing(late)));
        match self.submit(model, request, progress.clone(), deadline) {
            Ok(done) => drop(timeout_at(deadline, done).await),
            Err(shortfall) => progress.lock().shortfall = Some(shortfall),
        }
        std::mem::take(&mut progress.lock())
    }

    fn submit(
        &self,
        model: Arc<Model>,
        request: Request,
        progress: Arc<Mutex<Encoding>>,
        deadline: Instant,
    ) -> Result<oneshot::Receiver<()>, Shortfall> {
        let bytes = request.values().map(<[u8]>::len).sum::<usize>().clamp(LEAST_JOB_BYTES, QUEUED_BYTES);
        let share = self.queued_bytes.clone().try_acquire_many_owned(bytes as u32);
        let share =
            share.map_err(|_| Reason::Overloaded.with("too many prompts are waiting to be tokenized"))?;
        let pool = self.pool.get_or_init(|| {
            let builder = ThreadPoolBuilder::new().num_threads(self.threads).stack_size(8 << 20);
            builder.thread_name(|number| format!("tokenize-{number}")).build()
        });
        let (finished, done) = oneshot::channel();
        pool.as_ref().map_err(|error| Reason::Overloaded.with(error))?.spawn_fifo(move || {
            if !finished.is_closed() {
                let outcome =
                    catch_unwind(AssertUnwindSafe(|| work(&model, &request, &progress, deadline + OVERTIME)));
                progress.lock().shortfall =
                    outcome.unwrap_or_else(|_| Err(Reason::Unsupported.with("the tokenizer failed"))).err();
            }
            drop((request, share, finished));
        });
        Ok(done)
    }
}

fn work(model: &Model, request: &Request, progress: &Mutex<Encoding>, end: Instant) -> Result<(), Shortfall> {
    model.tokenize(request, |ids| {
        let mut progress = progress.lock();
        if progress.ids.len() + ids.len() > MAX_TOKENS {
            return ControlFlow::Break(
                Reason::TooLong.with(format!("the prompt has more than {MAX_TOKENS} tokens")),
            );
        }
        progress.ids.extend(ids);
        if Instant::now() > end {
            ControlFlow::Break(Reason::Deadline.with(""))
        } else {
            ControlFlow::Continue(())
        }
    })
}
