"""Taking one item of a stream through `validate` and `collate_fn`, to tell a bad item from an outage."""

from __future__ import annotations

from typing import Any, Sequence

from ..._faults.records import Failure, Phase
from ..._platform import generators
from .. import failures
from ..assembly import Assembler
from ..draft import duplicate
from ..heartbeat import Heartbeat, RaiseError
from ..spec import LoaderSpec
from .cursor import Slot
from .waiting import may_be_storage


class Trials:
    def __init__(self, spec: LoaderSpec, heartbeat: Heartbeat, assembler: Assembler) -> None:
        self._heartbeat = heartbeat
        self._assembler = assembler
        self.has_own_collate = assembler.own_collate
        self.runs_users_code = assembler.own_collate or spec.validate is not None
        self.first: Slot | None = None  # a copy of an item that passed, from before it was collated
        self.latest: Slot | None = None  # not a copy, so usable only if its fingerprint still matches

    @property
    def has_good_item(self) -> bool:
        return self.first is not None or self.latest is not None

    def note_replayed(self, slot: Slot | None) -> None:
        """A replacement worker has delivered nothing, so take a known good item from its replay."""
        if self.latest is None:
            self.latest = slot

    def problem_with(self, item: Any) -> Failure | None:
        """Validate and collate a copy of the item, preserving the RNG state."""
        with generators.preserved():
            try:
                failure = self._assembler.problem_with(duplicate(item), 0)
            except RaiseError:
                return None
            if failure is not None:
                return failure
            self._heartbeat.beat(Phase.CONTROL)
            _, error = self._heartbeat.attempt(self._assembler.collate_alone, [duplicate(item), duplicate(item)])
        return None if error is None else failures.from_error("collate", error)

    def outage_behind(self, faults: Sequence[Failure], whole_batch: bool) -> Failure | None:
        """The failure of the known good items, if they fail as this batch did or with an `OSError`.

        One of them may have gone bad by itself, so all must fail, unless the latest and the whole batch both do.
        """
        kinds = {type(fault.error.open()) for fault in faults}
        outage = None
        for slot in (self.latest, self.first):
            if slot is None or (slot is self.latest and not slot.is_unchanged()):
                continue
            outage = self.problem_with(slot.item)
            if outage is None or not (may_be_storage(outage) or type(outage.error.open()) in kinds):
                return None
            if whole_batch:
                break
        return outage
