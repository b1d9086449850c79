//! The workers that one source lists, and lists again when they change.

use std::collections::BTreeMap;
use std::sync::Arc;

use kvatlas_engines::WorkerSpec;

use crate::registry::Registry;
use crate::worker::Origin;

pub(crate) struct WorkerSet {
    registry: Arc<Registry>,
    origin: Origin,
    listed: BTreeMap<String, WorkerSpec>,
}

impl WorkerSet {
    pub(crate) fn new(registry: Arc<Registry>, origin: Origin) -> Self {
        Self { registry, origin, listed: BTreeMap::new() }
    }

    /// Workers that stay keep their blocks. One that is refused does not hold up the others.
    pub(crate) fn replace(
        &mut self,
        workers: impl IntoIterator<Item = (String, WorkerSpec)>,
    ) -> Result<(), String> {
        let before = std::mem::replace(&mut self.listed, workers.into_iter().collect());
        let mut outcome = Ok(());
        // New ones come first, so that a model whose workers are all replaced is never unknown.
        for (name, spec) in &self.listed {
            if (before.get(name) != Some(spec)
                || self.registry.get(name).is_none_or(|it| it.origin() != self.origin))
                && let Err(refusal) = self.registry.register(name, self.origin, spec.clone())
            {
                outcome = Err(format!("the worker {name:?}: {refusal}"));
            }
        }
        for name in before.keys().filter(|name| !self.listed.contains_key(*name)) {
            self.registry.remove_if(name, |worker| worker.origin() == self.origin);
        }
        outcome
    }
}
