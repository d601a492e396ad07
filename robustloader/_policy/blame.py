"""What to do about a dead worker.

1. One death proves nothing: the OOM killer and operators strike at random.
2. Two deaths on one sample convict it, if a sample known to be good loaded between them.
3. Two deaths in a step that takes the whole batch call for sifting: each sample goes through alone.
4. If the good sample hangs too, no sample is at fault. Wait for the storage, or name the lock.
5. If three samples die at one line before any has loaded, no sample is at fault either.
6. Five deaths running with no progress end the run; so do two crashes while starting.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Hashable

from .faults import ON_A_SAMPLE, Death, Phase

DEATHS_WITHOUT_PROGRESS = 5
_CRASHES_WHILE_STARTING = 2
_SAMPLES_AT_ONE_LINE = 3
_WHOLE_BATCH = -1
_LOCK_SIGNS = ("synchronize.py", "acquire", "lock")


class Verdict(Enum):
    REDO = auto()
    CONVICT = auto()  # the sample at the death's position
    OUTAGE = auto()
    # The rest end the run.
    CANNOT_START = auto()
    NO_PROGRESS = auto()
    NOTHING_LOADS = auto()
    LOCK_HELD = auto()


@dataclass
class Case:
    """What is known against the samples of one batch."""

    strikes: Counter[int] = field(default_factory=Counter)
    furthest: int = -1
    sift: bool = False
    check_first: bool = False  # load a good sample before the next try
    after_outage: bool = False


class Blame:
    def __init__(self) -> None:
        self._streaks: Counter[int] = Counter()
        self._start_crashes: Counter[int] = Counter()
        self._deaths = 0
        self.anything_loaded = False
        self._samples_at: defaultdict[str, set[Hashable]] = defaultdict(set)

    def note_result(self, worker: int, loaded: bool) -> None:
        self.anything_loaded |= loaded
        if self._deaths:
            self._streaks[worker] = self._start_crashes[worker] = 0

    def judge(self, death: Death, case: Case | None, sample: Hashable) -> Verdict:
        """`case` is for the batch that the worker was on, and `sample` for the death's position."""
        self._deaths += 1
        self.anything_loaded |= bool(death.passed)
        worker = death.worker
        if death.phase in (Phase.IDLE, Phase.WAITING) and case is None:
            return Verdict.REDO  # it owed nothing
        if case is not None and death.reason == "hang" and _had_loaded(death, case):
            case.strikes.clear()
            return Verdict.LOCK_HELD if _waits_for_lock(death) else Verdict.OUTAGE
        if death.phase is Phase.STARTING and death.reason is not None:
            self._start_crashes[worker] += 1
            if self._start_crashes[worker] >= _CRASHES_WHILE_STARTING:
                return Verdict.CANNOT_START
        if case is not None and death.phase is Phase.LOADING and death.position > case.furthest:
            case.furthest = death.position
            self._streaks[worker] = 0
        if case is not None and death.reason is not None:
            verdict = self._strike(death, case, sample)
            if verdict is not Verdict.REDO:
                self._streaks[worker] = 0
                return verdict
        self._streaks[worker] += 1
        return Verdict.NO_PROGRESS if self._streaks[worker] >= DEATHS_WITHOUT_PROGRESS else Verdict.REDO

    def _strike(self, death: Death, case: Case, sample: Hashable) -> Verdict:
        if death.phase not in (*ON_A_SAMPLE, Phase.BATCH):
            return Verdict.REDO
        case.check_first = True
        suspect = _WHOLE_BATCH if death.phase is Phase.BATCH else death.position
        case.strikes[suspect] += 1
        # Workers that stall together point at the storage, so that takes one more try to believe.
        proven = case.strikes[suspect] >= (3 if death.crowded else 2) or death.phase is Phase.SIFTING
        if suspect == _WHOLE_BATCH:
            case.sift |= proven
            return Verdict.REDO
        if not self.anything_loaded:
            self._samples_at[death.place].add(sample)
            if proven and len(self._samples_at[death.place]) >= _SAMPLES_AT_ONE_LINE:
                return Verdict.NOTHING_LOADS
        return Verdict.CONVICT if proven else Verdict.REDO


def _had_loaded(death: Death, case: Case) -> bool:
    return death.phase is Phase.WITNESS or (death.phase is Phase.LOADING and 0 <= death.position < case.furthest)


def _waits_for_lock(death: Death) -> bool:
    """A lock whose holder was killed is never released, so waiting would be of no use."""
    if "threading.py" in death.place:  # a wait for another thread, whose locks are no older than this process
        return False
    words = "".join(char if char.isalnum() or char == "." else " " for char in death.place.lower()).split()
    return any(word == sign or word.endswith("." + sign) for word in words for sign in _LOCK_SIGNS)
