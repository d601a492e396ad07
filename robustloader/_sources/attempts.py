"""Retrying a sample, to tell a bad one from a transient fault, failing storage or an unlucky random draw.

The steps, in order: retry with the same RNG state, so that a transient fault leaves no trace; load a known
good sample, which fails too if the storage is down; then try new random draws.
"""

from __future__ import annotations

import functools
import os
import time
from collections import Counter, defaultdict
from typing import Any, Callable, Hashable, Iterator, NamedTuple, Sequence

from .._core.rng_state import RngState
from .._faults.backoff import retry_pause
from .._faults.keys import identify, identify_all
from .._faults.records import CONVICTIONS_AT_A_LINE, Failure, Phase
from .._platform import generators
from . import failures
from .heartbeat import Heartbeat, StorageDown

_KNOWN_GOOD_KEYS_TRIED = 3
_FAILURES_WORTH_A_PAUSE = 2  # in a row; with more, pausing would only delay the verdict
_NEW_DRAWS = 8
_NEW_DRAWS_IF_THEY_HAVE_HELPED = 32  # enough when every second draw fails
_LEAST_NEW_DRAWS = 3
_MESSAGES_KEPT = 256
_SECONDS_OF_NEW_DRAWS = 5.0  # a failure can be slow, as a connection's timeout is
_SECONDS_OF_KNOWN_GOOD_DRAWS = 1.0

Load = Callable[[Any], Any]


class KnownGoodKeys:
    """Keys that have loaded before. If they fail too, the sample under suspicion is not at fault."""

    def __init__(self, heartbeat: Heartbeat, none_is_fault: bool) -> None:
        self._heartbeat = heartbeat
        self._none_is_fault = none_is_fault
        self.given: Sequence[Any] = ()
        self.first: Sequence[Any] = ()
        self.latest: Sequence[Any] = ()
        self.nearby: Sequence[Any] = ()  # the batch's keys: if any of them loads, the storage is up
        self.load_only_once = False  # a second load of a good sample fails, while a first load succeeds
        self.were_lacking = False  # since last cleared, a check found no known good key other than the accused

    def __bool__(self) -> bool:
        return bool(self.given or self.latest)

    def note(self, key: Any) -> None:
        self.latest = (key,)
        if not self.first:
            self.first = self.latest

    def current_failure(self, load: Load, accused: Sequence[Any] = (), like: Failure | None = None) -> Failure | None:
        """The failure of the known good keys, or None if one of them loads or there are none.

        Their failure counts only if it is `like` that of the `accused` keys, or looks like a storage error. Otherwise
        the dataset may have changed its keys, or may have samples that can be loaded only once.
        """
        keys = self._keys_to_try(accused)
        self.were_lacking |= not keys
        failure = None
        for key in keys:
            failure = try_known_good(self._heartbeat, functools.partial(self._failure_of, load, key))
            if failure is None or not (
                like is None or are_alike(failure, like) or (self.latest and is_storage(failure))
            ):
                return None
        # The given keys may be out of date. A nearby key may be bad itself, so only its loading tells anything.
        if keys and accused and not self.latest and self._any_loads(load, self.nearby[-2:], [*accused, *keys]):
            return None
        if failure is not None and accused and self.latest and not is_storage(failure):
            if self.load_only_once:
                return None
            if self._any_loads(load, self.nearby[-1:], [*accused, *keys]):
                self.load_only_once = True
                return None
        return failure

    def loads_now(self, load: Load, key: Any) -> bool:
        return try_known_good(self._heartbeat, functools.partial(self._failure_of, load, key)) is None

    def _any_loads(self, load: Load, keys: Sequence[Any], tried: Sequence[Any]) -> bool:
        return any(self.loads_now(load, key) for key in keys if identify(key) not in identify_all(tried))

    def _failure_of(self, load: Load, key: Any) -> Failure | None:
        sample, error = timed_attempt(self._heartbeat, load, key)
        if error is not None:
            return failures.from_error("error", error)
        return failures.of_none() if sample is None and self._none_is_fault else None

    def _keys_to_try(self, accused: Sequence[Any]) -> list[Any]:
        keys = {identify(key): key for key in (*self.first, *self.latest, *self.given)}
        for key in accused:
            keys.pop(identify(key), None)
        return list(keys.values())[:_KNOWN_GOOD_KEYS_TRIED]


def are_alike(one: Failure, other: Failure) -> bool:
    return one.reason == other.reason and type(one.error.open()) is type(other.error.open())


def is_storage(failure: Failure) -> bool:
    """Whether this is a failure that only a storage fault would cause in a good sample."""
    return failure.reason == "none" or any(
        isinstance(each, OSError) for each in failures.chain_of(failure.error.open())
    )


def try_known_good(heartbeat: Heartbeat, trial: Callable[[], Failure | None]) -> Failure | None:
    """Run a trial of something that has worked before, allowing for unlucky draws. Preserves the RNG state."""
    began = time.monotonic()
    with generators.preserved():
        generators.seed(int.from_bytes(os.urandom(8), "big"))  # or a draw that crashes would do so in every new worker
        for _ in range(_NEW_DRAWS):
            heartbeat.beat(Phase.KNOWN_GOOD)
            before = generators.capture()
            failure = trial()
            has_drawn = generators.capture() != before
            heartbeat.show_draws(has_drawn)
            if failure is None or not has_drawn or time.monotonic() - began > _SECONDS_OF_KNOWN_GOOD_DRAWS:
                break
    return failure


