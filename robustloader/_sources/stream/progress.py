"""How far one worker's stream has got in an epoch, and which of that the trainer has yet to be told."""

from __future__ import annotations

from typing import Any

from ..._core.rng_state import RngState
from ..._core.stream_history import StreamHistory
from ..._platform import generators
from ..counters import Counts
from .cursor import Slot


class Progress:
    def __init__(self, history: StreamHistory, first_counts: Counts) -> None:
        self.history = history
        self.first_counts = first_counts  # before the epoch's first iterator
        self.pulled: list[Slot] = []  # pulled, and not yet delivered
        self.facts: dict[str, Any] = {}  # changed attributes of the history, for the trainer's copy
        self.new_rngs: dict[int, RngState] = {}  # for the history's `rng_at`
        self.trainers_draws: dict[int, RngState] = {}  # RNG states by position, where a trainer in this process drew
        self.batch_start: dict[int, RngState] = {}  # the RNG state at the start of the batch in which the stream failed

    @property
    def position(self) -> int:
        return self.history.position + len(self.pulled)

    def note(self, **facts: Any) -> None:
        vars(self.history).update(facts)
        self.facts.update(facts)

    def keep_rng(self) -> None:
        """Keep the current RNG state. An item that failed may load in a replay, and draw other numbers."""
        if self.pulled and self.pulled[-1].failure is not None:
            self.new_rngs.pop(self.position - 1, None)  # a run of failures needs only its last
        self.new_rngs[self.position] = generators.capture()

    def take_rngs(self, position: int) -> dict[int, RngState]:
        """Remove and return the states up to `position`. Later ones stay, since their items may be pulled again."""
        return {at: self.new_rngs.pop(at) for at in list(self.new_rngs) if at <= position}

    def drop_from(self, position: int) -> None:
        """Forget what was pulled from there on, to pull it again."""
        del self.pulled[position - self.history.position :]
        self.new_rngs = {at: state for at, state in self.new_rngs.items() if at <= position}

    def rngs_for_replay(self) -> dict[int, RngState]:
        """All RNG states by position. Where two sources have the same position, the one listed later is newer."""
        return {**self.history.rng_at, **self.new_rngs, **self.trainers_draws, **self.batch_start}
