"""Which worker gets the next task."""

from __future__ import annotations

from typing import Collection, Sequence


class RoundRobin:
    """In strict turns, as in torch, since a batch depends on its worker's generators."""

    def __init__(self, workers: int, first: int = 0) -> None:
        self._workers = workers
        self._next = first
        self.ended: set[int] = set()

    def take_turn(self, loads: Sequence[int] | None = None, last_resort: Collection[int] = ()) -> int | None:
        """With `loads`, for unordered loading, the turn goes to the least loaded."""
        worker = self._next
        if self.ended or loads or last_resort:
            turns = [(worker + step) % self._workers for step in range(self._workers)]
            turns = [worker for worker in turns if worker not in self.ended]
            turns = [worker for worker in turns if worker not in last_resort] or turns
            if not turns:
                return None
            worker = min(turns, key=loads.__getitem__) if loads else turns[0]
        self._next = (worker + 1) % self._workers
        return worker
