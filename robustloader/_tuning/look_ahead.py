"""How many batches to keep under way, beyond the least that the workers need.

Batches are delivered in order, so one slow sample leaves the other workers with nothing to do. Letting them go on fills
a buffer that carries the trainer over the next slow sample.
"""

from __future__ import annotations

from collections import deque

from .timings import Cost

TORCHS_DEPTH = 2  # its default `prefetch_factor`
MOST_BYTES = 256 << 20
NO_JOB = -1  # in place of a serial, until the trainer has waited for a job of this process
_MOST_FOR_A_WORKER = 64
_LEAST_WAIT = 0.05  # seconds; a shorter one is the system's own jitter
_TIMES_THE_USUAL = 3
_SECONDS_QUEUED = 0.008  # of work for each worker, so that quick batches don't wait for each other's messages
_MOST_QUEUED, _BYTES_QUEUED = 32, 256 << 10  # larger batches would each need new shared memory
_BATCHES_BEFORE_QUEUEING = 200  # a shorter epoch would gain next to nothing
_CALM_ROUNDS = 16  # times through the whole window, with no straggler, before it shrinks


class Auto(int):
    """`prefetch_factor="auto"` as a number, which torch accepts and frameworks pass on."""

    def __repr__(self) -> str:
        return "'auto'"

    @classmethod
    def in_place_of(cls, prefetch_factor: object) -> object:
        if isinstance(prefetch_factor, str) and prefetch_factor != "auto":
            raise ValueError(f'prefetch_factor must be a number, "auto" or None, not {prefetch_factor!r}')
        return cls(TORCHS_DEPTH) if isinstance(prefetch_factor, str) else prefetch_factor


class Lead:
    """The batches that a worker has made and the trainer hasn't come to. They may grow after their jobs were sent."""

    def __init__(self, least_depth: int) -> None:
        self._least_depth = least_depth
        self._made: deque[tuple[int, int]] = deque(maxlen=4 * _MOST_FOR_A_WORKER)  # serials and bytes
        self._reached = NO_JOB

    def note_batch(self, serial: int, size: int) -> None:
        self._made.append((serial, size))

    def is_too_long(self, awaited: int, workers: int) -> bool:
        """`awaited` is the latest job of this worker's that the trainer has waited for."""
        made = self._made
        if awaited != self._reached and any(serial == awaited for serial, _ in made):
            while self._reached != awaited:
                self._reached = made.popleft()[0]
        if awaited != self._reached or len(made) < self._least_depth:
            return False
        return sum(size for _, size in made) >= MOST_BYTES // max(workers, 1)


class LookAhead:
    def __init__(self, least_depth: int) -> None:
        self._least_depth = least_depth
        self.depth = least_depth  # the jobs to queue at each worker
        self._extra = 0
        self._usual: float | None = None  # seconds for a batch
        self._bytes = 0.0
        self._calm = self._batches = 0

    def note_cost(self, cost: Cost) -> None:
        each, usual = cost.seconds / cost.batches, self._usual
        # Slow batches move it little, and a slow first one is soon forgotten.
        self._usual = usual = each if usual is None else min(1.05 * usual, (usual + each) / 2)
        self._bytes = max(cost.largest_bytes, 0.99 * self._bytes)
        self._batches += cost.batches
        if self._batches < _BATCHES_BEFORE_QUEUEING:
            return
        depth = min(_SECONDS_QUEUED / usual, _BYTES_QUEUED / max(self._bytes, 1), _MOST_QUEUED)
        self.depth = max(self._least_depth, int(depth))

    def window(self, workers: int) -> int:
        fitting = int(MOST_BYTES / max(self._bytes, 1))
        wanted = min(workers * self.depth + self._extra, workers * _MOST_FOR_A_WORKER, fitting)
        return max(workers * self._least_depth, wanted)

    def wanted(self, workers: int, under_way: int) -> int:
        """Quick jobs are sent several at a time, since each round of sending has a cost of its own."""
        window = self.window(workers)
        is_worth_it = window - under_way >= min(workers * (self.depth - self._least_depth) // 2, window // 2)
        return window if is_worth_it else under_way

    def is_straggling(self, waited: float) -> bool:
        """Whether the batch that the trainer has waited so long for is unlike the rest."""
        return self._usual is not None and waited > max(_LEAST_WAIT, _TIMES_THE_USUAL * self._usual)

    def widen(self, finished: int) -> None:
        """So many batches are waiting behind a straggler. Twice as many will cover two in a row."""
        self._calm, self._extra = 0, max(self._extra, 2 * finished)

    def note_delivery(self, workers: int) -> None:
        if self._extra:
            self._calm += 1
            if self._calm > _CALM_ROUNDS * self.window(workers):
                self._calm, self._extra = 0, self._extra * 3 // 4
