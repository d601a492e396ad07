"""From a stream's items to a batch. Items can't be loaded again by key, so substitutes are items already read."""

from __future__ import annotations

import time
from collections import deque
from typing import Any, Callable

from ..._core import shapes
from ..._core.answers import Answer, Batch, BatchError, FlawedBatch, NoGoodSample, faults_of
from ..._core.stream_history import RAISED
from ..._faults.pickled_error import PickledError
from ..._faults.records import FAILURES_BEFORE_SEARCH, LONGEST_BAD_START
from ..._platform import generators
from ..assembly import Assembler
from ..climbing import Climber
from ..draft import Draft, duplicate
from ..heartbeat import RaiseError
from ..misfits import History, SamplesEdited, assemble
from ..spec import LoaderSpec
from .cursor import Cursor, Slot
from .progress import Progress
from .trials import Trials

_SECONDS_FOR_A_FIRST_SPARE = 3.0
_FORMS_KEPT = 64


class StreamAssembler(History):
    def __init__(self, spec: LoaderSpec, assembler: Assembler, cursor: Cursor, trials: Trials) -> None:
        self._rules = spec.options.rules
        self._assembler = assembler
        self._climber = Climber(assembler.heartbeat, spec.options)
        self._cursor = cursor
        self._trials = trials
        self._last_good: list[Any] = []
        self._has_sought_spare = False
        # The forms of a few items from batches that collated.
        self._forms: deque[dict[str, str]] = deque(maxlen=_FORMS_KEPT)
        self._usual_form: dict[str, str] = {}
        self._batches = self._next_look = 0

    def _draft_of(self, slots: list[Slot]) -> Draft:
        draft = Draft([slot.item for slot in slots])
        for position, slot in enumerate(slots):
            if slot.failure is not None:
                if self._rules.raises:
                    raise RaiseError(slot.failure.error.open())
                draft.blame(position, slot.failure)
        for position, failure in self._assembler.screen(draft).items():
            draft.blame(position, failure)
        return draft

    def _assemble(self, draft: Draft) -> Answer:
        try:
            return assemble(draft, self._assembler, self._climber, self)
        except SamplesEdited as edited:
            return BatchError(PickledError(edited.error))

    def has_had(self, sample: Any, fits: Callable[[Any], bool]) -> bool:
        form = shapes.form_of(sample)
        return not self._forms or form in self._forms or self._usual_form.items() <= form.items()

    def assemble(self, slots: list[Slot], progress: Progress) -> Answer:
        """May raise `RaiseError`."""
        trials = self._trials
        wants_copy = trials.runs_users_code and trials.first is None and not self._rules.raises
        copy = Slot(duplicate(slots[0].item)) if wants_copy and slots[0].item is not None else None
        before = generators.capture() if trials.runs_users_code and not progress.history.collating_draws else None
        draft = self._draft_of(slots)
        is_due = self._batches >= self._next_look and not self._rules.raises
        forms = [shapes.form_of(draft.samples[at]) for at in (0, -1)] if is_due else []
        answer = self._assemble(draft)
        self._batches += 1
        if forms and not draft.bad and isinstance(answer, Batch):
            self._forms.extend(forms)
            self._usual_form = shapes.usual_form(self._forms)
            # Ever more rarely, so that a clean epoch pays almost nothing.
            self._next_look = self._batches + self._batches // 2
        if before is not None and before != generators.capture():
            progress.note(collating_draws=True)
        if isinstance(answer, Batch):
            self._cursor.has_passed = True
            trials.latest = slots[next(iter(draft.good())) if draft.bad else 0]
            self._last_good = [trials.latest.item]
            if copy is not None and 0 not in draft.bad:
                trials.first = copy
        return answer

    def collate_again(self, slots: list[Slot]) -> None:
        """Collate during a replay, only so that the generators advance as they did the first time."""
        self._assemble(self._draft_of(slots))

    def has_changed(self, slots: list[Slot]) -> bool:
        """Whether a `collate_fn` that failed can be seen to have changed the items."""
        known = (slot for slot in slots if slot.digest not in (None, RAISED))
        return self._assembler.own_collate and not all(slot.is_unchanged() for slot in known)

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
            made = self._assemble(Draft([duplicate(spare[0]) for _ in range(size)]))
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
