"""Times what `lockstep` adds to a step, beside one bare all-reduce of one number, on 2 ranks over loopback."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from typing import Iterable

import torch
import torch.distributed as dist

import robustloader

STEPS, ROUNDS = 2000, 5


def microseconds_a_step(steps: Iterable[object]) -> float:
    dist.barrier()
    began = time.perf_counter()
    for _ in steps:
        pass
    return (time.perf_counter() - began) / STEPS * 1e6


def measure(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    number = torch.zeros(1)
    added, bare = [], []
    for _ in range(ROUNDS):
        apart, in_step = (robustloader.DataLoader(range(STEPS), lockstep=each) for each in (False, True))
        added.append(microseconds_a_step(in_step) - microseconds_a_step(apart))
        bare.append(microseconds_a_step(dist.all_reduce(number) for _ in range(STEPS)))
    if rank == 0:
        ours, theirs = statistics.median(added), statistics.median(bare)
        print(f"lockstep adds {ours:.0f} us a step; a bare all-reduce takes {theirs:.0f} us; ratio {ours / theirs:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(measure, (scratch,), 2)
