"""Whatever does an iterator's jobs, a pool of workers or the trainer's own process, and choosing between them."""

from __future__ import annotations

import functools
import logging
import multiprocessing
from typing import Any, Callable, Protocol, Sequence

from .._fetch.source import Source
from .._fetch.tasks import SavedWorker, Task
from .._observe.loader_state import LoaderState
from .._observe.reporter import Reporter
from .._platform.generator_states import RngState
from .._platform.system import is_linux
from .._processes.unsupervised import UnsupervisedWorkers, encode
from .._processes.workers import Workers
from .._tuning.scheduler import Scheduler, TunedScheduler
from .inline import InlineRunner
from .pinning import Pinner
from .pool import Platform, Pool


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


def make_runner(
    loader: Any,
    source: Source,
    loader_state: LoaderState,
    reporter: Reporter,
    pinner: Pinner | None,
    looks_ahead: bool,
) -> Runner:
    spec = source.spec
    if spec.workers == 0:
        return InlineRunner(source, loader_state, reporter)
    depth = spec.depth
    if depth <= 0:
        raise ValueError(f"prefetch_factor must be 1 or more, not {depth}")
    platform = _platform_for(
        loader.multiprocessing_context or multiprocessing.get_context(), source, loader_state, reporter
    )
    in_order = getattr(loader, "in_order", True)
    pool = Pool(source, platform, loader_state, reporter, pinner, depth * spec.first_workers, in_order)
    if pinner is not None:
        try:
            pinner.start(pool.read_ahead)
        except BaseException:
            pool.close()
            raise
    if spec.tuned_from is not None and platform.keeps_positions:
        memory, report = loader_state.processes.memory_for_a_worker, functools.partial(_report_tuning, reporter)
        pool.window, pool.scheduler = (
            1,
            TunedScheduler(
                pool.slots, spec.first_workers, depth, loader_state.timings, spec.options.budget_bytes, memory, report
            ),
        )
    elif looks_ahead and platform.keeps_positions:
        pool.scheduler = Scheduler(pool.slots, spec.workers, depth)
    return pool


def _report_tuning(reporter: Reporter, text: str, workers: int, is_failed_start: bool) -> None:
    level = logging.WARNING if is_failed_start and reporter.is_first("failed start") else logging.INFO
    reporter.report("autotune", text, level=level, workers=workers)


def _platform_for(context: Any, source: Source, loader_state: LoaderState, reporter: Reporter) -> Platform:
    if _makes_ordinary_processes(context):
        # Imported here, since only a loader with workers needs them, and one of them needs Linux.
        from .._transport import encoding

        method = context.get_start_method()
        launch: Callable[[int], Workers]
        if is_linux():
            from .._processes.linux.workers import SupervisedWorkers

            launch = functools.partial(SupervisedWorkers, source, method, loader_state.processes)
        else:
            from .._processes.portable.workers import PortableWorkers

            launch = functools.partial(PortableWorkers, source, method, loader_state.processes)
        return Platform(launch, encoding.encode, forks=method == "fork", keeps_positions=True)
    if reporter.is_first("unsupervised"):
        reporter.report(
            "notice",
            "this multiprocessing_context doesn't make ordinary processes, so workers are not supervised. Bad samples "
            "are handled, but a dead worker is not replaced, hangs and memory are not watched, nothing is tuned, and "
            "batches travel at torch's speed.",
        )
    return Platform(
        functools.partial(UnsupervisedWorkers, source.spec, context), encode, forks=False, keeps_positions=False
    )


def _makes_ordinary_processes(context: Any) -> bool:
    is_process = isinstance(context.Process, type) and issubclass(context.Process, multiprocessing.process.BaseProcess)
    return is_process and context.get_start_method() in ("fork", "spawn", "forkserver")
