"""`robustloader.guarded`: the retries and quarantine of map-style samples, for the records of a stream."""

from __future__ import annotations

import dataclasses
import pickle
import threading
import time
import zlib
from typing import Any, Callable, Hashable, Iterable, Iterator, Sequence

from ..._core.answers import KeyReport, OutageTimedOut, TooManyBadKeys
from ..._core.rng_state import RngState
from ..._core.stream_history import BadKey
from ..._faults.backoff import Backoff
from ..._faults.budget import Budget, length_of
from ..._faults.errors import LoaderError
from ..._faults.keys import identify
from ..._faults.quarantine import RETRY_INTERVAL
from ..._faults.records import DEADLY_REASONS, FAILURES_BEFORE_SEARCH, LONGEST_BAD_START, Phase
from ..._platform import generators
from ..._text import show_key
from ..._transport.status_page import LONGEST_NOTE
from .. import failures
from ..attempts import Attempts, KnownGoodKeys, Loaded, is_storage
from ..draft import duplicate
from ..first_loads import unchanged
from ..heartbeat import Heartbeat, StorageDown
from ..spec import LoaderSpec
from .first_keys import FirstKeys
from .halt import Halt

_END: Any = object()
_BAD: Any = object()
_START_OVER: Any = object()
_LONGEST_BAD_RUN = 100_000  # a few bad keys may repeat for ever
_SECONDS_OF_FIRST_RUN = 6.0
current = threading.local()  # has `guard` while a loader is pulling from a stream


def guarded(load: Callable[[Any], Any], keys: Iterable[Any], flatten: bool = False) -> Iterator[Any]:
    """For use inside `__iter__`: yields `load(key)` for each key, and lets a bad key cost only itself.

    With `flatten`, `load(key)` gives many items, as a shard does, and a failure costs the rest of them.
    Outside a robustloader it just yields.
    """
    guard: Guard | None = getattr(current, "guard", None)
    if guard is not None:
        yield from guard.flattened(load, keys) if flatten else guard.loaded(load, keys)
        return
    for key in keys:
        yield from load(key) if flatten else [load(key)]


