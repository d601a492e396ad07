"""The faults that come from outside: SIGKILL for a worker, the supervisor or the trainer."""

from __future__ import annotations

import contextlib
import signal
import time
from typing import Any, Callable

import numpy as np
import psutil

from ..._faults.blame import DEATHS_WITHOUT_PROGRESS
from .faulty import FaultInjector
from .schedule import BATCH_SIZE, Fault, Kind
from .trainers import TIME_TO_LEAVE, is_alive

# A loader should give up at its limit, and one death may come from another fault.
_KILLS_WITHOUT_PROGRESS = DEATHS_WITHOUT_PROGRESS - 2


class Killer:
    """Kills only this process or a living descendant.

    Workers may be many batches ahead of the trainer, so kills that are far apart in the schedule can all land while a
    worker is on one batch. Those that would rightly end the run are left out.
    """

    def __init__(self, injector: FaultInjector, waits_for_the_end: bool, before_suicide: Callable[[], None]) -> None:
        self._injector = injector
        self._waits_for_the_end = waits_for_the_end
        self._before_suicide = before_suicide
        # By worker, or None for the supervisor: the kills since it last made progress, and the loads at the latest.
        self._streaks: dict[int | None, tuple[int, np.ndarray]] = {}

    def strike(self, place: int, fault: Fault, health: Any) -> None:
        """`health` is None for torch's loader."""
        with self._injector.gate(exclusive=True), contextlib.suppress(psutil.NoSuchProcess):
            victim, supervisor = self._victim_of(fault, health), health and health.supervisor_pid
            if victim is None:
                return
            # Record the supervisor's pid, not the parent's: a worker is reparented when its supervisor is killed.
            self._injector.victims[place] = victim.pid, supervisor or 0
            if fault.kind is Kind.TRAINER:
                self._before_suicide()
            doomed = [victim, *victim.children()] if self._waits_for_the_end else []
            victim.send_signal(signal.SIGKILL)
            _wait_while(lambda: any(map(is_alive, doomed)))  # hold the gate until they have died

    def _victim_of(self, fault: Fault, health: Any) -> psutil.Process | None:
        if fault.kind is Kind.TRAINER:
            return psutil.Process()
        family = {each.pid: each for each in psutil.Process().children(recursive=True)}
        is_worker = fault.kind is Kind.KILL
        pids = list(family) if health is None else health.worker_pids if is_worker else [health.supervisor_pid]
        index = int(fault.draw * len(pids))
        victim = family.get(pids[index]) if pids else None
        if victim is None or not is_alive(victim):
            return None
        if health is None:
            return victim
        if not self._is_within_the_limit(index if is_worker else None):
            return None
        return victim if not is_worker or _stop_unless_leaving(victim, health) else None

    def _is_within_the_limit(self, worker: int | None) -> bool:
        """Count a kill. A worker that has loaded more new samples than a batch holds has finished a batch."""
        loads = self._injector.first_loads.copy()
        kills, before = self._streaks.get(worker, (0, loads))
        since = loads - before
        if (since.max() if worker is None else since[worker]) > BATCH_SIZE:
            kills = 0
        if kills < _KILLS_WITHOUT_PROGRESS:
            self._streaks[worker] = kills + 1, loads
        return kills < _KILLS_WITHOUT_PROGRESS


def _stop_unless_leaving(worker: psutil.Process, health: Any) -> bool:
    """Killing a worker that is already on its way out, as in an outage, is no fault. Once stopped, it can't set out."""
    worker.suspend()
    _wait_while(lambda: is_alive(worker) and worker.status() != psutil.STATUS_STOPPED)
    if is_alive(worker) and health._loader_state.processes.is_at_work(worker.pid):
        return True
    worker.resume()
    return False


def _wait_while(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIME_TO_LEAVE
    while condition() and time.monotonic() < deadline:
        time.sleep(0.001)
