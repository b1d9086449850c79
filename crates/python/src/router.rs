//! A dispatcher, with a thread on which its calls can wait.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvatlas_diagnosis::{Diagnosis, WorkerList};
use kvatlas_dispatcher::runtime::RuntimeThread;
use kvatlas_dispatcher::{Dispatcher, WorkerSpec};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pythonize::{depythonize, pythonize};
use tokio::runtime::Handle;
use tokio::sync::{RwLock, watch};
use tokio::task::AbortHandle;
use tokio::time::timeout;

use crate::errors::{invalid, of_dispatcher};
use crate::query::{Query, read_seconds};
use crate::ticket::{Route, Score};

/// How soon a call that waits notices Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

struct Shared {
    /// `None` once it has been stopped.
    dispatcher: RwLock<Option<Dispatcher>>,
    is_closing: watch::Sender<bool>,
}

impl Shared {
    /// Closing ends the work, so that no request in the queue can hold that up.
    async fn with<T>(&self, work: impl AsyncFnOnce(&Dispatcher) -> PyResult<T>) -> PyResult<T> {
        let closed = || PyRuntimeError::new_err("the router has been closed");
        let mut is_closing = self.is_closing.subscribe();
        tokio::select! {
            biased;
            _ = async { is_closing.wait_for(|&is| is).await.is_ok() } => Err(closed()),
            done = async { work(self.dispatcher.read().await.as_ref().ok_or_else(closed)?).await } => done,
        }
    }
}

#[pyclass(frozen, module = "kvatlas._native")]
pub(crate) struct Router {
    shared: Arc<Shared>,
    thread: RuntimeThread,
    process: u32,
}

/// A call that is under way on the router's thread.
#[pyclass(frozen, module = "kvatlas._native")]
pub(crate) struct Task(AbortHandle);

#[pymethods]
impl Task {
    fn cancel(&self) {
        self.0.abort();
    }
}

fn block_on<T: Send>(
    py: Python,
    runtime: &Handle,
    work: impl Future<Output = PyResult<T>> + Send,
) -> PyResult<T> {
    let mut work = pin!(work);
    loop {
        match py.detach(|| runtime.block_on(async { timeout(SIGNAL_INTERVAL, work.as_mut()).await })) {
            Ok(done) => return done,
            Err(_) => py.check_signals()?,
        }
    }
}

impl Router {
    fn runtime(&self) -> PyResult<&Handle> {
        let forked = || {
            PyRuntimeError::new_err(
                "a router's threads do not survive a fork; create it in the process that uses it",
            )
        };
        (std::process::id() == self.process).then_some(&self.thread.handle).ok_or_else(forked)
    }

    /// Calls `settle` from another thread, with the result and `None`, or with `None` and the exception.
    fn spawn<T>(
        &self,
        work: impl Future<Output = PyResult<T>> + Send + 'static,
        settle: Py<PyAny>,
    ) -> PyResult<Task>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let task = self.runtime()?.spawn(async move {
            let done = work.await;
            // The interpreter may be ending, or the event loop may have closed. Nobody waits for the result then.
            Python::try_attach(|py| {
                let arguments = match done.and_then(|it| it.into_py_any(py)) {
                    Ok(result) => (Some(result), None),
                    Err(error) => (None, Some(error.into_value(py))),
                };
                settle.call1(py, arguments).ok();
            });
        });
        Ok(Task(task.abort_handle()))
    }
}

#[pymethods]
impl Router {
    #[new]
    fn new(py: Python, settings: &Bound<PyAny>) -> PyResult<Self> {
        let config = kvatlas::dispatcher_config(depythonize(settings)?).map_err(invalid)?;
        let thread = RuntimeThread::start("python".into())?;
        let dispatcher =
            block_on(py, &thread.handle, async { Dispatcher::start(config).await.map_err(invalid) })?;
        let shared =
            Shared { dispatcher: RwLock::new(Some(dispatcher)), is_closing: watch::Sender::new(false) };
        Ok(Self { shared: shared.into(), thread, process: std::process::id() })
    }

    fn settle(&self, py: Python, #[pyo3(from_py_with = read_seconds)] seconds: Duration) -> PyResult<bool> {
        let settled = self.shared.with(async |it| Ok(timeout(seconds, it.settled()).await.is_ok()));
        block_on(py, self.runtime()?, settled)
    }

    fn score(&self, py: Python, query: &Query) -> PyResult<Vec<Score>> {
        block_on(py, self.runtime()?, self.shared.with(async |it| query.score(it).await))
    }

    fn route(&self, py: Python, query: &Query) -> PyResult<Route> {
        block_on(py, self.runtime()?, self.shared.with(async |it| query.route(it).await))
    }

    fn start_score(&self, query: Py<Query>, settle: Py<PyAny>) -> PyResult<Task> {
        let shared = self.shared.clone();
        self.spawn(async move { shared.with(async |it| query.get().score(it).await).await }, settle)
    }

    fn start_route(&self, query: Py<Query>, settle: Py<PyAny>) -> PyResult<Task> {
        let shared = self.shared.clone();
        self.spawn(async move { shared.with(async |it| query.get().route(it).await).await }, settle)
    }

    fn register(&self, py: Python, name: &str, fields: &Bound<PyAny>) -> PyResult<()> {
        let spec: WorkerSpec = depythonize(fields).map_err(invalid)?;
        spec.check_as_written(name).map_err(invalid)?;
        block_on(
            py,
            self.runtime()?,
            self.shared.with(async |it| it.register(name, spec).map_err(of_dispatcher)),
        )
    }

    fn remove(&self, py: Python, name: &str) -> PyResult<bool> {
        block_on(py, self.runtime()?, self.shared.with(async |it| Ok(it.remove(name))))
    }

    fn workers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let list =
            block_on(py, self.runtime()?, self.shared.with(async |it| Ok(WorkerList::of(it.registry()))))?;
        pythonize(py, &list)?.get_item("workers")
    }

    fn findings<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let diagnose = self.shared.with(async |it| Ok(Diagnosis::of(it.registry(), Instant::now())));
        Ok(pythonize(py, &block_on(py, self.runtime()?, diagnose)?.findings)?)
    }

    fn close(&self, py: Python) -> PyResult<()> {
        let runtime = self.runtime()?;
        self.shared.is_closing.send_replace(true);
        block_on(py, runtime, async {
            let Some(dispatcher) = self.shared.dispatcher.write().await.take() else { return Ok(()) };
            Ok(dispatcher.stop().await?)
        })
    }
}
