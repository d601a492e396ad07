"""What to do about a dead worker.

1. One death proves nothing: the OOM killer and operators strike at random.
2. Two deaths on one sample, with a good sample loaded between them, point at the sample or its random draw.
   The sample gets two new draws, and is convicted (quarantined) if it kills a worker on those too.
3. Once three samples have been convicted with the same stack trace, one death with that trace convicts another.
4. After two deaths in a batch-wide step, the batch is sifted: each sample goes through that step alone.
5. If a known good sample dies too, no sample is at fault. Wait for the storage, or report the stuck lock.
6. If different samples die at one line before any batch is done, keys from elsewhere in the dataset are tried.
   If those die too, the fault is in the code, or comes from forking.
7. Five deaths in a row with no progress end the run, not counting crashes and hangs on the furthest sample reached.
   So do two crashes while starting.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Hashable

from .._faults.records import CONVICTIONS_AT_A_LINE, ON_A_SAMPLE, WHOLE_BATCH, Death, Phase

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
    TRY_ELSEWHERE = auto()  # try keys from elsewhere in the dataset before going on
    CANNOT_START = auto()
    NO_PROGRESS = auto()
    NOTHING_LOADS = auto()
    LOCK_HELD = auto()

    @property
    def ends_the_run(self) -> bool:
        return self in (Verdict.CANNOT_START, Verdict.NO_PROGRESS, Verdict.NOTHING_LOADS, Verdict.LOCK_HELD)


@dataclass
class Evidence:
    """What worker deaths have shown about the samples of one batch."""

    strikes: dict[int, list[Death]] = field(default_factory=dict)  # by position
    redraws: dict[int, tuple[int, str]] = field(default_factory=dict)  # as in `Job`
    unconfirmed: set[int] = field(default_factory=set)  # convicted, with no good sample loaded since
    furthest: int = -1  # the highest position at which a worker has died while loading
    good_sample_crashes: int = 0  # in a row
    sift: bool = False
    check_first: bool = False  # load a good sample before the next try
    after_outage: bool = False
    is_trial: bool = False  # the job is a trial of keys from elsewhere in the dataset

    def typical_death(self, position: int) -> Death:
        """The latest death there with the commonest reason, and in a tie a crash: a busy machine can cause a hang."""
        deaths = self.strikes[position]
        reasons = Counter(each.reason for each in deaths)
        return max(reversed(deaths), key=lambda each: (reasons[each.reason], each.reason == "crash"))

    def note_outage(self) -> set[int]:
        """Forget the deaths that the outage may explain. Returns the positions whose convictions are withdrawn."""
        self.strikes.clear()
        if self.redraws:  # without the redraws those deaths will recur, and must not be taken for an outage
            self.redraws, self.furthest = {}, -1
        self.check_first = self.after_outage = True
        doubted, self.unconfirmed = self.unconfirmed, set()
        self.furthest = min([self.furthest, *doubted])  # the doubted samples were passed over, and never loaded
        return doubted


class Blame:
    def __init__(self, convictions: Counter[str], has_delivered: bool, forked: bool, has_keys: bool) -> None:
        """`convictions` counts the samples convicted at each stack, over the loader's life."""
        self._convictions = convictions
        self._forked = forked
        self._has_keys = has_keys
        self.trials = 0  # trial jobs made so far, which load keys outside the pending batches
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
        """Whether so many samples have been convicted with this stack trace that one death is enough to convict."""
        return self.anything_loaded and self._convictions[death.trace] >= CONVICTIONS_AT_A_LINE

    def judge(
        self, death: Death, evidence: Evidence | None, sample: Hashable, can_try_elsewhere: bool = False
    ) -> Verdict:
        """`evidence` is for the batch that the worker was on, and `sample` identifies the sample it was loading."""
        self._deaths += 1
        self.anything_loaded |= bool(death.passed)
        worker = death.worker
        if death.phase in (Phase.IDLE, Phase.WAITING) and evidence is None:
            return Verdict.REDO  # the worker had no job
        if evidence is not None and self._had_loaded(death, evidence):
            evidence.good_sample_crashes += death.reason == "crash"
            if (
                death.reason == "crash"
                and evidence.good_sample_crashes < _GOOD_SAMPLE_CRASHES
                and not evidence.after_outage
            ):
                # The good sample gets new random numbers each time, and the draw may be what crashed.
                return Verdict.REDO
            evidence.strikes.clear()
            is_on_a_lock = death.reason == "hang" and _PYTHONS_LOCKS in death.place.replace("\\", "/")
            return Verdict.LOCK_HELD if is_on_a_lock else Verdict.OUTAGE  # a killed process never releases its lock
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
            if death.phase is Phase.LOADING and death.position == evidence.furthest:  # a few more give a verdict
                return verdict
        self._streaks[worker] += 1
        return Verdict.NO_PROGRESS if self._streaks[worker] >= DEATHS_WITHOUT_PROGRESS else Verdict.REDO

    def _had_loaded(self, death: Death, evidence: Evidence) -> bool:
        """Whether the worker died on a sample that had loaded before."""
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
        evidence.check_first, evidence.good_sample_crashes = True, 0
        evidence.unconfirmed.clear()
        suspect = WHOLE_BATCH if death.phase is Phase.BATCH else death.position
        evidence.strikes.setdefault(suspect, []).append(death)
        typical = evidence.typical_death(suspect)
        assert typical.reason is not None
        # Workers that stall together point at the storage, so a conviction then takes one more death.
        proven = len(evidence.strikes[suspect]) >= (3 if death.crowded else 2) or death.phase is Phase.SIFTING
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
            if made < _NEW_DRAWS and (self._may_be_the_draw(typical) or self._may_be_the_draw(death)):
                evidence.redraws[suspect] = (made + 1, typical.reason)
                return Verdict.REDRAW
        else:  # this death convicts by itself, so it is the one to record
            typical, evidence.strikes[suspect] = death, [death]
        if suspect == WHOLE_BATCH:
            return Verdict.REDO
        evidence.redraws.pop(suspect, None)
        evidence.unconfirmed.add(suspect)
        self._convictions[typical.trace] += bool(typical.trace)
        return Verdict.CONVICT

    def _may_be_the_draw(self, death: Death) -> bool:
        """Whether a new random draw is worth trying.

        A crash is cheap to try again. A hang or running out of memory is worth it only if the dataset draws random
        numbers.
        """
        has_a_key = self._has_keys or bool(death.note)
        return has_a_key and (death.reason == "crash" or death.draws)

    def _looks_general(self, death: Death, evidence: Evidence, suspect: int, sample: Hashable) -> bool:
        """Whether the deaths look like a fault of the code or of forking, and not of particular samples.

        A library that doesn't survive a fork may hang only on samples that are large enough for it to use threads.
        """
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
