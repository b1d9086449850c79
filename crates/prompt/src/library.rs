//! The models that have been loaded, and the threads that tokenize.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};

use crate::{Dialect, Form, Model, Reason, Shortfall};

const MAX_MODELS: usize = 32;
const RELOAD_PAUSE: Duration = Duration::from_secs(30);
/// A tokenizer that has been unused for longer gives way when there is no room for another.
const KEPT_UNUSED: Duration = Duration::from_secs(600);
const QUEUED_JOBS: usize = 256;
const QUEUED_BYTES: usize = 64 << 20;
/// Of a prompt.
pub const MAX_TOKENS: usize = 1 << 21;
const BYTES_PER_TOKEN: usize = 4;
/// A body that was never rendered may be mostly an image.
const MAX_BLIND_ESTIMATE: usize = 32_768;
/// A job that has begun goes on for so long past its deadline, since the next turn gains by it.
const OVERTIME: Duration = Duration::from_secs(2);

pub struct Job {
    /// A request in JSON.
    pub body: Bytes,
    pub form: Form,
    pub dialect: Dialect,
}

#[derive(Debug, Default)]
pub struct Tokenized {
    /// All of the prompt, or the start that is certain.
    pub ids: Vec<u32>,
    /// An estimate of the tokens after those.
    pub unscored_tokens: usize,
    pub shortfall: Option<Shortfall>,
}

impl Tokenized {
    pub fn nothing(body_bytes: usize, shortfall: Shortfall) -> Self {
        let unscored_tokens = (body_bytes / BYTES_PER_TOKEN).min(MAX_BLIND_ESTIMATE);
        Self { ids: Vec::new(), unscored_tokens, shortfall: Some(shortfall) }
    }
}

type Loaded = Result<Arc<Model>, (String, Instant)>;
type Task = Box<dyn FnOnce() + Send>;

struct Slot {
    loaded: watch::Receiver<Option<Loaded>>,
    used: Instant,
}

pub struct Library {
    /// By their sources.
    models: Mutex<HashMap<Vec<String>, Slot>>,
    threads: usize,
    /// Its threads start with the first job.
    queue: OnceLock<SyncSender<Task>>,
    queued_bytes: Arc<Semaphore>,
}

impl Library {
    pub fn new(threads: usize) -> Self {
        Self {
            models: Mutex::default(),
            threads,
            queue: OnceLock::new(),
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
        let mut models = self.models.lock();
        if let Some(slot) = models.get_mut(sources).filter(|slot| is_current(slot)) {
            slot.used = now;
            return Ok(slot.loaded.clone());
        }
        let has_room = models.len() < MAX_MODELS;
        models.retain(|_, slot| is_current(slot) && (has_room || now - slot.used < KEPT_UNUSED));
        if models.len() >= MAX_MODELS {
            return Err(Reason::NoTokenizer.with(format!("{MAX_MODELS} other tokenizers are in use")));
        }
        let ((sender, slot), owned) = (watch::channel(None), sources.to_vec());
        let loader = thread::Builder::new().name("load-tokenizer".into());
        loader
            .spawn(move || sender.send_replace(Some(load(&owned))))
            .map_err(|error| Reason::Overloaded.with(error))?;
        models.insert(sources.to_vec(), Slot { loaded: slot.clone(), used: now });
        Ok(slot)
    }

    /// Returns by the deadline, with as much as is known by then.
    pub async fn tokenize(&self, sources: &[String], job: Job, deadline: Instant) -> Tokenized {
        let (late, bytes) = (Reason::Deadline.with("tokenizing took too long"), job.body.len());
        let progress = Arc::new(Mutex::new(Tokenized::nothing(bytes, late)));
        let submitted = self
            .model(sources, deadline)
            .await
            .and_then(|model| self.submit(model, job, progress.clone(), deadline));
        match submitted {
            Ok(done) => drop(timeout_at(deadline, done).await),
            Err(shortfall) => return Tokenized::nothing(bytes, shortfall),
        }
        std::mem::take(&mut progress.lock())
    }

    fn submit(
        &self,
        model: Arc<Model>,
        job: Job,
        progress: Arc<Mutex<Tokenized>>,
        deadline: Instant,
    ) -> Result<oneshot::Receiver<()>, Shortfall> {
        let overloaded = || Reason::Overloaded.with("too many prompts are waiting to be tokenized");
        let share = self.queued_bytes.clone().try_acquire_many_owned(job.body.len().min(QUEUED_BYTES) as u32);
        let (share, (finished, done)) = (share.map_err(|_| overloaded())?, oneshot::channel());
        let task = move || {
            if !finished.is_closed() {
                let outcome =
                    catch_unwind(AssertUnwindSafe(|| work(&model, &job, &progress, deadline + OVERTIME)));
                progress.lock().shortfall =
                    outcome.unwrap_or_else(|_| Err(Reason::Unsupported.with("the tokenizer failed"))).err();
            }
            drop((job, share, finished));
        };
        self.queue
            .get_or_init(|| start_threads(self.threads))
            .try_send(Box::new(task))
            .map_err(|_| overloaded())?;
        Ok(done)
    }
}

fn work(model: &Model, job: &Job, progress: &Mutex<Tokenized>, end: Instant) -> Result<(), Shortfall> {
    model.tokenize(&job.body, (job.form, job.dialect), |ids, bytes_left| {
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

/// With no thread, the queue is closed and every job is refused.
fn start_threads(count: usize) -> SyncSender<Task> {
    let (queue, tasks) = sync_channel::<Task>(QUEUED_JOBS);
    let tasks = Arc::new(Mutex::new(tasks));
    for number in 0..count {
        let tasks = tasks.clone();
        let next = move || tasks.lock().recv().ok();
        let started = thread::Builder::new().name(format!("tokenize-{number}")).stack_size(8 << 20);
        if let Err(error) = started.spawn(move || std::iter::from_fn(next).for_each(|task| task())) {
            warn!(%error, "cannot start a thread for tokenizing");
        }
    }
    queue
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unused_tokenizers_make_room_for_another() {
        let (library, start, name) =
            (Library::new(1), Instant::now(), |number: usize| vec![format!("/absent/{number}")]);
        let slot = |number| (name(number), Slot { loaded: watch::channel(None).1, used: start });
        library.models.lock().extend((0..MAX_MODELS).map(slot));
        assert!(library.slot(&name(MAX_MODELS), start).is_err());
        assert!(library.slot(&name(0), start + KEPT_UNUSED / 2).is_ok());
        assert!(library.slot(&name(MAX_MODELS), start + KEPT_UNUSED).is_ok());
        let models = library.models.lock();
        assert!(models.len() == 2 && models.contains_key(&name(0)));
    }
}
