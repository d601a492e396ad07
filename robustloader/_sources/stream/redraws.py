"""A random sampler's recovery: a draw that fails takes no position, and a new iterator draws again."""

from __future__ import annotations

import time
from typing import Sequence

from ..._core.rng_state import RngState
from ..._core.stream_history import Checkpoint
from ..._faults.budget import length_of
from ..._faults.records import DEADLY_REASONS, Failure
from ..._platform import generators
from ..counters import epochs_among
from ..heartbeat import Heartbeat
from ..spec import LoaderSpec
from .cursor import Cursor, Slot
from .probe import LengthSearch, Probe, count_failing
from .progress import Progress
from .waiting import Waiting

_FAILURES_TO_REPORT = 256  # the trainer hears of failures only with a result, and may want to stop


class Redraws:
    def __init__(
        self, spec: LoaderSpec, heartbeat: Heartbeat, cursor: Cursor, progress: Progress, waiting: Waiting
    ) -> None:
        self._spec = spec
        self._heartbeat = heartbeat
        self._cursor = cursor
        self._progress = progress
        self._waiting = waiting
        self._redone_from = -1
        self._reopened_at = -1
        self._unexplained: tuple[int, Failure] | None = None  # a failure that may not come again, with its position
        self._search: LengthSearch | None = None
        self.good_draws: list[RngState] = []  # RNG states from which a draw has succeeded
        self.failed: list[tuple[int, Failure]] = []  # not yet reported, each with the position that it was drawn for

    @property
    def is_overdue(self) -> bool:
        """Whether so many draws have failed that the batch may never fill."""
        return len(self.failed) >= _FAILURES_TO_REPORT + 4 * len(self._progress.pulled)

    @property
    def is_counting(self) -> bool:
        return self._search is not None and self._search.counted <= self._progress.position

    def probe(self, spill: list[Slot]) -> tuple[Probe, bool]:
        """Return the probe, and whether the stream is a random sampler. Preserves the RNG state."""
        counts = self._cursor.counts()
        with generators.preserved():
            probe = Probe(self._cursor, spill)
            is_random = probe.finds_random_sampler()
        self._cursor.set_counts(epochs_among(counts))
        return probe, is_random

    def recognise(self, spill: list[Slot]) -> bool:
        probe, is_random = self.probe(spill)
        if is_random:
            self.adopt(probe)
        return is_random

    def adopt(self, probe: Probe) -> None:
        self._progress.note(is_random=True, good_draws=probe.good_draws)
        self.take_good_draws(probe.good_draws, spent=time.monotonic() - probe.began)

    def take_good_draws(self, good_draws: Sequence[RngState], spent: float = 0.0) -> None:
        """`spent` is the time that this batch has already spent on finding the keys."""
        self.good_draws = list(good_draws)
        if self._search is None and self._progress.history.length is None:
            self._search = LengthSearch(self._cursor, self._progress.first_counts, self._likely_lengths())
            self._search.allow_slice(spent)

    def _likely_lengths(self) -> set[int]:
        """`__len__` may count one worker's items, those of all, or just the files of an endless sampler."""
        length, workers = length_of(self._spec.dataset), max(self._spec.workers, 1)
        return {length, length // workers, -(-length // workers)} if length else set()

    def draw_on(self, failure: Failure, batch_start: Checkpoint, doubtful: bool) -> None:
        """Go on after a failed draw. If the failure may not be the sample's, the batch's draws are redone, once."""
        progress, was_down = self._progress, False
        while (failing := count_failing(self._cursor, self.good_draws)) == len(self.good_draws):
            was_down = True
            self._waiting.for_storage(failure)
            self.recognise([])  # the buffer may have changed, and those draws with it
        self.good_draws = self.good_draws[failing:] + self.good_draws[:failing]
        if self._search is not None:
            self._search.is_stuck = False
        if was_down or ((doubtful or failing) and self._redone_from != batch_start.position):
            self._unexplained = None if was_down or self._waiting.in_outage else (progress.position, failure)
            self._redone_from = batch_start.position
            self.forget_from(batch_start.position)
            progress.drop_from(batch_start.position)
            generators.restore(batch_start.rng)
        else:
            self.note_failed(failure)
        self.reopen()

    def note_failed(self, failure: Failure) -> None:
        position = self._progress.position
        if self._unexplained is not None and self._unexplained[0] == position:
            self._unexplained = None
        self.failed.append((position, failure))
        self._progress.keep_rng()

    def forget_from(self, position: int) -> None:
        """Forget the failed draws from `position` on, which will be redone. Crashes are kept: they won't be redone."""
        self.failed = [(at, each) for at, each in self.failed if at < position or each.reason in DEADLY_REASONS]

    def reopen(self) -> None:
        self._cursor.set_counts(epochs_among(self._progress.first_counts))  # or each iterator would count as an epoch
        with generators.preserved():
            self._cursor.reopen()

    def after_batch(self) -> None:
        if self._unexplained is not None:
            text = "Other draws failed too, and this one loaded on a retry, so the storage was probably down briefly."
            self._heartbeat.notify("outage", text, self._unexplained[1])
            self._unexplained = None
        if self._search is not None:
            self._search.allow_slice()

    def count_ahead(self) -> None:
        """Call before each pull, so that the stream's end is known by the time it is reached."""
        if self._search is not None:
            length = self._search.look_ahead(self.good_draws[0], self._progress.position)
            if length is not None:
                self._progress.note(length=length)
            if length is not None or self._search.has_given_up:
                self._search = None

    def goes_on_after_end(self) -> bool:
        """Reopen a sampler that ended early because its own counter included the failed draws and the probe's."""
        progress = self._progress
        least = progress.history.length or (self._search.counted if self._search is not None else 0)
        if progress.position >= least or progress.position == self._reopened_at:
            return False
        self._reopened_at = progress.position
        self._cursor.set_counts(progress.first_counts)
        self.reopen()
        return True
