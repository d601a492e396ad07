"""Trying a sample again, and telling a bad sample from failing storage."""

from __future__ import annotations

import time
from typing import Any, Callable, Sequence

from .. import _rng
from .._policy.backoff import Patience, retry_pause
from .._policy.faults import Failure, Phase
from .._policy.keys import identify
from .._text import duration
from .._transport.board import BEAT, PHASE, POSITION, STOP, Row
from . import failures
from .jobs import Notice

_ANY_WAY: Any = object()
_WITNESSES_CALLED = 3
_FAILURES_WORTH_A_PAUSE = 2  # in a row; with more, pausing would only delay the verdict


class Signal(BaseException):
    """Unwinds a fetcher. It is never a sample's failure."""


class Stopped(Signal):
    """The loader is closing, or this worker is being recycled."""


class Outage(Signal):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def describe_outage(patience: Patience, now: float) -> str | None:
    """For the first try, and now and then after it."""
    if patience.tries > 1 and patience.tries % 8:
        return None
    return (
        "Samples that loaded before fail too, so the storage or the worker is at fault and nothing is "
        f"quarantined. Trying again for up to {duration(patience.time_left(now))} (recovery_timeout)."
    )


class Heart:
    """Shows the supervisor what this process is doing, and tells the user."""

    def __init__(self, row: Row, in_worker: bool, post: Callable[[Notice], None], note: Any = None) -> None:
        self.row = row
        self.note = note  # shared bytes, for the key that `guarded` is loading
        self._post = post
        self.born = time.monotonic()
        # In the trainer's process, a signal handler's sys.exit() surfaces inside the dataset.
        self.caught: type[BaseException] = BaseException if in_worker else Exception

    def beat(self, phase: Phase, position: int = 0) -> None:
        row = self.row
        row[POSITION] = position
        row[PHASE] = phase
        row[BEAT] += 1
        if row[STOP]:
            raise Stopped

    def pause(self, seconds: float) -> None:
        """Sleep without looking hung."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self.beat(Phase.WAITING)
            time.sleep(min(left, 0.05))

    def notify(self, kind: str, text: str, failure: Failure | None = None, quiet: bool = False) -> None:
        self._post(Notice(kind, text, failure, quiet))

    def wait_out(self, outage: Failure, patience: Patience) -> bool:
        """Pause before the next try. False if the time is up."""
        wait = patience.next_wait(now := time.monotonic())
        if wait is not None:
            if text := describe_outage(patience, now):
                self.notify("outage", text, outage)
            self.pause(wait)
        return wait is not None

    def attempt(self, action: Callable[..., Any], *arguments: Any) -> tuple[Any, BaseException | None]:
        """The result or the error, which this way isn't the context of the next one."""
        try:
            return action(*arguments), None
        except Signal:
            raise
        except self.caught as error:
            return None, error


class Witnesses:
    """Keys that have loaded. If they fail too, the fault isn't the sample's."""

    def __init__(self, heart: Heart, none_is_fault: bool) -> None:
        self._heart = heart
        self._none_is_fault = none_is_fault
        self.given: Sequence[Any] = ()
        self.first: Sequence[Any] = ()
        self.latest: Sequence[Any] = ()
        self.nearby: Sequence[Any] = ()  # the batch's keys: if any of them loads, the storage is up
        self.were_lacking = False  # there was none to call but the accused, since this was last cleared

    def __bool__(self) -> bool:
        return bool(self.given or self.latest)

    def note(self, key: Any) -> None:
        self.latest = (key,)
        if not self.first:
            self.first = self.latest

    def objection(
        self, load: Callable[[Any], Any], accused: Sequence[Any] = (), like: BaseException | None = _ANY_WAY
    ) -> Failure | None:
        """How the witnesses fail, or None if one loads or there is none.

        Keys that only the trainer has seen load may be from a dataset that has since changed, so they
        count only if they fail `like` that error, or for None by giving None.
        """
        called = self._called(accused)
        if not called:
            self.were_lacking = True
            return None
        with _rng.preserved():
            for key in called:
                self._heart.beat(Phase.WITNESS)
                sample, error = self._heart.attempt(load, key)
                if error is None and (sample is not None or not self._none_is_fault):
                    return None
                if like is not _ANY_WAY and not self.latest and type(error) is not type(like):
                    return None
        return failures.of_none() if error is None else failures.from_error("error", error)

    def _called(self, accused: Sequence[Any]) -> list[Any]:
        keys = {identify(key): key for key in (*self.latest, *self.first, *self.given)}
        nearby = {identify(key): key for key in self.nearby[-2:]} if keys and accused and not self.latest else {}
        for key in accused:
            keys.pop(identify(key), None)
            nearby.pop(identify(key), None)
        return [*list(keys.values())[:_WITNESSES_CALLED], *nearby.values()] if keys else []


class Attempts:
    def __init__(self, heart: Heart, witnesses: Witnesses, retries: int) -> None:
        self._heart = heart
        self._witnesses = witnesses
        self._retries = retries
        self._failing = 0

    def load(
        self,
        load: Callable[[Any], Any],
        key: Any,
        position: int,
        known_bad: bool = False,
        error: BaseException | None = None,
        load_witness: Callable[[Any], Any] | None = None,
        has_begun: bool = False,
    ) -> tuple[bool, Any, Failure | None]:
        """Whether it loaded, the sample, and the failure that a retry cured or didn't.

        `error` is that of a try already made. A failed try leaves the generators as it found them.
        A key that `has_begun` to give items can be its own witness.
        """
        start = _rng.capture()
        load_witness = load_witness or load
        tries = 1 if known_bad else 1 + self._retries
        accused = [] if has_begun else [key]
        doubt = None
        for made in range(error is not None, tries):
            if made and self._failing < _FAILURES_WORTH_A_PAUSE:
                self._heart.pause(retry_pause(made))
            if made and made == tries - 1:  # or an outage could end between the last try and the check
                assert error is not None
                doubt = self._witnesses.objection(load_witness, accused, error)
            self._heart.beat(Phase.LOADING, position)
            sample, failed = self._heart.attempt(load, key)
            if failed is None:
                self._failing = 0
                return True, sample, None if error is None else failures.from_error("error", error)
            error = failed
            _rng.restore(start)
        assert error is not None
        self._failing += 1
        failure = failures.from_error("error", error)
        if not known_bad and (doubt or self._witnesses.objection(load_witness, accused, error)):
            raise Outage(failure)
        return False, None, failure
