"""What an entry depends on, as text that is the same in every process. Nothing is sampled or left out."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import os
import time
import types
from typing import Any

import numpy as np
import torch

_PLAIN = frozenset({int, float, bool, complex, type(None), range, type(...), torch.dtype, torch.Size})
_LONGEST_PATH = 4096
_TICK = 12_000_000  # nanoseconds: file times are only as fine as the kernel's clock


def describe(value: Any) -> str:
    """For an argument. Raises TypeError."""
    kind = type(value)
    if kind in _PLAIN:
        return repr(value)
    if kind is tuple or kind is list:
        return f"{kind.__name__}({','.join(map(describe, value))})"
    if isinstance(value, enum.Enum):
        return f"{_name_of(kind)}({describe(value.value)})"
    if isinstance(value, (str, bytes, os.PathLike)):
        path = os.fspath(value)
        return f"{kind.__name__}({path!r}{_state_of_file(path)})"
    if isinstance(value, dict):
        return f"{_name_of(kind)}({describe(list(value.items()))})"
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return _name_of(kind) + describe(tuple(value))
    if kind in (set, frozenset):
        return f"{kind.__name__}({sorted(map(describe, value))})"
    if kind is slice:
        return f"slice({describe((value.start, value.stop, value.step))})"
    if kind is torch.Tensor:
        return f"tensor({value.dtype},{describe(value.cpu().tolist())},{tuple(value.shape)})"
    if kind is np.ndarray or isinstance(value, np.generic):
        content = (
            describe(value.tolist()) if value.dtype.kind in "OSU" else hashlib.blake2b(value.tobytes()).hexdigest()
        )
        return f"{kind.__name__}({value.dtype},{value.shape},{content})"
    if isinstance(value, np.dtype):
        return repr(value)
    if isinstance(value, type) and "<locals>" not in value.__qualname__:
        return _name_of(value)
    if dataclasses.is_dataclass(kind):
        return _name_of(kind) + describe([getattr(value, field.name) for field in dataclasses.fields(value)])
    raise TypeError(
        f"a {kind.__name__} can't be part of a cache's key. Pass numbers, text, paths, arrays, or containers and "
        "dataclasses of those."
    )


def _name_of(kind: Any) -> str:
    return f"{module_name(kind.__module__)}.{kind.__qualname__}"


def module_name(name: str) -> str:
    return "__main__" if name == "__mp_main__" else name  # a spawned process imports the script under that name


def _state_of_file(path: str | bytes) -> str:
    try:
        facts = os.stat(path) if len(path) < _LONGEST_PATH else None
    except (OSError, ValueError):
        return ""
    if facts is None:
        return ""
    if 0 <= (age := time.time_ns() - facts.st_mtime_ns) < _TICK:  # or a second write could get the same time
        time.sleep((_TICK - age) / 1e9)
    return f",{facts.st_size},{facts.st_mtime_ns}"


def describe_function(function: Any, seen: tuple[Any, ...] = ()) -> str:
    """For entries that outlast the process: its code, defaults and closure. Raises TypeError."""
    if any(function is each for each in seen):
        return "itself"
    seen = (*seen, function)

    def part(value: Any) -> str:
        if type(value) in (tuple, list):
            return f"({','.join(map(part, value))})"
        if type(value) is dict:
            return part(list(value.items()))
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, types.CodeType):
            return part([value.co_code.hex(), value.co_consts, value.co_names, value.co_varnames])
        if isinstance(value, type):
            return _name_of(value)
        if callable(value) or hasattr(value, "robustloader_id"):
            return describe_function(value, seen)
        # Text that happens to name a folder must not make a new cache each time that a file is added there.
        return repr(value) if type(value) in (str, bytes) or isinstance(value, os.PathLike) else describe(value)

    if isinstance(function, types.FunctionType):
        # The class of a method that calls `super()` doesn't exist yet, and is in the method's name.
        named = zip(function.__code__.co_freevars, function.__closure__ or ())
        cells = [_content_of(cell, name) for name, cell in named if name != "__class__"]
        return _name_of(function) + part([function.__code__, function.__defaults__, function.__kwdefaults__, cells])
    if isinstance(function, functools.partial):
        return part([function.func, function.args, function.keywords])
    if isinstance(function, types.MethodType):
        return part([function.__func__]) + describe_object(function.__self__)
    if hasattr(function, "__wrapped__"):
        return part([function.__wrapped__])
    if isinstance(function, (types.BuiltinFunctionType, np.ufunc)):
        owner = getattr(function, "__self__", None)
        return f"{function.__name__} of {part(owner)}"
    return describe_object(function)


def _content_of(cell: Any, name: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        raise TypeError(f"a cache with a folder depends on the function's {name}, which has no value yet") from None


def describe_object(holder: Any) -> str:
    if isinstance(holder, type):
        return _name_of(holder)
    if not hasattr(holder, "robustloader_id"):
        raise TypeError(
            f"a cache with a folder outlasts this {type(holder).__name__}, which therefore needs a robustloader_id "
            "attribute: any text that changes when its results would."
        )
    return f"{_name_of(type(holder))}({str(holder.robustloader_id)!r})"
