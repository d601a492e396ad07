"""What a loader writes to its log folder, and when. A failed write never stops the loader."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import multiprocessing
import multiprocessing.process
import multiprocessing.util
import os
import sys
import time
from typing import Any, Protocol, Sequence

from .._faults.pickled_error import format_error
from .._faults.quarantine import QuarantineList
from .._text import one_line, show_error, without_secrets
from .._tuning.diagnosis import Diagnosis
from .._tuning.timings import Timings
from .event_file import NO_KEY, Entry, Writer
from .process_stats import ProcessStats
from .quarantine_store import QuarantineStore, Say

_ROUTINE = frozenset({"begin", "vitals", "end", "resumed", "exit", "substitute", "skip", "resample", "diagnosis"})
_VITALS_INTERVALS = (1.0, 60.0)
_GROWTH_BETWEEN_DIAGNOSES = 1.2
_VITALS_AGE_SHARE = 0.005  # the interval between two vitals entries, as a share of the run's age
_TOOL = 4  # a sys.monitoring tool id that is not reserved
_caught: list[BaseException] = []


class Progress(Protocol):
    """What the log reads of a loader's state."""

    batches: int
    wait_seconds: float
    latest_good: Sequence[Any]
    quarantine: QuarantineList
    processes: ProcessStats
    timings: Timings

    def diagnosis(self) -> Diagnosis: ...


class _Folder:
    """One process's handle on a log folder, shared by all its loaders."""

    def __init__(self, path: str, rank: int) -> None:
        self.born = time.monotonic()
        self.raised = ""  # the last error that a loader raised
        self.open_epochs: list[object] = []
        self._path = path
        self._rank = rank
        self._pid = os.getpid()
        self._writer = Writer(path, rank)
        self._has_warned = self._has_exited = False
        atexit.register(self._note_exit)
        if multiprocessing.parent_process() is not None:  # a multiprocessing child may exit without running atexit
            multiprocessing.util.Finalize(None, self._note_exit, exitpriority=0)
            watch_this_child()

    def write(self, entry: Entry) -> None:
        if os.getpid() == self._pid:
            try:
                self._writer.write(entry, entry.kind in _ROUTINE)
            except OSError as error:
                self.warn(error)

    def warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("robustloader").warning(
                "rank %d: can't write to the log folder %s (%s). Loading continues; this warning is not repeated.",
                *(self._rank, one_line(self._path), show_error(error)),
            )

    def _note_exit(self) -> None:
        """Log the exit. The report takes a log with no "exit" entry to mean that the process was killed."""
        if self._has_exited or os.getpid() != self._pid:
            return
        self._has_exited = True
        error = final_error()
        if error is not None and show_error(error) != self.raised:
            text = f"rank {self._rank}: the program ended with {show_error(error)}"
            self.write(Entry(time.time(), "uncaught", self._rank, None, NO_KEY, text, details_of(error)))
        self.write(Entry(time.time(), "exit", self._rank, None, NO_KEY, "", {}))


@functools.lru_cache(maxsize=None)
def folder_at(path: str, rank: int, pid: int) -> _Folder:
    return _Folder(path, rank)


def details_of(error: BaseException) -> dict[str, Any]:
    notes = " ".join(map(str, vars(error).get("__notes__", [])))
    return {
        "type": type(error).__name__,
        "error": show_error(error),
        "note": without_secrets(notes),
        "traceback": format_error(error),
    }


