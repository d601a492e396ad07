"""`speed`'s race again, with a training step after each batch, which competes with the loader for cores and the GIL."""

from __future__ import annotations

import statistics

from loaders import PEERS
from report import Options, Report, cell
from speed import NOISE, beside, race, ratios
from steps import STEPS
from workloads import WORKLOADS


def measure(options: Options) -> Report:
    names = [name for name in options.workloads or WORKLOADS if WORKLOADS[name].workers]
    loaders = [loader for loader in options.loaders if loader != "limit"]
    report = Report({step: {name: race(name, options, loaders, step) for name in names} for step in STEPS})
    for step, races in report.data.items():
        table = report.table(f"Batches a second with the step `{step}`", ["Workload", *loaders, "Verdict"])
        for name, results in races.items():
            lead, peer = min((statistics.median(ratios(results, peer)), peer) for peer in PEERS if peer in results)
            verdict = beside(report, f"{name} with the step {step}", lead, results[peer]["form"], 1 - NOISE)
            rates = (cell(statistics.median(results[loader]["batches_per_second"])) for loader in loaders)
            forms = (results[loader]["form"].partition(" ")[2] for loader in loaders)
            table.append([f"`{name}`", *(f"{rate} {form}".strip() for rate, form in zip(rates, forms)), verdict])
    return report