def timed_attempt(heartbeat: Heartbeat, load: Load, key: Any) -> tuple[Any, BaseException | None]:
    """Try a load, and publish its duration.

    The supervisor notices only slow samples, and needs the time of normal ones before it shortens its hang limit.
    """
    began = time.monotonic()
    sample, error = heartbeat.attempt(load, key)
    if error is None:
        heartbeat.show_duration(time.monotonic() - began)
    return sample, error


def new_draws(most: int = _NEW_DRAWS) -> Iterator[int]:
    """Yield 1, 2, ... for each new random draw that a failed sample gets, within a time limit."""
    began = time.monotonic()
    for number in range(1, 1 + most):
        if number > _LEAST_NEW_DRAWS and time.monotonic() - began > _SECONDS_OF_NEW_DRAWS:
            return
        yield number


class Loaded(NamedTuple):
    is_good: bool
    sample: Any = None
    failure: Failure | None = None  # why the sample is bad, or the failure that was cured
    new_draw: RngState | None = None  # the generators before the draw that cured it, if a retry didn't

    @property
    def redrawn(self) -> bool:
        return self.new_draw is not None


class Attempts:
    def __init__(self, heartbeat: Heartbeat, known_good_keys: KnownGoodKeys, retries: int) -> None:
        self._heartbeat = heartbeat
        self._known_good_keys = known_good_keys
        self._retries = retries
        self._failing = 0
        self._convicted: defaultdict[str, set[Hashable]] = defaultdict(set)  # a few keys for each kind of failure
        self._cured_by_draws: Counter[str] = Counter()
        self._convicted_with: Counter[str] = Counter()  # by the whole message, with its file

    def is_proven_bad(self, failure: Failure) -> bool:
        """Whether so many samples have failed at that line that another needs no retry."""
        return len(self._convicted[failure.kind]) >= CONVICTIONS_AT_A_LINE

    def is_often_unlucky(self, failure: Failure) -> bool:
        """Whether new draws have cured so many failures at that line that another is worth no pause."""
        return self._cured_by_draws[failure.kind] >= CONVICTIONS_AT_A_LINE

    def note_conviction(self, failure: Failure, key: Any) -> None:
        if not self.is_proven_bad(failure):
            self._convicted[failure.kind].add(identify(key))

    def forget_convictions(self) -> None:
        self._convicted.clear()
        self._convicted_with.clear()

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
        is_between_loads: bool = False,
    ) -> Loaded:
        """`start` is the RNG state before the first try, and `error` the error of a try already made.

        A bad sample leaves the generators as a single try would. A key that `has_begun` to give items can
        serve as its own known good key. `is_between_loads` says that the sample before this one loaded and that another
        comes next, which will show an outage in time for this one to be loaded again.
        """
        if error is None:
            sample, error = self._try(load, key, position)
            if error is None:
                return Loaded(True, sample)
        failure, after = failures.from_error("error", error), generators.capture()
        accused = [] if has_begun else [key]
        is_often_unlucky = self.is_often_unlucky(failure)
        # A new draw changes the sample, so the same RNG state is tried first, even with retries=0.
        retries = 0 if known_bad or self.is_proven_bad(failure) else self._retries or int(after != start)
        retries = min(retries, 1) if is_often_unlucky else retries
        doubt = None
        for made in range(1, 1 + retries):
            if self._failing < _FAILURES_WORTH_A_PAUSE and not is_often_unlucky:
                self._heartbeat.pause(retry_pause(made))
            if made == retries and not is_often_unlucky:  # or an outage could end between the last try and the check
                doubt = self._known_good_keys.current_failure(load_known_good_key, accused, failure)
            generators.restore(start)
            sample, error = self._try(load, key, position)
            if error is None:
                return Loaded(True, sample, failure)
            failure, after = failures.from_error("error", error), generators.capture()
        self._failing += 1
        # A damaged file gives the same message for each of its samples, and a check for each would double their cost.
        is_familiar = is_between_loads and not retries and self._convicted_with[failure.line] >= CONVICTIONS_AT_A_LINE
        needs_check = not known_bad and not is_familiar
        if needs_check and (doubt or self._known_good_keys.current_failure(load_known_good_key, accused, failure)):
            generators.restore(start)
            raise StorageDown(failure)
        before, now = start, after
        for _ in self.new_draws(failure):
            if now == before:  # the load drew no random numbers, or it seeds the generators itself
                break
            sample, error = self._try(load, key, position)
            if error is None:
                return self._confirm_cure(load, key, position, start, Loaded(True, sample, failure, now))
            before, now = now, generators.capture()
        generators.restore(after)
        if (
            not known_bad
            and now != after
            and self._known_good_keys.current_failure(load_known_good_key, accused, failure)
        ):
            generators.restore(start)
            raise StorageDown(failure)  # the outage began during the new draws
        self.note_conviction(failure, key)
        if not known_bad and (failure.line in self._convicted_with or len(self._convicted_with) < _MESSAGES_KEPT):
            self._convicted_with[failure.line] += 1
        return Loaded(False, None, failure)

    def _confirm_cure(self, load: Load, key: Any, position: int, start: RngState, cured: Loaded) -> Loaded:
        """A new draw has passed, but after a storage error that may only be because the storage is back."""
        assert cured.failure is not None
        if is_storage(cured.failure) and not self.is_often_unlucky(cured.failure):
            after = generators.capture()
            generators.restore(start)
            sample, error = self._try(load, key, position)
            if error is None:
                return Loaded(True, sample, cured.failure)
            generators.restore(after)
        self.note_cure_by_draw(cured.failure)
        return cured

    def _try(self, load: Load, key: Any, position: int) -> tuple[Any, BaseException | None]:
        self._heartbeat.beat(Phase.LOADING, position)
        sample, error = timed_attempt(self._heartbeat, load, key)
        if error is None:
            self._failing = 0
        return sample, error
