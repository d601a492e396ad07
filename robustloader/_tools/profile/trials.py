"""The two parts of a profile: where a sample's time goes, and how fast a few settings are."""

from __future__ import annotations

import contextlib
import functools
import itertools
import linecache
import math
import time
from collections import Counter, defaultdict
from typing import Any, Callable, Iterator, NamedTuple

import torch.utils.data

from ..._api.loader import DataLoader
from ..._checks.duplicate_stream import DuplicateStream
from ..._faults.budget import length_of
from ..._options import Options
from ..._text import one_line
from ..._tuning import cpus
from ..._tuning.diagnosis import as_arguments
from . import lines
from .repeated_work import Traced, set_up_worker

_SHARE_FOR_LINES = 0.3
_LINES_LISTED = 12
_AS_GOOD = 0.93  # of the best rate; the first setting that reaches it is preferred, since it has fewer workers
_MOST_WORKERS = 64
_MOST_ROUNDS = 3
_SAMPLES_TRACED = 32
_SHORT_EPOCH = 16  # batches for each worker

Progress = Callable[[], object]
_BATCH_SIZE = 16  # for a dataset that comes without a loader
_KEPT_OPTIONS = ("validate", "retries", "raise_on", "seeding", "memory_budget", "stream_recovery", "max_workers")
_SAMPLE_TIMEOUT = 60


class NoBatch(Exception):
    """Its text says what the dataset does, and follows the dataset's name in the error."""


def profile(target: Target, seconds: float, progress: Progress) -> dict[str, Any]:
    """The result, as `--json` gives it."""
    result, epoch_length = _by_line(target, _SHARE_FOR_LINES * seconds, progress)
    most_workers = min(_MOST_WORKERS, epoch_length or _MOST_WORKERS)
    settings = _settings_to_try(target, result["computing"], result["bad_samples"] > 0, most_workers)
    result["is_unsplit_stream"] = target.is_stream and _repeats_in_workers(target, seconds / 2, progress)
    if result["is_unsplit_stream"]:
        settings = [{"num_workers": count} for count in (0, 1)[result["bad_samples"] > 0 :]]
    share = (1 - _SHARE_FOR_LINES) * seconds / (len(settings) + 1)
    trials: list[dict[str, Any]] = [
        {
            "arguments": as_arguments(setting),
            "is_current": setting == target.setting,
            "batches_per_second": _rate(target, setting, share * (1 + ("autotune" in setting)), progress),
        }
        for setting in settings
    ]
    top = max(trial["batches_per_second"] for trial in trials)
    best = next(trial for trial in trials if trial["batches_per_second"] >= _AS_GOOD * top)
    current = next((trial["batches_per_second"] for trial in trials if trial["is_current"]), None)
    gain = best["batches_per_second"] / current if current else None
    workers = settings[trials.index(best)]["num_workers"]
    result["has_short_epochs"] = not target.is_stream and (epoch_length or math.inf) <= _SHORT_EPOCH * workers
    result["to_cache"] = None if target.is_stream else _function_to_cache(target)
    return {**result, "is_stream": target.is_stream, "settings": trials, "best": best["arguments"], "gain": gain}


def _function_to_cache(target: Target) -> dict[str, Any] | None:
    own = target.loader(num_workers=0)
    batches = own.batch_sampler or ([key] for key in own.sampler)
    traced: Any = Traced(own.dataset, list(itertools.islice(itertools.chain.from_iterable(batches), _SAMPLES_TRACED)))
    kept = ("worker_init_fn", "multiprocessing_context", "sample_timeout")
    options = {name: target.arguments[name] for name in kept if name in target.arguments}
    init = functools.partial(set_up_worker, options.pop("worker_init_fn", None))
    loader: Any = DataLoader(traced, None, num_workers=1, worker_init_fn=init, on_error="raise", retries=0, **options)
    with contextlib.suppress(Exception), loader:  # a bad sample leaves this advice out
        found = next(iter(loader))
        return {**found, "function": one_line(found["function"]), "file": one_line(found["file"])} if found else None
    return None


