"""The patch that `robustloader run` makes in each process of a job."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import multiprocessing.util
import os
import sys
import textwrap
from typing import Any

import torch.utils.data

from ..._api.health import Health
from ..._integrations.torch_loaders import patch
from ..._observe.reporter import logger
from ..._platform import torch_internals
from ..._text import one_line

_MOST_DIAGNOSES = 8


def protect(job: dict[str, Any]) -> None:
    validate = job["validate"] and _Named(job["validate"])
    patch(**job["options"], validate=validate, raise_on=tuple(map(_error_named, job["raise_on"])))
    loader_class: Any = torch.utils.data.DataLoader

    def note_use(self: Any) -> None:
        _tell_the_first_process(job["pid"], job["fd"], job["inode"])
        if self.num_workers == 0 and not job["options"].get("autotune") and torch.utils.data.get_worker_info() is None:
            _warn_of_no_workers()
        for target in filter(None, [job["validate"], *job["raise_on"]]):
            _function_named(target)  # import it now, so that a wrong name isn't blamed on the samples
        if job["profile"] and isinstance(health := getattr(self, "health", None), Health):
            _healths_to_diagnose(os.getpid()).setdefault(health, type(self.dataset).__name__)

    def noting_use(method: Any) -> Any:
        @functools.wraps(method)
        def note_and_call(self: Any) -> Any:
            note_use(self)
            return method(self)

        return note_and_call

    for name in ("__iter__", "_get_iterator"):  # a subclass may call only the second
        setattr(loader_class, name, noting_use(getattr(loader_class, name)))


@functools.lru_cache(maxsize=None)
def _healths_to_diagnose(pid: int) -> dict[Health, str]:
    """This process's loaders, with their datasets' names."""
    healths: dict[Health, str] = {}
    # Unlike atexit, this also runs in a process that multiprocessing has started, and in no fork of it.
    multiprocessing.util.Finalize(None, _print_diagnoses, (healths, torch_internals.rank()), exitpriority=0)
    return healths


def _print_diagnoses(healths: dict[Health, str], rank: int) -> None:
    """A script may build a loader for each epoch, so only those that have given the most batches are shown."""
    busiest = sorted(healths, key=lambda health: -health._loader_state.batches)[:_MOST_DIAGNOSES]
    for health in (each for each in healths if each in busiest):
        text = textwrap.indent(str(health.diagnose()), "  ")
        sys.stderr.write(f"robustloader: rank {rank}, {one_line(healths[health])}:\n{text}\n")


@functools.lru_cache(maxsize=None)
def _tell_the_first_process(pid: int, fd: int, inode: int) -> None:
    path = f"/proc/{pid}/fd/{fd}"
    with contextlib.suppress(OSError):
        if os.stat(path).st_ino == inode:  # the descriptor may have been reused for another file
            os.truncate(path, 1)


@functools.lru_cache(maxsize=None)
def _warn_of_no_workers() -> None:
    logger.warning(
        "rank %d: a DataLoader has no workers (num_workers=0). Bad samples are handled, but a crash or a hang "
        "can't be caught without a second process.",
        torch_internals.rank(),
    )


class _Named:
    """A function that is imported on first use, once the script's own modules are importable."""

    def __init__(self, target: str) -> None:
        self._target = target

    def __call__(self, sample: Any) -> Any:
        return _function_named(self._target)(sample)


class _NamedError(type):
    """Metaclass of an exception class that is imported on first use."""

    target: str

    def __instancecheck__(cls, error: object) -> bool:
        return isinstance(error, _function_named(cls.target))


def _error_named(target: str) -> _NamedError:
    return _NamedError("NamedError", (Exception,), {"target": target})


copyreg.pickle(_NamedError, lambda named: (_error_named, (named.target,)))  # for spawned workers


@functools.lru_cache(maxsize=None)
def _function_named(target: str) -> Any:
    from .targets import find_function

    return find_function(target)
