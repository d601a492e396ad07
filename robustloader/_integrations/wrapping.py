"""`robustloader.wrap`."""

from __future__ import annotations

import copy
from typing import Any

import torch.utils.data

from .._api.loader import DataLoader
from .._api.protection import OPTION_NAMES, Protection, check_options, keep_workers_if_overlapping, tag_loader
from .._engine.iterator import LoaderIterator
from .._platform import torch_internals
from . import streaming_loaders
from .subclasses import can_protect

_TorchLoader: Any = torch.utils.data.DataLoader


def wrap(loader: Any, **options: Any) -> Any:
    """A protected equivalent of a torch loader, or of an instance of a subclass. The original is left as it was.

    The two share the dataset, sampler and generator. One that can't be protected is named in a warning.
    """
    check_options("wrap", options)
    if not issubclass(type(loader), _TorchLoader):
        return _wrap_inside(loader, options)
    if isinstance(loader, DataLoader):
        options = {**loader._protection().options(), **options}
    protection = Protection(**options)
    kind = vars(type(loader)).get("_wraps", type(loader))
    if not can_protect(loader, by_patch=False):
        return loader
    state: dict[str, Any] = {**vars(loader), "_iterator": None}
    # These attributes belong to the original loader alone.
    for name in ("_live_iterators", "__pl_saved_args", "__pl_saved_kwargs"):
        state.pop(name, None)
    if "_state_keeper" in state:
        state["_state_keeper"] = state["_state_keeper"].without_position()
    own = () if isinstance(loader, DataLoader) else [name for name in OPTION_NAMES if hasattr(loader, name)]
    twin = _blank(kind, protection, frozenset(own) | getattr(loader, "_foreign_names", frozenset()))
    vars(twin).update(state)
    vars(twin).update({name: value for name, value in protection.options().items() if name not in twin._foreign_names})
    keep_workers_if_overlapping(twin, options)
    tag_loader(twin, protection.health)
    if twin._wrapped_with is not None:
        type(twin)._wrapped_tag = vars(twin)["timeout"]
    for name, value in state.items():
        if isinstance(value, torch_internals.BaseIterator):  # the loader keeps one iterator for all its epochs
            vars(twin)[name] = _TorchLoader.__iter__(twin)
    return twin


def _blank(kind: type, protection: Protection, foreign_names: frozenset[str]) -> Any:
    """An uninitialised loader.

    A user's subclass is subclassed again to hold the options, since its `__init__` may not accept them.
    """
    if kind is _TorchLoader or (issubclass(kind, DataLoader) and kind.__module__.startswith("robustloader.")):
        return object.__new__(DataLoader if kind is _TorchLoader else kind)

    def reduce(self: Any) -> tuple[Any, ...]:
        return _blank, (kind, protection, foreign_names), self.__getstate__()

    members = {"_wraps": kind, "_wrapped_with": protection, "_foreign_names": foreign_names, "__reduce__": reduce}
    if streaming_loaders.iterator_class(kind) is not LoaderIterator:
        members["_make_iterator"] = _librarys_iterator
    if streaming_loaders.litdatas_class() in kind.__mro__:  # its own never calls ours
        members["_get_iterator"] = DataLoader._get_iterator
    bases = (kind,) if issubclass(kind, DataLoader) else (kind, DataLoader)
    return object.__new__(type(kind.__name__, bases, {**members, "__module__": kind.__module__}))


def _librarys_iterator(loader: Any) -> LoaderIterator:
    return streaming_loaders.iterator_class(type(loader))(loader, loader._protection())


def _wrap_inside(holder: Any, options: dict[str, Any]) -> Any:
    """Wrap the one loader inside an object such as timm's PrefetchLoader, or what Fabric or Accelerate returns."""
    fields = getattr(holder, "__dict__", {})
    places: list[tuple[str, int | None]] = [(name, None) for name in fields if isinstance(fields[name], _TorchLoader)]
    for name in fields if not places else ():  # webdataset's loader keeps it in a list of stages
        parts = fields[name] if type(fields[name]) in (list, tuple) else ()
        places += [(name, at) for at, part in enumerate(parts) if isinstance(part, _TorchLoader)]
    if len(places) != 1:
        raise TypeError(f"wrap needs a torch DataLoader, or an object that holds one, not {type(holder).__name__}")
    ((name, at),) = places
    twin, held = copy.copy(holder), fields[name]
    protected = wrap(held if at is None else held[at], **options)
    vars(twin)[name] = protected if at is None else type(held)([*held[:at], protected, *held[at + 1 :]])
    if hasattr(protected, "health"):
        vars(twin)["health"] = protected.health
    return twin
