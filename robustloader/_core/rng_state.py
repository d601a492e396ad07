"""The type of a snapshot of the random generators, which `_platform/generators.py` takes."""

from __future__ import annotations

from typing import Any, NewType, Tuple

# The states of `random`, `numpy.random` and torch's generator, then `HeldStates`.
RngState = NewType("RngState", Tuple[Any, ...])
HELD = 3

# The path, kind and state of each generator that the dataset holds.
HeldStates = Tuple[Tuple[str, str, Any], ...]
