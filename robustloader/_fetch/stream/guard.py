"""`robustloader.guarded`: the retries and quarantine of map-style samples, for the records of a stream."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import pickle
import threading
import time
import zlib
from collections import Counter
from typing import Any, Callable, Hashable, Iterable, Iterator, NamedTuple, Sequence, TypeVar

from ..._faults.budget import Budget, length_of
from ..._faults.errors import LoaderError
from ..._faults.hangs import FIRST_REPORT
from ..._faults.keys import identify
from ..._faults.ladder import Step
from ..._faults.pickled_error import add_note
from ..._faults.quarantine import RETRY_INTERVAL
from ..._faults.records import DEADLY_REASONS, FAILURES_BEFORE_SEARCH, LONGEST_BAD_START, Failure, Phase
from ..._platform import generators
from ..._platform.generator_states import RngState
from ..._text import show_key
from ..._transport.status_page import LONGEST_NOTE
from .. import failures
from ..answers import KeyReport, OutageTimedOut, TooManyBadKeys
from ..assembly import duplicate
from ..climbing import STORAGE_IS_UP, Climber, Controls, Outcome, Suspect
from ..fingerprint import fingerprint
from ..heartbeat import Halt, Heartbeat, RaiseError, StorageDown, broken
from ..spec import LoaderSpec
from ..stream_history import BadKey, StreamHistory

_Load = TypeVar("_Load")
_END: Any = object()
_BAD: Any = object()
_LONGEST_BAD_RUN = 100_000  # a few bad keys may repeat for ever
_SECONDS_OF_FIRST_RUN = 6.0
_ITEMS_OF_A_SHARD_TO_CHECK = 4
_POLL_INTERVAL = 0.01
_TOO_LATE = (
    "Its storage may have been down for the whole of the first call of guarded, and the stream has gone on without "
    "that call's keys. Start the epoch again. If guarded gets all the keys in one call, such an outage costs none."
)
_NO_CONTROL = (
    "Raised for the key {key}. Nothing has loaded through guarded in this stream, so the storage may be down. No key "
    "of another worker could show that it is up: that takes a different, short key for the same load function. If "
    "this key is bad, leave it out."
)
_WAITING = (
    "all the keys that it gave to guarded have failed. It is waiting, for up to recovery_timeout, for another worker "
    "to load one, which will show whether the storage is up."
)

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


def draws_nothing(load: _Load) -> _Load:
    """Marks an adapter's `load` that draws no random numbers, which makes guarding a shard's items much cheaper."""
    vars(load)["draws_nothing"] = True
    return load


class _Call:
    """One call of `guarded`."""

    def __init__(self, load: Callable[[Any], Any], flatten: bool, controls: Controls) -> None:
        self.load = load
        self.flatten = flatten
        self.controls = controls  # at first, keys from earlier calls
        self.loaded: list[Any] = []  # its own first key that loaded, and its latest
        self.name = _name_of(load)
        self._salt = zlib.crc32(getattr(load, "__qualname__", type(load).__qualname__).encode()) << 31

    def digest_of(self, key: Any) -> int:
        """The same in any process, and after the script has been edited."""
        if type(key) is int and abs(key) < 1 << 62:
            return key ^ self._salt
        identity = identify(key, whole=True)
        text = repr(sorted(map(repr, identity)) if isinstance(identity, frozenset) else identity)
        digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()
        return int.from_bytes(digest, "big", signed=True) ^ self._salt


class _Turn(NamedTuple):
    """A key's turn to give its sample, or the next item of its shard."""

    key: Any
    name: Any  # the key as the trainer knows it
    note: bytes
    shard: _Shard | None
    bad_key: BadKey | None
    suspect: Suspect


