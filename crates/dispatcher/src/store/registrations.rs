//! Sharing the workers that are registered over the API. A worker is sent prompts, so each message is signed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, UNIX_EPOCH};

use hmac::{Hmac, KeyInit, Mac};
use kvatlas_engines::WorkerSpec;
use parking_lot::Mutex;
use sha2::Sha256;
use tokio::sync::Notify;

use super::Failure;
use super::table::{Change, Message, Table};
use crate::dependencies::Dependencies;
use crate::registry::Registry;
use crate::worker::Origin;

const DEPENDENCY: &str = "registrations";
/// A change with a wrong signature counts as a fault for so long.
const FORGERY_MEMORY: Duration = Duration::from_secs(600);

pub(crate) struct Registrations {
    token: Option<String>,
    is_store_open: AtomicBool,
    table: Mutex<Table>,
    /// The workers whose latest change has not taken effect here, and is tried again.
    unapplied: Mutex<BTreeSet<String>>,
    last_forgery: Mutex<Option<Instant>>,
    has_news: Arc<Notify>,
}

impl Registrations {
    pub(super) fn new(token: Option<&str>, is_store_open: bool, has_news: Arc<Notify>) -> Self {
        Self {
            token: token.map(Into::into),
            is_store_open: is_store_open.into(),
            table: Mutex::default(),
            unapplied: Mutex::default(),
            last_forgery: Mutex::default(),
            has_news,
        }
    }

    pub(super) fn note_store(&self, is_open: bool) {
        self.is_store_open.store(is_open, Ordering::Relaxed);
    }

    /// `None` if anybody could forge a message, so that none is sent or believed.
    fn signer(&self) -> Option<Hmac<Sha256>> {
        let token = self.token.as_deref().or((!self.is_store_open.load(Ordering::Relaxed)).then_some(""))?;
        Hmac::new_from_slice(["registrations ", token].concat().as_bytes()).ok()
    }

    pub(crate) fn note_registration(&self, name: &str, spec: &WorkerSpec, dependencies: &Dependencies) {
        if self.signer().is_none() {
            let fault =
                "they stay with this replica, since there is no --token and the store has no password";
            dependencies.note(DEPENDENCY, Some(fault.into()));
        }
        self.change(name, serde_json::to_string(spec).ok());
    }

    /// A worker that has left this replica's configuration makes room for another replica's registration of its name.
    pub(crate) fn note_removal(&self, name: &str, is_over_api: bool) {
        let is_awaited = !is_over_api && self.unapplied.lock().contains(name);
        if !is_awaited && self.table.lock().spec_of(name).is_some() {
            self.change(name, None);
        }
    }

    fn change(&self, name: &str, spec: Option<String>) {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        self.table.lock().change(name, spec, now);
        self.unapplied.lock().remove(name);
        self.has_news.notify_one();
    }

    /// Whatever another replica knows of this worker is newer.
    pub(crate) fn note_restored(&self, name: &str, spec: &WorkerSpec) {
        self.table.lock().take(name, Change { version: 0, spec: serde_json::to_string(spec).ok() });
    }

    /// A message and its signature, if there is anything to say.
    pub(super) fn next_message(&self, with_digests: bool) -> Option<(String, String)> {
        let mut table = self.table.lock();
        let signer = (with_digests || table.has_news()).then(|| self.signer())??;
        let json = serde_json::to_string(&table.next_message(with_digests)).ok()?;
        if table.has_news() {
            self.has_news.notify_one();
        }
        let signature = hex::encode(signer.chain_update(&json).finalize().into_bytes());
        Some((json, signature))
    }

    pub(super) fn hear(&self, (json, signature): &(String, String), registry: &Arc<Registry>) {
        let (Some(signer), Ok(message)) = (self.signer(), serde_json::from_str::<Message>(json)) else {
            return;
        };
        if !hex::decode(signature).is_ok_and(|it| signer.chain_update(json).verify_slice(&it).is_ok()) {
            if !message.changes.is_empty() {
                *self.last_forgery.lock() = Some(Instant::now());
            }
            return;
        }
        let _turn = registry.changing.lock();
        let (mut table, mut unapplied) = (self.table.lock(), self.unapplied.lock());
        let news = message.changes.iter().filter(|&(name, change)| table.take(name, change.clone()));
        unapplied.extend(news.map(|(name, _)| name.clone()));
        table.compare(&message);
        if table.has_news() {
            self.has_news.notify_one();
        }
        let is_forged = self.last_forgery.lock().is_some_and(|then| then.elapsed() < FORGERY_MEMORY);
        let mut fault =
            is_forged.then(|| "some on --store-channel are not signed with this replica's --token".into());
        unapplied.retain(|name| {
            let applied = apply(registry, name, table.spec_of(name));
            !applied
                .inspect_err(|cause| fault = Some(format!("the worker {name:?}: {cause}")))
                .unwrap_or(false)
        });
        registry.dependencies.note_once_faulty(DEPENDENCY, fault);
    }
}

/// Returns whether it has. A worker of this replica's own configuration or pods stays as it is.
fn apply(registry: &Arc<Registry>, name: &str, spec: Option<&str>) -> Result<bool, Failure> {
    let is_own =
        || registry.get(name).is_some_and(|it| matches!(it.origin(), Origin::Config | Origin::Kubernetes));
    match spec {
        None => _ = registry.remove_in_turn(name, |worker| worker.origin() == Origin::Api),
        Some(_) if is_own() => return Ok(false),
        Some(json) => drop(registry.register_in_turn(name, Origin::Api, serde_json::from_str(json)?)?),
    }
    Ok(true)
}
