"""Changing how far the loader looks ahead, and how many workers it has. The rules are beside this."""

from __future__ import annotations

import math
import time
from typing import Callable, Protocol, Sequence, Sized

from .._text import count
from . import cpus
from .autotune import Autotuner, Period
from .look_ahead import LookAhead
from .timings import Cost, Timings

_SHORTEST_PERIOD = 0.1
_SHARE_STARTED = 0.75  # of the workers, before a change is judged
_SECONDS_AFTER_A_FAILED_START = 60.0
_MEMORY_MARGIN = 1.15
_SHARE_OF_FREE_MEMORY = 0.5


class WorkerSlot(Protocol):
    worker: int

    @property
    def pending(self) -> Sized: ...
    @property
    def is_ready(self) -> bool: ...


class Scheduler:
    """For a fixed number of workers, which take their jobs in turn."""

    def __init__(self, slots: Sequence[WorkerSlot], workers: int, depth: int) -> None:
        self._slots = slots
        self.workers = workers  # those with higher ids are retired
        self._look_ahead = LookAhead(depth)

    def begin_epoch(self) -> None:
        pass

    def choose_worker(self) -> int | None:
        """None leaves it to the rotation."""
        return None

    def note_cost(self, cost: Cost) -> None:
        self._look_ahead.note_cost(cost)

    def note_wait(self, seconds: float) -> None:
        pass

    def give_up_on(self, worker: int, why: str, for_good: bool) -> bool:
        """This worker can't start. Returns whether the loader will do without it, and those with higher ids."""
        return False

    def after_delivery(self, under_way: int) -> int:
        """How many tasks should be under way now."""
        self._look_ahead.note_delivery(self.workers)
        return self._look_ahead.wanted(self.workers, under_way)

    def while_waiting(self, under_way: int, waited: float) -> int:
        """The same, when the trainer has waited so long for its batch."""
        # A worker that is starting is late only once.
        if self._look_ahead.is_straggling(waited) and all(slot.is_ready for slot in self._slots if slot.pending):
            self._look_ahead.widen(under_way - sum(len(slot.pending) for slot in self._slots))
        return self._look_ahead.wanted(self.workers, under_way)


class TunedScheduler(Scheduler):
    """For `autotune=True`. A job goes to the worker with the fewest, and only when one has room for it."""

    def __init__(
        self,
        slots: Sequence[WorkerSlot],
        workers: int,
        depth: int,
        timings: Timings,
        budget: int | None,
        memory: Callable[[], tuple[int, int | None]],
        report: Callable[[str, int, bool], None],
    ) -> None:
        """`memory` gives what a worker takes, and the room that is left.

        `report` takes a message, the new number of workers, and whether the change is for a failed start.
        """
        super().__init__(slots, workers, depth)
        cores = cpus.cores()
        self._tuner = Autotuner(self.workers, len(slots), cores.share)
        self._most, self._cap_ends_at = len(slots), math.inf
        self._ranks = cores.ranks
        self._timings, self._budget, self._memory, self._report = timings, budget, memory, report
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._period, self._began = Period(), time.monotonic()

    def _available(self) -> Sequence[WorkerSlot]:
        """A new worker may take seconds to set itself up, and gets no job until then."""
        wanted = self._slots[: self.workers]
        return [slot for slot in wanted if slot.is_ready] or wanted

    def choose_worker(self) -> int:
        return min(self._available(), key=lambda slot: len(slot.pending)).worker

    def note_cost(self, cost: Cost) -> None:
        super().note_cost(cost)
        self._period.add(cost)

    def note_wait(self, seconds: float) -> None:
        self._period.waited += seconds

    def give_up_on(self, worker: int, why: str, for_good: bool) -> bool:
        if worker < max(1, self._timings.tuned_from):  # the user asked for those
            return False
        self._most = min(self._most, worker) if for_good else self._most
        self._tuner.most = min(self._tuner.most, worker)
        self._cap_ends_at = time.monotonic() + _SECONDS_AFTER_A_FAILED_START
        if worker < self.workers:
            self._tuner.workers = worker
            self._change_to(worker, f"worker {worker} could not start: {why.rstrip('.')}", is_failed_start=True)
        return True

    def after_delivery(self, under_way: int) -> int:
        self._period.delivered += 1
        self._tune()
        return self._within_room(under_way, super().after_delivery(under_way))

    def while_waiting(self, under_way: int, waited: float) -> int:
        self._tune()
        return self._within_room(under_way, super().while_waiting(under_way, waited))

    def _within_room(self, under_way: int, window: int) -> int:
        if window <= under_way:
            return under_way
        depth = self._look_ahead.depth
        return min(window, under_way + sum(max(0, depth - len(slot.pending)) for slot in self._available()))

    def _tune(self) -> None:
        period, now = self._period, time.monotonic()
        if now - self._began < _SHORTEST_PERIOD or not period.is_enough(self.workers):
            return
        if (fitting := self._fitting_in_memory()) is None:
            return
        period.seconds = now - self._began
        if now > self._cap_ends_at:
            self._tuner.most, self._cap_ends_at = self._most, math.inf
        is_settled = sum(slot.is_ready for slot in self._slots[: self.workers]) >= _SHARE_STARTED * self.workers
        if is_settled and (change := self._tuner.decide(period, fitting)) is not None:
            self._change_to(*change)
        self._period, self._began = Period(), now

    def _fitting_in_memory(self) -> int | None:
        """How many workers there is memory for. None until one has been measured after a batch."""
        each, room = self._memory()
        if not each:
            return None
        each = math.ceil(_MEMORY_MARGIN * each)
        by_room = self._tuner.most if room is None else self.workers + _SHARE_OF_FREE_MEMORY * room / self._ranks / each
        return int(by_room if self._budget is None else min(by_room, self._budget / each))

    def _change_to(self, workers: int, why: str, is_failed_start: bool = False) -> None:
        text = f"autotune: going from {self.workers} to {count(workers, 'worker')}, since {why}."
        self.workers = self._timings.tuned_workers = self._timings.workers = workers
        self._report(text, workers, is_failed_start)