class Guard:
    """One worker's state for `guarded`, in one epoch."""

    def __init__(
        self,
        spec: LoaderSpec,
        heartbeat: Heartbeat,
        climber: Climber,
        none_is_fault: bool,
        bad_keys: Sequence[BadKey],
        controls: list[tuple[str, Any]],
    ) -> None:
        """`controls` has keys that have loaded, each with the name of its `load`. That list outlives the epoch."""
        self._controls = controls
        self._remembered: dict[str, set[Hashable]] = {}
        self.new_controls: list[tuple[str, Any]] = []  # for the trainer to keep
        self._spec = spec
        self._rules = spec.options.rules
        self._heartbeat = heartbeat
        self._climber = climber
        self._none_is_fault = none_is_fault
        self._bad_keys = {identify(bad_key.key): bad_key for bad_key in bad_keys}
        self._tried_at: dict[Hashable, float] = {}
        self._began = self._bad_since = time.monotonic()
        self._bad_run: list[Hashable] = []
        self.has_loaded = self.is_replaying = False
        self._latest: Controls | None = None  # those of the latest call in which a key has loaded
        self._unproven: list[tuple[_Call, _Turn]] = []  # passed over while there was no control
        self._waits_until: float | None = None  # for another worker to load a key
        self.keys_met = 0
        self.reports: list[KeyReport] = []
        self.new_bad_keys: list[tuple[Hashable, BadKey]] = []
        self.substituted = False  # since the latest item was marked
        # Keys are recorded by their digests, so that a new iterator can go past them:
        self.taken: list[int] = []  # finished since the last batch
        self.open_keys: dict[int, int] = {}  # the `place` in each unfinished one
        self._to_pass_over: Counter[int] = Counter()
        self._to_resume: dict[int, int] = {}

    def mark(self, slot: Any) -> None:
        slot.stand_in, self.substituted = self.substituted, False

    def begin_iterator(self) -> None:
        self.forget_news()
        self.open_keys, self._to_pass_over, self._to_resume = {}, Counter(), {}

    def forget_news(self) -> None:
        """For the keys of delivered items, which a seek has met again."""
        self.reports, self.taken, self.substituted = [], [], False

    def has_met_any(self, history: StreamHistory) -> bool:
        met = {*self.taken, *self.open_keys}
        return not met.isdisjoint(history.taken or ()) or not met.isdisjoint(history.open_keys)

    def pass_over_taken(self, history: StreamHistory) -> None:
        self._to_pass_over, self._to_resume = Counter(history.taken or ()), dict(history.open_keys)
        self.open_keys.update(history.open_keys)

    def loaded(self, load: Callable[[Any], Any], keys: Iterable[Any]) -> Iterator[Any]:
        call, owed = self._call_of(load, flatten=False), 0
        for _, digest, _, sample in self._firsts(call, keys):
            self.taken.append(digest)
            if sample is _BAD:
                owed += self._rules.replaces
                continue
            for _ in range(owed):  # the next good sample stands in, so that the stream keeps its length
                self.substituted = True
                yield duplicate(sample)
            owed = 0
            yield sample
        if owed and not call.loaded:  # no key of this call loaded, so there is nothing to stand in
            self.reports[-owed:] = [report._replace(replaced=False) for report in self.reports[-owed:]]
        for key in call.loaded[-1:] * owed:
            if (sample := self._next(call, key, None)) is not _BAD:
                self.substituted = True
                yield sample

    def flattened(self, load: Callable[[Any], Any], keys: Iterable[Any]) -> Iterator[Any]:
        call = self._call_of(load, flatten=True)
        for key, digest, shard, item in self._firsts(call, keys):
            assert shard is not None
            name, note = _portable(key)
            is_quick = hasattr(load, "draws_nothing") and identify(name) not in self._bad_keys
            while item is not _END and item is not _BAD:
                self.open_keys[digest] = shard.place
                yield item
                item = self._next_quickly(call, key, shard, note) if is_quick else self._next(call, key, shard)
            self.open_keys.pop(digest, None)
            self.taken.append(digest)

    def _next_quickly(self, call: _Call, key: Any, shard: _Shard, note: bytes) -> Any:
        """Like `_next`, with no RNG state saved and nothing prepared for a failure."""
        heartbeat, place = self._heartbeat, self._heartbeat.place
        heartbeat.show_key(note, shard.given)
        try:
            heartbeat.beat(Phase.LOADING)
            item, error = (shard.advance(key), None) if self._rules.raises else heartbeat.attempt(shard.advance, key)
        finally:
            heartbeat.hide_key(place)
        if error is not None:
            return self._next(call, key, shard, failure=failures.from_error("error", error))
        self._climber.note_load()
        self._bad_run.clear()
        return item

    def _call_of(self, load: Callable[[Any], Any], flatten: bool) -> _Call:
        def try_key(key: Any) -> Failure | None:
            if flatten:
                return self._outcome(lambda: next(iter(load(key)), None), may_be_none=True)[1]
            return self._outcome(lambda: load(key), may_be_none=not self._none_is_fault)[1]

        self._heartbeat.show_hang_limit()
        return _Call(load, flatten, Controls(self._good_keys(_name_of(load)), try_key))

    def _good_keys(self, load: str) -> list[Any]:
        return [key for name, key in self._controls if name == load]

    def _fallback(self, call: _Call, aside: list[_Turn]) -> Controls:
        """For the keys of a call in which none has loaded. Other workers' controls may have come since it began."""
        keys = self._good_keys(call.name)
        if not keys and self._latest is None:
            self._await_another_worker()
            shown = self._heartbeat.good_keys()
            failed = {identify(turn.key) for turn in aside}  # equal keys of two workers may be of different shards
            keys = [key for name, key in map(pickle.loads, shown) if name == call.name and identify(key) not in failed]
            keys, self.has_loaded = keys[:2], self.has_loaded or bool(keys)
        return Controls(keys, call.controls.try_key) if keys else self._latest or STORAGE_IS_UP

    def _may_get_a_control(self, without_the_trainer: bool) -> bool:
        now = time.monotonic()
        self._waits_until = self._waits_until or now + self._spec.options.recovery_timeout
        return now < self._waits_until and self._heartbeat.may_get_a_good_key(without_the_trainer)

    def _await_another_worker(self) -> None:
        place, report_at = self._heartbeat.place, time.monotonic() + FIRST_REPORT
        self._heartbeat.show_no_good_key()
        while self._may_get_a_control(without_the_trainer=True):
            self._heartbeat.pause(_POLL_INTERVAL)
            if time.monotonic() > report_at:
                report_at = math.inf
                self._heartbeat.notify("stall", _WAITING)
        self._heartbeat.hide_key(place)

    def _firsts(self, call: _Call, keys: Iterable[Any]) -> Iterator[tuple[Any, int, _Shard | None, Any]]:
        """Each key with its digest, and its sample or its shard's first item. Until one loads, the rest wait."""
        aside: list[_Turn] = []
        for key in keys:
            digest = call.digest_of(key)
            if self._to_pass_over and self._to_pass_over[digest] > 0:
                self._to_pass_over[digest] -= 1
                self._heartbeat.beat(Phase.CONTROL)
                continue
            self.keys_met += 1
            shard = _Shard(call.load, self._heartbeat, self._to_resume.pop(digest, 0)) if call.flatten else None
            result = self._next(call, key, shard, aside)
            if aside and aside[-1].suspect is result:
                if len(aside) % FAILURES_BEFORE_SEARCH == 0 and (self.has_loaded or self._is_hopeless(len(aside))):
                    yield from self._decide(call, aside, self._fallback(call, aside))
                continue
            if aside and result is not _BAD:
                yield from self._decide(call, aside, STORAGE_IS_UP)
            yield key, digest, shard, result
        if aside:
            yield from self._decide(call, aside, self._fallback(call, aside))

    def _decide(
        self, call: _Call, aside: list[_Turn], controls: Controls
    ) -> Iterator[tuple[Any, int, _Shard | None, Any]]:
        """If nothing has loaded anywhere, many keys go to the trainer as they are, and it quarantines none yet."""
        are_retried = len(aside) < FAILURES_BEFORE_SEARCH
        while aside:
            turn = aside.pop(0)
            with generators.preserved():
                verdict = self._climb(turn, controls) if are_retried or self.has_loaded else Step.QUARANTINE
                is_moved = generators.capture() != turn.suspect.start or turn.suspect.rng_after != turn.suspect.start
            if verdict is None and is_moved and turn.suspect.failure is not None:
                self.reports.append(KeyReport(turn.name, "inexact", turn.suspect.failure))
            if verdict is not None and controls is STORAGE_IS_UP and self._latest is None:
                self._unproven.append((call, turn))
            yield turn.key, call.digest_of(turn.key), turn.shard, self._settle(call, turn, verdict)

    def may_end(self) -> bool:
        """Keys that failed with no control to try may be good, so the stream must not end quietly without them."""
        self._heartbeat.show_no_good_key()
        if not self._unproven:
            return True
        if self._may_get_a_control(without_the_trainer=False):
            self._heartbeat.pause(_POLL_INTERVAL)
            return False
        call, turn = self._unproven[0]
        controls, failure = self._fallback(call, [each for _, each in self._unproven]), turn.suspect.failure
        if controls is STORAGE_IS_UP and failure is not None:
            add_note(error := failure.error.open(), _NO_CONTROL.format(key=show_key(turn.name)))
            raise RaiseError(error, is_fatal=True)
        self._climber.await_storage(controls, failure)
        self._refuse_if_unproven_keys_load()
        return True

    def _refuse_if_unproven_keys_load(self) -> None:
        """For when a key has loaded. The stream has gone past them, so it is too late to deliver them."""
        turns, self._unproven, place = self._unproven, [], self._heartbeat.place
        for _, turn in turns:
            self._heartbeat.show_key(turn.note, 0 if turn.shard is None else turn.shard.given)
            with generators.preserved():
                generators.restore(turn.suspect.start)
                failure = turn.suspect.load()[1]
            self._heartbeat.hide_key(place)
            if failure is None and (earlier := turn.suspect.failure) is not None:
                text = f"the key {show_key(turn.name)} failed with {earlier.line}, and loads now. {_TOO_LATE}"
                raise broken(text, earlier)

    def _next(
        self,
        call: _Call,
        key: Any,
        shard: _Shard | None,
        aside: list[_Turn] | None = None,
        failure: Failure | None = None,
    ) -> Any:
        """The key's sample or next item, or _BAD. If it is added to `aside`, its suspect.

        `failure` is that of a first try, if one has been made.
        """
        name, note = _portable(key)
        given = 0 if shard is None else shard.given
        bad_key = self._bad_keys.get(identify(name)) if self._bad_keys else None
        if bad_key is not None and ((bad_key.failure.after or 0) != given or bad_key.load not in ("", call.name)):
            bad_key = None
        if bad_key is not None and not bad_key.deaths and not self._is_due(bad_key):
            if bad_key.has_drawn:
                _branch()
            kind = "known" if bad_key.known else "bad"
            return self._pass_over(KeyReport(name, kind, bad_key.failure, shard is None and self._rules.replaces))

        # In a seek the keys have been delivered, so a death on one says nothing against it.
        phase = Phase.CONTROL if self.is_replaying else Phase.LOADING

        def load() -> Outcome:
            self._heartbeat.beat(phase)
            if self._rules.raises:
                return call.load(key) if shard is None else shard.advance(key), None
            if shard is None:
                return self._outcome(lambda: call.load(key), may_be_none=not self._none_is_fault)
            return self._outcome(lambda: shard.advance(key), may_be_none=True)

        suspect = Suspect(load, generators.capture(), bad_key.deaths if bad_key else ())
        suspect.is_quarantined = bad_key is not None and not bad_key.deaths
        if failure is not None:
            suspect.note_failure(failure)
        turn = _Turn(key, name, note, shard, bad_key, suspect)
        verdict = self._climb(turn, STORAGE_IS_UP if suspect.deaths else call.controls)
        if verdict is not None and suspect.rng_after != suspect.start:
            generators.restore(suspect.start)
            _branch()  # to an RNG state that a replay can reach without loading the key
        if verdict is Step.SET_ASIDE and aside is not None:
            self._bad_since = self._bad_since if aside or self._bad_run else time.monotonic()
            aside.append(turn)
            return suspect
        return self._settle(call, turn, verdict)

    def _climb(self, turn: _Turn, controls: Controls) -> Step | None:
        suspect, place = turn.suspect, self._heartbeat.place
        self._heartbeat.show_key(turn.note, 0 if turn.shard is None else turn.shard.given)
        try:
            if not suspect.attempts:
                suspect.result, failure = suspect.load()
                if failure is None:
                    return None
                suspect.note_failure(failure)
            return self._climber.climb(suspect, controls)
        except StorageDown as outage:
            raise Halt(OutageTimedOut(outage.failure)) from None
        finally:
            self._heartbeat.hide_key(place)

    def _outcome(self, load: Callable[[], Any], may_be_none: bool) -> Outcome:
        sample, error = self._heartbeat.attempt(load)
        if error is not None:
            return None, failures.from_error("error", error)
        return sample, failures.of_none() if sample is None and not may_be_none else None

    def _settle(self, call: _Call, turn: _Turn, verdict: Step | None) -> Any:
        name, bad_key, suspect = turn.name, turn.bad_key, turn.suspect
        if verdict is not None:
            assert suspect.failure is not None
            failure = dataclasses.replace(suspect.failure, after=0 if turn.shard is None else turn.shard.given)
            has_drawn = suspect.rng_after != suspect.start
            bad_key = self._bad_keys[identify(name)] = BadKey(name, failure, has_drawn=has_drawn, load=call.name)
            self._tried_at[identify(name)] = time.monotonic()
            self.new_bad_keys.append((identify(name), bad_key))
            return self._pass_over(KeyReport(name, "bad", failure, not call.flatten and self._rules.replaces))
        if bad_key is not None and not bad_key.deaths:
            del self._bad_keys[identify(name)]
        if bad_key is not None:
            self.reports.append(KeyReport(name, "redrawn" if bad_key.deaths else "healed", bad_key.failure))
        elif suspect.failure is not None:
            self.reports.append(KeyReport(name, "redrawn" if suspect.is_redrawn else "cured", suspect.failure))
        if not call.loaded or call.loaded[-1] is not turn.key:
            if len(call.loaded) < 2:
                self._remember(call.name, turn.key)
            call.controls.keys = call.loaded = [*call.loaded[:1], turn.key]
            self._latest = call.controls
            if self._unproven:
                self._refuse_if_unproven_keys_load()
        self.has_loaded = True
        self._climber.note_load()
        self._bad_run.clear()
        return suspect.result

    def _remember(self, name: str, key: Any) -> None:
        remembered = self._remembered.setdefault(name, set())
        if len(remembered) < 2 and identify(key) not in remembered:  # two, since one of them may be the key that fails
            remembered.add(identify(key))
            self._controls[:] = [*self._controls[-7:], (name, key)]
            if _portable(key)[0] is key:
                self.new_controls.append((name, key))
                self._heartbeat.show_good_key(pickle.dumps((name, key)))

    def _is_due(self, bad_key: BadKey) -> bool:
        # The verdict on a known key that isn't due stands.
        if bad_key.due or bad_key.known or bad_key.failure.reason in DEADLY_REASONS:
            return bad_key.due
        return time.monotonic() - self._tried_at.get(identify(bad_key.key), self._began) >= RETRY_INTERVAL

    def _pass_over(self, report: KeyReport) -> Any:
        """Skip a bad key. The trainer hears of bad keys only with a batch, so an endless run must be stopped here."""
        self.reports.append(report)
        self._bad_run.append(identify(report.key))
        run = len(self._bad_run)
        if run % FAILURES_BEFORE_SEARCH == 0 and self._is_hopeless(run):
            distinct = {identify(each.key): each for each in self.reports}
            raise Halt(TooManyBadKeys(list(distinct.values()), self.has_loaded))
        return _BAD

    def _is_hopeless(self, run: int) -> bool:
        if not self.has_loaded:  # only reading on can show whether the keys beyond a bad first episode load
            return run >= LONGEST_BAD_START or time.monotonic() - self._bad_since > _SECONDS_OF_FIRST_RUN
        budget = Budget(self._spec.options.max_bad, lambda: length_of(self._spec.dataset))
        budget.seen = _LONGEST_BAD_RUN
        return run >= _LONGEST_BAD_RUN or len(set(self._bad_run)) > budget.allowed


