//! `kvatlas._native`, on which the Python package is built. `python/kvatlas/_native.pyi` has its types.
//!
//! Whatever may wait or take long runs without the interpreter's lock.

mod capture;
mod errors;
mod ids;
mod query;
mod router;
mod ticket;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::process::ExitCode;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::capture::Events;
    #[pymodule_export]
    use crate::errors::{Error, OverloadedError, UnavailableError, UnknownModelError};
    #[pymodule_export]
    use crate::query::Query;
    #[pymodule_export]
    use crate::router::{Router, Task};
    #[pymodule_export]
    use crate::ticket::{Route, Score};

    /// Runs the `kvatlas` command, and returns its exit code.
    #[pyfunction]
    fn main(py: Python, arguments: Vec<OsString>) -> u8 {
        let code = py.detach(|| kvatlas::main(arguments));
        (0..=u8::MAX).find(|&number| ExitCode::from(number) == code).unwrap_or(u8::MAX)
    }
}
