"""Trying a sample again, to tell a bad one from a passing fault, failing storage or an unlucky draw.

In order: the same RNG state, so that a fault that passes leaves no trace; a sample that has loaded
before, which fails too if the storage is down; then new random draws.
"""

from __future__ import annotations

import functools
import os
import time
from collections import Counter, defaultdict
from typing import Any, Callable, Hashable, Iterator, NamedTuple, Sequence

from .._core.backoff import retry_pause
from .._core.faults import CONVICTIONS_AT_A_LINE, Failure, Phase
from .._core.keys import identify
from .._core.rng_state import RngState
from .._platform import generators
from .._transport.status_page import DRAWS, SLOWEST
from . import failures
from .heartbeat import Heartbeat, StorageDown

_KNOWN_GOOD_KEYS_CALLED = 3
_FAILURES_WORTH_A_PAUSE = 2  # in a row; with more, pausing would only delay the verdict
_NEW_DRAWS = 8
_NEW_DRAWS_IF_THEY_HAVE_HELPED = 32  # enough when every second draw fails
_LEAST_NEW_DRAWS = 3
_SECONDS_OF_NEW_DRAWS = 5.0  # a failure can be slow, as a connection's timeout is
_SECONDS_OF_KNOWN_GOOD_DRAWS = 1.0

Load = Callable[[Any], Any]


class KnownGoodKeys:
    """Keys that have loaded. If they fail too, the fault isn't the sample's."""

    def __init__(self, heartbeat: Heartbeat, none_is_fault: bool) -> None:
        self._heartbeat = heartbeat
        self._none_is_fault = none_is_fault
        self.given: Sequence[Any] = ()
        self.first: Sequence[Any] = ()
        self.latest: Sequence[Any] = ()
        self.nearby: Sequence[Any] = ()  # the batch's keys: if any of them loads, the storage is up
        self.load_only_once = False  # a second load of a good sample fails, while a first load succeeds
        self.were_lacking = False  # there was none to call but the accused, since this was last cleared

    def __bool__(self) -> bool:
        return bool(self.given or self.latest)

    def note(self, key: Any) -> None:
        self.latest = (key,)
        if not self.first:
            self.first = self.latest

    def objection(self, load: Load, accused: Sequence[Any] = (), like: Failure | None = None) -> Failure | None:
        """How the witnesses fail, or None if one loads or there is none.

        They count only if they fail `like` the accused did, or as storage does. Otherwise the dataset may have
        changed its keys, or may have samples that can be loaded only once.
        """
        called = self._called(accused)
        self.were_lacking |= not called
        failure = None
        for key in called:
            failure = try_known_good(self._heartbeat, functools.partial(self._failure_of, load, key))
            if failure is None or not (
                like is None or are_alike(failure, like) or (self.latest and is_storage(failure))
            ):
                return None
        if failure is not None and accused and self.latest and not is_storage(failure):
            if self.load_only_once:
                return None
            unloaded = [key for key in self.nearby[-1:] if identify(key) not in map(identify, [*accused, *called])]
            if (
                unloaded
                and try_known_good(self._heartbeat, functools.partial(self._failure_of, load, unloaded[0])) is None
            ):
                self.load_only_once = True
                return None
        return failure

    def _failure_of(self, load: Load, key: Any) -> Failure | None:
        sample, error = timed_attempt(self._heartbeat, load, key)
        if error is not None:
            return failures.from_error("error", error)
        return failures.of_none() if sample is None and self._none_is_fault else None

    def _called(self, accused: Sequence[Any]) -> list[Any]:
        keys = {identify(key): key for key in (*self.first, *self.latest, *self.given)}
        nearby = {identify(key): key for key in self.nearby[-2:]} if keys and accused and not self.latest else {}
        for key in accused:
            keys.pop(identify(key), None)
            nearby.pop(identify(key), None)
        return [*list(keys.values())[:_KNOWN_GOOD_KEYS_CALLED], *nearby.values()] if keys else []


def are_alike(one: Failure, other: Failure) -> bool:
    return one.reason == other.reason and type(one.error.open()) is type(other.error.open())


def is_storage(failure: Failure) -> bool:
    """Whether it fails as only storage makes a good sample fail."""
    return failure.reason == "none" or any(
        isinstance(each, OSError) for each in failures.chain_of(failure.error.open())
    )


def try_known_good(heartbeat: Heartbeat, trial: Callable[[], Failure | None]) -> Failure | None:
    """Run a trial of something that has worked before, allowing for unlucky draws. The generators stay as they were."""
    began = time.monotonic()
    with generators.preserved():
        generators.seed(int.from_bytes(os.urandom(8), "big"))  # or a draw that crashes would do so in every new worker
        for _ in range(_NEW_DRAWS):
            heartbeat.beat(Phase.KNOWN_GOOD)
            before = generators.capture()
            failure = trial()
            has_drawn = generators.capture() != before
            heartbeat.row[DRAWS] |= has_drawn
            if failure is None or not has_drawn or time.monotonic() - began > _SECONDS_OF_KNOWN_GOOD_DRAWS:
                break
    return failure


