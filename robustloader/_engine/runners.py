"""Choosing how an iterator's batches are made."""

from __future__ import annotations

import multiprocessing
import sys
from typing import Any

from .._core.jobs import LoaderSpec
from .._core.tasks import Runner
from .._observe.loader_state import LoaderState
from .._observe.reporter import Reporter
from .inline import InlineRunner
from .pinning import Pinner


def make_runner(
    loader: Any, spec: LoaderSpec, loader_state: LoaderState, reporter: Reporter, pinner: Pinner | None
) -> Runner:
    if spec.workers == 0:
        return InlineRunner(spec, loader_state, reporter)
    if loader.prefetch_factor <= 0:
        raise ValueError(f"prefetch_factor must be 1 or more, not {loader.prefetch_factor}")
    window = loader.prefetch_factor * spec.workers
    context = loader.multiprocessing_context or multiprocessing.get_context()
    obstacle = _obstacle_to_supervision(context)
    if obstacle is None:
        from .pool import Pool  # imports what only Linux has

        in_order = getattr(loader, "in_order", True)
        return Pool(spec, loader_state, reporter, context.get_start_method(), window, in_order, pinner)
    from .unsupervised import PortableRunner

    if reporter.is_first("unsupervised"):
        reporter.report(
            "notice",
            f"{obstacle}, so workers are not supervised. Bad samples are handled, but a dead worker is not "
            "replaced, hangs and memory are not watched, and batches travel at torch's speed.",
        )
    return PortableRunner(spec, loader_state, reporter, context, window, pinner)


def _obstacle_to_supervision(context: Any) -> str | None:
    if not sys.platform.startswith("linux"):
        return "this system is not Linux"
    is_process = isinstance(context.Process, type) and issubclass(context.Process, multiprocessing.process.BaseProcess)
    if not is_process or context.get_start_method() not in ("fork", "spawn", "forkserver"):
        return "this multiprocessing_context doesn't make ordinary processes"
    return None
