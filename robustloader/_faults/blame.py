"""What to do about a dead worker.

A crash, a hang or running out of memory on a sample is one more attempt on that sample's ladder
(`_faults/ladder.py`). The rules here are for deaths that point at no sample:

1. A kill from outside proves nothing. Five deaths in a row with no progress end the run, and so do two crashes while
   starting.
2. If different samples deadlock at one line, the fork is at fault. The trainer forks once more, since one of its
   threads may have held a lock at that moment. After that the run ends.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Hashable

from .ladder import FAMILIAR, Attempt, Cause, Situation, Step, next_step
from .records import ON_A_SAMPLE, WHOLE_BATCH, Death, Phase

DEATHS_WITHOUT_PROGRESS = 5
_CRASHES_WHILE_STARTING = 2
_DEADLOCKS, _DEADLOCKS_AMONG_GOOD_SAMPLES = 2, 3  # of different samples at one line
_DEADLY_FIRST_KEYS = 3  # of a stream, which can't be asked for later ones
_PYTHONS_LOCKS = "multiprocessing/synchronize.py"


class Verdict(Enum):
    REDO = auto()
    REDRAW = auto()  # redo, with new random numbers for the suspect
    CONVICT = auto()
    OUTAGE = auto()
    FORK_AGAIN = auto()
    CANNOT_START = auto()
    NO_PROGRESS = auto()
    NOTHING_LOADS = auto()
    DEADLOCK = auto()
    LOCK_HELD = auto()

    @property
    def ends_the_run(self) -> bool:
        return self.value >= Verdict.CANNOT_START.value


@dataclass
class Evidence:
    """The deaths on one job. A suspect is a position in the batch, `WHOLE_BATCH`, or a key of `guarded`."""

    attempts: dict[Hashable, tuple[Attempt, ...]] = field(default_factory=dict)
    deaths: dict[Hashable, list[Death]] = field(default_factory=dict)
    of_controls: tuple[Attempt, ...] = ()  # since a worker last died elsewhere
    furthest: int = -1  # the highest position at which a worker has died while loading
    loaded: int = 0  # the positions below this one have loaded
    is_split: bool = False  # each sample goes through the batch-wide steps alone first

    def typical_death(self, suspect: Hashable) -> Death:
        """The latest death with the commonest reason, and in a tie a crash: a busy machine can cause a hang."""
        deaths = self.deaths[suspect]
        reasons = Counter(each.reason for each in deaths)
        return max(reversed(deaths), key=lambda each: (reasons[each.reason], each.reason == "crash"))

    def forget(self, *suspects: Hashable) -> None:
        for suspect in suspects:
            self.attempts.pop(suspect, None)
            self.deaths.pop(suspect, None)


class Blame:
    def __init__(self, convictions: Counter[str], has_delivered: bool, forked: bool, has_keys: bool) -> None:
        """`convictions` counts the samples convicted at each stack, over the loader's life."""
        self._convictions = convictions
        self._forked = forked
        self._has_keys = has_keys
        self._streaks: Counter[int] = Counter()
        self._start_crashes: Counter[int] = Counter()
        self._deadlocks: defaultdict[str, set[Hashable]] = defaultdict(set)
        self._forked_again_for: str | None = None  # the line of that deadlock
        self._deaths = self._convicted = 0
        self._anything_loaded = self.any_batch_done = has_delivered

    def note_result(self, worker: int, loaded: bool) -> None:
        if loaded:
            self._anything_loaded = self.any_batch_done = True
        if self._deaths:
            self._streaks[worker] = self._start_crashes[worker] = 0

    def is_familiar(self, death: Death) -> bool:
        return self._convictions[death.trace] >= FAMILIAR

    def judge(
        self, death: Death, evidence: Evidence | None, suspect: Hashable, key: Hashable, is_quarantined: bool = False
    ) -> Verdict:
        """`evidence` is for the job that the worker was on. `key` identifies the sample, and is None if it has none."""
        self._deaths += 1
        self._anything_loaded |= bool(death.passed)
        if death.phase in (Phase.IDLE, Phase.WAITING) and evidence is None:
            return Verdict.REDO  # the worker had no job
        if death.deadlocked and self._forked and self._is_the_forks_fault(death, key):
            verdict = Verdict.FORK_AGAIN if self._forked_again_for is None else Verdict.DEADLOCK
            self._forked_again_for = death.place
            for counts in (self._deadlocks, self._streaks, self._start_crashes):
                counts.clear()
            return verdict
        if evidence is None or death.reason is None:
            return self._without_progress(death, evidence)
        if self._is_on_a_control(death, evidence, suspect):
            return self._after_a_control(death, evidence)
        if death.phase not in (*ON_A_SAMPLE, Phase.BATCH) or (death.phase is Phase.BATCH and not self._has_keys):
            return self._without_progress(death, evidence)
        verdict = self._climb(death, evidence, suspect, key is not None, is_quarantined)
        if verdict is Verdict.REDO and death.phase is Phase.LOADING and 0 <= death.position < evidence.furthest:
            return self._without_progress(death, evidence)  # crashes all over a batch are no one sample's
        if verdict is not Verdict.REDO or self._got_further(death, evidence):
            self._streaks[death.worker] = 0
        return verdict

    def _is_the_forks_fault(self, death: Death, key: Hashable) -> bool:
        if death.place == self._forked_again_for:
            return True
        samples = self._deadlocks[death.place]
        samples.add(key if key is not None else (death.phase, death.job if death.phase is Phase.BATCH else death.pid))
        has_others_loaded = bool(death.passed) and (self._has_keys or key is not None)
        return len(samples) >= (_DEADLOCKS_AMONG_GOOD_SAMPLES if has_others_loaded else _DEADLOCKS)

    def _is_on_a_control(self, death: Death, evidence: Evidence, suspect: Hashable) -> bool:
        """A sample of the batch that had loaded before serves as one."""
        had_loaded = death.phase in ON_A_SAMPLE and 0 <= death.position < evidence.loaded
        if not self._has_keys:  # its first batch is read again with no seek
            is_first = not (death.passed or self.any_batch_done or suspect in evidence.attempts)
            had_loaded = death.phase in ON_A_SAMPLE and is_first and evidence.loaded > 0
        if death.reason == "hang":
            return death.phase is Phase.CONTROL or had_loaded
        if not self._has_keys:  # SIGBUS is how a mapped file fails. Other crashes may be of an untried draw.
            return "SIGBUS" in death.how and (death.phase is Phase.CONTROL or had_loaded)
        return death.phase is Phase.CONTROL and death.reason == "crash"

    def _after_a_control(self, death: Death, evidence: Evidence) -> Verdict:
        if death.reason == "hang" and _PYTHONS_LOCKS in death.place.replace("\\", "/"):
            return Verdict.LOCK_HELD  # a killed process never releases its lock
        is_slow = death.reason == "hang" and not death.deadlocked
        evidence.of_controls += (Attempt(Step.CONTROLS, Cause.HANG if is_slow else Cause.CRASH),)
        if next_step(evidence.of_controls, Situation()).step is not Step.WAIT_FOR_STORAGE:
            return Verdict.REDO
        cured = range(evidence.loaded if self._has_keys else 0)  # these must keep the new random numbers that they got
        evidence.forget(*(suspect for suspect in evidence.attempts if suspect not in cured))
        self._streaks[death.worker] = 0
        return Verdict.OUTAGE

    def _climb(
        self, death: Death, evidence: Evidence, suspect: Hashable, has_key: bool, is_quarantined: bool
    ) -> Verdict:
        situation = Situation(
            has_controls=bool(death.passed) or not self._has_keys,  # a stream's replay has read its earlier items
            is_quarantined=is_quarantined,
            is_batch=suspect == WHOLE_BATCH and not evidence.is_split,
        )
        evidence.of_controls = ()
        self._forget_those_passed(death, evidence)
        # The dead process took the steps that the ladder gave it.
        attempts = evidence.attempts.get(suspect, ())
        if next_step(attempts, situation).step is Step.CONTROLS:
            attempts += (Attempt(Step.CONTROLS),)
        step = Step.REDRAW if next_step(attempts, situation).step is Step.REDRAW else Step.LOAD
        # A crash is cheap to try with new random numbers. Other deaths get them only if the dataset is seen to draw.
        may_be_the_draw = (has_key or self._has_keys) and (death.reason == "crash" or death.draws)
        attempts += (Attempt(step, Cause.CRASH if death.reason == "crash" else Cause.HANG, "death", may_be_the_draw),)
        evidence.attempts[suspect] = attempts
        evidence.deaths.setdefault(suspect, []).append(death)

        step = next_step(attempts, situation).step
        evidence.is_split |= step is Step.SPLIT
        if step is not Step.QUARANTINE:
            return Verdict.REDRAW if step is Step.REDRAW else Verdict.REDO
        trace = evidence.typical_death(suspect).trace
        self._convictions[trace] += bool(trace) and not is_quarantined
        self._convicted += not is_quarantined
        is_hopeless = not self._has_keys and not self._anything_loaded and self._convicted >= _DEADLY_FIRST_KEYS
        return Verdict.NOTHING_LOADS if is_hopeless else Verdict.CONVICT

    def _forget_those_passed(self, death: Death, evidence: Evidence) -> None:
        """A sample that has loaded since it killed a worker starts afresh, unless it took new random numbers."""
        if not self._has_keys:
            evidence.loaded = max(evidence.loaded, death.passed)
        if not self._has_keys or death.phase is Phase.BATCH:
            return
        if death.phase is Phase.SIFTING:  # this sample explains the batch's deaths
            evidence.forget(WHOLE_BATCH)
        if death.passed == death.position:
            evidence.loaded = max(evidence.loaded, death.position)
            evidence.forget(*(at for at in range(death.position) if len(evidence.attempts.get(at, ())) == 1))

    @staticmethod
    def _got_further(death: Death, evidence: Evidence | None) -> bool:
        if evidence is None or death.phase is not Phase.LOADING or death.position <= evidence.furthest:
            return False
        evidence.furthest = death.position
        return True

    def _without_progress(self, death: Death, evidence: Evidence | None) -> Verdict:
        worker = death.worker
        if death.phase is Phase.STARTING and death.reason is not None:
            self._start_crashes[worker] += 1
            if self._start_crashes[worker] >= _CRASHES_WHILE_STARTING:
                return Verdict.CANNOT_START
        self._streaks[worker] = 1 if self._got_further(death, evidence) else self._streaks[worker] + 1
        return Verdict.NO_PROGRESS if self._streaks[worker] >= DEATHS_WITHOUT_PROGRESS else Verdict.REDO
