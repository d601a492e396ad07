"""Adapters for the libraries that people stream from.

An adapter is iterated in place of the dataset. Its `state_dict` is called after every batch and is trusted with no
check, and its `load_state_dict` holds for the next iterator only. `loses_items` says whether going on from a state
loses what a buffer held.
"""

from __future__ import annotations

from typing import Any

from . import webdataset_adapter


def adapter_for(dataset: Any) -> Any:
    """None if the dataset has none."""
    return webdataset_adapter.adapt(dataset)
