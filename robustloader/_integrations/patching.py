"""`robustloader.patch`."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch.utils.data

from .._api.health import Health
from .._api.loader import DataLoader
from .._api.protection import Protection, check_options, inherited_health, keep_workers_if_overlapping, tag_loader
from .._core.look_ahead import Auto
from .._observe.loader_state import LoaderState
from .._platform import torch_internals
from .._sources.libraries.shared import lent
from . import streaming_loaders
from .subclasses import can_protect

_TorchLoader: Any = torch.utils.data.DataLoader
_in_force: list[Patch] = []
_originals: dict[str, Any] = {}


def patch(**options: Any) -> Patch:
    """From now on every torch DataLoader in this process is protected, and has `health`.

    The result is a context manager, and has `undo()`. An inner patch adds to the options of the outer ones.
    """
    check_options("patch", options)
    if options.get("log_dir") is not None:  # the program may change its working folder
        options["log_dir"] = os.path.abspath(os.path.expanduser(options["log_dir"]))
    if not _in_force:
        _install()
    _in_force.append(Patch(options))
    return _in_force[-1]


class Patch:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def undo(self) -> None:
        """An iterator that is already running stays protected."""
        if self in _in_force:
            _in_force.remove(self)
            if not _in_force:
                _uninstall()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _options_in_force() -> dict[str, Any]:
    return {name: value for each in _in_force for name, value in each._options.items()}


def _install() -> None:
    build, iterate = _TorchLoader.__init__, _TorchLoader._get_iterator
    begin = _TorchLoader.__iter__
    _originals.update(__init__=build, _get_iterator=iterate, __iter__=begin)

    @functools.wraps(begin)
    def begin_protected(self: Any) -> Any:
        if not isinstance(self, DataLoader) and _options_in_force().get("overlap_epochs") and can_protect(self, True):
            keep_workers_if_overlapping(self, _options_in_force())
        if _in_force and type(getattr(self, "_iterator", None)) is torch_internals.WorkerIterator:
            self._iterator = None  # persistent workers from before the patch
        if _in_force and not isinstance(self, DataLoader) and streaming_loaders.is_plain_litdata(self):
            with lent(self, _get_iterator=lambda: iterate_protected(self)):  # its own never calls torch's
                return begin(self)
        return begin(self)

    @functools.wraps(build)
    def build_with_health(self: Any, *args: Any, **kwargs: Any) -> None:
        if "prefetch_factor" in kwargs:
            kwargs["prefetch_factor"] = Auto.in_place_of(kwargs["prefetch_factor"])
        build(self, *args, **kwargs)
        if _in_force and not isinstance(self, DataLoader) and can_protect(self, by_patch=True):
            tag_loader(self, inherited_health(self.timeout, self.dataset) or self.health)

    @functools.wraps(iterate)
    def iterate_protected(self: Any) -> Any:
        if not _in_force:  # the patch was undone, but a caller kept a reference to this function
            return iterate(self)
        return streaming_loaders.iterator_class(type(self))(self, Protection(**_options_in_force(), health=self.health))

    health = functools.cached_property(lambda _: Health(LoaderState()))  # for loaders that were built earlier
    health.__set_name__(_TorchLoader, "health")
    _TorchLoader.__iter__ = begin_protected
    _TorchLoader.__init__, _TorchLoader._get_iterator, _TorchLoader.health = (
        build_with_health,
        iterate_protected,
        health,
    )


def _uninstall() -> None:
    del _TorchLoader.health
    for name, original in _originals.items():
        setattr(_TorchLoader, name, original)