class EventLog:
    def __init__(self, folder: _Folder, store: QuarantineStore, loader_state: Progress, rank: int) -> None:
        self.folder = folder
        self.store = store
        self._rank = rank
        self._name = store.source.label
        self._counted = (time.monotonic(), loader_state.batches, loader_state.wait_seconds)
        self._next_vitals = time.monotonic() + _VITALS_INTERVALS[0]
        self._has_vitals = False
        self._next_diagnosis = 0.0  # in seconds of the loader's own life
        self._raised_at: int | None = None  # the batch count at the last error, until the next batch

    def write(self, kind: str, message: str = "", worker: int | None = None, key: Any = NO_KEY, **details: Any) -> None:
        self.folder.write(Entry(time.time(), kind, self._rank, worker, key, message, details, loader=self._name))

    def note_begin(self, epoch: int, workers: int) -> None:
        self.folder.open_epochs.append(self)
        self.write("begin", epoch=epoch, workers=workers)

    def note_end(self, epoch: int, how: str, say: Say) -> None:
        self.store.save(say)
        self.folder.open_epochs.remove(self)
        self.write("end", epoch=epoch, how=how, still_open=len(self.folder.open_epochs))

    def note_raised(self, error: BaseException, batches: int, is_reported: bool = False) -> None:
        self.folder.raised, self._raised_at = show_error(error), batches
        if not is_reported:
            self.write("raised", f"rank {self._rank}: the loader raised {show_error(error)}", **details_of(error))

    def catch_up(self, loader_state: Progress, budget: int | None, say: Say, waiting: float = 0.0) -> None:
        """Write whatever is due. `waiting` is the part of the current wait that `loader_state` hasn't yet counted."""
        now = time.monotonic()
        if self._raised_at is not None and loader_state.batches > self._raised_at:
            self._raised_at = None
            self.write("resumed")
        if vitals_are_due := now >= self._next_vitals:
            self._write_vitals(loader_state, budget, waiting)
            self._write_diagnosis(loader_state)
        self.store.check_keys(loader_state.latest_good, say)
        # Saving with each vitals entry also restores the quarantine if the folder has been deleted.
        if (loader_state.quarantine.changes or vitals_are_due) and self.store.is_due(now):
            self.store.save(say)

    def before_stopping(self, loader_state: Progress, budget: int | None, failed: bool) -> None:
        if failed or not self._has_vitals:
            self._write_vitals(loader_state, budget, 0.0)
        self._write_diagnosis(loader_state)

    def _write_diagnosis(self, loader_state: Progress) -> None:
        """It covers the loader's whole life, so it changes ever more slowly."""
        seconds = loader_state.timings.waited + loader_state.timings.stepping
        if loader_state.batches and seconds >= self._next_diagnosis:
            self._next_diagnosis, found = _GROWTH_BETWEEN_DIAGNOSES * seconds, loader_state.diagnosis()
            figures = {"seconds": seconds, "waiting": found.waiting, **found.waiting_for}
            rounded: dict[str, Any] = {name: round(value, 4) for name, value in figures.items()}
            self.write("diagnosis", bottleneck=found.bottleneck, text=str(found), **rounded)

    def _write_vitals(self, loader_state: Progress, budget: int | None, waiting: float) -> None:
        now, (shortest, longest) = time.monotonic(), _VITALS_INTERVALS
        before, self._counted = self._counted, (now, loader_state.batches, loader_state.wait_seconds + waiting)
        seconds, batches, waited = (max(0, new - old) for new, old in zip(self._counted, before))
        self._next_vitals = now + min(max(shortest, _VITALS_AGE_SHARE * (now - self.folder.born)), longest)
        self._has_vitals = True
        sizes, limit, room = loader_state.processes.memory_as_watched()
        self.write(
            "vitals",
            seconds=round(seconds, 3),
            batches=batches,
            wait_seconds=round(waited, 3),
            worker_memory=sizes,
            memory_budget=budget,
            memory_limit=limit,
            memory_room=room,
        )


# The error that a process is ending with, for a function that runs at its exit.


def watch_this_child() -> None:
    """Record this child's uncaught error, which from Python 3.12 multiprocessing clears before exit functions run.

    Only multiprocessing's outermost function is monitored, so the program runs no slower.
    """
    monitoring: Any = getattr(sys, "monitoring", None)
    if monitoring is not None:
        with contextlib.suppress(ValueError, AttributeError):  # the id is taken, perhaps by an earlier call
            monitoring.use_tool_id(_TOOL, "robustloader")
            monitoring.register_callback(_TOOL, monitoring.events.LINE, _note_error)
            outermost = multiprocessing.process.BaseProcess._bootstrap  # type: ignore[attr-defined]
            monitoring.set_local_events(_TOOL, outermost.__code__, monitoring.events.LINE)


def _note_error(*_: object) -> None:
    if (error := sys.exc_info()[1]) is not None:
        _caught[:] = [error]


def final_error() -> BaseException | None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    error = sys.exc_info()[1] or next(iter(_caught), uncaught)
    if isinstance(error, SystemExit):  # as a child of torch.multiprocessing.spawn ends after an error
        return error.__context__ if error.code else None
    return error
