"""grain's Dataset API with its own numpy batching, as the docs of `ReadOptions` and `MultiprocessingOptions` advise.

It has no timeout, and no way to skip a sample that raises.
"""

from __future__ import annotations

import functools
from typing import Any, Iterable

import grain
from workloads import Workload, indexed

from .common import one_thread


def collate_to_numpy(dataset: Workload, samples: list) -> list:
    """grain moves only numpy arrays through shared memory."""
    return [tensor.numpy() for tensor in dataset.collate_fn(samples)]


def batched(samples: Any, dataset: Workload) -> Any:
    if dataset.batch_size is None:
        return samples
    batch_fn = dataset.collate_fn and functools.partial(collate_to_numpy, dataset)
    return samples.batch(dataset.batch_size, batch_fn=batch_fn)


def threads(dataset: Workload, timeout: float | None = None) -> Iterable:
    """Batching comes first, so that the threads do that too. The default buffer, 500, is meant for 10 KiB elements."""
    one_thread()
    options = grain.ReadOptions(num_threads=dataset.workers, prefetch_buffer_size=2 * dataset.workers)
    return batched(grain.MapDataset.source(indexed(dataset)), dataset).to_iter_dataset(options)


def processes(dataset: Workload, timeout: float | None = None) -> Iterable:
    """No reading threads, since the data is in memory. Batching comes last, so that it writes into shared memory."""
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    samples = grain.MapDataset.source(indexed(dataset)).to_iter_dataset(options)
    # Its docs warn that shared memory costs small arrays more than a copy does.
    samples = grain.experimental.WithOptionsIterDataset(
        samples, grain.experimental.DatasetOptions(min_shm_size=1 << 16)
    )
    workers = grain.MultiprocessingOptions(num_workers=dataset.workers, per_worker_buffer_size=2)
    return batched(samples, dataset).mp_prefetch(workers, worker_init_fn=one_thread)
