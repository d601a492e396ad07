"""Steps a second and peak memory of `robustloader.minerl.batch_iter` beside minerl's own, 2 workers each.

Each run is a new process. Memory is the whole process tree's PSS, so shared pages count once, and is
measured in runs of its own because reading it takes time.
"""

from __future__ import annotations

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ENV, PAIRS, SPEED_TARGET = "MineRLNavigateDense-v0", 5, 1.5


def epochs(kind: str, root: str) -> None:
    import minerl

    import robustloader.minerl

    data = minerl.data.make(ENV, data_dir=root, num_workers=2)
    data.processing_pool.terminate()  # minerl starts it and never uses it
    print("ready", flush=True)
    began, steps = time.perf_counter(), 0
    for obs, _, reward, next_obs, _ in (
        data.batch_iter(4, 32, 2) if kind == "minerl" else robustloader.minerl.batch_iter(data, 4, 32, 2, num_workers=2)
    ):
        obs["pov"].ravel()[::4096].sum(), next_obs["pov"].ravel()[::4096].sum()
        steps += reward.size
    print(steps / (time.perf_counter() - began))


def tree_memory(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def run(kind: str, root: str, for_memory: bool) -> float:
    command = [sys.executable, __file__, kind, root]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        process.stdout.readline()
        before = peak = tree_memory(process) if for_memory else 0
        while for_memory and process.poll() is None:
            peak = max(peak, tree_memory(process))
        speed = float(process.stdout.readline())
    return (peak - before) / 2**20 if for_memory else speed


def main() -> int:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from minerl_dataset import make_dataset

    print(f"24 trajectories of 600 to 1,000 steps, 2 epochs, batches of 4 x 32, median of {PAIRS} alternating pairs")
    ratios = []
    with tempfile.TemporaryDirectory() as root:
        make_dataset(root, ENV, n=24, steps=(600, 1000))
        for name, for_memory in (("steps a second", False), ("peak MiB above the start", True)):
            pairs = [[run(kind, root, for_memory) for kind in ("minerl", "robustloader")] for _ in range(PAIRS)]
            theirs, ours = (statistics.median(side) for side in zip(*pairs))
            ratios.append(statistics.median(ours / theirs for theirs, ours in pairs))
            print(f"{name:26} minerl {theirs:8.0f}   robustloader {ours:8.0f}   ratio {ratios[-1]:.2f}", flush=True)
    missed = ratios[0] < SPEED_TARGET or ratios[1] >= 1
    print(f"Targets: at least {SPEED_TARGET}, and under 1.{'  MISSED' * missed}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(epochs(*sys.argv[1:]) if len(sys.argv) > 1 else main())
