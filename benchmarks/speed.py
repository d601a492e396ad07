"""Times whole epochs, start-up included, beside torch's loader in the same run.

python benchmarks/speed.py [WORKLOAD ...] [--pairs N] [--workers N]
"""

from __future__ import annotations

import argparse
import gc
import statistics
import sys
import time
from typing import Any, Callable

import torch
from workloads import WORKLOADS, touch

import robustloader

TARGETS = {"images": 3.0, "replay": 3.0, "nested": 3.0, "tiny": 3.0, "jpeg": 1.0, "stream": 1.0}


def batches_per_second(kind: Callable[..., Any], dataset: Any, workers: int) -> float:
    gc.collect()
    began = time.perf_counter()
    batches = 0
    for batch in kind(dataset, batch_size=dataset.batch_size, num_workers=workers):
        touch(batch)
        batches += 1
    elapsed = time.perf_counter() - began
    if batches != dataset.batches:
        raise SystemExit(f"{kind.__module__} gave {batches} batches of {dataset.batches}")
    return batches / elapsed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload named {', '.join(sorted(unknown))}")
    missed = False
    print(f"torch {torch.__version__}, {args.workers} workers, median of {args.pairs} alternating pairs")
    print(f"{'workload':10}{'torch/s':>10}{'robust/s':>10}{'ratio':>8}{'range':>16}{'target':>8}")
    for name in args.workloads or WORKLOADS:
        dataset = WORKLOADS[name]()
        kinds = (torch.utils.data.DataLoader, robustloader.DataLoader)
        pairs = [[batches_per_second(kind, dataset, args.workers) for kind in kinds] for _ in range(args.pairs)]
        ratios = [ours / theirs for theirs, ours in pairs]
        theirs, ours = (statistics.median(side) for side in zip(*pairs))
        ratio, spread = statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
        target = TARGETS[name] if args.workers == 2 else 0
        missed |= ratio < target
        verdict = f"{target:8.2f}{'  MISSED' * (ratio < target)}" if target else ""
        print(f"{name:10}{theirs:10.1f}{ours:10.1f}{ratio:8.2f}{spread:>16}{verdict}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
