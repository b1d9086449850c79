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
        let answering = registry.workers().into_iter().filter(|it| it.contact() == Contact::Answering);
        let mut workers: Vec<_> =
            answering.filter_map(|it| Some((it.view().spec.url?, with_model(&it)?))).collect();
        workers.sort_by_key(|(_, (_, own))| own != model);
        let asking = workers.into_iter().map(|(url, holder)| {
            let sent = registry.client.get(url.join(&path)).headers(credentials.clone()).send();
            async { sent.await.is_ok_and(|answer| answer.status().is_success()).then_some(holder) }
        });
        let search = async {
            let _turn = self.searches.acquire().await;
            let found = stream::iter(asking).buffer_unordered(ASKED_AT_ONCE).filter_map(std::future::ready);
            std::pin::pin!(found).next().await
        };
        let found = timeout(SEARCH_TIMEOUT, search).await;
        let found =
            found.map_err(|_| Code::Overloaded.with("the search for the stored response took too long"))?;
        Ok(found.inspect(|(worker, _)| self.note(id.into(), worker)))
    }
}
