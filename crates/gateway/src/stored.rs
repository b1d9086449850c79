//! Which worker has a stored response.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use hyper::HeaderMap;
use kvatlas_dispatcher::registry::Registry;
use kvatlas_dispatcher::worker::Worker;
use kvatlas_route::Contact;
use kvatlas_wire::{Route, stored_response_in_path};
use quick_cache::sync::Cache;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::error::{ApiError, Code};

const MAX_REMEMBERED: usize = 1 << 16;
const MAX_SEARCHES: usize = 16;
const ASKED_AT_ONCE: usize = 16;
const SEARCH_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) struct StoredResponses {
    /// Workers' names, by the responses' ids.
    holders: Cache<String, String>,
    searches: Semaphore,
}

impl Default for StoredResponses {
    fn default() -> Self {
        Self { holders: Cache::new(MAX_REMEMBERED), searches: Semaphore::new(MAX_SEARCHES) }
    }
}

impl StoredResponses {
    pub(crate) fn note(&self, id: String, worker: &str) {
        self.holders.insert(id, worker.into());
    }

    /// The worker and its model. The workers are asked about an id that another replica gave out, or that has been
    /// forgotten here. Those of `model` are asked first.
    pub(crate) async fn find(
        &self,
        registry: &Registry,
        id: &str,
        model: &str,
        credentials: HeaderMap,
    ) -> Result<Option<(String, String)>, ApiError> {
        let with_model =
            |worker: &Worker| Some((worker.name.clone(), worker.streams().first()?.model().to_owned()));
        if let Some(worker) = self.holders.get(id).and_then(|name| registry.get(&name)) {
            return Ok(with_model(&worker));
        }
        let path = format!("{}/{id}", Route::Responses.path());
        if stored_response_in_path(&path) != Some(id) {
            return Ok(None);
        }
        let started = registry.workers().into_iter().filter(|it| it.contact() != Contact::Never);
        let mut workers: Vec<_> =
            started.filter_map(|it| Some((it.view().spec.url?, with_model(&it)?))).collect();
        workers.sort_by_key(|(_, (_, own))| own != model);
        let asking = workers.into_iter().map(|(url, holder)| {
            let sent = registry.client.get(url.join(&path)).headers(credentials.clone()).send();
            async { (sent.await.ok().map(|answer| answer.status()), holder) }
        });
        let search = async {
            let _turn = self.searches.acquire().await;
            let mut answers = stream::iter(asking).buffer_unordered(ASKED_AT_ONCE);
            let mut is_certain = true;
            while let Some((status, holder)) = answers.next().await {
                if status.is_some_and(|it| it.is_success()) {
                    self.note(id.into(), &holder.0);
                    return Ok(Some(holder));
                }
                is_certain &= status.is_some_and(|it| !it.is_server_error())
                    || !(model.is_empty() || model == holder.1);
            }
            // After a 404 the client would give up a conversation that may still be there.
            let doubt =
                || Code::NoHealthyWorker.with("a worker that may have the stored response does not answer");
            is_certain.then_some(None).ok_or_else(doubt)
        };
        let late = |_| Err(Code::Overloaded.with("the search for the stored response took too long"));
        timeout(SEARCH_TIMEOUT, search).await.unwrap_or_else(late)
    }
}