def _batches_for(loader: DataLoader[Any], seconds: float, progress: Progress) -> Iterator[Any]:
    """Epoch after epoch, for so long after the first batch, and then until there have been two for each worker.

    That should take about as long as the first batch did. It takes far longer if most workers have no work.
    """
    began, first_at, number = time.monotonic(), math.inf, 0
    with loader:
        while True:
            earlier = number
            for number, batch in enumerate(loader, earlier + 1):
                first_at = min(first_at, time.monotonic())
                yield batch
                progress()
                elapsed = time.monotonic() - first_at
                is_overdue = number > 1 and elapsed > _MOST_ROUNDS * (first_at - began)
                if elapsed > seconds and (number >= 2 * _workers_of(loader) or is_overdue):
                    return
            if number == earlier:
                break
    if not number:
        raise NoBatch("gives no batch")


def _workers_of(loader: DataLoader[Any]) -> int:
    """Those that have work: an epoch may have fewer batches than there are workers."""
    workers = loader._protection().loader_state.timings.workers
    return max(1, min(workers, _epoch_length_of(loader) or workers))


def _epoch_length_of(loader: DataLoader[Any]) -> int | None:
    return loader._protection().loader_state.timings.epoch_length


def _without_warm_up(reports: Iterator[tuple[int, Any]]) -> Iterator[Any]:
    """A process's first batch imports and opens things, so it counts only if there is no other."""
    firsts: dict[int, Any] = {}
    has_others = False
    for pid, report in reports:
        if firsts.setdefault(pid, report) is not report:
            has_others = True
            yield report
    yield from () if has_others else firsts.values()


