"""The longest `next()` and the trainer's growth, with 100,000 bad samples in a million and a log folder."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from report import Options, Report

SAMPLES, BAD_EVERY = 1_000_000, 10
LONGEST_NEXT, MOST_MIB = 1.0, 200
RUNS = {"finds": "Finds them", "meets": "Starts from the saved quarantine", "heals": "Finds them repaired"}


class Photos:
    """Each bad sample has a message and a file of its own."""

    robustloader_id = "photos"

    def __init__(self, folder: str, length: int, is_repaired: bool) -> None:
        self.folder, self.length, self.is_repaired = folder, length, is_repaired

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, key: int) -> int:
        if key % BAD_EVERY == 3 and not self.is_repaired:
            Path(self.folder, f"n{key % 1000:08}_camera_{key:09}.jpeg").read_bytes()
        return key


def mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def train(folder: str, length: int, run: str) -> dict[str, float]:
    from robustloader import DataLoader

    logging.getLogger("robustloader").setLevel(logging.ERROR)
    dataset = Photos(folder, length, run == "heals")
    loader = DataLoader(dataset, 256, True, num_workers=2, max_bad=None, log_dir=os.path.join(folder, "logs"))
    before, began = mib("VmRSS"), time.perf_counter()
    batches = iter(loader)
    started, longest, batch = time.perf_counter(), 0.0, ()
    while batch is not None:
        asked = time.perf_counter()
        batch = next(batches, None)
        longest = max(longest, time.perf_counter() - asked)
    if len(loader.health.quarantine) != (0 if run == "heals" else len(range(3, length, BAD_EVERY))):
        raise SystemExit(f"the quarantine has {len(loader.health.quarantine)} samples")
    return {
        "iter_seconds": started - began,
        "longest_next_seconds": longest,
        "epoch_seconds": time.perf_counter() - began,
        "growth_mib": mib("VmHWM") - before,
        "file_mib": sum(path.stat().st_size for path in Path(folder).glob("logs/quarantine-*")) / 2**20,
    }


def measure(options: Options) -> Report:
    report, length = Report(), int(SAMPLES * options.scale)
    header = ["The run that", "`iter()`, s", "Epoch, s", "File, MiB", "Longest `next()`, s", "Target"]
    table = report.table(
        f"{length // BAD_EVERY:,} bad samples in {length:,}", [*header, "Trainer's growth, MiB", "Target"]
    )
    with tempfile.TemporaryDirectory() as folder:
        for run, label in RUNS.items():
            output = subprocess.check_output([sys.executable, __file__, folder, str(length), run])
            found = report.data[run] = json.loads(output)
            longest, growth = found["longest_next_seconds"], found["growth_mib"]
            table.append(
                [
                    *(label, found["iter_seconds"], found["epoch_seconds"], found["file_mib"]),
                    *(longest, report.at_most(f"the longest next() of the run that {run}", longest, LONGEST_NEXT)),
                    *(growth, report.at_most(f"the growth of the run that {run}", growth, MOST_MIB)),
                ]
            )
    return report


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1], int(sys.argv[2]), sys.argv[3])))
