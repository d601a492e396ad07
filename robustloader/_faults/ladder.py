"""What to do next about a sample that has failed.

A failure is an error, a None, a rejection by `validate`, a misfit in `collate_fn`, a crash, a hang or running out of
memory. All climb this ladder, for a map-style key and for a key of `guarded`:

|   | Question                                          | If so                                             |
|---|---------------------------------------------------|---------------------------------------------------|
| 1 | Is it the program's own error?                    | Raise it at once                                  |
| 2 | Does it load again from the same RNG state?       | Deliver it. A used-up worker is replaced first.   |
| 3 | Do the controls all fail too?                     | Wait for the storage, then raise                  |
| 4 | Does the error say that storage is unreachable?   | Wait for this sample, while `Patience` lasts      |
| 5 | Does it draw random numbers, and load with new?   | Deliver it                                        |
| 6 | None of these, and it fails after the controls    | Quarantine it                                     |

The controls are a few samples that have been delivered. If there are none yet, the sample is set aside until another
has loaded. A whole batch that fails climbs as far as row 3, and is then split into its samples.

`Heartbeat.attempt` sees to row 1 and to used-up workers, and `_fetch/climbing.py` takes the other steps. A
death ends the process that was taking them, so the trainer adds it to the sample's attempts (`_faults/blame.py`), and
those come to the next process with the job.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple, Sequence

from .backoff import retry_pause

FAMILIAR = 3  # after so many convictions at one line, there are no pauses there and a hang is ended sooner

_FIRST_WAIT = 5.0
_CRASHES_OF_CONTROLS = 3  # each has new random numbers, which may be what crashes
_MOST_KINDS = 8  # of failure, that are told apart for one sample
_DEADLY_REDRAWS = 2
_FEWEST_REDRAWS, _REDRAWS_AT_A_BAD_LINE, _MOST_REDRAWS = 3, 8, 32  # the last is enough when every second draw fails
_SECONDS_OF_REDRAWS = 5.0  # a failure can be slow


class Step(Enum):
    LOAD = auto()  # from the RNG state of its latest try
    CONTROLS = auto()
    WAIT_FOR_SAMPLE = auto()  # a pause, and then as LOAD
    REDRAW = auto()  # load with new random numbers
    WAIT_FOR_STORAGE = auto()  # and then start again
    SET_ASIDE = auto()
    SPLIT = auto()
    QUARANTINE = auto()


class Cause(Enum):
    UNREACHABLE = auto()
    CRASH = auto()
    HANG = auto()  # or running out of memory: a death that is slow to come
    OTHER = auto()


class Attempt(NamedTuple):
    """A step that was taken. Only a step of CONTROLS can have passed."""

    step: Step
    cause: Cause | None = None  # None if it passed
    kind: str = ""  # the same for failures with one cause
    drew: bool = False  # it drew random numbers, or may have
    ended: float = 0.0

    @property
    def is_death(self) -> bool:
        return self.cause in (Cause.CRASH, Cause.HANG)


class Situation(NamedTuple):
    retries: int = 2
    has_controls: bool = True
    is_quarantined: bool = False  # this is its one try of the epoch
    is_batch: bool = False
    is_searching: bool = False  # another sample is set aside, and none has loaded since
    is_hurried: bool = False  # a pause would be of no use
    convictions: int = 0  # at the line of the latest failure
    cured_by_redraws: int = 0  # likewise
    wait: float = 0.0  # seconds, from `Patience`


class Move(NamedTuple):
    step: Step
    pause: float = 0.0  # to make before it


class Patience(NamedTuple):
    """The time that has gone on failed waits for single samples, since such a sample last loaded."""

    spent: float = 0.0
    as_of: float = 0.0

    def next_wait(self, recovery_timeout: float) -> float:
        """Each failed wait doubles the next."""
        return max(0.0, min(_FIRST_WAIT + self.spent, recovery_timeout - self.spent))

    def after_failed_wait(self, began: float, ended: float) -> Patience:
        """Workers wait side by side, so time that is counted already isn't counted again."""
        return Patience(self.spent + max(0.0, ended - max(began, self.as_of)), max(ended, self.as_of))


