"""The decorator."""

from __future__ import annotations

import copy
import functools
import hashlib
import inspect
import multiprocessing.context
import os
import re
import sys
import types
import weakref
from collections import Counter
from typing import Any, Callable, Generic, TypeVar, overload

from .._options import bytes_in
from .._platform.spawning import main_is_importable
from .._text import show_key
from . import context, keys, owners, sharing, space
from .cache import Cache, CacheInfo, Settings

_T = TypeVar("_T")
_made_at: Counter[str] = Counter()  # by line of a module
_users: Counter[str] = Counter()  # how many functions have each cache
_open: dict[str, Cache] = {}  # by name. Not on the function, which is part of a dataset that gets copied and compared.


@overload
def cached(
    function: Callable[..., _T], *, limit: float | str | None = None, folder: str | os.PathLike[str] | None = None
) -> CachedFunction[_T]: ...
@overload
def cached(
    *, limit: float | str | None = None, folder: str | os.PathLike[str] | None = None
) -> Callable[[Callable[..., _T]], CachedFunction[_T]]: ...
def cached(function: Any = None, *, limit: Any = None, folder: Any = None) -> Any:
    """Keeps a function's or a method's results, for all the workers and epochs of this process.

    Args:
        limit: The most room to use: bytes, or text such as "40G". By default, a quarter of what is free.
        folder: Keep them there and not in memory, so that the host's other ranks and later runs have them too.
    """
    if limit is not None and bytes_in(limit) is None:
        raise ValueError(f'limit must be a number of bytes, text such as "40G", or None, not {show_key(limit)}')
    if function is None:
        return functools.partial(cached, limit=limit, folder=folder)
    if not callable(function) or inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise TypeError(f"cached needs a function that returns its result, not {show_key(function)}")
    label, stem = getattr(function, "__qualname__", type(function).__name__), None
    if folder is not None:
        space.prepare_folder(folder := os.path.abspath(os.path.expanduser(folder)))
        code = hashlib.blake2b(ascii(keys.describe_function(function)).encode(), digest_size=12).hexdigest()
        stem = os.path.join(folder, f"{re.sub('[^A-Za-z0-9_]', '_', label)[:60]}-{code}")
    return CachedFunction(function, Settings(_name_for(sys._getframe(1)), label, limit and bytes_in(limit), stem))


def _name_for(caller: types.FrameType) -> str:
    """What a module makes as it is imported, a spawned worker makes again, and must give the same name."""
    frame: types.FrameType | None = caller
    while frame is not None and not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # not a function
        if frame.f_code.co_name == "<module>" and "__file__" in frame.f_globals:
            place = f"{keys.module_name(frame.f_globals.get('__name__', ''))}:{caller.f_lineno}"
            _made_at[place] += 1
            return f"{place}:{_made_at[place]}"
        frame = frame.f_back
    return os.urandom(8).hex()


class CachedFunction(Generic[_T]):
    __wrapped__: Callable[..., _T]
    __qualname__: str

    def __init__(self, function: Callable[..., _T], settings: Settings) -> None:
        functools.update_wrapper(self, function, updated=())
        self._settings = settings
        self._enrol()

    def _enrol(self) -> None:
        context.functions[id(self)] = self
        _users[self._settings.name] += 1
        weakref.finalize(self, _release, self._settings.name).atexit = False
        if not sharing.is_importing_for_a_parent():
            self._cache()  # now, since workers may be started before its first call

    def _cache(self) -> Cache:
        cache = _open.get(self._settings.name)
        if cache is None or cache.pid != os.getpid():
            cache = _open[self._settings.name] = Cache(self._settings)
        return cache

    def __call__(self, /, *arguments: Any, **options: Any) -> _T:
        return self._call(None, arguments, options)

    def _call(self, owner: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> _T:
        token, key = "", keys.describe(arguments) + (keys.describe(sorted(options.items())) if options else "")
        if owner is not None:
            token = owners.token_of(owner) if self._settings.stem is None else keys.describe_object(owner)
            arguments = (owner, *arguments)
        compute = functools.partial(self.__wrapped__, *arguments, **options)
        result: _T = self._cache().call(key, compute, owner, token)
        return result

    def _look_at_inputs(self, report: Callable[[str, str], None]) -> None:
        """A loader calls this as an epoch begins."""
        if self._settings.stem is None:
            flock = owners.flocks.get(self._settings.name)
            self._cache().look_at_inputs(self.__wrapped__, flock.living() if flock else {"": None}, report)

    def cache_info(self) -> CacheInfo:
        """The hits and misses of this process and its workers, and how many entries there are."""
        return self._cache().info()

    def cache_clear(self) -> None:
        """Also turns on a cache that a check has turned off."""
        self._cache().reset()

    # As a method

    def __set_name__(self, kind: type, name: str) -> None:
        if self._is_a_function and self._settings.stem is None:
            owners.watch(kind, self._settings.name, functools.partial(_clear, self._settings.name))

    @property
    def _is_a_function(self) -> bool:
        return isinstance(self.__wrapped__, types.FunctionType)

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if not self._is_a_function:
            return self
        return _Method(self) if owner is None else types.MethodType(_Method(self), owner)

    # In another process

    def __reduce__(self) -> Any:
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        if found is self and (self.__module__ != "__main__" or main_is_importable()):
            return self.__qualname__
        state = dict(vars(self))
        if multiprocessing.context.get_spawning_popen() is None:  # it may be loaded anywhere, and then changed
            state["_settings"] = self._settings._replace(name=os.urandom(8).hex())
        return object.__new__, (CachedFunction,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._enrol()

    def __copy__(self) -> CachedFunction[_T]:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> CachedFunction[_T]:
        """A copy of a bound method or of an object may be changed, so it gets entries of its own."""
        function = copy.deepcopy(self.__wrapped__, memo)
        if function is self.__wrapped__:
            return self
        return CachedFunction(function, self._settings._replace(name=os.urandom(8).hex()))


class _Method:
    """It takes the object as its first argument."""

    def __init__(self, function: CachedFunction[Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, owner: Any, /, *arguments: Any, **options: Any) -> Any:
        return self.__wrapped__._call(owner, arguments, options)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def _clear(name: str) -> None:
    if name in _open:
        _open[name].clear()


def _release(name: str) -> None:
    _users[name] -= 1
    if not _users[name]:
        del _users[name]
        _open.pop(name, None)
        owners.flocks.pop(name, None)
        sharing.release(name)
