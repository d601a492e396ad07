"""The one place where fetching asks about the libraries that people stream from.

Their adapters are in `_integrations` and build on this package, so they are imported on first use.
"""

from __future__ import annotations

import sys
from typing import Any, Iterable

from .source import Source
from .spec import LoaderSpec


def _may_be_counted() -> bool:
    return "streaming" in sys.modules or "litdata" in sys.modules


def source_class(spec: LoaderSpec) -> type[Source] | None:
    """For a library that fixes the order of all its workers as an epoch starts."""
    if not _may_be_counted():
        return None
    from .._integrations.streaming import litdata, mosaic

    if mosaic.is_mosaics(spec.dataset):
        return mosaic.MosaicSource
    if litdata.is_litdatas(spec.dataset):
        return litdata.LitdataSource
    return mosaic.HiddenMosaicSource if spec.workers and mosaic.holds_mosaics(spec.dataset) else None


def epoch_counter(dataset: Any) -> Any:
    """If the dataset's library counts the epochs, a module with `next_start` and `go_on_from`. Otherwise None."""
    if not _may_be_counted():
        return None
    from .._integrations.streaming import litdata, mosaic

    return mosaic if mosaic.is_mosaics(dataset) else litdata if litdata.is_litdatas(dataset) else None


def adapter_for(dataset: Any) -> Any:
    """What to iterate in place of the dataset, or None.

    Its `state_dict` is called after every batch and is trusted with no check, and its `load_state_dict` holds for the
    next iterator only. `loses_items` says whether going on from a state loses what a buffer held.
    """
    if "webdataset" not in sys.modules:
        return None
    from .._integrations.webdataset.adapter import adapt

    return adapt(dataset)


def adjust_loaded_states(parts: Iterable[Any], past_buffers: bool, in_worker: bool) -> None:
    """Call this after `load_state_dict`, with the dataset and what it holds."""
    from .._integrations import hugging_face

    streams = hugging_face.streams_among(parts)
    if past_buffers:
        hugging_face.move_past_buffers(streams)
    if in_worker:
        hugging_face.skip_first_loads(streams)
