"""The one place that chooses how an iterator's jobs are run: inline, or by supervised or unsupervised workers."""

from __future__ import annotations

import functools
import multiprocessing
from typing import Any, Callable

from .._observe.loader_state import LoaderState
from .._observe.reporter import Reporter
from .._platform.system import is_linux
from .._sources.interface import Source
from .inline import InlineRunner
from .pinning import Pinner
from .pool import Platform, Pool
from .runner import Runner
from .scheduler import Scheduler, TunedScheduler
from .workers.interface import Workers
from .workers.unsupervised import UnsupervisedWorkers, encode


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
        pool.window, pool.scheduler = 1, TunedScheduler(pool.slots, spec, depth, loader_state, reporter)
    elif looks_ahead and platform.keeps_positions:
        pool.scheduler = Scheduler(pool.slots, spec.workers, depth)
    return pool


def _platform_for(context: Any, source: Source, loader_state: LoaderState, reporter: Reporter) -> Platform:
    if _makes_ordinary_processes(context):
        # Imported here, since only a loader with workers needs them, and one of them needs Linux.
        from .._transport import encoding

        method = context.get_start_method()
        launch: Callable[[int], Workers]
        if is_linux():
            from .workers.supervised import SupervisedWorkers

            launch = functools.partial(SupervisedWorkers, source, method, loader_state.processes)
        else:
            from .workers.portable import PortableWorkers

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
