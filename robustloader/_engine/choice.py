"""The one place that chooses how an iterator's jobs are run: inline, or by supervised or unsupervised workers."""

from __future__ import annotations

import functools
import multiprocessing
import sys
from typing import Any

from .._observe.loader_state import LoaderState
from .._observe.reporter import Reporter
from .._sources.interface import Source
from .inline import InlineRunner
from .pinning import Pinner
from .pool import Platform, Pool
from .runner import Runner
from .workers.unsupervised import UnsupervisedWorkers, encode


def make_runner(
    loader: Any, source: Source, loader_state: LoaderState, reporter: Reporter, pinner: Pinner | None
) -> Runner:
    if source.spec.workers == 0:
        return InlineRunner(source, loader_state, reporter)
    if loader.prefetch_factor <= 0:
        raise ValueError(f"prefetch_factor must be 1 or more, not {loader.prefetch_factor}")
    platform = _platform_for(
        loader.multiprocessing_context or multiprocessing.get_context(), source, loader_state, reporter
    )
    window, in_order = loader.prefetch_factor * source.spec.workers, getattr(loader, "in_order", True)
    return Pool(source, platform, loader_state, reporter, pinner, window, in_order)


def _platform_for(context: Any, source: Source, loader_state: LoaderState, reporter: Reporter) -> Platform:
    obstacle = _obstacle_to_supervision(context)
    if obstacle is None:
        # Imported here because they need Linux.
        from .._transport import encoding
        from .workers.supervised import SupervisedWorkers

        method = context.get_start_method()
        launch = functools.partial(SupervisedWorkers, source, method, loader_state.processes)
        return Platform(launch, encoding.encode, forks=method == "fork", keeps_positions=True)
    if reporter.is_first("unsupervised"):
        reporter.report(
            "notice",
            f"{obstacle}, so workers are not supervised. Bad samples are handled, but a dead worker is not "
            "replaced, hangs and memory are not watched, and batches travel at torch's speed.",
        )
    return Platform(
        functools.partial(UnsupervisedWorkers, source.spec, context), encode, forks=False, keeps_positions=False
    )


def _obstacle_to_supervision(context: Any) -> str | None:
    if not sys.platform.startswith("linux"):
        return "this system is not Linux"
    is_process = isinstance(context.Process, type) and issubclass(context.Process, multiprocessing.process.BaseProcess)
    if not is_process or context.get_start_method() not in ("fork", "spawn", "forkserver"):
        return "this multiprocessing_context doesn't make ordinary processes"
    return None
