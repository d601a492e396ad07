"""Times what `lockstep` adds to a step, beside one bare all-reduce of one number, on 2 ranks over loopback."""

from __future__ import annotations

import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Iterable

import torch
import torch.distributed as dist
from report import Options, Report

import robustloader

STEPS = 2000


def microseconds_a_step(steps: Iterable[object]) -> float:
    dist.barrier()
    began = time.perf_counter()
    for _ in steps:
        pass
    return (time.perf_counter() - began) / STEPS * 1e6


def run_rank(rank: int, folder: str, rounds: int) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    number = torch.zeros(1)
    added, bare = [], []
    for _ in range(rounds):
        apart, in_step = (robustloader.DataLoader(range(STEPS), lockstep=each) for each in (False, True))
        added.append(microseconds_a_step(in_step) - microseconds_a_step(apart))
        bare.append(microseconds_a_step(dist.all_reduce(number) for _ in range(STEPS)))
    if rank == 0:
        Path(folder, "result").write_text(json.dumps([statistics.median(added), statistics.median(bare)]))
    dist.destroy_process_group()


def measure(options: Options) -> Report:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder, options.rounds), 2)
        added, bare = json.loads(Path(folder, "result").read_text())
    report = Report({"added_microseconds": added, "all_reduce_microseconds": bare})
    table = report.table("Lockstep on 2 ranks", ["Added to a step, µs", "A bare all-reduce, µs", "Ratio"])
    table.append([added, bare, added / bare])
    return report
