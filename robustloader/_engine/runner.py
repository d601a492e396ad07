"""What the iterator needs of whatever does its jobs: a pool of workers, or the trainer's own process."""

from __future__ import annotations

from typing import Any, Protocol, Sequence

from .._core.rng_state import RngState
from .._core.stream_history import StreamHistory
from .._core.tasks import Task


class Runner(Protocol):
    window: int  # how many tasks to keep under way

    def begin_epoch(self) -> None: ...

    def submit(self, task: Task) -> bool:
        """Take the task on, with no I/O. False if every stream has ended."""

    def dispatch(self) -> None:
        """Send the submitted tasks to their workers."""

    def await_workers(self, seconds: float) -> None:
        """Until they have started, so that loading begins at `iter()`. Errors are left for `next()` to raise."""

    def wait(self, tasks: Sequence[Task], seconds: float) -> Task | None:
        """One of these tasks that has its answer. It may return None before the time is up."""

    def end_epoch(self) -> None: ...

    def settled_states(self) -> list[tuple[RngState | None, Any]]:
        """Each worker's generators and its dataset's counts of epochs, once the last epoch's tasks are done."""

    def resume(self, rngs: list[RngState | None], histories: list[StreamHistory], next_worker: int) -> None:
        """Before any task: go on from a saved state."""

    def follow_trainers_draws(self, states: dict[int, RngState]) -> None:
        """See `Fetcher`."""

    def close(self) -> None: ...
