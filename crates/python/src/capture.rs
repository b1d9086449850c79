//! A capture as an iterator. A thread reads a little ahead, so that a file of any size can be read.

use std::path::PathBuf;
use std::sync::mpsc::{Receiver, sync_channel};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pythonize::pythonize;
use serde_json::Value;

use crate::errors::invalid;

const READ_AHEAD: usize = 256;

#[pyclass(frozen, module = "kvatlas._native")]
pub(crate) struct Events(Mutex<Receiver<anyhow::Result<Value>>>);

#[pymethods]
impl Events {
    #[new]
    fn new(path: PathBuf) -> PyResult<Self> {
        let (sender, receiver) = sync_channel(READ_AHEAD);
        // Once the iterator is gone, sending fails and so ends the thread.
        std::thread::Builder::new().name("capture".into()).spawn(move || {
            let read = kvatlas::read_events(&path, |line| Ok(sender.send(Ok(line))?));
            read.or_else(|error| sender.send(Err(error))).ok();
        })?;
        Ok(Self(Mutex::new(receiver)))
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let line = py.detach(|| self.0.lock().recv().ok()).transpose().map_err(invalid)?;
        Ok(line.map(|line| pythonize(py, &line)).transpose()?)
    }
}
