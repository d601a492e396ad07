"""Why the trainer waits, what to change, and how much that should gain."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._faults.keys import identify
from .._text import count, duration, show_key
from .cpus import Cores, workers_to_fill
from .timings import Timings

_NEGLIGIBLE_WAIT = 0.1  # of the time
_LONG_FIRST_START = 0.33  # a shorter one is forgotten as the epoch goes on
_WORTHWHILE_GAIN = 1.15
_STRAGGLERS_SHARE = 0.3  # of the time spent loading samples
_LONG_EPOCH = 10  # times the batches so far, for an epoch of unknown length
_SECONDS_TO_MOVE_A_BATCH, _CPU_TO_START_A_PROCESS = 0.0003, 0.04  # for a small batch, and a fork with torch
_MOST_WORKERS = 64
_HEADROOM = 1.2
_KEYS_SHOWN = 3
_OPEN_LESS = "Use longer epochs, or do less before each worker's first sample"
_PROFILE = "`robustloader profile` shows which lines take the time."


@dataclass(frozen=True)
class Diagnosis:
    """docs/slowness.md describes the fields."""

    bottleneck: str
    waiting: float
    waiting_for: dict[str, float] = field(default_factory=dict)
    batches_per_second: float = 0.0
    sample_seconds: float = 0.0
    computing: float = 0.0
    slowest: list[tuple[Any, float]] = field(default_factory=list)
    advice: dict[str, Any] = field(default_factory=dict)
    gain: float = 1.0
    lines: tuple[str, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return "\n".join(self.lines)


class _Remedy(NamedTuple):
    text: str
    gain: float = 1.0
    options: dict[str, Any] = {}


def diagnose(timings: Timings, batches: int, cores: Cores) -> Diagnosis:
    """`batches` is how many the trainer has had."""
    if not batches or not timings.waited:
        return Diagnosis("trainer", 0.0, lines=("The loader has given no batch yet, so there is nothing to change.",))
    return _Analysis(timings, batches, cores).diagnosis()


def short_time(seconds: float) -> str:
    value, unit = (seconds, "s") if seconds >= 1 else (1e3 * seconds, "ms")
    return f"{value:.0f} {unit}" if value >= 10 else f"{value:.2g} {unit}"


def as_arguments(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


class _Analysis:
    def __init__(self, timings: Timings, batches: int, cores: Cores) -> None:
        self._timings, self._batches, self._cores = timings, batches, cores
        self._total = timings.waited + timings.stepping
        self._working = working = max(timings.working, 1e-9)
        self._loading = loading = max(working - timings.collating - timings.packing, 1e-9)
        self._computing = min(1.0, max(0.0, timings.cpu + timings.queued - (working - loading)) / loading)
        # Making an epoch's first batch takes time however quickly the workers start.
        self._starting = max(0.0, timings.starting - timings.epochs * working / max(timings.batches, 1))
        for_workers = max(0.0, timings.waited - self._starting - timings.sampling - timings.receiving)
        self._seconds = {
            "samples": for_workers * loading / working,
            "collate": for_workers * timings.collating / working,
            "transfer": for_workers * timings.packing / working + timings.receiving,
            "sampler": timings.sampling,
            "startup": self._starting,
        }
        made = max(timings.batches, 1)
        self._batch_seconds = max(working - timings.queued, 1e-9) / made  # with a core to itself
        self._batch_cpu = max(timings.cpu / made, 1e-9)
        # With no workers, whatever isn't making batches would stay in the trainer.
        staying = 0.0 if timings.workers else max(0.0, for_workers - working * batches / made)
        self._turnaround = max(timings.stepping + timings.sampling + timings.receiving + staying, 1e-9) / batches

    def diagnosis(self) -> Diagnosis:
        timings, bottleneck = self._timings, self._bottleneck()
        cause, remedy = getattr(self, f"_of_{bottleneck}")()
        overlap = self._overlapping()
        if overlap is not None and not remedy.options and bottleneck in ("trainer", "startup"):
            remedy, overlap = overlap, None
        waiting = timings.waited / self._total
        more = [overlap and overlap.text, self._caching() if bottleneck in ("cpu", "io") else None]
        lines = (f"The trainer waits for data {waiting:.0%} of the time.", *filter(None, [cause, remedy.text, *more]))
        if timings.replay_seconds:
            lines += (
                f"If a worker died now, replaying its stream would take about {duration(timings.replay_seconds)}. To "
                "make that quick, give the dataset state_dict and load_state_dict, or read through "
                "robustloader.guarded.",
            )
        return Diagnosis(
            bottleneck,
            waiting,
            {stage: seconds / self._total for stage, seconds in self._seconds.items()},
            self._batches / self._total,
            self._sample_seconds,
            self._computing,
            self._slowest(),
            dict(remedy.options),
            remedy.gain,
            lines,
        )

    def _bottleneck(self) -> str:
        seconds = dict(self._seconds)
        if self._timings.epochs < 2 and seconds["startup"] < _LONG_FIRST_START * self._total:
            seconds["startup"] = 0.0
        if sum(seconds.values()) < _NEGLIGIBLE_WAIT * self._total:
            return "trainer"
        stage = max(seconds, key=seconds.__getitem__)
        if stage != "samples":
            return stage
        if self._timings.straggling > _STRAGGLERS_SHARE * self._loading:
            return "stragglers"
        return "cpu" if self._computing >= 0.5 else "io"

    @property
    def _sample_seconds(self) -> float:
        return self._loading / max(self._timings.samples, 1)

    @property
    def _maker(self) -> str:
        return "Workers spend" if self._timings.workers else "The loader spends"

    def _slowest(self) -> list[tuple[Any, float]]:
        latest = {identify(key): (key, seconds) for seconds, _, key in sorted(self._timings.slowest)}
        return sorted(latest.values(), key=lambda pair: -pair[1])

    # Each of these gives the cause and the remedy for one bottleneck.

    def _of_trainer(self) -> tuple[str, _Remedy]:
        return "", _Remedy("The loader is not the limit, and no setting would help.")

    def _of_io(self) -> tuple[str, _Remedy]:
        cause = (
            f"{self._maker} {1 - self._computing:.0%} of each sample waiting, not computing: "
            f"{short_time(self._sample_seconds)} a sample."
        )
        return cause, self._more_workers("Read less for each sample, or from faster storage.")

    def _of_cpu(self) -> tuple[str, _Remedy]:
        each = short_time(self._sample_seconds)
        cause = f"{self._maker} {self._computing:.0%} of each sample computing: {each} a sample."
        return cause, self._freeing_cores() or self._more_workers(f"Make samples cheaper: {_PROFILE}")

    def _of_collate(self) -> tuple[str, _Remedy]:
        each = short_time(self._timings.collating / max(self._timings.batches, 1))
        cause = f"Collating takes {each} a batch, {self._timings.collating / self._working:.0%} of the work."
        return cause, self._more_workers(f"Make collate_fn cheaper, or do that work on the GPU. {_PROFILE}")

    def _of_stragglers(self) -> tuple[str, _Remedy]:
        timings = self._timings
        shown = ", ".join(f"{show_key(key)} ({short_time(seconds)})" for key, seconds in self._slowest()[:_KEYS_SHOWN])
        cause = f"A few slow samples take {min(1, timings.straggling / self._loading):.0%} of the loading time."
        cause += f" The slowest: {shown}." * bool(shown)
        otherwise = "Repair or shorten the slow samples."
        if not timings.workers or timings.is_tuned or (timings.is_stream and timings.working > 0.8 * self._capacity):
            return cause, self._more_workers(otherwise)
        if not timings.looks_ahead:
            deeper = {"prefetch_factor": "auto" if timings.may_look_ahead else 32}
            if (gain := self._gain_with(timings.workers)) >= _WORTHWHILE_GAIN or timings.is_stream:
                return cause, self._remedy(deeper, gain, otherwise)
        return cause, self._remedy({"autotune": True}, self._gain_with(self._workers_wanted()), otherwise)

    def _of_sampler(self) -> tuple[str, _Remedy]:
        cause = f"The sampler takes {short_time(self._timings.sampling / self._batches)} a batch, in the trainer."
        return cause, self._removing(
            "sampler", "Workers can't help. Have it make an epoch's keys with array operations"
        )

    def _of_transfer(self) -> tuple[str, _Remedy]:
        each = short_time((self._timings.packing + self._timings.receiving) / self._batches)
        cause = f"Moving a batch from its worker to the trainer takes {each}."
        return cause, self._removing("transfer", "Use larger batches of a few arrays, not many Python objects")

    def _of_startup(self) -> tuple[str, _Remedy]:
        timings = self._timings
        each = self._starting / max(timings.epochs, 1)
        cause = f"Starting and ending an epoch takes {short_time(each)}."
        if not timings.workers or timings.has_persistent_workers or timings.epochs < 2:
            later = " For later epochs, pass persistent_workers=True." * bool(
                timings.workers and not timings.has_persistent_workers
            )
            return cause, self._removing("startup", _OPEN_LESS, later)
        gain = self._total / max(self._total - self._starting, 1e-9)
        return cause, self._remedy({"persistent_workers": True}, gain, f"{_OPEN_LESS}.")

    # Remedies

    def _overlapping(self) -> _Remedy | None:
        """The wait for an epoch's first batch can be hidden only if the workers have time to spare."""
        timings = self._timings
        if not timings.may_overlap or timings.epochs < 2:
            return None
        loading = self._batches * max(self._batch_seconds / timings.workers, self._batch_cpu / self._cores.share)
        gain = self._total / max(self._total - timings.starting, loading)
        opening = f"Each epoch's first batch takes {short_time(timings.starting / timings.epochs)} to come. "
        return self._remedy({"overlap_epochs": True}, gain, "", opening) if gain >= _WORTHWHILE_GAIN else None

    def _caching(self) -> str | None:
        if (name := self._timings.to_cache) is None:
            return None
        if name:
            return f"To read and decode each file only once, give the dataset loader=robustloader.cached({name})."
        return (
            "robustloader.cached can save the work that each epoch repeats. `robustloader profile` names the function."
        )

    @property
    def _capacity(self) -> float:
        return self._timings.workers * (self._total - self._starting)

    def _workers_wanted(self) -> int:
        """The fewest that give nearly all of the gain."""
        by_cores = workers_to_fill(self._cores.share, self._batch_seconds, self._batch_cpu)
        most = max(1, min(math.ceil(_HEADROOM * self._batch_seconds / self._turnaround), by_cores, _MOST_WORKERS))
        gains = {workers: self._gain_with(workers) for workers in range(1, most + 1)}
        return next(workers for workers, gain in gains.items() if gain >= 0.99 * max(gains.values()))

    def _gain_with(self, workers: int) -> float:
        """Over a whole epoch, with the longer start that more workers need."""
        timings, share = self._timings, self._cores.share
        moving = 0.0 if timings.workers else _SECONDS_TO_MOVE_A_BATCH  # otherwise it has been measured
        pace = max(self._turnaround + moving, (self._batch_cpu + 2 * moving) / share)
        length = timings.epoch_length or _LONG_EPOCH * self._batches
        start = self._starting / max(timings.epochs, 1)
        added = max(0, workers - timings.workers) + 2 * (not timings.workers)
        loading = max(pace * length + self._batch_seconds, math.ceil(length / workers) * self._batch_seconds)
        each = (self._total - self._starting) / self._batches
        if not timings.workers:  # a wait for a core is then due to other programs, and workers would wait too
            each = max(each - timings.queued / max(timings.batches, 1), self._batch_seconds)
        now = each * length + start
        return now / (loading + start + added * _CPU_TO_START_A_PROCESS / share)

    def _remedy(
        self, options: dict[str, Any], gain: float, otherwise: str, opening: str = "", also: str = ""
    ) -> _Remedy:
        if gain < _WORTHWHILE_GAIN:
            return _Remedy(f"{opening}No setting would help. {otherwise}")
        return _Remedy(f"{opening}Pass {also}{as_arguments(options)}: {_faster(gain)}.", gain, options)

    def _more_workers(self, otherwise: str) -> _Remedy:
        timings, wanted, share = self._timings, self._workers_wanted(), self._cores.share
        busy = min(share, timings.cpu / max(self._total - self._starting, 1e-9))
        if share - busy >= 0.5:
            opening = f"{share - busy:.2g} of {share:.3g} cores are free. "
        else:
            opening = f"The loader already uses the {share:.3g} core{'s' * (share != 1)} that it has{self._holder()}. "
        gain = self._gain_with(wanted) if wanted > timings.workers else 1.0
        if timings.is_tuned:
            return self._remedy(
                {"max_workers": wanted},
                gain if wanted > timings.most_workers == timings.workers else 1,
                otherwise,
                opening,
            )
        if timings.is_stream and gain >= _WORTHWHILE_GAIN:
            opening += "Each worker must take its own share of the stream. "
        also = "" if timings.is_stream else "autotune=True, or "
        return self._remedy({"num_workers": wanted}, gain, otherwise, opening, also)

    def _holder(self) -> str:
        """What keeps the loader from the host's other cores."""
        cores, reasons = self._cores, []
        if cores.quota is not None and cores.quota < cores.allowed:
            reasons.append(f"its container has a CPU quota of {cores.quota:.3g}")
        if cores.allowed < cores.on_host:
            reasons.append(f"its affinity mask allows {cores.allowed} of the host's {cores.on_host}")
        if cores.ranks > 1:
            reasons.append(f"{cores.ranks} ranks share the host")
        return f" ({'; '.join(reasons)})" * bool(reasons)

    def _freeing_cores(self) -> _Remedy | None:
        """For workers that are in each other's way."""
        timings, share = self._timings, self._cores.share
        placements = [each for worker, each in timings.placements.items() if worker < timings.workers]
        masks = {core for each in placements for core in each.cores}
        if masks and len(masks) < min(len(placements), int(share)):
            gain = max(1.0, self._gain_with(timings.workers))
            text = (
                f"The workers are pinned to {count(len(masks), 'core')} of {self._cores.allowed}, as some libraries do "
                "when they are imported. Unset OMP_PROC_BIND, GOMP_CPU_AFFINITY and KMP_AFFINITY, or call "
                f"os.sched_setaffinity in worker_init_fn: {_faster(gain)}."
            )
            return _Remedy(text, gain)
        threads = sum(each.busy_threads for each in placements)
        if threads > max(len(placements), 1.5 * share):
            text = (
                f"Thread pools oversubscribe the cores: {count(len(placements), 'worker')} run {threads} busy threads "
                f"on {share:.3g}. Set OMP_NUM_THREADS=1, and give each library one thread, as with "
                "cv2.setNumThreads(0). The gain depends on the library."
            )
            return _Remedy(text)
        return None

    def _removing(self, stage: str, action: str, more: str = "") -> _Remedy:
        gain = self._total / max(self._total - self._seconds[stage], self._working / max(self._timings.workers, 1))
        return _Remedy(f"{action}: at best {_faster(gain)}.{more}", max(gain, 1.0))


def _faster(gain: float) -> str:
    return f"about {gain:.{0 if gain >= 10 else 1}f} times as fast"
