"""Unpickling a batch that came from a worker."""

from __future__ import annotations

from typing import Any, Callable

from .._core.jobs import Outcome
from .._core.pickled_error import PickledError
from .._sources import failures
from .pinning import Pinner


def unpack_into(outcome: Outcome, unpack: Callable[[Any], Any], packed: Any, pinner: Pinner | None) -> None:
    """This runs the user's unpickling code, which gets a second try as loading does."""
    try:
        outcome.batch = unpack(packed)
    except Exception as error:
        try:
            outcome.batch = unpack(packed)
        except Exception:
            outcome.batch, outcome.error, outcome.garbled = None, PickledError(error), True
            return
        outcome.cured = [*outcome.cured, (-1, failures.from_error("error", error))]
    if pinner is not None:
        outcome.batch = pinner.pin_later(outcome.batch)
