//! Token ids, from a list or an array.

use pyo3::buffer::{Element, PyBuffer};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::errors::invalid;

pub(crate) fn read_ids(ids: &Bound<PyAny>) -> PyResult<Option<Vec<u32>>> {
    if ids.is_none() {
        return Ok(None);
    }
    if ids.is_instance_of::<PyString>() || ids.is_instance_of::<PyBytes>() {
        return Err(PyTypeError::new_err("`token_ids` takes whole numbers; give a text as `prompt`"));
    }
    let from_array =
        read_array::<i64>(ids).or_else(|| read_array::<i32>(ids)).or_else(|| read_array::<u32>(ids));
    from_array.unwrap_or_else(|| ids.extract().ok()).map(Some).ok_or_else(|| {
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
