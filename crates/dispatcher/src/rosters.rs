//! The registered workers of each model, kept so that a request need not visit them all.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use kvatlas_engines::{Engine, Identity};
use parking_lot::RwLock;

use crate::registry::Registry;
use crate::worker::Worker;

/// With the registry's generation for which they hold.
pub(crate) type Rosters = RwLock<(u64, HashMap<String, Arc<Roster>>)>;

#[derive(Default)]
pub(crate) struct Roster {
    /// In the order of their names.
    pub(crate) workers: Vec<Weak<Worker>>,
    /// That of the first which has told its model's source, or else of the first.
    identity: Arc<Identity>,
    engines: BTreeSet<Option<Engine>>,
}

impl Registry {
    pub(crate) fn roster_of(&self, model: &str) -> Option<Arc<Roster>> {
        let generation = self.generation();
        if let (known, rosters) = &*self.rosters.read()
            && *known == generation
        {
            return rosters.get(model).cloned();
        }
        let mut rosters = HashMap::<_, Roster>::new();
        for worker in self.workers() {
            let Some((model, identity)) = worker.served_identity() else { continue };
            let roster = rosters.entry(model).or_default();
            roster.engines.insert(identity.engine);
            if roster.workers.is_empty() || (roster.identity.root.is_none() && identity.root.is_some()) {
                roster.identity = identity;
            }
            roster.workers.push(Arc::downgrade(&worker));
        }
        let rosters: HashMap<_, _> = rosters.into_iter().map(|(model, it)| (model, Arc::new(it))).collect();
        let roster = rosters.get(model).cloned();
        *self.rosters.write() = (generation, rosters);
        roster
    }

    pub(crate) fn identity_of(&self, model: &str) -> Option<Arc<Identity>> {
        self.roster_of(model).map(|roster| roster.identity.clone())
    }

    /// Each engine that serves the model, and `None` if some worker's is unknown.
    pub fn engines_of(&self, model: &str) -> BTreeSet<Option<Engine>> {
        self.roster_of(model).map(|roster| roster.engines.clone()).unwrap_or_default()
    }
}
