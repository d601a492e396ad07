"""Runs the benchmarks, prints their tables in Markdown, and exits non-zero if a target or its guard is missed.

Each section replaces its own part of benchmarks/results.json, and `speed` and `feeding` redraw docs/speed.svg.
A run that is cut down by --workloads, --loaders or --scale, or has under 3 rounds, is saved only with --out.

    run.py speed --loaders torch robustloader --workloads tiny nested
"""

from __future__ import annotations

import argparse
import importlib
import json
import platform
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
from loaders import FORMS, PEERS
from report import Options, progress

ROOT = Path(__file__).resolve().parents[1]
VISION = ROOT / ".venv-vision"  # `real` needs torchvision, which needs a torch of its own
SECTIONS = (
    "real",
    "feeding",
    "speed",
    "training",
    "footprint",
    "recovery",
    "scaling",
    "faults",
    "memory",
    "minerl_speed",
    "lockstep",
    "ranks",
    "logs",
    "quarantine",
    "checks",
    "seeding",
    "advice",
)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--workloads", nargs="+", metavar="NAME", help="for speed, training, footprint and recovery")
    parser.add_argument("--loaders", nargs="+", choices=FORMS, help="for speed, training, footprint and faults")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="the share of each epoch to run")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="keep results.json and speed.svg here")
    args = parser.parse_args(argv)
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no section named {', '.join(sorted(unknown))}")
    if args.workloads and (unknown := set(args.workloads) - set(importlib.import_module("workloads").FOR_MEMORY)):
        parser.error(f"no workload named {', '.join(sorted(unknown))}")
    if args.rounds < 1 or args.scale <= 0:
        parser.error("--rounds and --scale must be positive")
    return args


def environment() -> dict[str, Any]:
    wanted = {*PEERS, "robustloader", "torchvision", "monai", "timm", "numpy", "minerl"}
    versions = {name: each.version for each in metadata.distributions() if (name := each.metadata["Name"]) in wanted}
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return {
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
        "hardware": {
            "cpu": models[0].partition(": ")[2] if models else platform.machine(),
            "cores": len(psutil.Process().cpu_affinity()),
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
        },
    }


def stolen_share(before: Any) -> float:
    """Of the CPU time wanted since `before`, what a virtual machine's host gave to others."""
    used, stolen = (
        sum(getattr(psutil.cpu_times(), kind) - getattr(before, kind) for kind in kinds)
        for kinds in (("user", "nice", "system"), ("steal",))
    )
    return stolen / (used + stolen) if stolen else 0.0


def run_section(name: str, args: argparse.Namespace) -> int:
    results = (args.out or ROOT / "benchmarks") / "results.json"
    saved = json.loads(results.read_text(encoding="utf-8")) if results.exists() else {}
    # Every ratio is to torch, and every target is robustloader's.
    loaders = [each for each in FORMS if each in ("torch", "robustloader", *(args.loaders or FORMS))]
    began, cpu_times = time.monotonic(), psutil.cpu_times()
    report = importlib.import_module(name).measure(Options(args.workloads, loaders, args.rounds, args.scale, saved))
    print(report.markdown(), flush=True)
    stolen = stolen_share(cpu_times)
    for missed in report.missed:
        progress(f"MISSED {missed}")
    progress(f"{name} took {time.monotonic() - began:.0f} s, and the host withheld {stolen:.0%} of the CPU time")
    if args.out or not (args.workloads or args.loaders or args.scale != 1 or args.rounds < 3):
        settings = {"rounds": args.rounds, "scale": args.scale, "stolen_cpu_share": stolen}
        saved[name] = {
            **environment(),
            **settings,
            "missed": report.missed,
            "short": report.short,
            "figures": report.data,
        }
        results.parent.mkdir(parents=True, exist_ok=True)
        results.write_text(json.dumps(saved, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        if name in ("speed", "feeding") and "speed" in saved:
            importlib.import_module("chart").draw(saved, (args.out or ROOT / "docs") / "speed.svg")
    return int(bool(report.missed))


def main(argv: list[str]) -> int:
    args = parse(argv)
    if args.sections == ["real"] and Path(sys.prefix) != VISION:
        return subprocess.call([VISION / "bin" / "python", __file__, *argv])
    if len(args.sections) == 1:
        return run_section(args.sections[0], args)
    # Each gets a new process: several fork from theirs, and must not inherit what another has imported or started.
    flags = [word for word in argv if word not in SECTIONS]
    failed = [name for name in args.sections or SECTIONS if subprocess.call([sys.executable, __file__, name, *flags])]
    progress(f"Missed a target or failed: {', '.join(failed)}" if failed else "Every target or its guard was met")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
