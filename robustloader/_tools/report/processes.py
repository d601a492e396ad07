"""How each process of a log ended, and which processes ran together."""

from __future__ import annotations

import contextlib
import socket
from dataclasses import dataclass

import psutil

from ..._observe.event_file import Entry, number_in

_MOST_PROCESSES = 4096  # the latest are kept
_SAME_JOB_WITHIN = 60.0


@dataclass
class Process:
    name: str
    rank: int
    first: float
    last: float
    went_on_at: float = 0.0  # loading is known to have continued after this time
    edge: Entry | None = None  # The latest entry of each kind. `edge` is an epoch's "begin" or "end".
    failure: Entry | None = None
    uncaught: Entry | None = None
    exit: Entry | None = None
    vitals: Entry | None = None
    stall: Entry | None = None

    @property
    def fatal(self) -> Entry | None:
        return self._unless_survived(self.failure)

    @property
    def was_interrupted(self) -> bool:
        return self.uncaught is not None and self.uncaught.details.get("type") == "KeyboardInterrupt"

    @property
    def last_stall(self) -> Entry | None:
        return self._unless_survived(self.stall)

    def _unless_survived(self, entry: Entry | None) -> Entry | None:
        return entry if entry is not None and entry.time >= self.went_on_at else None

    @property
    def is_in_mid_epoch(self) -> bool:
        return self.edge is not None and (self.edge.kind == "begin" or bool(number_in(self.edge.details, "still_open")))

    @property
    def left_its_last_epoch(self) -> bool:
        return self.edge is not None and self.edge.details.get("how") not in ("finished", "stopped")

    @property
    def stopped_an_endless_epoch(self) -> bool:
        return self.edge is not None and self.edge.details.get("how") == "stopped"

    @property
    def is_local(self) -> bool:
        return self.name.startswith(f"{socket.gethostname()}:")

    @property
    def is_running_here(self) -> bool:
        with contextlib.suppress(ValueError, OverflowError, psutil.Error):
            if self.is_local:
                process = psutil.Process(int(self.name.split(":")[1]))
                return process.create_time() < self.first + 2 and process.status() != psutil.STATUS_ZOMBIE
        return False


_FIELDS = {"begin": "edge", "end": "edge", "raised": "failure", "outage": "stall"}
_FIELDS.update((name, name) for name in ("failure", "uncaught", "exit", "vitals", "stall"))


class Processes:
    def __init__(self) -> None:
        self._all: dict[tuple[str, int], Process] = {}

    def add(self, entry: Entry) -> None:
        name = (entry.process[:300], entry.rank)
        process = self._all.get(name)
        if process is None:
            if len(self._all) >= _MOST_PROCESSES:
                latest = sorted(self._all.items(), key=lambda item: item[1].last)[_MOST_PROCESSES // 4 :]
                self._all = dict(latest)
            process = self._all[name] = Process(*name, entry.time, entry.time)
        process.first, process.last = min(process.first, entry.time), max(process.last, entry.time)
        if (field := _FIELDS.get(entry.kind)) is not None:
            held = getattr(process, field)
            if held is None or held.time <= entry.time:
                setattr(process, field, entry)
        if entry.kind in ("begin", "resumed", "recovered") or (
            entry.kind == "end" and entry.details.get("how") == "finished"
        ):
            process.went_on_at = max(process.went_on_at, entry.time)
        elif entry.kind == "vitals" and number_in(entry.details, "batches"):
            process.went_on_at = max(process.went_on_at, entry.time - (number_in(entry.details, "seconds") or 0) - 0.01)

    def runs(self) -> list[list[Process]]:
        """The processes grouped into runs, oldest first. A rank that starts again after ending begins a new run."""
        runs: list[list[Process]] = []
        ended_at: dict[int, float] = {}
        last = 0.0
        for process in sorted(self._all.values(), key=lambda process: process.first):
            is_again = process.first > ended_at.get(process.rank, process.first)
            if not runs or is_again or process.first > last + _SAME_JOB_WITHIN:
                runs.append([])
                ended_at = {}
            runs[-1].append(process)
            ended_at[process.rank] = max(process.last, ended_at.get(process.rank, 0))
            last = max(last, process.last)
        return runs