class _Shard:
    """The items of one key. After an error the shard is opened again, and read up to where it was."""

    def __init__(self, load: Callable[[Any], Any], heartbeat: Heartbeat, place: int) -> None:
        self._load = load
        self._heartbeat = heartbeat
        self._items: Iterator[Any] | None = None
        self.given, self._digest = divmod(place, 1 << 32)
        self._start: RngState | None = None
        self._checked = 0 if hasattr(load, "draws_nothing") else _ITEMS_OF_A_SHARD_TO_CHECK

    @property
    def place(self) -> int:
        """How many items it has given, and a digest of the first few."""
        return self.given << 32 | self._digest

    def advance(self, key: Any) -> Any:
        items, self._items = self._items, None
        if items is None:
            if not self.given:  # a new draw starts from another state
                self._start = generators.capture()
            items = self._reopen(key) if self.given else iter(self._load(key))
        item = next(items, _END)
        if self.given < self._checked:
            self._digest = fingerprint((self._digest, item))
        self._items = items
        self.given += 1
        return item

    def _reopen(self, key: Any) -> Iterator[Any]:
        with generators.preserved():
            generators.restore(self._start or generators.capture())
            items: Iterator[Any] = iter(self._load(key))
            digest = 0
            for number in range(self.given):
                self._heartbeat.beat(Phase.CONTROL)
                item = next(items, _END)
                digest = fingerprint((digest, item)) if number < self._checked else digest
                if item is _END or (number + 1 == min(self.given, self._checked) and digest != self._digest):
                    raise LoaderError("this key gave other items when it was opened again, so its place is lost")
        self._heartbeat.beat(Phase.LOADING)
        return items


def _name_of(load: Callable[[Any], Any]) -> str:
    """With its line, since all lambdas of one function have one name."""
    line = getattr(getattr(load, "__code__", None), "co_firstlineno", "")
    return f"{getattr(load, '__qualname__', type(load).__qualname__)} {line}"


def _branch() -> None:
    """The dataset's own generators are left alone: all workers may shuffle alike with one, and then take shares."""
    generators.branch(0, held_too=False)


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
