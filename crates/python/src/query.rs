//! A request to score or route, copied out of Python's objects.

use std::time::Duration;

use kvatlas_dispatcher::text::Tokenized;
use kvatlas_dispatcher::{Dispatcher, Request};
use kvatlas_prompt::{Reason, Shortfall};
use kvatlas_wire::Route as EngineRoute;
use pyo3::buffer::{Element, PyBuffer};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString};

use crate::errors::{invalid, of_dispatcher};
use crate::ticket::{Route, Score};

#[pyclass(frozen, module = "kvatlas._native")]
pub(crate) struct Query {
    model: String,
    prompt: Prompt,
    lora_name: Option<String>,
    cache_salt: Option<String>,
    workers: Option<Vec<String>>,
    wait: Duration,
    priority: i32,
    tenant: String,
    stream: bool,
}

enum Prompt {
    Ids(Vec<u32>),
    /// The JSON of a request to an engine.
    Text(EngineRoute, Vec<u8>),
}

/// Ids, or a dictionary with an engine's `path` and the `json` for it.
fn read_prompt(prompt: &Bound<PyAny>) -> PyResult<Prompt> {
    if let Ok(text) = prompt.cast::<PyDict>() {
        let item = |key| text.as_any().get_item(key);
        let route = EngineRoute::at(&item("path")?.extract::<String>()?)
            .filter(|it| it.has_prompt())
            .ok_or_else(|| invalid("`route` must be /v1/messages or /v1/responses"))?;
        return Ok(Prompt::Text(route, item("json")?.extract::<String>()?.into_bytes()));
    }
    if prompt.is_instance_of::<PyString>() || prompt.is_instance_of::<PyBytes>() {
        return Err(PyTypeError::new_err("`token_ids` takes whole numbers; give a text as `prompt`"));
    }
    let from_array =
        read_array::<i64>(prompt).or_else(|| read_array::<i32>(prompt)).or_else(|| read_array::<u32>(prompt));
    from_array.unwrap_or_else(|| prompt.extract().ok()).map(Prompt::Ids).ok_or_else(|| {
        invalid(format!("`token_ids` must be one row of whole numbers from 0 to {}", u32::MAX))
    })
}

/// `None` if it is no array of this type, and then `None` inside if it does not hold one row of ids.
fn read_array<T: Element + TryInto<u32>>(array: &Bound<PyAny>) -> Option<Option<Vec<u32>>> {
    // An array in the other byte order is read item by item.
    let buffer = PyBuffer::<T>::get(array).ok().filter(|it| it.format().count_bytes() == 1)?;
    let items = buffer.to_vec(array.py()).ok().filter(|_| buffer.dimensions() == 1);
    Some(items.and_then(|items| items.into_iter().map(|id| id.try_into().ok()).collect()))
}

pub(crate) fn read_seconds(seconds: &Bound<PyAny>) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds.extract()?)
        .map_err(|_| invalid("a time must be a finite number of seconds, from 0 up"))
}

#[pymethods]
impl Query {
    #[new]
    #[pyo3(signature = (model, prompt, *, lora_name=None, cache_salt=None, workers=None, wait=Duration::ZERO, priority=0, tenant=String::new(), stream=false))]
    #[expect(
        clippy::too_many_arguments,
        reason = "they are keywords, and an error names the one that is wrong"
    )]
    fn new(
        model: String,
        #[pyo3(from_py_with = read_prompt)] prompt: Prompt,
        lora_name: Option<String>,
        cache_salt: Option<String>,
        workers: Option<Vec<String>>,
        #[pyo3(from_py_with = read_seconds)] wait: Duration,
        priority: i32,
        tenant: String,
        stream: bool,
    ) -> Self {
        Self { model, prompt, lora_name, cache_salt, workers, wait, priority, tenant, stream }
    }
}

impl Query {
    pub(crate) async fn score(&self, dispatcher: &Dispatcher) -> PyResult<Vec<Score>> {
        let (text, workers) = (self.tokenize(dispatcher).await?, self.workers());
        let scores =
            dispatcher.score(self.request(text.as_ref(), workers.as_deref())).map_err(of_dispatcher)?;
        Ok(scores.into_iter().map(Score::from).collect())
    }

    pub(crate) async fn route(&self, dispatcher: &Dispatcher) -> PyResult<Route> {
        let (text, workers) = (self.tokenize(dispatcher).await?, self.workers());
        let mut ticket = dispatcher
            .dispatch(self.request(text.as_ref(), workers.as_deref()))
            .await
            .map_err(of_dispatcher)?;
        let fallback = text.and_then(|it| it.shortfall).map(|it| it.message);
        if fallback.is_some() {
            ticket.legs().for_each(|leg| leg.expect_more());
        }
        Ok(Route::new(ticket, fallback))
    }

    async fn tokenize(&self, dispatcher: &Dispatcher) -> PyResult<Option<Tokenized>> {
        let Prompt::Text(route, json) = &self.prompt else { return Ok(None) };
        match dispatcher.tokenize(&self.model, *route, json.clone()).await.map_err(of_dispatcher)? {
            Tokenized { shortfall: Some(Shortfall { reason: Reason::Invalid, message }), .. } => {
                Err(invalid(message))
            }
            text => Ok(Some(text)),
        }
    }

    fn workers(&self) -> Option<Vec<&str>> {
        self.workers.as_ref().map(|names| names.iter().map(String::as_str).collect())
    }

    fn request<'a>(&'a self, text: Option<&'a Tokenized>, workers: Option<&'a [&'a str]>) -> Request<'a> {
        let Self { model, prompt, lora_name, cache_salt, wait, priority, tenant, stream, .. } = self;
        let ids = if let Prompt::Ids(ids) = prompt { ids } else { text.map_or(&[][..], |it| &it.ids) };
        let mut request = Request::new(model, ids);
        (request.text, request.workers) = (text, workers);
        (request.lora_name, request.cache_salt) = (lora_name.as_deref(), cache_salt.as_deref());
        (request.wait, request.priority, request.tenant, request.is_streamed) =
            (*wait, *priority, tenant, *stream);
        request
    }
}