def timed_attempt(heartbeat: Heartbeat, load: Load, key: Any) -> tuple[Any, BaseException | None]:
    """The supervisor sees only slow samples itself, and needs the others' time before it shortens its limit."""
    began = time.monotonic()
    sample, error = heartbeat.attempt(load, key)
    if error is None:
        heartbeat.row[SLOWEST] = max(heartbeat.row[SLOWEST], int(1e6 * (time.monotonic() - began)))
    return sample, error


def new_draws(most: int = _NEW_DRAWS) -> Iterator[int]:
    """Counts the new draws that a failure is due, from 1."""
    began = time.monotonic()
    for number in range(1, 1 + most):
        if number > _LEAST_NEW_DRAWS and time.monotonic() - began > _SECONDS_OF_NEW_DRAWS:
            return
        yield number


class Loaded(NamedTuple):
    is_good: bool
    sample: Any = None
    failure: Failure | None = None  # that made it bad, or that was cured
    redrawn: bool = False  # it was cured by a new draw, not by a retry


class Attempts:
    def __init__(self, heartbeat: Heartbeat, known_good_keys: KnownGoodKeys, retries: int) -> None:
        self._heartbeat = heartbeat
        self._known_good_keys = known_good_keys
        self._retries = retries
        self._failing = 0
        self._convicted: defaultdict[str, set[Hashable]] = defaultdict(set)  # a few keys for each kind of failure
        self._cured_by_draws: Counter[str] = Counter()

    def is_proven_bad(self, failure: Failure) -> bool:
        """Whether so many samples have failed at that line that another needs no retry."""
        return len(self._convicted[failure.kind]) >= CONVICTIONS_AT_A_LINE

    def is_often_unlucky(self, failure: Failure) -> bool:
        """Whether new draws have cured so many failures at that line that another is worth no pause."""
        return self._cured_by_draws[failure.kind] >= CONVICTIONS_AT_A_LINE

    def note_conviction(self, failure: Failure, key: Any) -> None:
        if not self.is_proven_bad(failure):
            self._convicted[failure.kind].add(identify(key))

    def note_cure_by_draw(self, failure: Failure) -> None:
        self._cured_by_draws[failure.kind] += 1

    def new_draws(self, failure: Failure) -> Iterator[int]:
        return new_draws(_NEW_DRAWS_IF_THEY_HAVE_HELPED if self._cured_by_draws[failure.kind] else _NEW_DRAWS)

    def load(
        self,
        load: Load,
        key: Any,
        position: int,
        start: RngState,
        load_known_good_key: Load,
        known_bad: bool = False,
        error: BaseException | None = None,
        has_begun: bool = False,
    ) -> Loaded:
        """`start` is the generators' state before the first try, and `error` that of a try already made.

        A bad sample leaves the generators where one try does. A key that `has_begun` to give items can
        be its own witness.
        """
        if error is None:
            sample, error = self._try(load, key, position)
            if error is None:
                return Loaded(True, sample)
        failure, after = failures.from_error("error", error), generators.capture()
        accused = [] if has_begun else [key]
        is_often_unlucky = self.is_often_unlucky(failure)
        # A new draw leaves a trace, so even with no retries the same state comes first.
        retries = 0 if known_bad or self.is_proven_bad(failure) else self._retries or int(after != start)
        retries = min(retries, 1) if is_often_unlucky else retries
        doubt = None
        for made in range(1, 1 + retries):
            if self._failing < _FAILURES_WORTH_A_PAUSE and not is_often_unlucky:
                self._heartbeat.pause(retry_pause(made))
            if made == retries and not is_often_unlucky:  # or an outage could end between the last try and the check
                doubt = self._known_good_keys.objection(load_known_good_key, accused, failure)
            generators.restore(start)
            sample, error = self._try(load, key, position)
            if error is None:
                return Loaded(True, sample, failure)
            failure, after = failures.from_error("error", error), generators.capture()
        self._failing += 1
        if not known_bad and (doubt or self._known_good_keys.objection(load_known_good_key, accused, failure)):
            generators.restore(start)
            raise StorageDown(failure)
        before, now = start, after
        for _ in self.new_draws(failure):
            if now == before:  # it drew nothing, or it seeds the generators itself
                break
            sample, error = self._try(load, key, position)
            if error is None:
                self.note_cure_by_draw(failure)
                return Loaded(True, sample, failure, redrawn=True)
            before, now = now, generators.capture()
        generators.restore(after)
        if not known_bad and now != after and self._known_good_keys.objection(load_known_good_key, accused, failure):
            generators.restore(start)
            raise StorageDown(failure)  # it began during the draws
        self.note_conviction(failure, key)
        return Loaded(False, None, failure)

    def _try(self, load: Load, key: Any, position: int) -> tuple[Any, BaseException | None]:
        self._heartbeat.beat(Phase.LOADING, position)
        sample, error = timed_attempt(self._heartbeat, load, key)
        if error is None:
            self._failing = 0
        return sample, error
