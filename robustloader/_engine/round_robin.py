"""Which worker gets the next job."""

from __future__ import annotations

from typing import Sequence


class RoundRobin:
    """Strict rotation, as in torch, since a batch depends on its worker's random generators."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._next = 0
        self.ended: set[int] = set()  # workers whose streams have no more in this epoch
        self.skipped: set[int] = set()  # workers that can't produce yet, and get a job only if no other can

    def begin_epoch(self, first: int = 0) -> None:
        self._next, self.ended = first, set()

    def others_deliver(self, worker: int) -> bool:
        return len(self.ended | self.skipped | {worker}) < self._workers

    def take_turn(self, loads: Sequence[int] | None = None) -> int | None:
        """The next worker, or None if every stream has ended. With `loads` (unordered loading), the least loaded."""
        worker = self._next
        if self.ended or loads or self.skipped:
            turns = [(worker + step) % self._workers for step in range(self._workers)]
            turns = [worker for worker in turns if worker not in self.ended]
            turns = [worker for worker in turns if worker not in self.skipped] or turns
            if not turns:
                return None
            worker = min(turns, key=loads.__getitem__) if loads else turns[0]
        self._next = (worker + 1) % self._workers
        return worker
