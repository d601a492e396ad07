"""Loading a worker's state into a Hugging Face `IterableDataset`.

In a worker, `datasets` loads the state twice: into the whole dataset, and then into the worker's shards. The first
load is of no use, and in 5.2 it raises if the stream is shuffled and the worker has few shards. So it is left out.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Iterable

_PREPARE, _LOADED = "_prepare_ex_iterable_for_iteration", "_starting_state_dict"


def skip_first_loads(parts: Iterable[Any]) -> None:
    """Call this in a worker, after `load_state_dict`, with the dataset and whatever it holds."""
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    for part in parts if isinstance(kind, type) and hasattr(kind, _PREPARE) else ():
        if kind in type(part).__mro__ and vars(part).get(_LOADED):
            vars(part)[_PREPARE] = functools.partial(_prepare_without_state, part)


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
