"""The limit: the same work in the same number of processes, with nothing delivered.

Nothing may slow it that a loader could avoid. So it keeps its pages, shares none, and collates by the cheapest calls.
"""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
from typing import Any, Iterable

import numpy as np
import torch
from workloads import Workload, indexed

from .common import fetch, key_batches

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def collate(samples: list) -> Any:
    first = samples[0]
    if isinstance(first, dict):
        return {name: collate([sample[name] for sample in samples]) for name in first}
    if isinstance(first, tuple):
        return [collate(column) for column in zip(*samples)]
    if not isinstance(first, torch.Tensor):
        return np.array(samples)
    # torch's aligned allocations fragment the heap, so that large ones keep landing on new pages.
    return np.array([sample.numpy() for sample in samples]) if first.nbytes > 1 << 16 else torch.stack(samples)


def work(dataset: Workload, share: list[range]) -> None:
    gc.freeze()
    torch.set_num_threads(1)
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
    np.empty(1 << 28, np.uint8)  # numpy asks for huge pages here, and the heap keeps that for what comes after
    for keys in share:
        fetch(dataset, keys, collate)


def batches(dataset: Workload, timeout: float | None = None) -> Iterable:
    """One empty batch for each that was made."""
    dataset = indexed(dataset)
    keys, count = key_batches(dataset), dataset.workers
    if not count:
        work(dataset, keys)
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=work, args=(dataset, keys[first::count])) for first in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return [] if any(worker.exitcode for worker in workers) else [()] * len(keys)
