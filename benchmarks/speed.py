"""Times whole epochs, start-up included, of every loader in turn. The same runs give CPU time and the first batch.

The first round tries each form of a peer, and the later ones repeat its fastest.
"""

from __future__ import annotations

import statistics
from typing import Any

from epoch import Timing, time_epoch
from loaders import FORMS, PEERS, rivals
from processes import isolated
from report import Options, Report, cell, progress, with_range
from workloads import WORKLOADS

TARGETS = {
    "images": 4,
    "replay": 4,
    "nested": 8,
    "tiny": 4,
    "jpeg": 1.05,
    "padded": 2.5,
    "ready": 4,
    "inline": 0.95,
    "stream": 1,
}
FIRST_BATCH_TARGET = 1.25
NOISE, NEAR_THE_LIMIT = 0.05, 0.9
CPU_TARGETS = {"tiny": 2.7, "nested": 2.5}  # over the limit's
SHARE_OF_THE_LIMIT, SHARE_OF_NO_WORKERS = 0.7, 0.7


def timed(name: str, form: str, scale: float, step: str) -> Timing:
    timing = isolated(time_epoch, form, WORKLOADS[name], scale, None, step)
    progress(f"{name:8}{form:21}{timing.batches / timing.seconds:9.1f} batches/s")
    return timing


def race(name: str, options: Options, loaders: list[str], step: str = "") -> dict[str, dict[str, Any]]:
    heats = {
        loader: {form: timed(name, form, options.scale, step) for form in FORMS[loader]}
        for loader in rivals(loaders, WORKLOADS[name].workers)
    }
    fastest = {loader: min(heat, key=lambda form: heat[form].seconds) for loader, heat in heats.items()}
    runs = {loader: [heats[loader][form]] for loader, form in fastest.items()}
    for _ in range(options.rounds - 1):
        for loader, form in fastest.items():
            runs[loader].append(timed(name, form, options.scale, step))
    return {
        loader: {
            "form": fastest[loader],
            "batches_per_second": [run.batches / run.seconds for run in timings],
            "times_torch": statistics.median(
                theirs.seconds / run.seconds for theirs, run in zip(runs["torch"], timings)
            ),
            "cpu_seconds_per_batch": statistics.median(run.cpu_seconds / run.batches for run in timings),
            "first_batch_seconds": statistics.median(run.first_batch_seconds for run in timings),
            "first_round": {form: run._asdict() for form, run in heats[loader].items()},
        }
        for loader, timings in runs.items()
    }


def ratios(results: dict[str, Any], other: str) -> list[float]:
    """robustloader's rate over the other's, round by round."""
    rates = (results[loader]["batches_per_second"] for loader in ("robustloader", other))
    return [ours / theirs for ours, theirs in zip(*rates)]


def verdict_among_processes(report: Report, name: str, results: dict[str, Any]) -> str:
    heats = {form: run for peer in PEERS for form, run in results.get(peer, {}).get("first_round", {}).items()}
    rate, form = max((run["batches"] / run["seconds"], form) for form, run in heats.items() if "threads" not in form)
    lead = statistics.median(results["robustloader"]["batches_per_second"]) / rate
    return report.check(
        f"{name} beside processes", lead > 1, f"{'Ahead' if lead > 1 else 'Behind'}: {lead:.2f} x {form}"
    )


def verdict(report: Report, name: str, results: dict[str, Any]) -> str:
    lead, peer = min((statistics.median(ratios(results, peer)), peer) for peer in PEERS if peer in results)
    if name == "ready":  # threads hand over a finished batch with no copy, which no process can
        return verdict_among_processes(report, name, results) + f"; {lead:.2f} x {results[peer]['form']}"
    at_limit = "limit" in results and statistics.median(ratios(results, "limit")) >= NEAR_THE_LIMIT
    return beside(report, f"{name} beside the peers", lead, results[peer]["form"], 1 - NOISE * at_limit)