class Guard:
    """One worker's state for `guarded`, in one epoch."""

    def __init__(
        self,
        spec: LoaderSpec,
        heartbeat: Heartbeat,
        none_is_fault: bool,
        bad_keys: Sequence[BadKey],
        known: list[tuple[str, Any]],
    ) -> None:
        """`known` has keys that have loaded, each with the name of its `load`. That list outlives the epoch."""
        self._known = known
        self._remembered: dict[str, set[Hashable]] = {}
        self.new_known_good_keys: list[tuple[str, Any]] = []  # for the trainer to keep
        self._spec = spec
        self._rules = spec.options.rules
        self._heartbeat = heartbeat
        self._none_is_fault = none_is_fault
        self._bad_keys = {identify(bad_key.key): bad_key for bad_key in bad_keys}
        self._tried_at: dict[Hashable, float] = {}
        self._began = self._bad_since = time.monotonic()
        self._bad_run: list[Hashable] = []
        self._in_use: list[Any] = []  # the first and latest samples, which loading a known good key must not change
        self.has_loaded = False
        self.reports: list[KeyReport] = []
        self.new_bad_keys: list[tuple[Hashable, BadKey]] = []
        self.substituted = False  # since the fetcher last cleared it

    def loaded(self, load: Callable[[Any], Any], keys: Iterable[Any]) -> Iterator[Any]:
        known_good_keys = self._known_good_keys_for(load, self._none_is_fault)
        attempts = Attempts(self._heartbeat, known_good_keys, self._spec.options.retries)
        owed, first_keys = 0, FirstKeys(keys)
        for key in first_keys:
            if known_good_keys.latest:
                sample = self._try(attempts, known_good_keys, load, key, 0, None)
            else:
                sample = self._try_first(first_keys, attempts, known_good_keys, load, key, None)
            if sample is _BAD or sample is _START_OVER:
                owed = owed + self._rules.replaces if sample is _BAD else 0
                continue
            self._remember(load, key)
            for _ in range(owed):  # the next good sample stands in, so that the stream keeps its length
                self.substituted = True
                yield duplicate(sample)
            owed = 0
            yield sample
        if owed and not known_good_keys.latest:  # no key of this call loaded, so there is nothing to stand in
            self.reports[-owed:] = [report._replace(replaced=False) for report in self.reports[-owed:]]
        for key in list(known_good_keys.latest) * owed:
            if (sample := self._try(attempts, known_good_keys, load, key, 0, None)) is not _BAD:
                self.substituted = True
                yield sample

    def flattened(self, load: Callable[[Any], Any], keys: Iterable[Any]) -> Iterator[Any]:
        known_good_keys = self._known_good_keys_for(load, none_is_fault=False)
        attempts = Attempts(self._heartbeat, known_good_keys, self._spec.options.retries)

        def first_item(key: Any) -> Any:
            return next(iter(load(key)), None)

        first_keys = FirstKeys(keys)
        for key in first_keys:
            shard = _Shard(load, self._heartbeat)
            while True:
                if known_good_keys.latest:
                    item = self._try(attempts, known_good_keys, shard.advance, key, shard.given, first_item)
                else:
                    item = self._try_first(first_keys, attempts, known_good_keys, shard.advance, key, first_item)
                if item is _END or item is _BAD or item is _START_OVER:
                    break
                self._remember(load, key)
                yield item

    def _known_good_keys_for(self, load: Callable[[Any], Any], none_is_fault: bool) -> KnownGoodKeys:
        known_good_keys = KnownGoodKeys(self._heartbeat, none_is_fault)
        known_good_keys.given = [key for name, key in self._known if name == _name_of(load)]
        return known_good_keys

    def _remember(self, load: Callable[[Any], Any], key: Any) -> None:
        name = _name_of(load)
        remembered = self._remembered.setdefault(name, set())
        if len(remembered) < 2 and identify(key) not in remembered:  # two, since one of them may be the key that fails
            remembered.add(identify(key))
            self._known[:] = [*self._known[-7:], (name, key)]
            self.new_known_good_keys += [(name, key)] * (_portable(key)[0] is key)

    def _try_first(
        self,
        first_keys: FirstKeys,
        attempts: Attempts,
        known_good_keys: KnownGoodKeys,
        load: Callable[[Any], Any],
        key: Any,
        first_item: Callable[[Any], Any] | None,
    ) -> Any:
        """`_try`, until a key of this call has loaded. `_START_OVER` if the failures before it were an outage."""
        first_keys.before_load()
        known_good_keys.were_lacking = False
        sample = self._try(attempts, known_good_keys, load, key, 0, first_item)
        if sample is _BAD:
            first_keys.note_failed(key, known_good_keys.were_lacking and is_storage(self.reports[-1].failure))
            return _BAD
        if not first_keys.unchecked:
            return sample
        place = self._heartbeat.place
        with unchanged(self._in_use):
            ends = first_keys.unchecked[:1] + first_keys.unchecked[1:][-1:]
            was_outage = any(known_good_keys.loads_now(first_item or load, each) for each in ends)
        self._heartbeat.hide_key(place)
        if not was_outage:
            return sample
        # No item has been given since the first of these keys, so the trainer has heard of none of them.
        failed = {identify(_portable(each)[0]) for each in first_keys.failed}
        cleared = {identify(_portable(each)[0]) for each in first_keys.unchecked}
        self.reports[:] = [report for report in self.reports if identify(report.key) not in failed]
        self.new_bad_keys[:] = [each for each in self.new_bad_keys if each[0] not in cleared]
        self._bad_keys = {identity: each for identity, each in self._bad_keys.items() if identity not in cleared}
        attempts.forget_convictions()
        first_keys.start_over(key)
        return _START_OVER

    def _try(
        self,
        attempts: Attempts,
        known_good_keys: KnownGoodKeys,
        load: Callable[[Any], Any],
        key: Any,
        given: int,
        first_item: Callable[[Any], Any] | None,
    ) -> Any:
        """`given` counts the key's items so far. `first_item` is set only with `flatten`."""
        name, note = _portable(key)
        bad_key = self._bad_keys.get(identify(name)) if self._bad_keys else None
        if bad_key is not None and (bad_key.failure.after or 0) != given:
            bad_key = None
        replaced = first_item is None and self._rules.replaces
        redrawn_after = None
        if bad_key is not None and bad_key.redraw:
            _branch(bad_key.redraw)
            redrawn_after, bad_key = bad_key.failure, None
        if bad_key is not None and not self._is_due(bad_key):
            if bad_key.has_drawn:
                _branch(0)
            return self._pass_over(KeyReport(name, "known" if bad_key.known else "bad", bad_key.failure, replaced))
        place = self._heartbeat.place
        start = generators.capture()
        self._heartbeat.show_key(note, given)
        try:
            loaded, sample, failure, new_draw = self._load(
                attempts, known_good_keys, load, key, note, start, bad_key is not None, given, first_item
            )
        finally:
            self._heartbeat.hide_key(place)
        if not loaded:
            assert failure is not None
            failure = dataclasses.replace(failure, after=given)
            # Move to an RNG state that a replay can reach without loading the key.
            if has_drawn := generators.capture() != start:
                generators.restore(start)
                _branch(0)
            bad_key = self._bad_keys[identify(name)] = BadKey(name, failure, has_drawn=has_drawn)
            self._tried_at[identify(name)] = time.monotonic()
            self.new_bad_keys.append((identify(name), bad_key))
            return self._pass_over(KeyReport(name, "bad", failure, replaced))
        if bad_key is not None:
            del self._bad_keys[identify(name)]
            self.reports.append(KeyReport(name, "healed", bad_key.failure))
        elif redrawn_after is not None:
            self.reports.append(KeyReport(name, "redrawn", redrawn_after))
        elif failure is not None:
            self.reports.append(KeyReport(name, "redrawn" if new_draw else "cured", failure))
        known_good_keys.note(key)
        self._in_use = [*(self._in_use[:1] or [sample]), sample]
        self.has_loaded = True
        self._bad_run.clear()
        return sample

    def _load(
        self,
        attempts: Attempts,
        known_good_keys: KnownGoodKeys,
        load: Callable[[Any], Any],
        key: Any,
        note: bytes,
        start: RngState,
        known_bad: bool,
        given: int,
        first_item: Callable[[Any], Any] | None,
    ) -> Loaded:
        position = -2 - zlib.crc32(note)  # blame goes by position, so each key needs its own
        if self._rules.raises:
            self._heartbeat.beat(Phase.LOADING, position)
            return Loaded(True, load(key))
        backoff = None

        def load_known_good_key(key: Any) -> Any:
            with unchanged(self._in_use):
                return (first_item or load)(key)

        while True:
            try:
                result = attempts.load(load, key, position, start, load_known_good_key, known_bad, has_begun=given > 0)
                if result.is_good and result.sample is None and first_item is None and self._none_is_fault:
                    if not known_bad and known_good_keys.current_failure(
                        load_known_good_key, [key], failures.of_none()
                    ):
                        raise StorageDown(failures.of_none())
                    return self._draw_again_after_none(attempts, load, key, position, start)
                return result
            except StorageDown as outage:
                generators.restore(start)
                backoff = backoff or Backoff(self._spec.options.recovery_timeout)
                if not self._heartbeat.wait_out(outage.failure, backoff):
                    raise Halt(OutageTimedOut(outage.failure)) from None

    def _draw_again_after_none(
        self, attempts: Attempts, load: Callable[[Any], Any], key: Any, position: int, start: RngState
    ) -> Loaded:
        failure, before = failures.of_none(), start
        for _ in attempts.new_draws(failure):
            if before == (before := generators.capture()):  # the load drew no random numbers
                break
            self._heartbeat.beat(Phase.LOADING, position)
            if (sample := self._heartbeat.attempt(load, key)[0]) is not None:
                attempts.note_cure_by_draw(failure)
                return Loaded(True, sample, failure, before)
        return Loaded(False, None, failure)

    def _is_due(self, bad_key: BadKey) -> bool:
        # A known key that isn't due was accepted by the user.
        if bad_key.failure.reason in DEADLY_REASONS or (bad_key.known and not bad_key.due):
            return False
        return (
            bad_key.due or time.monotonic() - self._tried_at.get(identify(bad_key.key), self._began) >= RETRY_INTERVAL
        )

    def _pass_over(self, report: KeyReport) -> Any:
        """Skip a bad key. The trainer hears of bad keys only with a batch, so an endless run must be stopped here."""
        self.reports.append(report)
        if not self._bad_run:
            self._bad_since = time.monotonic()
        self._bad_run.append(identify(report.key))
        run = len(self._bad_run)
        if run % FAILURES_BEFORE_SEARCH == 0 and self._is_hopeless(run):
            distinct = {identify(each.key): each for each in self.reports}
            raise Halt(TooManyBadKeys(list(distinct.values())))
        return _BAD

    def _is_hopeless(self, run: int) -> bool:
        if not self.has_loaded:  # only reading on can show whether the keys beyond a bad first episode load
            return run >= LONGEST_BAD_START or time.monotonic() - self._bad_since > _SECONDS_OF_FIRST_RUN
        budget = Budget(self._spec.options.max_bad, lambda: length_of(self._spec.dataset))
        budget.seen = _LONGEST_BAD_RUN
        return run >= _LONGEST_BAD_RUN or len(set(self._bad_run)) > budget.allowed


