"""Resuming under Lightning, whose loop alone knows whether the saved epoch goes on. It is found on the call stack."""

from __future__ import annotations

import itertools
import sys
import traceback
from typing import Any, Iterator

from .._faults.budget import length_of
from .._resume.keeper import Loaded

_FRAMES_SEARCHED = 18


def _callers_from_lightning() -> Iterator[Any]:
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), _FRAMES_SEARCHED):
        if "lightning" in frame.f_globals.get("__name__", "").partition(".")[0]:
            yield frame.f_locals.get("self")


def is_read_ahead_by_lightning() -> bool:
    """It stays a batch ahead of loaders that have no length, to know which batch is the last."""
    fetchers = (each for each in _callers_from_lightning() if type(each).__name__ == "_PrefetchDataFetcher")
    return any(each.prefetch_batches and each.length is None for each in itertools.islice(fetchers, 1))


class FitLoop:
    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._progress = loop.epoch_loop.batch_progress

    @staticmethod
    def on_the_stack() -> FitLoop | None:
        """The loop that is setting up its loaders, in a version that saves their states."""
        loops = (each for each in _callers_from_lightning() if hasattr(each, "_combined_loader_states_to_load"))
        return next(map(FitLoop, loops), None)

    @property
    def has_finished_its_epoch(self) -> bool:
        """Lightning stops at a length or a limit of its own. Before 2.5, it asks the old epoch for more batches."""
        moves_on = hasattr(self._loop.epoch_loop, "restarted_on_train_batch_end")
        return not self._loop.restarting or (moves_on and bool(self._progress.is_last_batch))

    def state_left_unloaded(self, loader: Any) -> dict[str, Any]:
        """A checkpoint from the end of an epoch has the loaders' states, but Lightning doesn't load them."""
        loop = self._loop
        if loop.restarting or loop._combined_loader is None:
            return {}
        stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
        states = loop._combined_loader_states_to_load
        if len(states) != len(stateful) or loop._last_train_dl_reload_epoch != float("-inf"):
            return {}
        return next((state for each, state in zip(stateful, states) if each is loader), {})

    def follow(self, loader: Any, loaded: Loaded) -> None:
        """Bring the sampler and the loop into line with the state that the loader has loaded."""
        if loaded.epoch is None:  # Lightning sets the epoch only after `iter()`, when workers have their first keys
            for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
                if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                    set_epoch(self._loop.epoch_progress.current.ready)
        elif loaded.fit.is_shared_anew and (share := loaded.share(loader._index_sampler)) is not None:
            # It ends the epoch by counting batches, and its count is of other ones.
            done = len(loader) - share.batches_in(length_of(loader.dataset) or 0)
            counts, shift = vars(self._progress.current), done - self._progress.current.processed
            counts.update({name: count + shift for name, count in counts.items()})
