"""Which of a dataset's functions is best to cache: the slowest that takes only keys and paths, and draws nothing."""

from __future__ import annotations

import inspect
import os
import sys
import time
from collections import defaultdict
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from ..._cache import context, entries
from ..._platform import generators
from ..._platform.held_generators import HeldGenerators
from .lines import is_users

_DEEPEST = 4  # calls below the dataset's `__getitem__`
_LEAST_SHARE, _LEAST_SECONDS = 0.3, 0.0002  # of a sample; a hit takes time too
_SECONDS, _SAMPLES_REPEATED, _NEARLY = 0.5, 3, 0.85


class Traced:
    """A dataset whose sample is the advice for so many of another's. It runs in a worker, in case one crashes."""

    def __init__(self, dataset: Any, keys: list[Any]) -> None:
        self._dataset, self._keys = dataset, keys

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> dict[str, Any]:
        self._dataset[self._keys[0]]  # the first imports and opens things
        tracer, began, samples = _Tracer(self._dataset), time.perf_counter(), 0
        while samples < len(self._keys) and time.perf_counter() - began < _SECONDS:
            tracer.load(self._keys[samples])
            samples += 1
        for key in self._keys[:samples][:_SAMPLES_REPEATED] * 2:
            tracer.load(key, compares=True)
        seconds = {code: each for code, each in tracer.seconds.items() if code not in tracer.ruled_out}
        if context.functions or not seconds:
            return {}
        nearly_most = [code for code in seconds if seconds[code] >= _NEARLY * max(seconds.values())]
        code = min(nearly_most, key=seconds.__getitem__)  # its callers may draw, only too rarely to have been seen
        share = seconds[code] / tracer.total
        if share < _LEAST_SHARE or seconds[code] < _LEAST_SECONDS * samples:
            return {}
        return {"function": code.co_name, "file": code.co_filename, "line": code.co_firstlineno, "share": share}


def set_up_worker(users_init: Any, worker: int) -> None:
    """The user's code expects to find its own dataset in the worker's info."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset._dataset)
    if users_init is not None:
        users_init(worker)


class _Tracer:
    def __init__(self, dataset: Any) -> None:
        self._dataset, self._held = dataset, HeldGenerators({"dataset": dataset})
        self._stack: list[tuple[Any, float, str] | None] = []
        self._results: dict[tuple[CodeType, str], memoryview] = {}
        self._compares = False
        self.seconds: defaultdict[CodeType, float] = defaultdict(float)
        self.ruled_out: set[CodeType] = set()
        self.total = 0.0

    def load(self, key: Any, compares: bool = False) -> None:
        """A load either counts the time or compares the results, which takes time."""
        began, self._compares = time.perf_counter(), compares
        sys.setprofile(self._note)
        try:
            self._dataset[key]
        finally:
            sys.setprofile(None)
            self.total += 0 if compares else time.perf_counter() - began

    def _note(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call":
            caller = frame.f_back.f_code if frame.f_back else frame.f_code
            is_near = is_users(frame.f_code.co_filename) or is_users(caller.co_filename) or len(self._stack) == 1
            keys = self._keys_of(frame) if len(self._stack) <= _DEEPEST and is_near else None
            self._stack.append((self._generators(), time.perf_counter(), keys) if keys else None)
        elif event == "return" and self._stack and (call := self._stack.pop()) is not None:
            before, began, keys = call
            self.seconds[frame.f_code] += 0 if self._compares else time.perf_counter() - began
            differs = self._compares and not self._repeats((frame.f_code, keys), result)
            if result is None or differs or self._generators() != before:
                self.ruled_out.add(frame.f_code)

    def _repeats(self, call: tuple[CodeType, str], result: Any) -> bool:
        try:
            first = self._results.setdefault(call, memoryview(bytearray().join(entries.encode(result))))
        except Exception:  # it can't be pickled
            return False
        return entries.is_the_same(result, first)

    def _generators(self) -> Any:
        return generators.capture(), self._held.read()

    def _keys_of(self, frame: FrameType) -> str | None:
        code = frame.f_code
        if code.co_flags & inspect.CO_GENERATOR or code.co_name.startswith("<"):
            return None
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        values = [frame.f_locals[name] for name in names if name != "self"]
        return repr(values) if values and all(map(_is_key, values)) else None


def _is_key(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_key, value))
    return value is None or isinstance(value, (int, str, os.PathLike, np.integer))
