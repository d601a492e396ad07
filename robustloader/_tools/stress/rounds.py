"""Playing one round, with our loader or with torch's."""

from __future__ import annotations

from typing import Any

from ..._text import count, duration, one_line
from .checks import Breach, breaches_in
from .schedule import Kind, Round, round_of_one
from .trainers import TIME_TO_LEAVE, supervise
from .trial import Observation, TorchLoader, Trial
from .workload import Workload

_TORCHS_SHARE_OF_TIME = 0.3  # of `stuck_after`; longer than the 5 s between torch's checks on its workers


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
