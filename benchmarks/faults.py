"""The fault table: each cell is worded from what a trial saw."""

from __future__ import annotations

import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict

from fault_trial import DEADLINE, LINGERING, TIMEOUT, Faulty, Outcome, Remains, kill_trainer, observe
from loaders import FORMS
from report import Options, Report, progress

FAULTS = ("killed worker", "segfault", "hang", "bad sample")
AT_ONCE = 4  # a trial spends most of its time waiting


def count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def describe(fault: str, outcome: Outcome) -> str:
    lost = count(outcome.lost_samples, "sample", "samples")
    raised = f"Raises `{outcome.errors[0]}`" if outcome.errors else ""
    if outcome.ending == "died":
        cause = signal.Signals(-outcome.exit_code).name if outcome.exit_code < 0 else f"exit {outcome.exit_code}"
        return f"The trainer dies ({cause})"
    if outcome.ending != "finished":
        return raised or "Stuck"
    if raised:
        return f"{raised}; can go on, losing {lost}" if outcome.batches_after_an_error else raised
    if fault == "killed worker" and not outcome.worker_killed:
        return "Has no worker process"
    return f"Goes on, losing {lost if outcome.lost_samples else 'nothing'}{'' if outcome.logged else ', in silence'}"


def describe_remains(remains: Remains) -> str:
    left = [
        count(number, one, many)
        for number, one, many in (
            (remains.processes, "process", "processes"),
            (remains.shared_files, "file in /dev/shm", "files in /dev/shm"),
        )
        if number
    ]
    return f"Leaves {' and '.join(left)}" if left else f"Nothing left after {remains.seconds:.1f} s"


def as_promised(fault: str, outcome: Outcome) -> bool:
    whole = outcome.ending == "finished" and outcome.batches == Faulty.batches and not outcome.errors
    return whole and outcome.logged and outcome.lost_samples == (0 if fault == "killed worker" else 1)


def measure(options: Options) -> Report:
    forms = [form for loader in options.loaders if loader != "limit" for form in FORMS[loader]]
    report = Report()
    table = report.table(
        f"Faults in batches of {Faulty.batch_size}, with a {TIMEOUT:.0f} s timeout where a loader has one "
        f"(stuck is {DEADLINE:.0f} s with no batch or error; a killed trainer's processes get {LINGERING:.0f} s)",
        ["Loader", *(fault.capitalize() for fault in FAULTS), "Killed trainer"],
    )
    # Each of the pool's processes runs one trial at a time, so all its descendants are that trial's.
    with ProcessPoolExecutor(AT_ONCE, multiprocessing.get_context("fork")) as pool:
        trials = {form: {fault: pool.submit(observe, form, fault) for fault in FAULTS} for form in forms}
    for form in forms:
        progress(form)
        outcomes, remains = {fault: trial.result() for fault, trial in trials[form].items()}, kill_trainer(form)
        cells = {fault: (describe(fault, each), as_promised(fault, each)) for fault, each in outcomes.items()}
        cells["killed trainer"] = describe_remains(remains), not (remains.processes or remains.shared_files)
        seen = {**outcomes, "killed trainer": remains}
        report.data[form] = {fault: {"cell": text, **asdict(seen[fault])} for fault, (text, _) in cells.items()}
        checked = (report.check(fault, kept or form != "robustloader", text) for fault, (text, kept) in cells.items())
        table.append([form, *checked])
    return report
