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
from report import Options, Report

ENV, SPEED_TARGET = "MineRLNavigateDense-v0", 1.5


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


def measure(options: Options) -> Report:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from minerl_dataset import make_dataset

    report, trajectories = Report(), max(4, round(24 * options.scale))
    table = report.table(
        f"MineRL: 2 epochs of {trajectories} trajectories of 600 to 1,000 steps, in batches of 4 x 32",
        ["Measure", "minerl", "robustloader", "Ratio", "Target"],
    )
    with tempfile.TemporaryDirectory() as root:
        make_dataset(root, ENV, n=trajectories, steps=(600, 1000))
        for name, for_memory in (("Steps a second", False), ("Peak memory above the start, MiB", True)):
            rounds = 1 if for_memory else options.rounds
            pairs = [[run(kind, root, for_memory) for kind in ("minerl", "robustloader")] for _ in range(rounds)]
            theirs, ours = (statistics.median(side) for side in zip(*pairs))
            ratio = statistics.median(ours / theirs for theirs, ours in pairs)
            report.data[name] = {"minerl": theirs, "robustloader": ours}
            target = report.at_most(name, ratio, 1) if for_memory else report.at_least(name, ratio, SPEED_TARGET)
            table.append([name, theirs, ours, ratio, target])
    return report


if __name__ == "__main__":
    epochs(*sys.argv[1:])
