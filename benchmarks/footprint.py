"""The peak memory of a trainer's whole process tree through one epoch, with every page counted once.

Reading it takes time, so these runs are not the timed ones. Each is a new interpreter, which shares no heap with this.
"""

from __future__ import annotations

import contextlib
import gc
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil
from epoch import consume
from loaders import FORMS, batches_due, load, rivals
from processes import DEADLINE, contained, running
from report import Options, Report, cell, medians, progress, with_range
from workloads import FOR_MEMORY, make

from robustloader._platform.memory import private_bytes

TARGET = 1.1
PAIR = ("torch", "robustloader")


def mebibytes(path: str, field: str) -> float:
    lines = Path(path).read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def shared_memory() -> float:
    """The whole system's, since a batch on its way is in no process's map. Nothing else may be using it meanwhile."""
    return mebibytes("/proc/meminfo", "Shmem")


def tree_memory() -> float:
    """Zero if a process came or went meanwhile, which changes the others' shares.

    Libraries count as the most that one process has mapped: their PSS would depend on who else has torch loaded.
    """
    with contextlib.suppress(OSError, psutil.Error):
        tree = running()
        anonymous = sum(mebibytes(f"/proc/{process.pid}/smaps_rollup", "Pss_Anon") for process in tree)
        libraries = max((mebibytes(f"/proc/{process.pid}/status", "RssFile") for process in tree), default=0)
        total = anonymous + libraries + shared_memory()
        if set(running()) == set(tree):
            return total
    return 0


def worker_memory(trainer: int) -> float:
    """What the largest process with no children has to itself."""
    with contextlib.suppress(psutil.Error):
        workers = [each for each in psutil.Process(trainer).children(recursive=True) if not each.children()]
        return max((private_bytes(each.pid) for each in workers), default=0) / 2**20
    return 0


def peak_memory(name: str, form: str, scale: float) -> dict[str, float]:
    others, command = shared_memory(), [sys.executable, __file__, name, form, str(scale)]
    with contained() as log, log.open("w") as stderr:
        trainer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr)
        with trainer.stdin, trainer.stdout:
            trainer.stdout.readline()
            start = peak = tree_memory()
        worker, deadline = 0.0, time.monotonic() + DEADLINE
        while trainer.poll() is None and time.monotonic() < deadline:
            peak = max(peak, tree_memory())
            worker = max(worker, worker_memory(trainer.pid) if name == "jpeg" else 0)
            time.sleep(0.005)
        if trainer.returncode != 0:
            raise SystemExit(f"{form} did not finish {name}")
    progress(f"{name:8}{form:21}{peak - others:9.0f} MiB")
    return {"peak_mib": peak - others, "above_the_start_mib": peak - start, "worker_mib": worker}


def train(name: str, form: str, scale: str) -> None:
    build, dataset = load(form), make(FOR_MEMORY[name], float(scale))
    gc.collect()  # if a full collection fell due in forked workers, each would copy the heap
    print("ready", flush=True)
    sys.stdin.read()
    consume(lambda: build(dataset), batches_due(form, dataset))
    os._exit(0)  # Python takes half a second to unload torch


def compare(name: str, forms: dict[str, str], options: Options) -> dict[str, dict[str, Any]]:
    """A peak depends on how far the workers get ahead, so the two that the target compares run in every round."""
    runs = {loader: [peak_memory(name, form, options.scale)] for loader, form in forms.items()}
    for loader in PAIR * (options.rounds - 1):
        runs[loader].append(peak_memory(name, forms[loader], options.scale))
    return {
        loader: {"form": forms[loader], **medians(peaks), "peaks_mib": [each["peak_mib"] for each in peaks]}
        for loader, peaks in runs.items()
    }


def measure(options: Options) -> Report:
    report, loaders = Report(), [loader for loader in options.loaders if loader != "limit"]
    table = report.table(
        "Peak MiB of the whole process tree (and above its start), each peer in its fastest form",
        ["Workload", *loaders, "Over torch's (range)", "Target"],
    )
    speeds = options.saved.get("speed", {}).get("figures", {})
    for name in options.workloads or FOR_MEMORY:
        forms = {
            loader: speeds.get(name, {}).get(loader, {}).get("form", FORMS[loader][0])
            for loader in rivals(loaders, FOR_MEMORY[name].workers)
        }
        results = report.data[name] = compare(name, forms, options)
        cells = {key: f"{cell(each['peak_mib'])} ({each['above_the_start_mib']:.0f})" for key, each in results.items()}
        spread = [ours / theirs for theirs, ours in zip(*(results[loader]["peaks_mib"] for loader in PAIR))]
        ratio = statistics.median(spread)
        target = report.at_most(f"{name}'s memory over torch's", ratio, TARGET)
        table.append([f"`{name}`", *map(cells.get, loaders), with_range(spread), target])
    if "jpeg" in report.data:
        theirs, ours = (report.data["jpeg"][loader]["worker_mib"] for loader in PAIR)
        table = report.table("Peak private MiB of one worker", ["Workload", *PAIR, "Over torch's", "Target"])
        table.append(["`jpeg`", theirs, ours, ours / theirs, report.at_most("a jpeg worker", ours / theirs, TARGET)])
    return report


if __name__ == "__main__":
    train(*sys.argv[1:])
