//! How things stand with what the service relies on, besides its workers.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tracing::{info, warn};

#[derive(Debug, Default)]
pub struct Dependencies(Mutex<BTreeMap<&'static str, Option<String>>>);

impl Dependencies {
    pub fn note(&self, dependency: &'static str, fault: Option<String>) {
        let before = self.0.lock().insert(dependency, fault.clone()).flatten();
        match fault {
            _ if fault == before => {}
            Some(cause) => warn!(dependency, cause, "carrying on without a dependency"),
            None => info!(dependency, "a dependency works again"),
        }
    }

    /// For one that is not to be listed before its first fault.
    pub(crate) fn note_once_faulty(&self, dependency: &'static str, fault: Option<String>) {
        if fault.is_some() || self.0.lock().contains_key(dependency) {
            self.note(dependency, fault);
        }
    }

    /// Each one that is in use, with its fault.
    pub fn all(&self) -> BTreeMap<&'static str, Option<String>> {
        self.0.lock().clone()
    }
}