def _by_line(target: Target, seconds: float, progress: Progress) -> tuple[dict[str, Any], int | None]:
    """The first part of the result, and the batches in an epoch if that is known."""
    loader = target.loader(
        num_workers=1,
        persistent_workers=True,
        worker_init_fn=functools.partial(lines.start, target.arguments.get("worker_init_fn")),
        collate_fn=functools.partial(lines.collate_and_report, target.arguments["collate_fn"]),
    )
    times: defaultdict[tuple[str, str, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
    insides: defaultdict[tuple[str, str, int], Counter[str]] = defaultdict(Counter)
    for report in _without_warm_up(_batches_for(loader, seconds, progress)):
        for function, file, number, inside, wall, cpu in report:
            place = function, file, number
            times[place][0] += wall
            times[place][1] += cpu
            insides[place][inside] += wall
    diagnosis = loader.health.diagnose()
    total = sum(wall for wall, _ in times.values()) or 1.0
    functions: Any = Counter()
    for (function, file, _), (wall, _) in times.items():
        functions[function, file] += wall
    return {
        "sample_seconds": diagnosis.sample_seconds,
        "computing": sum(cpu for _, cpu in times.values()) / total if times else 1.0,
        "bad_samples": len(loader.health.quarantine),
        "lines": [
            {
                "function": one_line(function),
                "file": one_line(file),
                "line": number,
                "code": one_line(linecache.getline(file, number).strip(), 100),
                "inside": one_line(insides[function, file, number].most_common(1)[0][0]),
                "share": wall / total,
                "computing": cpu / total,
            }
            for (function, file, number), (wall, cpu) in sorted(times.items(), key=lambda item: -item[1][0])[
                :_LINES_LISTED
            ]
        ],
        "functions": [
            {"function": one_line(function), "file": one_line(file), "share": wall / total}
            for (function, file), wall in functions.most_common(_LINES_LISTED)
        ],
    }, _epoch_length_of(loader)


def _repeats_in_workers(target: Target, seconds: float, progress: Progress) -> bool:
    """Whether every worker gives the whole stream, so that more of them would only look faster."""
    checks: list[str] = []
    loader = target.loader(
        num_workers=2, checks="warn", on_event=lambda event: checks.append(event.details.get("check"))
    )
    with loader:
        batches: Any = iter(loader)
        deadline = time.monotonic() + seconds
        for _ in batches:
            progress()
            if not batches._watcher.checks or time.monotonic() > deadline:
                break
    return DuplicateStream.name in checks


def _settings_to_try(
    target: Target, computing: float, has_bad_samples: bool, most_workers: int
) -> list[dict[str, Any]]:
    """The current one first, then by the number of workers. A sample that crashes would end a trial that has none."""
    cores = max(1, round(cpus.cores().share))
    counts = sorted({min(count, most_workers) for count in (cores, max(cores, int(cores / max(computing, 0.01))))})
    settings: list[dict[str, Any]] = [{"num_workers": count} for count in (0, *counts)]
    if not target.is_stream:
        settings.insert(2, {"num_workers": cores, "autotune": True})
    settings = [*filter(None, [target.setting]), *(each for each in settings if each != target.setting)]
    return [each for each in settings if not has_bad_samples or each != {"num_workers": 0}]


def _rate(target: Target, setting: dict[str, Any], seconds: float, progress: Progress) -> float:
    persistent = {"persistent_workers": True} if setting["num_workers"] else {}
    loader = target.loader(**setting, **persistent)
    try:
        arrivals = [time.monotonic() for _ in _batches_for(loader, seconds, progress)]
    except NoBatch:
        raise NoBatch(
            "gave batches at first, but none when it was read again. profile reads it once for each setting, so "
            "its __iter__ must start from the beginning every time."
        ) from None
    return settled_rate(arrivals, _workers_of(loader))


def settled_rate(arrivals: list[float], workers: int) -> float:
    """Batches a second in the second half of a trial, once the workers have started and autotune has settled.

    Workers that start together deliver in bursts, so the batches counted are a whole number for each worker.
    """
    late = sum(arrival > (arrivals[0] + arrivals[-1]) / 2 for arrival in arrivals)
    batches = min(max(1, late // workers) * workers, len(arrivals) - 1)
    return batches / max(arrivals[-1] - arrivals[-1 - batches], 1e-9)


class Target(NamedTuple):
    """Building loaders like the one that is being profiled."""

    arguments: dict[str, Any]  # those that every trial has
    setting: dict[str, Any] | None  # the rest of a loader's own
    is_stream: bool

    @staticmethod
    def of(given: Any) -> Target:
        is_loader = isinstance(given, torch.utils.data.DataLoader)
        dataset = given.dataset if is_loader else given
        is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
        # Bad samples are left out, and nothing is written to the user's log folder or read from it.
        arguments = {"dataset": dataset, "on_error": "skip", "max_bad": None, "checks": None}
        arguments.update(sample_timeout=_SAMPLE_TIMEOUT, recovery_timeout=5)
        if not is_loader:
            arguments.update(
                batch_size=_BATCH_SIZE, collate_fn=list, shuffle=not is_stream and bool(length_of(dataset))
            )
            return Target(arguments, None, is_stream)
        if is_stream or given.batch_sampler is None:
            arguments.update(batch_size=given.batch_size, sampler=None if is_stream else given.sampler)
        else:
            arguments.update(batch_sampler=given.batch_sampler)
        options = given._protection().options if isinstance(given, DataLoader) else Options()
        arguments.update({name: getattr(options, name) for name in _KEPT_OPTIONS})
        arguments.update(collate_fn=given.collate_fn, worker_init_fn=given.worker_init_fn)
        arguments.update(multiprocessing_context=given.multiprocessing_context)
        setting = {"num_workers": given.num_workers, **({"autotune": True} if options.autotune else {})}
        if given.num_workers and given.prefetch_factor != 2:
            setting["prefetch_factor"] = given.prefetch_factor
        return Target(arguments, setting, is_stream)

    def loader(self, **options: Any) -> DataLoader[Any]:
        arguments = {**self.arguments, **options}
        if not arguments["num_workers"]:
            arguments.pop("multiprocessing_context", None)
        return DataLoader(**arguments)
