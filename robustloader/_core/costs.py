"""What it took to make batches. Quick ones are reported several at a time."""

from __future__ import annotations

from typing import NamedTuple


class Placement(NamedTuple):
    """How a worker uses the cores."""

    cores: tuple[int, ...]  # that it may run on; empty if that isn't known
    busy_threads: int


class Cost(NamedTuple):
    """The times are in seconds, and are sums over the batches."""

    batches: int
    seconds: float
    cpu: float  # of all the process's threads, and of children that have ended
    queued: float  # ready to run, with no core free
    collating: float
    packing: float  # pickling, and copying into shared memory
    largest_bytes: int  # of one batch, as it left the process
    latest: float  # the last batch alone
    slowest_sample: tuple[int, float] | None  # its position and time, if the last batch was slow
    is_first: bool = False  # of its process
    placement: tuple[tuple[int, ...], int] | None = None  # a `Placement`, now and then

    @property
    def computing(self) -> float:
        """Collating and packing count in full: what they wait for is memory, which more workers would make scarcer."""
        return max(self.cpu, self.collating + self.packing - self.queued)
