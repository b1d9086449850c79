//! Sharing the workers that are registered over the API. A worker is sent prompts, so each message is signed.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use hmac::{Hmac, KeyInit, Mac};
use kvatlas_engines::WorkerSpec;
use parking_lot::Mutex;
use sha2::Sha256;
use tokio::sync::Notify;

use super::table::{Change, Message, Table};
use crate::dependencies::Dependencies;
use crate::registry::Registry;
use crate::worker::Origin;

const DEPENDENCY: &str = "registrations";

pub(crate) struct Registrations {
    /// `None` if anybody could forge a message, so that none is sent or believed.
    key: Option<Hmac<Sha256>>,
    table: Mutex<Table>,
    has_news: Arc<Notify>,
}

impl Registrations {
    pub(super) fn new(token: Option<&str>, is_store_open: bool, has_news: Arc<Notify>) -> Self {
        let secret = token.or((!is_store_open).then_some("")).map(|it| ["registrations ", it].concat());
        let key = secret.and_then(|secret| Hmac::new_from_slice(secret.as_bytes()).ok());
        Self { key, table: Mutex::default(), has_news }
    }

    pub(crate) fn note_registration(&self, name: &str, spec: &WorkerSpec, dependencies: &Dependencies) {
        if self.key.is_none() {
            let fault =
                "they stay with this replica, since there is no --token and the store has no password";
            return dependencies.note(DEPENDENCY, Some(fault.into()));
        }
        self.change(name, serde_json::to_string(spec).ok());
    }

    /// Also for a worker that this replica's configuration had taken over since it was registered.
    pub(crate) fn note_removal(&self, name: &str) {
        if self.table.lock().has_worker(name) {
            self.change(name, None);
        }
    }

    fn change(&self, name: &str, spec: Option<String>) {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        self.table.lock().change(name, spec, now);
        self.has_news.notify_one();
    }

    /// Whatever another replica knows of this worker is newer.
    pub(crate) fn note_restored(&self, name: &str, spec: &WorkerSpec) {
        self.table.lock().take(name, Change { version: 0, spec: serde_json::to_string(spec).ok() });
    }

    /// A message and its signature, if there is anything to say.
    pub(super) fn next_message(&self, with_digests: bool) -> Option<(String, String)> {
        let (key, mut table) = (self.key.as_ref()?, self.table.lock());
        let message = (with_digests || table.has_news()).then(|| table.next_message(with_digests))?;
        if table.has_news() {
            self.has_news.notify_one();
        }
        let json = serde_json::to_string(&message).ok()?;
        let signature = hex::encode(key.clone().chain_update(&json).finalize().into_bytes());
        Some((json, signature))
    }

    pub(super) fn hear(&self, (json, signature): &(String, String), registry: &Arc<Registry>) {
        let (Some(key), Ok(message)) = (&self.key, serde_json::from_str::<Message>(json)) else { return };
        let is_signed =
            hex::decode(signature).is_ok_and(|it| key.clone().chain_update(json).verify_slice(&it).is_ok());
        if !is_signed {
            if !message.changes.is_empty() {
                let fault = "some on --store-channel are not signed with this replica's --token";
                registry.dependencies.note(DEPENDENCY, Some(fault.into()));
            }
            return;
        }
        for (name, change) in &message.changes {
            let _turn = registry.changing.lock();
            if self.table.lock().take(name, change.clone()) {
                let fault =
                    apply(registry, name, change).err().map(|cause| format!("the worker {name:?}: {cause}"));
                registry.dependencies.note_once_faulty(DEPENDENCY, fault);
            }
        }
        let mut table = self.table.lock();
        table.compare(&message);
        if table.has_news() {
            self.has_news.notify_one();
        }
    }
}

/// A worker of this replica's own configuration or pods stays as it is.
fn apply(registry: &Arc<Registry>, name: &str, change: &Change) -> Result<(), super::Failure> {
    match &change.spec {
        None => _ = registry.remove_in_turn(name, |worker| worker.origin() == Origin::Api),
        Some(_)
            if registry
                .get(name)
                .is_some_and(|it| matches!(it.origin(), Origin::Config | Origin::Kubernetes)) => {}
        Some(json) => drop(registry.register_in_turn(name, Origin::Api, serde_json::from_str(json)?)?),
    }
    Ok(())
}
