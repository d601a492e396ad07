"""Running rounds until there have been enough."""

from __future__ import annotations

import itertools
import os
import shlex
import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Iterator

from ..._api.loader import DataLoader
from ..._text import count, duration, one_line, show_key
from ..scan.scanner import Data
from .checks import Breach, breaches_in
from .schedule import ROUNDS_IN_A_CYCLE, Kind, Round, round_at, round_of_one
from .trainers import TIME_TO_LEAVE, supervise
from .trial import Observation, TorchLoader, Trial
from .workload import Workload, builtin

if TYPE_CHECKING:  # these import what only Linux has
    from .result import Result
_TORCHS_SHARE_OF_TIME = 0.3  # of `stuck_after`; longer than the 5 s between torch's checks on its workers


@dataclass(frozen=True)
class Extent:
    """How long a stress run lasts. The first field that is set decides."""

    only_round: int | None = None
    rounds: int | None = None
    faults: int | None = None
    seconds: float = 30.0

    def numbers(self, result: Result) -> Iterator[int]:
        if self.only_round is not None:
            return iter([self.only_round])
        return itertools.takewhile(lambda number: self.share_done(number, result) < 1, itertools.count())

    def share_done(self, rounds: int, result: Result) -> float:
        if self.only_round is not None or self.rounds is not None:
            return rounds / (self.rounds or 1)
        if self.faults is not None:
            return result._faults / self.faults
        return min(rounds / ROUNDS_IN_A_CYCLE, result._seconds / self.seconds if self.seconds else 1)


def stress(dataset: Any = None, *, seed: int | None = None, duration: float = 30, compare: bool = False) -> Result:
    """Load `dataset` with real workers under seeded faults, and check the five promises against torch.

    Args:
        dataset: A dataset, or a DataLoader for its `collate_fn` too. The default is a built-in one.
        duration: Seconds after which no round is started, once each kind of round has had its turn.
        compare: Also see how torch's loader fares on each fault.

    Returns:
        A result with `ok` and `as_dict()`, which prints as a table.
    """
    if not isinstance(duration, (int, float)) or not duration >= 0:
        raise ValueError(f"duration must be a number of seconds, 0 or more, not {show_key(duration)}")
    if seed is not None and (not isinstance(seed, int) or seed < 0):
        raise ValueError(f"seed must be an int, 0 or more, or None, not {show_key(seed)}")
    result = run(dataset, None if dataset is None else "DATASET", seed, Extent(seconds=duration), compare)
    if result._was_interrupted:
        raise KeyboardInterrupt
    return result


def run(
    dataset: Any,
    target: str | None,
    seed: int | None,
    extent: Extent,
    compare: bool = False,
    on_progress: Callable[[float, int], None] = lambda share, faults: None,
) -> Result:
    if not sys.platform.startswith("linux"):
        raise NotImplementedError("the stress harness needs Linux")
    from .result import Result
    from .survey import survey

    seed = int.from_bytes(os.urandom(3), "big") if seed is None else seed
    workload = builtin() if dataset is None else survey(Data.of(dataset), seed)
    command = shlex.join(["robustloader", "stress", *filter(None, [target]), "--seed", str(seed)])
    result, began = Result(seed, command, workload.notes), time.monotonic()
    try:
        for number in extent.numbers(result):
            plan = round_at(seed, number, workload.is_builtin, workload.data.is_stream)
            result._add(plan, *play(plan, workload, DataLoader))
            result._seconds = time.monotonic() - began
            on_progress(min(1.0, extent.share_done(len(result._rounds), result)), result._faults)
        for kind in Kind if compare else ():
            result._with_torch[kind] = fate_of_torch(seed, kind, workload)
            result._seconds = time.monotonic() - began
    except KeyboardInterrupt:
        result._was_interrupted = True
    return result


# Playing one round, with our loader or with torch's.


def play(plan: Round, workload: Workload, loader_class: Any) -> tuple[list[Any], list[Breach]]:
    """Each rank's observation, and the promises that were broken."""
    verdict = supervise([Trial(workload, plan, rank, loader_class) for rank in range(plan.ranks)], workload.stuck_after)
    return verdict.results, list(breaches_in(verdict, plan, workload))


def fate_of_torch(seed: int, kind: Kind, workload: Workload) -> str:
    if kind is Kind.SUPERVISOR:
        return "has no supervisor"
    stuck_after = _TORCHS_SHARE_OF_TIME * workload.stuck_after
    trial = Trial(workload, round_of_one(seed, kind, workload.data.is_stream), 0, TorchLoader)
    verdict = supervise([trial], stuck_after, is_quiet=True)
    (seen,) = verdict.results
    if verdict.is_stuck:
        return f"hung: no batch and no error in {duration(stuck_after)}"
    if kind is Kind.TRAINER:
        left = count(len(verdict.left_behind), "process", "processes")
        return f"left {left} running after {duration(TIME_TO_LEAVE)}"
    if not isinstance(seen, Observation):
        return f"ended the trainer: {one_line(seen.strip().splitlines()[-1], 100) if seen else verdict.statuses[0]}"
    if seen.error is not None:
        return f"raised {seen.error.partition(':')[0]} after {len(seen.delivered)} of {len(seen.clean)} batches"
    if seen.leak_went_unchecked:
        return "let the worker grow, until the harness stopped the leak"
    return "survived" if len(seen.delivered) == len(seen.clean) else "ended the epoch short, with no error"
