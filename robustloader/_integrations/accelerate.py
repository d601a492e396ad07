"""Keeps a loader protected under Accelerate, which would rebuild it as a plain torch DataLoader."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import traceback
from pathlib import Path
from typing import Any, Callable, Iterator

import torch
import torch.utils.data

from .._api.protection import Tagged, tag_loader
from .._observe.reporter import logger
from .._resume.keeper import StateKeeper

_TorchLoader: Any = torch.utils.data.DataLoader


class _Builder(type):
    """Metaclass of a stand-in for torch's DataLoader, which builds a robustloader when given a tagged `timeout`."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _TorchLoader)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, _TorchLoader)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        tag = kwargs.get("timeout")
        if not isinstance(tag, Tagged) or tag.options is None:
            return _TorchLoader(*args, **kwargs)
        loader = tag.loader_class(*args, **kwargs, **tag.options)
        tag_loader(loader, tag.health)  # the new loader's dataset may be a shard of the original's
        if tag.state_keeper is not None:
            hand_over(tag.state_keeper, loader)
        return loader


def hook_if_imported() -> None:
    """Install the stand-in. Called when Accelerate reads a loader's `timeout`, just before it rebuilds the loader."""
    module: Any = sys.modules.get("accelerate.data_loader")
    if module is None or isinstance(getattr(module, "DataLoader", None), _Builder):
        return
    module.DataLoader = _Builder("DataLoader", (), {})
    if not hasattr(module, "DataLoaderAdapter"):
        logger.warning("This Accelerate's prepare() drops robustloader's protection. Upgrade it, or call patch().")
        return
    install(module)
    build = module.DataLoaderAdapter.__init__

    @functools.wraps(build)
    def build_or_warn(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        if self.use_stateful_dataloader and isinstance(kwargs.get("timeout"), Tagged):
            logger.warning(
                "With use_stateful_dataloader, Accelerate builds torchdata's StatefulDataLoader, which is not "
                "protected. Turn that off and pass a robustloader.StatefulDataLoader to prepare()."
            )

    module.DataLoaderAdapter.__init__ = build_or_warn


# Makes `accelerator.save_state` and `load_state` keep the state of a prepared `StatefulDataLoader`.
#
# Accelerate saves only torchdata's, and all ranks write those to one file. Here each rank has a file of its own.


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
