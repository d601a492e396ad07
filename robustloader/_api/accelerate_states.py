"""Makes `accelerator.save_state` and `load_state` keep the state of a prepared `StatefulDataLoader`.

Accelerate saves only torchdata's, and all ranks write those to one file. Here each rank has a file of its own.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import traceback
from pathlib import Path
from typing import Any, Callable, Iterator

import torch

from .._engine.resume.keeper import StateKeeper


def install(data_loader: Any) -> None:
    """`data_loader` is Accelerate's module of that name."""
    accelerator: Any = sys.modules.get("accelerate.accelerator")
    if accelerator is not None:
        accelerator.save_accelerator_state = _preceded_by(_save, accelerator.save_accelerator_state)
        # First, so that the global generators end up as Accelerate saved them.
        accelerator.load_accelerator_state = _preceded_by(_load, accelerator.load_accelerator_state)
    dispatcher = data_loader.DataLoaderDispatcher
    fetch = dispatcher._fetch_batches

    @functools.wraps(fetch)
    def fetch_with_earlier_state(self: Any, *args: Any, **kwargs: Any) -> Any:
        """It reads ahead by a batch for each rank, and would keep the state from before the last of those."""
        if not _is_ours(self):
            return fetch(self, *args, **kwargs)
        state = self.base_dataloader.state_dict()
        try:
            return fetch(self, *args, **kwargs)
        finally:
            self.dl_state_dict = state

    dispatcher._fetch_batches = fetch_with_earlier_state


def hand_over(keeper: StateKeeper, rebuilt: Any) -> None:
    """Accelerate has rebuilt a loader, which may have loaded a state that it has not gone on from yet."""
    if keeper.loaded is None:
        return
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), 8)
    if not any(frame.f_code.co_name == "skip_first_batches" for frame, _ in callers):
        rebuilt.load_state_dict(keeper.loaded.state)
    elif keeper.loaded.epoch is not None:  # the new loader gives the rest of that epoch, so the old one must not
        keeper.loaded = None


def _is_ours(prepared: Any) -> bool:
    return hasattr(getattr(prepared, "base_dataloader", None), "_state_keeper")


def _preceded_by(step: Callable[[dict[str, Any]], None], function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def both(*args: Any, **kwargs: Any) -> Any:
        step(dict(inspect.signature(function).bind(*args, **kwargs).arguments))
        return function(*args, **kwargs)

    return both


def _path_of(arguments: dict[str, Any], number: int, rank: int) -> Path:
    return Path(next(iter(arguments.values())), f"robustloader_{number}_rank{rank}.bin")


def _loaders_in(arguments: dict[str, Any]) -> Iterator[tuple[int, Any]]:
    return ((number, prepared) for number, prepared in enumerate(arguments["dataloaders"]) if _is_ours(prepared))


def _save(arguments: dict[str, Any]) -> None:
    for number, prepared in _loaders_in(arguments):
        is_in_its_loop = any(each is prepared for each in prepared.gradient_state.dataloader_references)
        state = prepared.state_dict() if is_in_its_loop else prepared.base_dataloader.state_dict()  # that reads ahead
        # The epoch that Accelerate gives to the sampler and the dataset.
        iteration = getattr(prepared, "iteration", 0) + bool(state.get("_iterator_finished"))
        torch.save({"loader": state, "iteration": iteration}, _path_of(arguments, number, arguments["process_index"]))


def _load(arguments: dict[str, Any]) -> None:
    # Later versions have their own limits on what is unpickled.
    load = getattr(sys.modules["accelerate.checkpointing"], "load", torch.load)
    for number, prepared in _loaders_in(arguments):
        paths = [_path_of(arguments, number, rank) for rank in (arguments["process_index"], 0)]
        if path := next(filter(Path.exists, paths), None):
            saved = load(path, **(arguments.get("load_kwargs") or {}))
            prepared.base_dataloader.load_state_dict(saved["loader"])
            prepared.iteration = saved["iteration"]