class _Shard:
    """The items of one key. After an error the shard is opened again, and read up to where it was."""

    _start: RngState

    def __init__(self, load: Callable[[Any], Any], heartbeat: Heartbeat) -> None:
        self._load = load
        self._heartbeat = heartbeat
        self._items: Iterator[Any] | None = None
        self.given = 0

    def advance(self, key: Any) -> Any:
        items, self._items = self._items, None
        if items is None:
            if not self.given:  # a new draw starts from another state
                self._start = generators.capture()
            items = self._reopen(key) if self.given else iter(self._load(key))
        item = next(items, _END)
        self._items = items
        self.given += 1
        return item

    def _reopen(self, key: Any) -> Iterator[Any]:
        with generators.preserved():
            generators.restore(self._start)
            items: Iterator[Any] = iter(self._load(key))
            for _ in range(self.given):
                self._heartbeat.beat(Phase.LOADING, self._heartbeat.place[1])
                if next(items, _END) is _END:
                    raise LoaderError("this key gave fewer items when it was opened again after an error")
        return items


def _name_of(load: Callable[[Any], Any]) -> str:
    return getattr(load, "__qualname__", type(load).__qualname__)


def _branch(number: int) -> None:
    """The dataset's own generators are left alone: all workers may shuffle alike with one, and then take shares."""
    generators.branch(number, held_too=False)


def _portable(key: Any) -> tuple[Any, bytes]:
    """The key and its pickle. A key that is too large or can't be pickled is replaced by its text."""
    try:
        note = pickle.dumps(key)
        if len(note) <= LONGEST_NOTE:
            return key, note
        text = f"{show_key(key)[:200]} ({zlib.crc32(note):08x})"
    except Exception:
        text = show_key(key)[:200]
    return text, pickle.dumps(text)
