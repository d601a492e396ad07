"""Failed draws of a stream that never ends, such as a replay buffer's. One takes no position, and a new one is made."""

from __future__ import annotations

from typing import Callable

from ..._faults.errors import StreamDied
from ..._faults.ladder import FAMILIAR
from ..._faults.records import Failure, Phase
from ..._platform import generators
from ..._platform.generator_states import RngState
from ..climbing import STORAGE_IS_UP, Climber, Outcome, Suspect
from ..heartbeat import USE_GUARDED, Heartbeat, broken
from .cursor import Cursor, Finished, Slot
from .progress import Progress
from .seek import Seeker

_DRAWS_IN_AN_OUTAGE = 64  # so many failures in a row are not chance, unless nearly all draws fail
_FAILURES_TO_REPORT = 256  # the trainer hears of failures only with an answer, and may want to stop


class Draws:
    def __init__(
        self, heartbeat: Heartbeat, cursor: Cursor, climber: Climber, progress: Progress, seeker: Seeker
    ) -> None:
        self._heartbeat = heartbeat
        self._cursor = cursor
        self._climber = climber
        self._progress = progress
        self._seeker = seeker
        self._failures: dict[str, int] = {}  # by file, or failing that by line

    @property
    def are_overdue(self) -> bool:
        """Whether so many have failed that the batch may never fill."""
        return len(self._progress.failed_draws) >= _FAILURES_TO_REPORT + 4 * len(self._progress.pulled)

    def note_failed(self, failure: Failure) -> None:
        self._progress.failed_draws.append((self._progress.position, failure))
        place = failure.likely_file or failure.kind
        self._failures[place] = self._failures.get(place, 0) + 1

    def _is_known(self, failure: Failure) -> bool:
        return self._failures.get(failure.likely_file or failure.kind, 0) >= (1 if failure.likely_file else FAMILIAR)

    def after(self, failure: Failure, before: RngState | None, wait: Callable[[Failure], None]) -> Slot | None:
        """The item that takes the position. `before` is the generators before the draw, and `wait` pauses an outage."""
        is_random, is_first = self._progress.history.is_random, True
        while True:
            suspect = Suspect(self._draw, before or generators.capture())
            suspect.may_redraw = False
            # Without the same RNG state, a retry is only another draw.
            suspect.is_quarantined = not failure.is_unreachable if not is_random else self._is_known(failure)
            suspect.note_failure(failure)
            if not is_first:
                generators.restore(suspect.start)
                suspect.attempts.clear()
            is_cured = self._climber.climb(suspect, STORAGE_IS_UP) is None
            failed = [] if is_cured else [suspect.failure or failure]
            slot: Slot | None = suspect.result
            while not is_cured and len(failed) < _DRAWS_IN_AN_OUTAGE:
                slot, latest = self._draw()
                if latest is None:
                    break
                failed.append(latest)
            if len(failed) < _DRAWS_IN_AN_OUTAGE:
                break
            wait(failed[-1])
            is_first = False
        if not is_random:
            self._seeker.note_restart(failure)
        elif is_cured and is_first:
            self._heartbeat.notify("retry", "A retry cured it.", failure)
        for each in failed:
            self.note_failed(each)
        return slot

    def _draw(self) -> Outcome:
        try:
            self._seeker.open_sampler()
            slot = self._cursor.pull(Phase.LOADING, len(self._progress.pulled))
        except Finished as finished:
            return None, finished.failure
        if slot is None:
            raise broken(f"the stream gave nothing when it was restarted, so it can be read only once. {USE_GUARDED}")
        return slot, slot.failure if slot.failure is not None and slot.failure.reason == "error" else None

    def after_deaths(self, deadly: tuple[Failure, ...]) -> None:
        """For a batch in which items have each killed two workers."""
        cause = deadly[-1]
        if self._seeker.draws_on:
            generators.branch(len(deadly))
            self.note_failed(cause)
        elif cause.reason != "crash":  # other deaths are too slow to try with new random numbers
            text = f"{cause.summary} at item {self._progress.position} of its stream or soon after, twice."
            raise broken(f"{text} {USE_GUARDED}", cause, StreamDied)
