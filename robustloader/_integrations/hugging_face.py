"""Loading a state into a Hugging Face `IterableDataset`.

In a worker, `datasets` loads the state twice: into the whole dataset, and then into the worker's shards. The first
load is of no use, and in 5.2 it raises if the stream is shuffled and the worker has few shards. So it is left out.

A stage's state is an earlier state of its input, and how much to skip from there. A shuffle gives other rows the second
time, so skipping would repeat some. Row 3 of the seek goes on from the input's latest state instead.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Iterable

_PREPARE, _LOADED = "_prepare_ex_iterable_for_iteration", "_starting_state_dict"
_TO_SKIP = ("num_chunks_since_previous_state", "cropped_chunk_length", "num_examples_since_previous_state")


def streams_among(parts: Iterable[Any]) -> list[Any]:
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return [part for part in parts if kind in type(part).__mro__]


def move_past_buffers(streams: Iterable[Any]) -> None:
    """Call this after `load_state_dict`."""
    for stream in streams:
        if vars(stream).get(_LOADED) and _is_shuffled(getattr(stream, "_ex_iterable", None)):
            vars(stream)[_LOADED] = _latest(vars(stream)[_LOADED])


def _is_shuffled(stage: Any) -> bool:
    inputs = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ())
    return type(stage).__name__ == "BufferShuffledExamplesIterable" or any(map(_is_shuffled, inputs))


def _latest(state: Any) -> Any:
    if type(state) is list:
        return list(map(_latest, state))
    if type(state) is not dict:
        return state
    state = {name: _latest(part) for name, part in state.items()}
    # A stage that reads straight from the files is below any shuffle, and may be inside a large table.
    if state.get("previous_state") and "shard_idx" not in state["previous_state"]:
        state.update(dict.fromkeys(state.keys() & _TO_SKIP, 0), previous_state=None)
    return state


def skip_first_loads(streams: Iterable[Any]) -> None:
    """Call this in a worker, after `load_state_dict`."""
    for stream in streams:
        if hasattr(stream, _PREPARE) and vars(stream).get(_LOADED):
            vars(stream)[_PREPARE] = functools.partial(_prepare_without_state, stream)


def _prepare_without_state(dataset: Any, *arguments: Any, **options: Any) -> Any:
    fields = vars(dataset)
    del fields[_PREPARE]
    if sys._getframe(1).f_code.co_name != "_iter_pytorch":  # only that method loads it again
        return getattr(dataset, _PREPARE)(*arguments, **options)
    state, fields[_LOADED] = fields[_LOADED], None
    try:
        return getattr(dataset, _PREPARE)(*arguments, **options)
    finally:
        fields[_LOADED] = state
