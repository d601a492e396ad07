"""The `state_dict`s of the user's datasets and samplers."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
import torch


def has_state(holder: Any) -> bool:
    return all(callable(getattr(type(holder), name, None)) for name in ("state_dict", "load_state_dict"))


def are_equal(one: Any, other: Any) -> bool:
    """Equal states can have different pickles."""
    try:
        return _are_equal(one, other)
    except Exception:  # the states hold the user's objects, which may do anything
        return False


def _are_equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_are_equal(one[name], other[name]) for name in one)
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    return bool(one == other) or pickle.dumps(one) == pickle.dumps(other)