def next_step(attempts: Sequence[Attempt], situation: Situation, now: float = 0.0) -> Move:
    if not attempts:
        return Move(Step.LOAD)
    last = attempts[-1]
    if last.step is Step.CONTROLS and last.cause is not None:
        crashes = sum(each.step is Step.CONTROLS and each.cause is Cause.CRASH for each in attempts)
        is_proven = last.cause is not Cause.CRASH or crashes >= _CRASHES_OF_CONTROLS
        return Move(Step.WAIT_FOR_STORAGE if is_proven else Step.CONTROLS)
    if situation.is_quarantined:
        return Move(Step.QUARANTINE)

    attempts = _with_few_kinds(attempts)
    tries = [each for each in attempts if each.step is not Step.CONTROLS]
    if not _controls_passed_after(tries[-1].kind, attempts):
        return _before_the_controls(tries, situation, now)
    if last.step is Step.CONTROLS:  # an outage may have ended just before them
        return _retry(tries, situation)
    if situation.is_batch:
        return Move(Step.SPLIT)
    return _wait(tries, situation, now) or _redraw(tries, situation) or Move(Step.QUARANTINE)


def _with_few_kinds(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Each kind is retried, so a sample that failed in a new way each time would never be decided."""
    kinds = list(dict.fromkeys(each.kind for each in attempts))[:_MOST_KINDS]
    return [each if each.kind in kinds else each._replace(kind=str(each.cause)) for each in attempts]


def _controls_passed_after(kind: str, attempts: Sequence[Attempt]) -> bool:
    """A failure of a new kind may be the start of an outage, so each kind needs the controls once."""
    first = next(at for at, each in enumerate(attempts) if each.kind == kind and each.step is not Step.CONTROLS)
    return any(each.step is Step.CONTROLS and each.cause is None for each in attempts[first:])


def _before_the_controls(tries: Sequence[Attempt], situation: Situation, now: float) -> Move:
    retries = 1 if tries[-1].is_death else max(1, situation.retries)
    if situation.has_controls:  # the last retry comes after them
        return _retry(tries, situation) if _alike(tries) < retries else Move(Step.CONTROLS)
    if situation.is_searching and situation.is_batch:
        return Move(Step.SPLIT)
    if situation.is_searching:  # it may be the only good sample, so it gets a retry that is quick
        return Move(Step.LOAD if len(tries) == 1 and tries[0].cause is not Cause.HANG else Step.SET_ASIDE)
    if _alike(tries) <= retries:
        return _retry(tries, situation)
    if situation.is_batch:
        return Move(Step.SPLIT)
    return _wait(tries, situation, now) or Move(Step.SET_ASIDE)


def _alike(tries: Sequence[Attempt]) -> int:
    """How many failed as the latest did. Each kind of failure gets its own retries, since each may pass."""
    return sum(each.kind == tries[-1].kind for each in tries)


def _retry(tries: Sequence[Attempt], situation: Situation) -> Move:
    is_familiar = max(situation.convictions, situation.cured_by_redraws) >= FAMILIAR
    if is_familiar or situation.is_hurried or tries[-1].is_death or _alike(tries) > max(1, situation.retries):
        return Move(Step.LOAD)
    return Move(Step.LOAD, retry_pause(_alike(tries)))


def _wait(tries: Sequence[Attempt], situation: Situation, now: float) -> Move | None:
    if [each.cause for each in tries[-2:]] == [Cause.UNREACHABLE, Cause.OTHER]:
        return Move(Step.LOAD)  # a folder may have come back between the error and the look for it
    began = next((before.ended for before, each in zip(tries, tries[1:]) if each.step is Step.WAIT_FOR_SAMPLE), now)
    waited = now - began
    if tries[-1].cause is not Cause.UNREACHABLE or waited >= situation.wait:
        return None
    return Move(Step.WAIT_FOR_SAMPLE, min(max(0.05, waited / 4), 1.0, situation.wait - waited))


def _redraw(tries: Sequence[Attempt], situation: Situation) -> Move | None:
    redraws = [(before, each) for before, each in zip(tries, tries[1:]) if each.step is Step.REDRAW]
    if not tries[-1].drew or sum(each.is_death for _, each in redraws) >= _DEADLY_REDRAWS:
        return None
    most = most_redraws(sum(each.ended - before.ended for before, each in redraws if not before.is_death))
    if situation.convictions >= FAMILIAR and not situation.cured_by_redraws:
        most = min(most, _REDRAWS_AT_A_BAD_LINE)
    return Move(Step.REDRAW) if len(redraws) < most else None


def most_redraws(seconds_spent: float) -> int:
    return _FEWEST_REDRAWS if seconds_spent > _SECONDS_OF_REDRAWS else _MOST_REDRAWS
