"""What to do about a dead worker.

1. One death proves nothing: the OOM killer and operators strike at random.
2. Two deaths on one sample, with a good sample loaded between them, point at the sample or its random draw.
   It gets two new draws, and is convicted if it kills a worker on those too.
3. Once three samples are convicted at one stack, one death there convicts another.
4. Two deaths in a step that takes the whole batch call for sifting: each sample goes through alone.
5. If the good sample dies too, no sample is at fault. Wait for the storage, or name the lock.
6. If different samples die at one line before any batch is done, keys from elsewhere in the dataset are tried.
   If those die too, the fault is the code's or the fork's.
7. Five deaths running with no progress end the run; so do two crashes while starting.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Hashable

from .faults import CONVICTIONS_AT_A_LINE, ON_A_SAMPLE, WHOLE_BATCH, Death, Phase

DEATHS_WITHOUT_PROGRESS = 5
_CRASHES_WHILE_STARTING = 2
_SAMPLES_AT_ONE_LINE = 3
_NEW_DRAWS = 2
_GOOD_SAMPLE_CRASHES = 3
_TRIALS_THAT_HANG, _TRIALS_THAT_CRASH = 2, 6
_PYTHONS_LOCKS = "multiprocessing/synchronize.py"


class Verdict(Enum):
    REDO = auto()
    REDRAW = auto()  # with new random numbers at the death's position
    CONVICT = auto()  # the sample at the death's position
    OUTAGE = auto()
    TRY_ELSEWHERE = auto()  # in the dataset, before going on
    CANNOT_START = auto()
    NO_PROGRESS = auto()
    NOTHING_LOADS = auto()
    LOCK_HELD = auto()

    @property
    def ends_the_run(self) -> bool:
        return self in (Verdict.CANNOT_START, Verdict.NO_PROGRESS, Verdict.NOTHING_LOADS, Verdict.LOCK_HELD)


@dataclass
class Evidence:
    """What is known against the samples of one batch."""

    strikes: Counter[int] = field(default_factory=Counter)
    redraws: dict[int, tuple[int, str]] = field(default_factory=dict)  # as in `Job`
    unconfirmed: set[int] = field(default_factory=set)  # convicted, with no good sample loaded since
    furthest: int = -1
    good_sample_crashes: int = 0  # in a row
    sift: bool = False
    check_first: bool = False  # load a good sample before the next try
    after_outage: bool = False
    is_trial: bool = False  # of keys from elsewhere in the dataset

    def note_outage(self) -> set[int]:
        """Forget what the outage may explain. Gives the convictions to take back."""
        self.strikes.clear()
        if self.redraws:  # the deaths that they cured will come again, and are no sign of an outage
            self.redraws, self.furthest = {}, -1
        self.check_first = self.after_outage = True
        doubted, self.unconfirmed = self.unconfirmed, set()
        return doubted


class Blame:
    def __init__(self, convictions: Counter[str], has_delivered: bool, forked: bool, has_keys: bool) -> None:
        """`convictions` counts the samples convicted at each stack, over the loader's life."""
        self._convictions = convictions
        self._forked = forked
        self._has_keys = has_keys
        self.trials = 0  # of keys outside the batches that are under way
        self._streaks: Counter[int] = Counter()
        self._start_crashes: Counter[int] = Counter()
        self._deaths = self._failed_trials = 0
        self.anything_loaded = self.any_batch_done = has_delivered
        self._samples_at: defaultdict[str, set[Hashable]] = defaultdict(set)

    def note_result(self, worker: int, loaded: bool) -> None:
        if loaded:
            self.anything_loaded = self.any_batch_done = True
        if self._deaths:
            self._streaks[worker] = self._start_crashes[worker] = 0

    def is_known(self, death: Death) -> bool:
        """Whether so many samples have been convicted at its stack that one death there is enough."""
        return self.anything_loaded and self._convictions[death.trace] >= CONVICTIONS_AT_A_LINE

    def judge(
        self, death: Death, evidence: Evidence | None, sample: Hashable, can_try_elsewhere: bool = False
    ) -> Verdict:
        """`case` is for the batch that the worker was on, and `sample` for the death's position."""
        self._deaths += 1
        self.anything_loaded |= bool(death.passed)
        worker = death.worker
        if death.phase in (Phase.IDLE, Phase.WAITING) and evidence is None:
            return Verdict.REDO  # it owed nothing
        if evidence is not None and self._had_loaded(death, evidence):
            evidence.good_sample_crashes += death.reason == "crash"
            if (
                death.reason == "crash"
                and evidence.good_sample_crashes < _GOOD_SAMPLE_CRASHES
                and not evidence.after_outage
            ):
                return Verdict.REDO  # it has new random numbers each time, which may be what crashed
            evidence.strikes.clear()
            is_on_a_lock = death.reason == "hang" and _PYTHONS_LOCKS in death.place
            return Verdict.LOCK_HELD if is_on_a_lock else Verdict.OUTAGE  # a killed holder never releases it
        if death.phase is Phase.STARTING and death.reason is not None:
            self._start_crashes[worker] += 1
            if self._start_crashes[worker] >= _CRASHES_WHILE_STARTING:
                return Verdict.CANNOT_START
        if evidence is not None and death.phase is Phase.LOADING and death.position > evidence.furthest:
            evidence.furthest = death.position
            self._streaks[worker] = 0
        if evidence is not None and death.reason is not None and death.phase in (*ON_A_SAMPLE, Phase.BATCH):
            verdict = (
                self._after_trial(death)
                if evidence.is_trial
                else self._strike(death, evidence, sample, can_try_elsewhere)
            )
            if verdict is not Verdict.REDO:
                self._streaks[worker] = 0
                return verdict
        self._streaks[worker] += 1
        return Verdict.NO_PROGRESS if self._streaks[worker] >= DEATHS_WITHOUT_PROGRESS else Verdict.REDO

    def _had_loaded(self, death: Death, evidence: Evidence) -> bool:
        if death.reason == "hang":
            is_earlier = death.phase is Phase.LOADING and 0 <= death.position < evidence.furthest
            return is_earlier or death.phase is Phase.KNOWN_GOOD
        # SIGBUS is how a mapped file fails. A stream makes untried draws in this phase too, which may crash.
        return death.phase is Phase.KNOWN_GOOD and death.reason == "crash" and (self._has_keys or "SIGBUS" in death.how)

    def _after_trial(self, death: Death) -> Verdict:
        self._failed_trials += 1
        enough = _TRIALS_THAT_HANG if death.reason == "hang" else _TRIALS_THAT_CRASH
        is_hopeless = self._failed_trials >= enough and not self.any_batch_done
        return Verdict.NOTHING_LOADS if is_hopeless else Verdict.TRY_ELSEWHERE

    def _strike(self, death: Death, evidence: Evidence, sample: Hashable, can_try_elsewhere: bool) -> Verdict:
        assert death.reason is not None
        evidence.check_first, evidence.good_sample_crashes = True, 0
        evidence.unconfirmed.clear()
        suspect = WHOLE_BATCH if death.phase is Phase.BATCH else death.position
        evidence.strikes[suspect] += 1
        # Workers that stall together point at the storage, so that takes one more try to believe.
        proven = evidence.strikes[suspect] >= (3 if death.crowded else 2) or death.phase is Phase.SIFTING
        if self._looks_general(death, evidence, suspect, sample):
            if can_try_elsewhere:
                return Verdict.TRY_ELSEWHERE
            if proven:
                return Verdict.NOTHING_LOADS
        if suspect == WHOLE_BATCH and not evidence.sift:
            evidence.sift = proven
            return Verdict.REDO
        if suspect == WHOLE_BATCH or not self.is_known(death):
            if not proven:
                return Verdict.REDO
            made = evidence.redraws.get(suspect, (0, ""))[0]
            if made < _NEW_DRAWS and self._may_be_the_draw(death):
                evidence.redraws[suspect] = (made + 1, death.reason)
                return Verdict.REDRAW
        if suspect == WHOLE_BATCH:
            return Verdict.REDO
        evidence.redraws.pop(suspect, None)
        evidence.unconfirmed.add(suspect)
        self._convictions[death.trace] += bool(death.trace)
        return Verdict.CONVICT

    def _may_be_the_draw(self, death: Death) -> bool:
        """A crash is cheap to try again. A hang or a loss of memory is worth it only for a dataset that draws."""
        has_a_key = self._has_keys or bool(death.note)
        return has_a_key and (death.reason == "crash" or death.draws)

    def _looks_general(self, death: Death, evidence: Evidence, suspect: int, sample: Hashable) -> bool:
        """A library that doesn't survive a fork may hang only on the samples that are large enough for its threads."""
        may_be_the_fork = self._forked and death.reason == "hang" and self._has_keys
        if self.any_batch_done or (self.anything_loaded and not may_be_the_fork):
            return False
        if suspect == WHOLE_BATCH:
            if not may_be_the_fork:
                return False
            if evidence.sift:  # each sample has passed alone
                return True
            sample = (WHOLE_BATCH, death.job)
        self._samples_at[death.place].add(sample)
        return len(self._samples_at[death.place]) >= _SAMPLES_AT_ONE_LINE