def beside(report: Report, subject: str, lead: float, peer: str, target: float) -> str:
    text = report.at_least(subject, lead, target)
    word = "Behind" if lead < target else "Level" if lead <= 2 - target else "Ahead"
    return f"{word}: {lead:.2f} x {peer}" + (f". {text}" if word == "Behind" else "")


def tabulate(report: Report, loaders: list[str]) -> None:
    givers = [loader for loader in loaders if loader != "limit"]
    against_torch = report.table(
        "Batches a second, beside torch", ["Workload", "torch", "robustloader", "Ratio (range)", "Target"]
    )
    against_peers = report.table("Batches a second, each peer in its fastest form", ["Workload", *loaders, "Verdict"])
    forms = report.table(
        "Batches a second of every form, in the first round", ["Form", *map("`{}`".format, report.data)]
    )
    for loader in loaders if len(loaders) > 2 else ():
        heats = [results.get(loader, {}).get("first_round", {}) for results in report.data.values()]
        for form in FORMS[loader]:
            forms.append([form, *(heat[form]["batches"] / heat[form]["seconds"] if heat else None for heat in heats)])
    cpu = report.table("CPU ms a batch, whole process tree", ["Workload", *loaders, "Over the limit's", "Target"])
    first = report.table("Time to the first batch, ms", ["Workload", *givers, "Over torch's", "Target"])
    for name, results in report.data.items():
        label, ours, spread = f"`{name}`", results["robustloader"], ratios(results, "torch")
        rates = {loader: statistics.median(each["batches_per_second"]) for loader, each in results.items()}
        target = report.at_least(f"{name}'s speed over torch's", ours["times_torch"], TARGETS[name])
        against_torch.append([label, rates["torch"], rates["robustloader"], with_range(spread), target])

        if WORKLOADS[name].workers and len(loaders) > 2:
            variants = [results[loader]["form"].partition(" ")[2] for loader in loaders]
            cells = [f"{cell(rates[loader])} {variant}".strip() for loader, variant in zip(loaders, variants)]
            against_peers.append([label, *cells, verdict(report, name, results)])

        costs = {loader: 1e3 * each["cpu_seconds_per_batch"] for loader, each in results.items()}
        target = None
        if name in CPU_TARGETS and "limit" in costs:
            over = costs["robustloader"] / costs["limit"]
            target = report.at_most(f"{name}'s CPU time over the limit's", over, CPU_TARGETS[name])
        cpu.append([label, *map(costs.get, loaders), target and over, target])

        waits = {loader: 1e3 * each["first_batch_seconds"] for loader, each in results.items()}
        longer = waits["robustloader"] / waits["torch"]
        has_target = WORKLOADS[name].workers  # with none to start, it is a fraction of a millisecond
        target = (
            report.at_most(f"{name}'s first batch over torch's", longer, FIRST_BATCH_TARGET) if has_target else None
        )
        first.append([label, *map(waits.get, givers), longer, target])


def tabulate_overhead(report: Report) -> None:
    table = report.table("The loader's own overhead", ["Speed of", "Ratio (range)", "Target"])

    def row(subject: str, spread: list[float], target: float) -> None:
        table.append([subject, with_range(spread), report.at_least(subject, statistics.median(spread), target)])

    for name in ("images", "replay"):
        if "limit" in report.data.get(name, {}):
            row(f"{name} over the limit", ratios(report.data[name], "limit"), SHARE_OF_THE_LIMIT)
    if {"tiny", "inline"} <= set(report.data):
        pair = {"robustloader": report.data["tiny"]["robustloader"], "torch": report.data["inline"]["torch"]}
        row("tiny over torch with no workers", ratios(pair, "torch"), SHARE_OF_NO_WORKERS)


def measure(options: Options) -> Report:
    report = Report({name: race(name, options, options.loaders) for name in options.workloads or WORKLOADS})
    tabulate(report, options.loaders)
    tabulate_overhead(report)
    return report
