"""Playing one round, with our loader or with torch's."""

from __future__ import annotations

from typing import Any

from .._text import count, duration, one_line
from .checks import Breach, breaches_in
from .material import Material
from .schedule import Kind, Round, round_of_one
from .trial import Observation, TorchLoader, Trial
from .warden import TIME_TO_LEAVE, supervise

_TORCHS_PATIENCE = 0.3  # of ours; more than the 5 s between its looks at its workers


def play(plan: Round, material: Material, loader_class: Any) -> tuple[list[Any], list[Breach]]:
    """Each rank's observation, and the promises that were broken."""
    verdict = supervise([Trial(material, plan, rank, loader_class) for rank in range(plan.ranks)], material.patience)
    return verdict.results, list(breaches_in(verdict, plan, material))


def fate_of_torch(seed: int, kind: Kind, material: Material) -> str:
    if kind is Kind.SUPERVISOR:
        return "has no supervisor"
    patience = _TORCHS_PATIENCE * material.patience
    trial = Trial(material, round_of_one(seed, kind, material.data.is_stream), 0, TorchLoader)
    verdict = supervise([trial], patience, is_quiet=True)
    (seen,) = verdict.results
    if verdict.is_stuck:
        return f"hung: no batch and no error in {duration(patience)}"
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
