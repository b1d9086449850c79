//! The models that have been loaded, and the threads that tokenize.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use dashmap::DashMap;
use kvatlas_wire::MAX_TOKENS;
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};

use crate::{Model, Reason, Request, Shortfall};

const MAX_MODELS: usize = 32;
const RELOAD_PAUSE: Duration = Duration::from_secs(30);
/// A tokenizer that has been unused for longer gives way when there is no room for another.
const KEPT_UNUSED: Duration = Duration::from_secs(600);
const QUEUED_BYTES: usize = 64 << 20;
/// Each job counts for at least this, so that at most 256 wait.
const LEAST_JOB_BYTES: usize = QUEUED_BYTES / 256;
pub const BYTES_PER_TOKEN: usize = 4;
/// A body that was never rendered may be mostly an image.
const MAX_BLIND_ESTIMATE: usize = 32_768;
/// A job that has begun goes on for so long past its deadline, since the next turn gains by it.
const OVERTIME: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Tokenized {
    /// All of the prompt, or the start that is certain.
    pub ids: Vec<u32>,
    /// An estimate of the tokens after those.
    pub unscored_tokens: usize,
    pub shortfall: Option<Shortfall>,
}

/// The tokens of a body that has not been rendered.
pub fn blind_estimate(bytes: usize) -> usize {
    (bytes / BYTES_PER_TOKEN).min(MAX_BLIND_ESTIMATE)
}

impl Tokenized {
    pub fn nothing(request: &Request, shortfall: Shortfall) -> Self {
        let unscored_tokens = blind_estimate(request.values().map(<[u8]>::len).sum());
        Self { ids: Vec::new(), unscored_tokens, shortfall: Some(shortfall) }
    }
}

type Loaded = Result<Arc<Model>, (String, Instant)>;

struct Slot {
    loaded: watch::Receiver<Option<Loaded>>,
    used: Instant,
}

pub struct Library {
    /// By their sources.
    models: DashMap<Vec<String>, Slot>,
    threads: usize,
    /// Its threads start with the first job.
    pool: OnceLock<Result<ThreadPool, ThreadPoolBuildError>>,
    queued_bytes: Arc<Semaphore>,
}

impl Library {
    pub fn new(threads: usize) -> Self {
        Self {
            models: DashMap::new(),
            threads,
            pool: OnceLock::new(),
            queued_bytes: Semaphore::new(QUEUED_BYTES).into(),
        }
    }

    /// The first of `sources` that can be loaded. Loading goes on past the deadline.
    pub async fn model(&self, sources: &[String], deadline: Instant) -> Result<Arc<Model>, Shortfall> {
        let mut slot = self.slot(sources, Instant::now())?;
        match timeout_at(deadline, slot.wait_for(Option::is_some)).await.map(|it| it.ok()?.clone()) {
            Ok(Some(Ok(model))) => Ok(model),
            Ok(Some(Err((cause, _)))) => Err(Reason::NoTokenizer.with(cause)),
            Ok(None) => Err(Reason::NoTokenizer.with("the tokenizer could not be loaded")),
            Err(_) => Err(Reason::Loading.with("the tokenizer is still being loaded")),
        }
    }

    fn slot(&self, sources: &[String], now: Instant) -> Result<watch::Receiver<Option<Loaded>>, Shortfall> {
        let is_current = |slot: &Slot| !matches!(&*slot.loaded.borrow(), Some(Err((_, when))) if now - *when > RELOAD_PAUSE);
        if let Some(mut slot) = self.models.get_mut(sources).filter(|slot| is_current(slot)) {
            slot.used = now;
            return Ok(slot.loaded.clone());
        }
        let has_room = self.models.len() < MAX_MODELS;
        self.models.retain(|_, slot| is_current(slot) && (has_room || now - slot.used < KEPT_UNUSED));
        if self.models.len() >= MAX_MODELS {
            return Err(Reason::NoTokenizer.with(format!("{MAX_MODELS} other tokenizers are in use")));
        }
        let begin = || {
            let (sender, loaded) = watch::channel(None);
            let sources = sources.to_vec();
            let loader = thread::Builder::new().name("load-tokenizer".into());
            loader
                .spawn(move || sender.send_replace(Some(load(&sources))))
                .map(|_| Slot { loaded, used: now })
        };
        let slot = self.models.entry(sources.to_vec()).or_try_insert_with(begin);
        Ok(slot.map_err(|error| Reason::Overloaded.with(error))?.loaded.clone())
    }

    /// Returns by the deadline, with as much as is known by then.
    pub async fn tokenize(&self, sources: &[String], request: Request, deadline: Instant) -> Tokenized {
        let late = Reason::Deadline.with("tokenizing took too long");
        let progress = Arc::new(Mutex::new(Tokenized::nothing(&request, late)));
        let model = self.model(sources, deadline).await;
        match model.and_then(|model| self.submit(model, request, progress.clone(), deadline)) {
            Ok(done) => drop(timeout_at(deadline, done).await),
            Err(shortfall) => progress.lock().shortfall = Some(shortfall),
        }
        std::mem::take(&mut progress.lock())
    }

    fn submit(
        &self,
        model: Arc<Model>,
        request: Request,
        progress: Arc<Mutex<Tokenized>>,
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

fn work(
    model: &Model,
    request: &Request,
    progress: &Mutex<Tokenized>,
    end: Instant,
) -> Result<(), Shortfall> {
    model.tokenize(request, |ids, bytes_left| {
        let mut progress = progress.lock();
        if progress.ids.len() + ids.len() > MAX_TOKENS {
            return ControlFlow::Break(
                Reason::TooLong.with(format!("the prompt has more than {MAX_TOKENS} tokens")),
            );
        }
        progress.ids.extend(ids);
        progress.unscored_tokens = bytes_left.div_ceil(BYTES_PER_TOKEN);
        if Instant::now() > end {
            ControlFlow::Break(Reason::Deadline.with(""))
        } else {
            ControlFlow::Continue(())
        }
    })
}

fn load(sources: &[String]) -> Loaded {
    let mut causes = Vec::new();
    for source in sources {
        match catch_unwind(|| Model::load(source)).unwrap_or_else(|_| Err("its files cannot be used".into()))
        {
            Ok(model) => {
                info!(source, "loaded a tokenizer");
                return Ok(Arc::new(model));
            }
            Err(cause) => causes.push(format!("{source}: {cause}")),
        }
    }
    let cause = format!("{}; give --tokenizer MODEL=SOURCE", causes.join("; "));
    warn!(cause, "there is no tokenizer, so text is routed by load alone");
    Err((cause, Instant::now()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unused_tokenizers_make_room_for_another() {
        let mut library = Library::new(1);
        let start = Instant::now();
        let name = |number: usize| vec![format!("/absent/{number}")];
        let slot = |number| (name(number), Slot { loaded: watch::channel(None).1, used: start });
        library.models.extend((0..MAX_MODELS).map(slot));
        assert!(library.slot(&name(MAX_MODELS), start).is_err());
        assert!(library.slot(&name(0), start + KEPT_UNUSED / 2).is_ok());
        assert!(library.slot(&name(MAX_MODELS), start + KEPT_UNUSED).is_ok());
        assert!(library.models.len() == 2 && library.models.contains_key(&name(0)));
    }
}
