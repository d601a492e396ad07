"""Times `robustloader report` on 200,000 events and on two million, and takes its peak memory."""

from __future__ import annotations

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from report import Options, Report

EVENTS = (200_000, 2_000_000)  # half have a key, and a report lists up to 100,000 keys
RANKS, MONTH = 8, 30 * 86400
NOISE = 1.15
# VmHWM starts again at exec, and ru_maxrss would start from this process's size.
REPORT = """
import sys
from robustloader._tools.cli.main import main
status = main(["report", sys.argv[1], "--json"])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")), file=sys.stderr)
sys.exit(status)
"""


def write_log(folder: str, events: int) -> None:
    """Half are vitals, and half bad samples with 50 causes."""
    rng = random.Random(0)
    for rank in range(RANKS):
        with Path(folder, f"rank{rank}.jsonl").open("w") as file:
            for at in range(rank, events, RANKS):
                event = {"format": "robustloader.events", "version": 1, "time": 1.7e9 + at * MONTH / events}
                event.update(process=f"node:{rank}:0", rank=rank, kind="vitals")
                details = {"seconds": 60, "wait_seconds": rng.random(), "worker_memory": [rng.randrange(1 << 30)] * 4}
                if rng.random() < 0.5:
                    event.update(kind="quarantine", key=at, message=f"sample {at}: EOFError. Quarantined.")
                    details = {"reason": "error", "cause": f"data.py:{rng.randrange(50)}"}
                print(json.dumps({**event, "details": details}), file=file)


def cost(events: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_log(folder, events)
        began = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", REPORT, folder], capture_output=True, check=True)
        seconds = time.perf_counter() - began
    if json.loads(done.stdout)["events"] != events:
        raise SystemExit("the report did not read every event")
    return {"seconds": seconds, "peak_mib": int(done.stderr) / 1024}


def measure(options: Options) -> Report:
    report = Report({events: cost(int(events * options.scale)) for events in EVENTS})
    table = report.table("Reading a log", ["Measure", *(f"{events:,} events" for events in EVENTS), "Growth", "Target"])
    for label, name, work in (("Seconds", "seconds", 10), ("Peak MiB", "peak_mib", 1)):
        less, more = (report.data[events][name] for events in EVENTS)
        table.append(
            [label, less, more, more / less, report.at_most(f"the growth in {name}", more / less, NOISE * work)]
        )
    return report
