//! A request to score or route, copied out of Python's objects.

use std::sync::Arc;
use std::time::Duration;

use kvatlas_dispatcher::registry::Registry;
use kvatlas_dispatcher::text::Tokenized;
use kvatlas_dispatcher::{Dispatcher, Request};
use kvatlas_prompt::{Reason, Shortfall};
use kvatlas_wire::{Members, Route as EngineRoute};
use pyo3::prelude::*;

use crate::errors::{invalid, of_dispatcher};
use crate::ids::read_ids;
use crate::ticket::{Route, Score};

#[pyclass(frozen, module = "kvatlas._native")]
pub(crate) struct Query {
    model: String,
    ids: Option<Vec<u32>>,
    /// A request to an engine. Its prompt is read only if there are no ids.
    body: Option<(EngineRoute, Members)>,
    lora_name: Option<String>,
    cache_salt: Option<String>,
    workers: Option<Vec<String>>,
    wait: Duration,
    priority: i32,
    tenant: String,
    stream: bool,
}

/// What of a query can hit.
#[derive(Default)]
struct Prompt {
    text: Tokenized,
    adapter: Option<String>,
    salt: Option<String>,
}

/// From an engine's path, and the JSON for it.
fn read_body(body: &Bound<PyAny>) -> PyResult<Option<(EngineRoute, Members)>> {
    let Some((path, json)) = body.extract::<Option<(String, String)>>()? else { return Ok(None) };
    let route = EngineRoute::at(&path)
        .filter(|it| it.has_prompt())
        .ok_or_else(|| invalid("`route` must be /v1/messages or /v1/responses"))?;
    Ok(Some((route, body.py().detach(|| Members::parse(json)).map_err(invalid)?)))
}

pub(crate) fn read_seconds(seconds: &Bound<PyAny>) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds.extract()?)
        .map_err(|_| invalid("a time must be a finite number of seconds, from 0 up"))
}

#[pymethods]
impl Query {
    #[new]
    #[pyo3(signature = (model, ids, body, *, lora_name=None, cache_salt=None, workers=None, wait=Duration::ZERO, priority=0, tenant=String::new(), stream=false))]
    #[expect(
        clippy::too_many_arguments,
        reason = "they are keywords, and an error names the one that is wrong"
    )]
    fn new(
        model: String,
        #[pyo3(from_py_with = read_ids)] ids: Option<Vec<u32>>,
        #[pyo3(from_py_with = read_body)] body: Option<(EngineRoute, Members)>,
        lora_name: Option<String>,
        cache_salt: Option<String>,
        workers: Option<Vec<String>>,
        #[pyo3(from_py_with = read_seconds)] wait: Duration,
        priority: i32,
        tenant: String,
        stream: bool,
    ) -> Self {
        Self { model, ids, body, lora_name, cache_salt, workers, wait, priority, tenant, stream }
    }
}

impl Query {
    pub(crate) async fn score(&self, dispatcher: &Dispatcher) -> PyResult<Vec<Score>> {
        let (prompt, workers) = (self.prompt(dispatcher.registry()).await?, self.workers());
        let scores = dispatcher.score(self.request(&prompt, workers.as_deref())).map_err(of_dispatcher)?;
        Ok(scores.into_iter().map(Score::from).collect())
    }

    pub(crate) async fn route(&self, dispatcher: &Dispatcher) -> PyResult<Route> {
        let (prompt, workers) = (self.prompt(dispatcher.registry()).await?, self.workers());
        let mut ticket =
            dispatcher.dispatch(self.request(&prompt, workers.as_deref())).await.map_err(of_dispatcher)?;
        let fallback = prompt.text.shortfall.map(|it| it.message);
        if fallback.is_some() {
            ticket.legs().for_each(|leg| leg.expect_more());
        }
        Ok(Route::new(ticket, fallback))
    }

    async fn prompt(&self, registry: &Arc<Registry>) -> PyResult<Prompt> {
        let mut text = Tokenized { ids: self.ids.clone().unwrap_or_default(), ..Tokenized::default() };
        let Some((route, members)) = &self.body else { return Ok(Prompt { text, ..Prompt::default() }) };
        if self.ids.is_none() {
            let base = registry.fleet.base_model(&self.model).map_err(|it| of_dispatcher(it.into()))?;
            text = registry.tokenize(&base, *route, members.clone(), None).await;
        }
        if let Some(Shortfall { reason: Reason::Invalid, message }) = text.shortfall {
            return Err(invalid(message));
        }
        let scope = registry.scope_of(&self.model, *route, members);
        if scope.is_uncached {
            let unscored_tokens = text.unscored_tokens + text.ids.len();
            text = Tokenized { unscored_tokens, shortfall: text.shortfall, ..Tokenized::default() };
        }
        Ok(Prompt { text, adapter: scope.adapter, salt: scope.salt })
    }

    /// A worker that was given by its URL is named after it, without the scheme.
    fn workers(&self) -> Option<Vec<&str>> {
        let names = self.workers.as_ref()?.iter();
        Some(names.flat_map(|it| [it, it.rsplit("://").next().unwrap_or(it).trim_end_matches('/')]).collect())
    }

    fn request<'a>(&'a self, prompt: &'a Prompt, workers: Option<&'a [&'a str]>) -> Request<'a> {
        let mut request = Request::new(&self.model, &prompt.text.ids);
        (request.text, request.workers) = (Some(&prompt.text), workers);
        request.lora_name = self.lora_name.as_deref().or(prompt.adapter.as_deref());
        request.cache_salt = self.cache_salt.as_deref().or(prompt.salt.as_deref());
        (request.wait, request.priority, request.tenant, request.is_streamed) =
            (self.wait, self.priority, &self.tenant, self.stream);
        request
    }
}
