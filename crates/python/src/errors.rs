//! The exceptions.

use kvatlas_dispatcher::Error as Cause;
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::{PyErr, create_exception};

create_exception!(kvatlas, Error, PyException, "A request could not be scored or routed.");
create_exception!(kvatlas, UnknownModelError, Error, "No worker serves the model, or none has told so yet.");
create_exception!(kvatlas, UnavailableError, Error, "No worker can take the request now.");
create_exception!(kvatlas, OverloadedError, Error, "The queue is full, or the request's wait has ended.");

pub(crate) fn of_dispatcher(cause: Cause) -> PyErr {
    let message = cause.to_string();
    match cause {
        Cause::UnknownModel(_) => UnknownModelError::new_err(message),
        Cause::Unavailable(_) => UnavailableError::new_err(message),
        Cause::Overloaded(_) => OverloadedError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

/// With all the causes of an error that has some.
pub(crate) fn invalid(cause: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(format!("{cause:#}"))
}
