"""torchdata's drop-in loader, and its nodes as "Migrating to torchdata.nodes from torch.utils.data" builds them.

That guide maps and collates a batch of keys in one step, in threads or processes, with a prefetcher of 2 a worker.
Nodes have no timeout.
"""

from __future__ import annotations

import functools
from typing import Iterable

from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from workloads import Workload, indexed

from .common import arguments, fetch, key_batches


def stateful(dataset: Workload, timeout: float | None = None) -> Iterable:
    return StatefulDataLoader(**arguments(dataset), timeout=timeout or 0)


def graph(method: str, dataset: Workload, timeout: float | None = None) -> Iterable:
    dataset = indexed(dataset)
    keys = nodes.IterableWrapper(key_batches(dataset))
    mapper = nodes.ParallelMapper(keys, functools.partial(fetch, dataset), dataset.workers, method=method)
    return nodes.Loader(nodes.Prefetcher(mapper, prefetch_factor=2 * dataset.workers))


threads, processes = functools.partial(graph, "thread"), functools.partial(graph, "process")
