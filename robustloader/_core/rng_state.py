"""The type of a snapshot of the three global random generators, which `_platform/generators.py` takes."""

from __future__ import annotations

from typing import Any, NewType, Tuple

RngState = NewType("RngState", Tuple[Any, ...])
