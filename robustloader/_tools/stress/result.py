"""The result of a stress run."""

from __future__ import annotations

import statistics
import textwrap
from collections import Counter, defaultdict
from typing import Any, Iterator

from ..._text import count, duration, one_line
from .checks import PROMISES, Breach
from .schedule import LAYOUTS, Kind, Round, span_of
from .trial import Observation


class Result:
    """`ok`, `str()` and `as_dict()` are public."""

    def __init__(self, seed: int, command: str, notes: tuple[str, ...]) -> None:
        self._seed = seed
        self._command = command
        self._notes = notes
        self._rounds: list[int] = []
        self._injected: Counter[tuple[Kind, str]] = Counter()
        self._survived: Counter[Kind] = Counter()
        self._pauses: defaultdict[Kind, list[float]] = defaultdict(list)
        self._breaches: list[tuple[Round, Breach]] = []
        self._with_torch: dict[Kind, str] = {}
        self._seconds = 0.0
        self._was_interrupted = False

    @property
    def ok(self) -> bool:
        """Whether every promise held."""
        return not self._breaches

    @property
    def _faults(self) -> int:
        return sum(self._injected.values())

    def _add(self, plan: Round, observations: list[Any], breaches: list[Breach]) -> None:
        self._rounds.append(plan.number)
        self._breaches += [(plan, breach) for breach in breaches]
        for rank, seen in enumerate(observations):
            if not isinstance(seen, Observation):
                self._injected.update((fault.kind, plan.layout) for fault in plan.faults if fault.rank == rank)
                continue
            for fault, (pid, _) in zip(seen.faults, seen.victims):
                if not pid:
                    continue
                self._injected[fault.kind, plan.layout] += 1
                self._survived[fault.kind] += not breaches
                waits = [batch.waited for batch in seen.delivered[fault.batch - 1 :][: span_of(fault.kind)]]
                if not breaches and fault.kind is not Kind.TRAINER:
                    self._pauses[fault.kind].append(max([*waits, seen.waited_for_error]))

    def as_dict(self) -> dict[str, Any]:
        rounds = self._rounds
        extent = f"--round {rounds[0]}" if len(rounds) == 1 else f"--rounds {len(rounds)}"
        return {
            "ok": self.ok,
            "seed": self._seed,
            "rounds": len(rounds),
            "seconds": round(self._seconds, 1),
            "injected": self._faults,
            "survived": sum(self._survived.values()),
            "faults": list(self._rows()),
            "breaches": [
                {
                    "promise": breach.promise,
                    "round": plan.number,
                    "layout": plan.layout,
                    "what": breach.text,
                    "repeat": f"{self._command} --round {plan.number}",
                }
                for plan, breach in self._breaches
            ],
            "notes": list(self._notes),
            "interrupted": self._was_interrupted,
            "repeat": f"{self._command} {extent}" if rounds else self._command,
        }

    def _rows(self) -> Iterator[dict[str, Any]]:
        for kind in Kind:
            by_layout, pauses = {layout: self._injected[kind, layout] for layout in LAYOUTS}, self._pauses[kind]
            if any(by_layout.values()) or kind in self._with_torch:
                yield {
                    "fault": kind.value,
                    "injected": sum(by_layout.values()),
                    "injected_in": by_layout,
                    "survived": self._survived[kind],
                    "median_recovery_seconds": round(statistics.median(pauses), 4) if pauses else None,
                    "longest_recovery_seconds": round(max(pauses), 4) if pauses else None,
                    "torch": self._with_torch.get(kind),
                }

    def __str__(self) -> str:
        return "\n".join(_as_text(self.as_dict()))


def _as_text(result: dict[str, Any]) -> Iterator[str]:
    layouts = "".join(f"{layout:>11}" for layout in LAYOUTS)
    yield f"{'':22}{'injected in':>33}{'':10}{'recovery, ms':>17}"
    yield f"{'fault':22}{layouts}{'survived':>10}{'median':>8}{'longest':>9}"
    for row in result["faults"]:
        counts = "".join(f"{row['injected_in'][layout] or '-':>11}" for layout in LAYOUTS)
        median, longest = (row[f"{name}_recovery_seconds"] for name in ("median", "longest"))
        times = f"{'-':>8}{'-':>9}" if median is None else f"{1000 * median:8.0f}{1000 * longest:9.0f}"
        yield f"{row['fault']:22}{counts}{row['survived']:10}{times}"
    if compared := [row for row in result["faults"] if row["torch"]]:
        yield "\nWith torch's loader:"
        yield from (f"{row['fault']:22} {row['torch']}" for row in compared)
    yield ""
    yield from (textwrap.fill(note, 100) for note in result["notes"])
    for breach in result["breaches"]:
        yield f"BROKEN: promise {breach['promise']} ({PROMISES[breach['promise']]}), in round {breach['round']}"
        yield f"  {breach['layout']}: {one_line(breach['what'], 2000)}\n  To repeat it: {breach['repeat']}"
    verdict = "Every promise held." if result["ok"] else "A promise was broken."
    if result["ok"] and not result["injected"]:
        verdict = "No fault was injected, so only a clean epoch was checked."
    yield (
        f"{result['survived']} of {count(result['injected'], 'fault')} survived, in {count(result['rounds'], 'round')} "
        f"and {duration(result['seconds'])}{', until interrupted' * result['interrupted']}. {verdict}"
    )
    yield f"Seed {result['seed']}. To repeat the run: {result['repeat']}"
