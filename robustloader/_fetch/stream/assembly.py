"""From a stream's items to a batch. Items can't be loaded again by key, so substitutes are items already read."""

from __future__ import annotations

import time
from collections import deque
from typing import Any, Callable, Iterator

from ..._faults.records import FAILURES_BEFORE_SEARCH, LONGEST_BAD_START, Failure, Phase
from ..._platform import generators
from .. import failures, shapes
from ..answers import Answer, Batch, BatchError, FlawedBatch, NoGoodSample, faults_of
from ..assembly import Assembler, Draft, duplicate
from ..climbing import STORAGE_IS_UP, Climber, Controls
from ..heartbeat import RaiseError
from ..misfits import History, assemble
from ..spec import LoaderSpec
from ..stream_history import RAISED
from .cursor import Slot
from .progress import Progress

_SECONDS_FOR_A_FIRST_SPARE = 3.0
_FORMS_KEPT = 64


class StreamAssembler(History):
    size = 1  # of a batch

    def __init__(self, spec: LoaderSpec, assembler: Assembler, climber: Climber) -> None:
        self._rules = spec.options.rules
        self._assembler = assembler
        self._heartbeat = assembler.heartbeat
        self._climber = climber
        self._runs_users_code = assembler.own_collate or assembler.validates
        self._last_good: list[Any] = []
        self._control: list[Any] = []  # a copy of an item that has passed, from before it was collated
        self._has_sought_spare = False
        # The forms of a few items from batches that collated.
        self._forms: deque[dict[str, str]] = deque(maxlen=_FORMS_KEPT)
        self._batches = self._next_look = 0

    def _draft_of(self, slots: list[Slot]) -> Draft:
        draft = Draft([slot.item for slot in slots])
        for position, slot in enumerate(slots):
            if slot.failure is not None:
                if self._rules.raises:
                    raise RaiseError(slot.failure.error.open())
                draft.blame(position, slot.failure)
        rejected = self._assembler.screen(draft)
        if rejected and self._control:  # `validate` may need the storage
            self._climber.await_storage(self.controls(), next(iter(rejected.values())))
            rejected = self._assembler.screen(draft)
        for position, failure in rejected.items():
            draft.blame(position, failure)
        return draft

    def _assemble(self, draft: Draft) -> Answer:
        return assemble(draft, self._assembler, self._climber, self)

    def assemble(self, slots: list[Slot], progress: Progress, copies_first: bool) -> Answer:
        """May raise RaiseError, SamplesEdited and StorageDown."""
        wants_control = self._runs_users_code and not self._control and not self._rules.raises
        copies = [duplicate(slots[0].item)] if wants_control and slots[0].item is not None else []
        before = generators.capture() if self._runs_users_code and not progress.history.collating_draws else None
        draft = self._draft_of(slots)
        draft.is_at_risk |= copies_first
        # A collate_fn may leave lazy fields unread.
        is_due = self._batches >= self._next_look and not self._rules.raises and not self._assembler.own_collate
        forms = [shapes.form_of(draft.samples[at]) for at in (0, -1)] if is_due else []
        answer = self._assemble(draft)
        self._batches += 1
        if forms and not draft.bad and isinstance(answer, Batch):
            self._forms.extend(form for form in forms if form not in self._forms)
            # Ever more rarely, so that a clean epoch pays almost nothing.
            self._next_look = self._batches + self._batches // 16
        if before is not None and before != generators.capture():
            progress.note(collating_draws=True)
        if isinstance(answer, Batch):
            self._last_good = [slots[next(iter(draft.good())) if draft.bad else 0].item]
            if copies and 0 not in draft.bad:
                self._control = copies
        return answer

    def note_good(self, item: Any) -> Failure | None:
        """A new worker takes its control from its seek. Returns why `validate` now refuses this delivered item."""
        if not self._runs_users_code or self._control:
            return None
        if (failure := self.problem_with(item)) is None:
            self._control = [duplicate(item)]
        return None if failure is None or failure.reason == "collate" else failure

    def problem_with(self, item: Any) -> Failure | None:
        """Validate and collate a copy of the item, preserving the RNG state."""
        with generators.preserved():
            if (failure := self._assembler.problem_with(duplicate(item), 0, Phase.CONTROL)) is not None:
                return failure
            self._heartbeat.beat(Phase.CONTROL)
            error = self._heartbeat.attempt(self._assembler.collate_alone, [duplicate(item), duplicate(item)])[1]
            if error is not None and self._assembler.own_collate:  # it may need a full batch
                copies = [duplicate(item) for _ in range(self.size)]
                error = self._heartbeat.attempt(self._assembler.collate_alone, copies)[1]
        return None if error is None else failures.from_error("collate", error)

    def controls(self) -> Controls:
        return Controls(self._control, self.problem_with) if self._control else STORAGE_IS_UP

    def earlier_samples(self) -> Iterator[Any]:
        return iter(self._control if self._runs_users_code else self._last_good)

    def has_had(self, sample: Any, fits: Callable[[Any], bool]) -> bool:
        is_first = not self._forms and not self._control
        return is_first or shapes.form_of(sample) in self._forms or any(map(fits, self.earlier_samples()))

    def collate_again(self, slots: list[Slot]) -> None:
        """Collate during a replay, only so that the generators advance as they did the first time."""
        draft = self._draft_of(slots)
        draft.is_at_risk = True
        self._assemble(draft)

    def leave_unchecked(self, pulled: list[Slot], answer: Answer) -> None:
        """Exempt from replay checks what follows an item that failed after loading, since the RNG state is unknown."""
        late = (
            [0]
            if isinstance(answer, BatchError)
            else [at for at in faults_of(answer).bad if pulled[at].failure is None]
        )
        for at, slot in enumerate(pulled if late else ()):
            if at >= min(late) or (slot.digest is None and self._assembler.own_collate):
                slot.digest = RAISED

    def from_a_spare(
        self, answer: NoGoodSample, pulled: list[Slot], size: int, pull_one_more: Callable[[], bool]
    ) -> Answer:
        """Fill a batch that has no good item with copies of a spare item, if one can be found."""
        if self._rules.replaces and (spare := self._find_spare(pulled, size, pull_one_more)):
            draft = Draft([duplicate(spare[0]) for _ in range(size)])
            draft.is_at_risk = True
            made = self._assemble(draft)
            if isinstance(made, Batch):
                return FlawedBatch(made.content, answer.faults)
        return answer

    def _find_spare(self, pulled: list[Slot], size: int, pull_one_more: Callable[[], bool]) -> list[Any]:
        """The next good item, which no `collate_fn` can have changed yet, or else the last good one."""
        reach, deadline = FAILURES_BEFORE_SEARCH, time.monotonic() + _SECONDS_FOR_A_FIRST_SPARE
        if not self._last_good and not self._has_sought_spare:  # the stream began with bad items, so look further
            reach, self._has_sought_spare = LONGEST_BAD_START, True
        for position in range(size, size + reach):
            is_late = position >= size + FAILURES_BEFORE_SEARCH and time.monotonic() > deadline
            if is_late or (position >= len(pulled) and not pull_one_more()):
                break
            item = pulled[position].item
            if item is not None and self._assembler.problem_with(item, position) is None:
                self._last_good = self._last_good or [duplicate(item)]
                return [item]
        return self._last_good
