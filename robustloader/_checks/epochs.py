"""What the trainer's checks have in common."""

from __future__ import annotations

from typing import Any, Callable, Protocol, Sequence

from .._fetch.tasks import Task
from .._observe.loader_state import EpochRecord


class EpochCheck(Protocol):
    name: str

    def observe(self, task: Task) -> bool:
        """Called for each answered task, in order, until it returns True for having seen enough."""

    def conclude(self) -> str | None:
        """The message, if the mistake was seen. Called once: when `observe` has seen enough, or the epoch ends."""


def repeats(name: str, earlier: Sequence[EpochRecord], is_same: Callable[[Any], bool]) -> bool:
    """Whether this epoch repeats an earlier one, going by the facts of the named check.

    A script may peek at a few batches and then start the same epoch properly. So an epoch that was left early counts
    only if the one before it was the same too.
    """

    def matches(record: EpochRecord) -> bool:
        return name in record.facts and is_same(record.facts[name])

    if not earlier or not matches(earlier[-1]):
        return False
    return earlier[-1].is_finished or (len(earlier) > 1 and matches(earlier[-2]))


# The records of the checks for wrong data, which are in `_checks/`.
