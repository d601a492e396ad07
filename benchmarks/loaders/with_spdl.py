"""The three models that spdl's "Execution Models: MT, MTP, and MP" says to try.

A task is a whole batch, so that the event loop is paid once for it. Batches come in order of completion and a failed
task is skipped, which are its defaults. Its docs give `use_thread_output_queue` as the faster hand-over.
"""

from __future__ import annotations

import functools
from typing import Iterable

from spdl.pipeline import PipelineBuilder, SharedMemorySegmentPool, run_pipeline_in_subprocess
from spdl.pipeline.defs import MAIN_PROCESS, ProcessPoolExecutorConfig
from workloads import Workload, indexed

from .common import fetch, key_batches, one_thread

LARGEST_BATCH = 48 << 20


def stages(dataset: Workload, in_processes: bool = False) -> PipelineBuilder:
    one_thread()
    dataset = indexed(dataset)
    builder, task = PipelineBuilder().add_source(key_batches(dataset)), functools.partial(fetch, dataset)
    if in_processes:
        builder.to(ProcessPoolExecutorConfig(max_workers=dataset.workers)).pipe(task).to(MAIN_PROCESS)
    else:
        builder.pipe(task, concurrency=dataset.workers)
    return builder.add_sink(2 * dataset.workers)


def threads(dataset: Workload, timeout: float | None = None, in_processes: bool = False) -> Iterable:
    pipeline = stages(dataset, in_processes).build(num_threads=dataset.workers, use_thread_output_queue=True)
    return pipeline.get_iterator(timeout=timeout)


processes = functools.partial(threads, in_processes=True)


def subprocess(dataset: Workload, timeout: float | None = None) -> Iterable:
    """With the arena that it advises for large batches, sized for its buffer of 3 and what the consumer holds."""
    return run_pipeline_in_subprocess(
        stages(dataset).get_config(),
        num_threads=dataset.workers,
        use_thread_output_queue=True,
        timeout=timeout,
        initializer=one_thread,  # or its threads race to rebuild torch's thread pool after the fork
        arena=SharedMemorySegmentPool(LARGEST_BATCH, count=5),
    )
