//! What scoring and routing give.

use kvatlas_dispatcher::Ticket;
use parking_lot::Mutex;
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;

/// How much of a prompt one rank of one worker has cached.
#[pyclass(frozen, get_all, eq, module = "kvatlas")]
#[derive(Debug, PartialEq)]
pub(crate) struct Score {
    worker: String,
    rank: u32,
    cached_tokens: usize,
    likely_tokens: usize,
    state: &'static str,
}

impl From<kvatlas_dispatcher::Score> for Score {
    fn from(it: kvatlas_dispatcher::Score) -> Self {
        Self {
            worker: it.worker,
            rank: it.rank,
            cached_tokens: it.cached_tokens,
            likely_tokens: it.likely_tokens,
            state: it.state.name(),
        }
    }
}

#[pymethods]
impl Score {
    /// With `__getitem__`, this lets `dict(score)` give a row like those of the HTTP API.
    fn keys(&self) -> [&'static str; 5] {
        ["worker", "rank", "cached_tokens", "likely_tokens", "state"]
    }

    fn __getitem__<'py>(this: Bound<'py, Self>, key: &str) -> PyResult<Bound<'py, PyAny>> {
        if this.get().keys().contains(&key) {
            this.getattr(key)
        } else {
            Err(PyKeyError::new_err(key.to_owned()))
        }
    }

    fn __repr__(&self) -> String {
        let Self { worker, rank, cached_tokens, likely_tokens, state } = self;
        format!(
            "Score(worker={worker:?}, rank={rank}, cached_tokens={cached_tokens}, likely_tokens={likely_tokens}, state={state:?})"
        )
    }
}

/// The worker that is to answer a request. The request counts as its load until the `with` block ends.
#[pyclass(frozen, module = "kvatlas")]
pub(crate) struct Route {
    #[pyo3(get)]
    worker: String,
    #[pyo3(get)]
    url: Option<String>,
    #[pyo3(get)]
    rank: Option<u32>,
    #[pyo3(get)]
    cached_tokens: usize,
    #[pyo3(get)]
    prefill_worker: Option<String>,
    #[pyo3(get)]
    prefill_url: Option<String>,
    #[pyo3(get)]
    fallback: Option<String>,
    ticket: Mutex<Option<Ticket>>,
}

impl Route {
    pub(crate) fn new(ticket: Ticket, fallback: Option<String>) -> Self {
        let (answers, prefill) = (ticket.worker(), ticket.prefill_worker());
        Self {
            worker: answers.worker().into(),
            url: answers.url().map(Into::into),
            rank: answers.rank(),
            cached_tokens: answers.predicted_hit(),
            prefill_worker: prefill.map(|it| it.worker().into()),
            prefill_url: prefill.and_then(|it| it.url()).map(Into::into),
            fallback,
            ticket: Mutex::new(Some(ticket)),
        }
    }
}

#[pymethods]
impl Route {
    /// Says that the prefill is over.
    fn first_token(&self, py: Python) {
        py.detach(|| self.ticket.lock().iter_mut().for_each(Ticket::first_token))
    }

    /// Takes the figures of the answer's `usage`, to compare the hit with the prediction.
    #[pyo3(signature = (*, prompt_tokens=None, cached_tokens=None, completion_tokens=None))]
    fn report_usage(
        &self,
        py: Python,
        prompt_tokens: Option<usize>,
        cached_tokens: Option<usize>,
        completion_tokens: Option<usize>,
    ) {
        py.detach(|| {
            self.ticket
                .lock()
                .iter()
                .for_each(|it| it.report_usage(prompt_tokens, cached_tokens, completion_tokens))
        })
    }

    /// Ends the request. One that `failed` before its first token is taken to have left nothing in the cache.
    #[pyo3(signature = (*, failed=false))]
    fn release(&self, py: Python, failed: bool) {
        py.detach(|| {
            if let Some(mut ticket) = self.ticket.lock().take() {
                ticket.legs().for_each(|leg| leg.has_computed |= !failed);
            }
        })
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (kind, _error, _traceback, /))]
    fn __exit__(&self, py: Python, kind: Option<Py<PyAny>>, _error: Py<PyAny>, _traceback: Py<PyAny>) {
        self.release(py, kind.is_some())
    }

    fn __repr__(&self) -> String {
        format!("Route(worker={:?}, cached_tokens={})", self.worker, self.cached_tokens)
    }
}
