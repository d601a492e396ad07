"""What the iterator needs of whatever does its jobs: a pool of workers, or the trainer's own process."""

from __future__ import annotations

from typing import Callable, Protocol, Sequence

from .._core.rng_state import RngState
from .._core.saved_worker import SavedWorker
from .._core.tasks import Task
from .scheduler import Scheduler


class Runner(Protocol):
    window: int  # how many tasks to keep under way
    scheduler: Scheduler | None  # it may want more
    keeps_positions: bool  # it can `resume`

    def begin_epoch(self, epoch: int) -> None:
        """`epoch` is the number that its jobs will have."""

    def submit(self, task: Task) -> bool:
        """Accept the task, without I/O. False if every stream has ended."""

    def dispatch(self) -> None:
        """Send the submitted tasks to their workers."""

    def await_workers(self, seconds: float) -> None:
        """Wait until the workers have started, so that loading begins at `iter()`. Errors are left for `next()`."""

    def wait(self, tasks: Sequence[Task], seconds: float) -> Task | None:
        """Return one of these tasks that has its answer, or None. May return None before the time is up."""

    def end_epoch(self) -> None: ...

    def settled_workers(self, check_time: Callable[[], None]) -> list[SavedWorker]:
        """Where each worker is once the last epoch's tasks are done. Empty if that isn't known."""

    def resume(self, workers: list[SavedWorker], next_worker: int) -> None:
        """Before any task: go on from a saved state."""

    def follow_trainers_draws(self, states: dict[int, RngState]) -> None:
        """See `Fetcher.follow_trainers_draws`."""

    def let_workers_go(self) -> None:
        """After Ctrl-C. If there is another `wait`, new ones take over."""

    def close(self, seconds: float) -> None:
        """Workers get so long to finish."""
