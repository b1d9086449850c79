"""Scores LLM workers by how much of a prompt they have cached, and routes by that."""

import os
from collections.abc import Iterator
from typing import Any

from . import _native
from ._native import Error, OverloadedError, Route, Score, UnavailableError, UnknownModelError
from ._router import Router

__all__ = [
    "Error",
    "OverloadedError",
    "Route",
    "Router",
    "Score",
    "UnavailableError",
    "UnknownModelError",
    "read_capture",
]


def read_capture(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """A capture's events, queries and outcomes, as `kvatlas inspect --events` prints them. They hold the prompts' ids."""
    return _native.Events(os.path.expanduser(path))
