//! The names that stand for a model, and how long ago an engine last mentioned each.

use std::sync::atomic::{AtomicU32, Ordering};

use hashbrown::HashMap;
use parking_lot::RwLock;

use crate::UPKEEP_INTERVAL;

/// Past it the name that was mentioned longest ago goes.
const MAX_NAMES: usize = 4096;
/// A longer adapter can still be asked for by `lora_name`.
const MAX_NAME_BYTES: usize = 512;
/// Five minutes, in which discovery asks an engine five times.
const RECENT_UPKEEPS: u32 = (300_000 / UPKEEP_INTERVAL.as_millis()) as u32;

/// With their ages, in upkeeps.
#[derive(Debug, Default)]
pub(crate) struct Names(RwLock<HashMap<Box<str>, AtomicU32>>);

impl Names {
    pub(crate) fn contains(&self, name: &str) -> bool {
        self.0.read().contains_key(name)
    }

    pub(crate) fn is_recent(&self, name: &str) -> bool {
        self.0.read().get(name).is_some_and(|age| age.load(Ordering::Relaxed) < RECENT_UPKEEPS)
    }

    pub(crate) fn add(&self, name: &str) {
        self.note(name, 0);
    }

    /// For a name from a snapshot, which the engine may since have dropped.
    pub(crate) fn recall(&self, name: &str) {
        self.note(name, RECENT_UPKEEPS);
    }

    fn note(&self, name: &str, age: u32) {
        let is_known = self.0.read().get(name).map(|known| known.fetch_min(age, Ordering::Relaxed)).is_some();
        if is_known || name.len() > MAX_NAME_BYTES {
            return;
        }
        let mut names = self.0.write();
        if names.len() >= MAX_NAMES {
            let oldest = names.values().map(|age| age.load(Ordering::Relaxed)).max();
            names.extract_if(|_, age| Some(*age.get_mut()) == oldest).next();
        }
        names.insert(name.into(), age.into());
    }

    pub(crate) fn upkeep(&self) {
        for age in self.0.read().values() {
            age.update(Ordering::Relaxed, Ordering::Relaxed, |age| age.saturating_add(1));
        }
    }

    pub(crate) fn list(&self) -> Vec<String> {
        self.0.read().keys().map(|name| name.to_string()).collect()
    }
}
