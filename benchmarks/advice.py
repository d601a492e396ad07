"""Whether following `health.diagnose()` gains what it predicts, and what the timing behind it costs."""

from __future__ import annotations

import gc
import itertools
import statistics
import time
import timeit
from typing import Any, Callable

from epoch import consume
from loaders.common import arguments
from processes import adopt_orphans, isolated
from report import Options, Report, with_range
from workloads import Jpeg, Remote, Stragglers, Tiny, make, touch

from robustloader import DataLoader
from robustloader._tuning.stopwatch import Stopwatch
from robustloader._tuning.timings import Timings, TrainerClock

# Each with the setting that it starts from, and the batches after which a user would ask.
CASES = {
    "`remote`, 2 workers": (Remote, {}, 60),
    "`stragglers`, 4 workers": (Stragglers, {}, None),
    "`jpeg`, 1 worker": (Jpeg, {"num_workers": 1}, None),
    "`jpeg`, 2 workers": (Jpeg, {}, None),
}
TOLERANCE = 0.3


def run(kind: Callable[[], Any], setting: dict[str, Any], batches: int | None, scale: float) -> tuple[float, Any]:
    dataset = make(kind, scale)
    list(DataLoader(range(2), num_workers=1))  # for the imports that a loader puts off
    gc.collect()
    with DataLoader(**{**arguments(dataset), **setting}) as loader:
        began, number = time.perf_counter(), 0
        for batch in itertools.islice(loader, batches):
            touch(batch)
            number += 1
            if dataset.step:
                time.sleep(dataset.step)
        return number / (time.perf_counter() - began), loader.health.diagnose()


def follow(case: str, scale: float) -> dict[str, Any]:
    kind, setting, batches = CASES[case]
    before, diagnosis = isolated(run, kind, setting, batches, scale)
    after = isolated(run, kind, {**setting, **diagnosis.advice}, None, scale)[0] if diagnosis.advice else before
    return {
        "bottleneck": diagnosis.bottleneck,
        "advice": diagnosis.advice,
        "predicted": diagnosis.gain,
        "gain": after / before,
    }


def share_for_timing(scale: float) -> float:
    """It can't be switched off, so its calls for one batch are timed alone, beside a `tiny` batch's CPU time."""
    adopt_orphans()
    dataset, timings, stopwatch = make(Tiny, scale), Timings(), Stopwatch(in_worker=True)
    timing = consume(lambda: DataLoader(**arguments(dataset)), dataset.batches)
    each, clock, keys = timing.cpu_seconds / timing.batches, TrainerClock(timings), range(dataset.batch_size)

    def one_batch() -> None:
        stopwatch.start()
        stopwatch._began -= each / 2  # as if the worker's part had been done, so that reports come as often
        stamp = stopwatch.stamps().append
        for _ in keys:
            stamp(time.perf_counter())
        for _ in range(4):  # collating, packing, sampling and receiving
            timings.receiving += time.monotonic() - time.monotonic()
        if (cost := stopwatch.stop(1)) is not None:
            timings.add(cost, keys, 0)
        clock.note_wait(0.0, time.monotonic())

    return min(timeit.repeat(one_batch, number=5000, repeat=5)) / 5000 / each


def measure(options: Options) -> Report:
    report = Report({case: [follow(case, options.scale) for _ in range(options.rounds)] for case in CASES})
    header = ["From", "Bottleneck", "Advice", "Predicted gain", "Gain", "Gain / predicted (range)", "Target"]
    table = report.table("Following the advice", header)
    for case, runs in report.data.items():
        ratios = [each["gain"] / each["predicted"] for each in runs]
        advice = (
            ", ".join(f"`{name}={value!r}`" for name, value in runs[0]["advice"].items()) or "No setting would help"
        )
        verdict = report.check(case, abs(statistics.median(ratios) - 1) <= TOLERANCE, "0.7 to 1.3")
        gains = (statistics.median(each[name] for each in runs) for name in ("predicted", "gain"))
        table.append([case, runs[0]["bottleneck"], advice, *gains, with_range(ratios), verdict])
    share = report.data["timing's share of tiny"] = 100 * isolated(share_for_timing, options.scale)
    table = report.table("The timing that is always on", ["Measure", "Result", "Target"])
    table.append(["% of `tiny`'s CPU time", share, report.at_most("the timing's share of tiny", share, 2)])
    return report
