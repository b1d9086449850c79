//! The models that have been loaded, or are being loaded.

use std::panic::catch_unwind;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use dashmap::DashMap;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tracing::info;

use crate::hub::Obstacle;
use crate::{Model, Reason, Shortfall};

const MAX_MODELS: usize = 32;
const RELOAD_PAUSE: Duration = Duration::from_secs(30);
const PAUSE_AFTER_PASSING_FAULT: Duration = Duration::from_secs(5);
/// A tokenizer that has been unused for longer gives way when there is no room for another.
const KEPT_UNUSED: Duration = Duration::from_secs(600);

/// What came of the last attempt. It stays in use while the next is under way.
struct Loaded {
    model: Result<Arc<Model>, String>,
    next_attempt: Option<Instant>,
}

struct Slot {
    loaded: watch::Sender<Option<Loaded>>,
    began: Instant,
    used: Instant,
}

impl Slot {
    fn has_failed(&self) -> bool {
        self.loaded.borrow().as_ref().is_some_and(|it| it.model.is_err())
    }
}

pub(crate) struct Loader {
    /// By their sources.
    slots: DashMap<Vec<String>, Slot>,
    after_load: fn(),
}

impl Loader {
    pub(crate) fn new(after_load: fn()) -> Self {
        Self { slots: DashMap::new(), after_load }
    }

    /// The first of `sources` that is there. `patience` counts from the first request for them, so a hub that stays
    /// silent delays no later one.
    pub(crate) async fn model(
        &self,
        sources: &[String],
        patience: Duration,
    ) -> Result<Arc<Model>, Shortfall> {
        let (mut loaded, began) = self.watch(sources, Instant::now())?;
        let model = |it: &Option<Loaded>| Some(it.as_ref()?.model.clone());
        match timeout_at(began + patience, loaded.wait_for(Option::is_some))
            .await
            .ok()
            .and_then(|it| model(&*it.ok()?))
        {
            Some(model) => model.map_err(|cause| Reason::NoTokenizer.with(cause)),
            None => Err(Reason::Loading.with("the tokenizer is still being loaded")),
        }
    }

    fn watch(
        &self,
        sources: &[String],
        now: Instant,
    ) -> Result<(watch::Receiver<Option<Loaded>>, Instant), Shortfall> {
        let mut slot = match self.slots.get_mut(sources) {
            Some(slot) => slot,
            None => {
                self.make_room(now)?;
                self.slots.entry(sources.to_vec()).or_try_insert_with(|| {
                    let loaded = watch::Sender::new(None);
                    begin(sources, &loaded, self.after_load).map(|()| Slot { loaded, began: now, used: now })
                })?
            }
        };
        slot.used = now;
        let take_turn = |it: &mut Option<Loaded>| {
            it.as_mut().is_some_and(|it| it.next_attempt.take_if(|at| *at <= now).is_some())
        };
        if slot.loaded.send_if_modified(take_turn) && begin(sources, &slot.loaded, self.after_load).is_err() {
            slot.loaded
                .send_modify(|it| it.iter_mut().for_each(|it| it.next_attempt = Some(now + RELOAD_PAUSE)));
        }
        Ok((slot.loaded.subscribe(), slot.began))
    }

    fn make_room(&self, now: Instant) -> Result<(), Shortfall> {
        if self.slots.len() >= MAX_MODELS {
            self.slots.retain(|_, slot| {
                now - slot.used < if slot.has_failed() { RELOAD_PAUSE } else { KEPT_UNUSED }
            });
        }
        match self.slots.len() {
            ..MAX_MODELS => Ok(()),
            _ => Err(Reason::NoTokenizer.with(format!("{MAX_MODELS} other tokenizers are in use"))),
        }
    }
}

fn begin(
    sources: &[String],
    loaded: &watch::Sender<Option<Loaded>>,
    after_load: fn(),
) -> Result<(), Shortfall> {
    let (sources, loaded) = (sources.to_vec(), loaded.clone());
    let attempt = move || {
        let mut new = load(&sources);
        loaded.send_modify(|old| {
            if let (Some(Loaded { model: Ok(provisional), .. }), Err(_)) = (old.take(), &new.model) {
                new.model = Ok(provisional);
            }
            *old = Some(new);
        });
        after_load()
    };
    let spawned = thread::Builder::new().name("load-tokenizer".into()).spawn(attempt);
    spawned.map(drop).map_err(|error| Reason::Overloaded.with(error))
}

fn load(sources: &[String]) -> Loaded {
    let mut causes = Vec::new();
    let mut pause = RELOAD_PAUSE;
    for source in sources {
        let unusable = |_| Err(Obstacle::Lasting.with("its files cannot be used"));
        let error = match catch_unwind(|| Model::load(source)).unwrap_or_else(unusable) {
            Ok(model) => {
                info!(source, is_complete = !model.is_provisional, "loaded a tokenizer");
                let next_attempt = model.is_provisional.then(|| Instant::now() + PAUSE_AFTER_PASSING_FAULT);
                return Loaded { model: Ok(model.into()), next_attempt };
            }
            Err(error) => error,
        };
        causes.push(format!("{source}: {error}"));
        if error.kind == Obstacle::Passing {
            pause = PAUSE_AFTER_PASSING_FAULT;
        }
        // The next source may be another model of the same name.
        if error.kind != Obstacle::Lasting {
            break;
        }
    }
    let cause = format!("{}; give --tokenizer MODEL=SOURCE", causes.join("; "));
    Loaded { model: Err(cause), next_attempt: Some(Instant::now() + pause) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_the_first_requests_wait_for_a_tokenizer_that_does_not_come() {
        let (loader, start, patience) = (Loader::new(|| ()), Instant::now(), Duration::from_secs(1));
        let sources = vec![String::new()];
        loader
            .slots
            .insert(sources.clone(), Slot { loaded: watch::Sender::new(None), began: start, used: start });
        for _ in 0..3 {
            assert_eq!(loader.model(&sources, patience).await.err().unwrap().reason, Reason::Loading);
        }
        assert!((patience..2 * patience).contains(&start.elapsed()));
    }

    #[test]
    fn unused_tokenizers_make_room_for_another() {
        let mut loader = Loader::new(|| ());
        let start = Instant::now();
        let name = |number: usize| vec![format!("/absent/{number}")];
        let slot =
            |number| (name(number), Slot { loaded: watch::Sender::new(None), began: start, used: start });
        loader.slots.extend((0..MAX_MODELS).map(slot));
        assert!(loader.watch(&name(MAX_MODELS), start).is_err());
        assert!(loader.watch(&name(0), start + KEPT_UNUSED / 2).is_ok());
        assert!(loader.watch(&name(MAX_MODELS), start + KEPT_UNUSED).is_ok());
        assert!(loader.slots.len() == 2 && loader.slots.contains_key(&name(0)));
    }
}
