"""`wrap` and `patch`: protecting torch's own loaders, and their subclasses."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import weakref
from typing import Any

import torch.utils.data

from .._api.health import Health
from .._api.loader import DataLoader
from .._api.protection import Protection, inherited_health, keep_workers_if_overlapping, tag_loader
from .._engine.iterator import LoaderIterator
from .._observe.loader_state import LoaderState
from .._observe.reporter import logger
from .._options import OPTIONS, Options, check_options
from .._platform import torch_internals
from .._tuning.look_ahead import Auto
from .streaming import loaders
from .streaming.counted import lent

_TorchLoader: Any = torch.utils.data.DataLoader
_in_force: list[Patch] = []
_originals: dict[str, Any] = {}
_named: weakref.WeakSet[type] = weakref.WeakSet()


def wrap(loader: Any, **options: Any) -> Any:
    """A protected equivalent of a torch loader, or of an instance of a subclass. The original is left as it was.

    The two share the dataset, sampler and generator. One that can't be protected is named in a warning.
    """
    check_options("wrap", options)
    if not issubclass(type(loader), _TorchLoader):
        return _wrap_inside(loader, options)
    if isinstance(loader, DataLoader):
        options = {**vars(loader._protection().options), **options}
    protection = Protection(Options(**options))
    kind = vars(type(loader)).get("_wraps", type(loader))
    if not can_protect(loader, by_patch=False):
        return loader
    state: dict[str, Any] = {**vars(loader), "_iterator": None}
    # These attributes belong to the original loader alone.
    for name in ("_live_iterators", "__pl_saved_args", "__pl_saved_kwargs"):
        state.pop(name, None)
    if "_state_keeper" in state:
        state["_state_keeper"] = state["_state_keeper"].without_position()
    own = () if isinstance(loader, DataLoader) else [name for name in OPTIONS if hasattr(loader, name)]
    twin = _blank(kind, protection, frozenset(own) | getattr(loader, "_foreign_names", frozenset()))
    vars(twin).update(state)
    vars(twin).update(
        {name: value for name, value in vars(protection.options).items() if name not in twin._foreign_names}
    )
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
    if loaders.iterator_class(kind) is not LoaderIterator:
        members["_make_iterator"] = _librarys_iterator
    if loaders.litdatas_class() in kind.__mro__:  # its own never calls ours
        members["_get_iterator"] = DataLoader._get_iterator
    bases = (kind,) if issubclass(kind, DataLoader) else (kind, DataLoader)
    return object.__new__(type(kind.__name__, bases, {**members, "__module__": kind.__module__}))


def _librarys_iterator(loader: Any) -> LoaderIterator:
    return loaders.iterator_class(type(loader))(loader, loader._protection())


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
        if _in_force and not isinstance(self, DataLoader) and loaders.is_plain_litdata(self):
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
        return loaders.iterator_class(type(self))(self, Protection(Options(**_options_in_force()), self.health))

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


def can_protect(loader: Any, by_patch: bool) -> bool:
    """Whether the loader can be protected. If it can't, a warning names its class, once."""
    kind = type(loader)
    theirs = [each for each in kind.__mro__ if not each.__module__.startswith(("torch.", "robustloader.", "builtins"))]
    if loaders.is_plain_litdata(loader):
        theirs = [each for each in theirs if each is not loaders.litdatas_class() and "_wraps" not in vars(each)]
    # An explicit `DataLoader.method(self)` call bypasses the base class that `wrap` inserts; `super()` doesn't.
    ways_up = {"super", "DataLoader"} if by_patch else {"super"}
    is_bound = not by_patch and any(map(inspect.isgenerator, vars(loader).values()))
    if not is_bound and all(_defers_to_torch(each, ways_up) for each in theirs):
        return True
    if kind not in _named:
        _named.add(kind)
        logger.warning(
            "%s.%s has an iterator of its own, so robustloader can't protect it. It works as before.",
            kind.__module__,
            kind.__qualname__,
        )
    return False


def _defers_to_torch(kind: type, ways_up: set[str]) -> bool:
    """Whether the class iterates through torch's code, judged by the names that its methods use.

    All methods count: timm, for one, has called `__iter__` from `__init__`.
    """
    uses = {name: _names_in(method) for name, method in vars(kind).items()}
    if "_get_iterator" in uses and not ("_get_iterator" in uses["_get_iterator"] and uses["_get_iterator"] & ways_up):
        return False
    return "__iter__" not in uses or any(
        "_get_iterator" in names or ("__iter__" in names and names & {"super", "DataLoader"}) for names in uses.values()
    )


def _names_in(function: Any) -> set[str]:
    if inspect.isfunction(function):
        function = inspect.unwrap(function)
    code = getattr(function, "__code__", function)
    if not inspect.iscode(code):
        return set()
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if inspect.iscode(each)))
