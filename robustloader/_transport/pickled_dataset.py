"""Sending the dataset to workers that are not forked from the trainer.

The dataset is pickled once, at `iter()`, and each worker unpickles its own copy. So no two workers share what
`__setstate__` opens, and a replacement starts from the same state.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import marshal
import mmap
import os
import pickle
import sys
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any, Iterator, NamedTuple

from .._platform import libc, rlimits
from .._platform.descriptors import close_all
from .._platform.handover import Descriptor
from .._platform.spawning import main_is_importable
from .._text import show_error

_inherited: tuple[int, ...] = ()


class PickledDataset(NamedTuple):
    files: tuple[Descriptor, ...]  # several only if the pickle is over `ulimit -f`
    by_value: bool
    descriptors: tuple[Descriptor, ...]  # of shared tensors, queues and the like

    def load(self) -> Any:
        global _inherited
        _inherited = self.descriptors
        with contextlib.ExitStack() as stack:
            parts = [stack.enter_context(mmap.mmap(file, 0, access=mmap.ACCESS_READ)) for file in self.files]
            pages = parts[0] if len(parts) == 1 else b"".join(parts)
            content, from_main = importlib.import_module("dill").loads(pages) if self.by_value else pickle.loads(pages)
        # So that samples and errors of a notebook's classes can be pickled by name on the way back.
        vars(sys.modules["__main__"]).update(from_main)
        return content

    def close(self) -> None:
        close_all([*self.files, *self.descriptors])


class _Handle(NamedTuple):
    slot: int

    def detach(self) -> int:
        return os.dup(_inherited[self.slot])


class _Collector:
    """Stands in for the Popen of a process being spawned, to collect the descriptors of multiprocessing's objects."""

    DupFd = _Handle

    def __init__(self) -> None:
        self.descriptors: list[Descriptor] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.descriptors.append(Descriptor(os.dup(fd)))
        return len(self.descriptors) - 1


def pickle_dataset(content: Any) -> PickledDataset:
    """Pickle the dataset. If standard pickling fails, pickle it by value with multiprocess."""
    try:
        return _pickle_to_files(content, by_value=False)
    except Exception:
        try:
            return _pickle_to_files(content, by_value=True)
        except Exception as error:
            raise pickle.PicklingError(
                f"{_find_culprit(content)} can't be pickled ({show_error(error)}), which this start method "
                'needs. Create it in the worker, on first use, or pass multiprocessing_context="fork".'
            ) from error


def _pickle_to_files(content: Any, by_value: bool) -> PickledDataset:
    from_main: dict[str, Any] = {}
    main = vars(sys.modules["__main__"])
    lost_main = not main_is_importable()

    def inspect(pickler: Any, obj: Any) -> Any:
        if by_value and isinstance(obj, types.FunctionType):
            # With `recurse`, dill copies the globals that a function uses. An importable module's own are better.
            home = sys.modules.get(obj.__module__)
            pickler._recurse = not (_is_importable_module(home) and vars(home) is obj.__globals__)
        if isinstance(obj, (type, types.FunctionType)) and obj.__module__:
            name = obj.__name__
            if obj.__module__ == "__main__" and lost_main and not by_value:
                raise pickle.PicklingError(f"a new process can't import {name}")
            if by_value and obj.__module__ == "__main__" and main.get(name) is obj:
                from_main[name] = obj
        elif by_value and isinstance(obj, types.CodeType):  # dill lags behind each new Python's fields
            return marshal.loads, (marshal.dumps(obj),)
        elif by_value and _is_importable_module(obj):  # dill would copy all of one that isn't installed
            return importlib.import_module, (obj.__name__,)
        elif _is_output_file(obj):  # dill would open it again by name, which empties it
            raise pickle.PicklingError(f"{obj.name!r} is open for writing")
        return NotImplemented

    file = io.BytesIO()
    with _collecting() as collector:
        _pickler(file, by_value, inspect).dump((content, from_main))  # pickling `content` fills `from_main`
        pickled = _files_of(memoryview(file.getvalue()))  # with `getbuffer`, freeing a traceback could warn
    return PickledDataset(pickled, by_value, tuple(collector.descriptors))


def _files_of(content: memoryview) -> tuple[Descriptor, ...]:
    files, step = [], max(1, rlimits.largest_file())
    with contextlib.ExitStack() as on_failure:
        for start in range(0, len(content), step):
            files.append(Descriptor(libc.memory_file_of(content[start : start + step])))
            on_failure.callback(os.close, files[-1])
        on_failure.pop_all()
    return tuple(files)


class _KeepsBases:
    """Keeps dill from dropping the parent of a Dataset's grandchild.

    dill mistakes an inherited `__orig_bases__` for the class's own.
    """

    def save_reduce(self, func: Any, args: Any, *rest: Any, obj: Any = None, **more: Any) -> None:
        if func is types.new_class and isinstance(obj, type) and "__orig_bases__" not in vars(obj):
            args = (args[0], obj.__bases__, *args[2:])
        super().save_reduce(func, args, *rest, obj=obj, **more)  # type: ignore[misc]


def _pickler(file: io.BytesIO, by_value: bool, inspect: Any) -> Any:
    from .._platform import torch_internals  # the supervisor needs this module, and does without torch

    twin = importlib.import_module("multiprocess.reduction").ForkingPickler
    kind = type("Pickler", (_KeepsBases, twin) if by_value else (ForkingPickler,), {"reducer_override": inspect})
    pickler = kind(file, 4)
    pickler.dispatch_table = {
        **twin._extra_reducers,
        **ForkingPickler(file).dispatch_table,
        torch_internals.UntypedStorage: torch_internals.reduce_for_many_readers,
    }
    return pickler


def _is_importable_module(obj: Any) -> bool:
    if not isinstance(obj, types.ModuleType) or obj is sys.modules["__main__"]:
        return False
    return sys.modules.get(obj.__name__) is obj and getattr(obj, "__spec__", None) is not None


def _is_output_file(obj: Any) -> bool:
    return isinstance(obj, io.IOBase) and "w" in str(getattr(obj, "mode", "")) and obj not in (sys.stdout, sys.stderr)


@contextlib.contextmanager
def _collecting() -> Iterator[_Collector]:
    collector = _Collector()
    with contextlib.ExitStack() as stack:
        for name in ("multiprocessing.context", "multiprocess.context"):
            context = importlib.import_module(name)
            stack.callback(context.set_spawning_popen, context.get_spawning_popen())
            context.set_spawning_popen(collector)
        try:
            yield collector
        except BaseException:
            close_all(collector.descriptors)
            raise


def _find_culprit(content: Any) -> str:
    """The path to the innermost attribute or item that can't be pickled."""
    path, seen = "", {id(content)}
    while True:
        for step, part in _parts_of(content):
            if id(part) not in seen and not _can_pickle(part):
                seen.add(id(part))
                path, content = path + step, part
                break
        else:
            return path.lstrip(".")


def _parts_of(whole: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(whole, dict):
        yield from ((f"[{name!r}]", part) for name, part in whole.items())
    elif isinstance(whole, (list, tuple)):
        yield from ((f"[{index}]", part) for index, part in enumerate(whole))
    elif isinstance(whole, functools.partial):
        yield from ((".func", whole.func), (".args", whole.args), (".keywords", whole.keywords))
    else:
        yield from ((f".{name}", part) for name, part in getattr(whole, "__dict__", {}).items())


def _can_pickle(part: Any) -> bool:
    if isinstance(part, (int, float, str, bytes)):
        return True
    try:
        _pickle_to_files(part, by_value=True).close()
    except Exception:
        return False
    return True
