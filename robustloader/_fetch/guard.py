"""`robustloader.guarded`: a map-style sample's treatment for the records of a stream."""

from __future__ import annotations

import dataclasses
import pickle
import threading
import time
import zlib
from typing import Any, Callable, Hashable, Iterable, Iterator, Sequence

from .. import _rng
from .._errors import LoaderError
from .._policy.backoff import Patience
from .._policy.budget import Budget, length_of
from .._policy.faults import DEADLY_REASONS, HOPELESS_KEYS, LONGEST_BAD_START, Phase
from .._policy.keys import identify
from .._policy.quarantine import RETRY_INTERVAL
from .._policy.trail import Grudge
from .._text import show_key
from .._transport.board import ITEMS, LONGEST_NOTE, NOTE, PHASE, POSITION
from . import failures
from .attempts import Attempts, Loaded, Witnesses
from .draft import duplicate
from .first_loads import unchanged
from .halt import Halt
from .heart import Heart, Outage
from .jobs import Incident, Recipe

_END: Any = object()
_BAD: Any = object()
_LONGEST_BAD_RUN = 100_000  # the keys may be a few bad ones, for ever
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
        self, recipe: Recipe, heart: Heart, none_is_fault: bool, grudges: Sequence[Grudge], known: list[tuple[str, Any]]
    ) -> None:
        """`known` has keys that have loaded, each with the name of its `load`. It outlives the epoch."""
        self._known = known
        self._remembered: dict[str, set[Hashable]] = {}
        self.new_witnesses: list[tuple[str, Any]] = []  # for the trainer to keep
        self._recipe = recipe
        self._on_error = recipe.options.on_error
        self._heart = heart
        self._none_is_fault = none_is_fault and self._on_error != "raise"
        self._grudges = {identify(grudge.key): grudge for grudge in grudges}
        self._tried_at: dict[Hashable, float] = {}
        self._began = self._bad_since = time.monotonic()
        self._bad_run: list[Hashable] = []
        self._in_use: list[Any] = []  # the first and latest samples, which loading a witness must not change
        self.proven = False
        self.incidents: list[Incident] = []
        self.new_grudges: list[tuple[Hashable, Grudge]] = []
        self.substituted = False  # since the fetcher last cleared it

    def loaded(self, load: Callable[[Any], Any], keys: Iterable[Any]) -> Iterator[Any]:
        witnesses = self._witnesses_for(load, self._none_is_fault)
        attempts = Attempts(self._heart, witnesses, self._recipe.options.retries)
        owed = 0
        for key in keys:
            sample = self._try(attempts, witnesses, load, key, 0, None)
            if sample is _BAD:
                owed += self._on_error == "replace"
                continue
            self._remember(load, key)
            for _ in range(owed):  # the next good sample stands in, so that the stream keeps its length
                self.substituted = True
                yield duplicate(sample)
            owed = 0
            yield sample
        if owed and not witnesses.latest:  # no key of this call loaded, so there is nothing to stand in
            self.incidents[-owed:] = [incident._replace(replaced=False) for incident in self.incidents[-owed:]]
        for key in list(witnesses.latest) * owed:
            if (sample := self._try(attempts, witnesses, load, key, 0, None)) is not _BAD:
                self.substituted = True
                yield sample

    def flattened(self, load: Callable[[Any], Any], keys: Iterable[Any]) -> Iterator[Any]:
        witnesses = self._witnesses_for(load, none_is_fault=False)
        attempts = Attempts(self._heart, witnesses, self._recipe.options.retries)

        def first_item(key: Any) -> Any:
            return next(iter(load(key)), None)

        for key in keys:
            shard = _Shard(load, self._heart)
            while (item := self._try(attempts, witnesses, shard.advance, key, shard.given, first_item)) is not _END:
                if item is _BAD:
                    break
                self._remember(load, key)
                yield item

    def _witnesses_for(self, load: Callable[[Any], Any], none_is_fault: bool) -> Witnesses:
        witnesses = Witnesses(self._heart, none_is_fault)
        witnesses.given = [key for name, key in self._known if name == _name_of(load)]
        return witnesses

    def _remember(self, load: Callable[[Any], Any], key: Any) -> None:
        name = _name_of(load)
        remembered = self._remembered.setdefault(name, set())
        if len(remembered) < 2 and identify(key) not in remembered:  # two, since one may be the accused
            remembered.add(identify(key))
            self._known[:] = [*self._known[-7:], (name, key)]
            self.new_witnesses += [(name, key)] * (_portable(key)[0] is key)

    def _try(
        self,
        attempts: Attempts,
        witnesses: Witnesses,
        load: Callable[[Any], Any],
        key: Any,
        given: int,
        first_item: Callable[[Any], Any] | None,
    ) -> Any:
        """`given` counts the key's items so far. `first_item` is there if the key has many."""
        name, note = _portable(key)
        grudge = self._grudges.get(identify(name)) if self._grudges else None
        if grudge is not None and (grudge.failure.after or 0) != given:
            grudge = None
        replaced = first_item is None and self._on_error == "replace"
        redrawn_after = None
        if grudge is not None and grudge.redraw:
            _rng.branch(grudge.redraw)
            redrawn_after, grudge = grudge.failure, None
        if grudge is not None and not self._is_due(grudge):
            if grudge.has_drawn:
                _rng.branch(0)
            return self._pass_over(Incident(name, "known" if grudge.known else "bad", grudge.failure, replaced))
        phase, position = self._heart.row[PHASE], self._heart.row[POSITION]
        start = _rng.capture()
        self._show(note, given)
        try:
            loaded, sample, failure, redrawn = self._load(
                attempts, witnesses, load, key, note, start, grudge is not None, given, first_item
            )
        finally:
            self._heart.row[NOTE] = 0
            self._heart.row[PHASE], self._heart.row[POSITION] = phase, position
        if not loaded:
            assert failure is not None
            failure = dataclasses.replace(failure, after=given)
            if has_drawn := _rng.capture() != start:  # to a state that a replay can reach without loading the key
                _rng.restore(start)
                _rng.branch(0)
            grudge = self._grudges[identify(name)] = Grudge(name, failure, has_drawn=has_drawn)
            self._tried_at[identify(name)] = time.monotonic()
            self.new_grudges.append((identify(name), grudge))
            return self._pass_over(Incident(name, "bad", failure, replaced))
        if grudge is not None:
            del self._grudges[identify(name)]
            self.incidents.append(Incident(name, "healed", grudge.failure))
        elif redrawn_after is not None:
            self.incidents.append(Incident(name, "redrawn", redrawn_after))
        elif failure is not None:
            self.incidents.append(Incident(name, "redrawn" if redrawn else "cured", failure))
        witnesses.note(key)
        self._in_use = [*(self._in_use[:1] or [sample]), sample]
        self.proven = True
        self._bad_run.clear()
        return sample

    def _load(
        self,
        attempts: Attempts,
        witnesses: Witnesses,
        load: Callable[[Any], Any],
        key: Any,
        note: bytes,
        start: _rng.RngState,
        known_bad: bool,
        given: int,
        first_item: Callable[[Any], Any] | None,
    ) -> Loaded:
        position = -2 - zlib.crc32(note)  # blame goes by position, so each key needs its own
        if self._on_error == "raise":
            self._heart.beat(Phase.LOADING, position)
            return Loaded(True, load(key))
        patience = None

        def load_witness(key: Any) -> Any:
            with unchanged(self._in_use):
                return (first_item or load)(key)

        while True:
            try:
                result = attempts.load(load, key, position, start, load_witness, known_bad, has_begun=given > 0)
                if result.is_good and result.sample is None and first_item is None and self._none_is_fault:
                    if not known_bad and witnesses.objection(load_witness, [key], failures.of_none()):
                        raise Outage(failures.of_none())
                    return self._draw_again_after_none(attempts, load, key, position, start)
                return result
            except Outage as outage:
                _rng.restore(start)
                patience = patience or Patience(self._recipe.options.recovery_timeout)
                if not self._heart.wait_out(outage.failure, patience):
                    raise Halt(outage=outage.failure) from None

    def _draw_again_after_none(
        self, attempts: Attempts, load: Callable[[Any], Any], key: Any, position: int, start: _rng.RngState
    ) -> Loaded:
        failure, before = failures.of_none(), start
        for _ in attempts.new_draws(failure):
            if before == (before := _rng.capture()):  # it drew nothing
                break
            self._heart.beat(Phase.LOADING, position)
            if (sample := self._heart.attempt(load, key)[0]) is not None:
                attempts.note_cure_by_draw(failure)
                return Loaded(True, sample, failure, redrawn=True)
        return Loaded(False, None, failure)

    def _show(self, note: bytes, given: int) -> None:
        """So that the key is known after a crash."""
        if self._heart.note is not None:
            self._heart.note[: len(note)] = note
            self._heart.row[ITEMS], self._heart.row[NOTE] = given, len(note)

    def _is_due(self, grudge: Grudge) -> bool:
        if grudge.failure.reason in DEADLY_REASONS or (grudge.known and not grudge.due):  # the latter is accepted
            return False
        return grudge.due or time.monotonic() - self._tried_at.get(identify(grudge.key), self._began) >= RETRY_INTERVAL

    def _pass_over(self, incident: Incident) -> Any:
        """The trainer hears of bad keys only with a batch, so an endless run of them has to end here."""
        self.incidents.append(incident)
        if not self._bad_run:
            self._bad_since = time.monotonic()
        self._bad_run.append(identify(incident.key))
        run = len(self._bad_run)
        if run % HOPELESS_KEYS == 0 and self._is_hopeless(run):
            distinct = {identify(each.key): each for each in self.incidents}
            raise Halt(exhausted=True, loaded=False, incidents=list(distinct.values()))
        return _BAD

    def _is_hopeless(self, run: int) -> bool:
        if not self.proven:  # only reading on can show whether the keys beyond a bad first episode load
            return run >= LONGEST_BAD_START or time.monotonic() - self._bad_since > _SECONDS_OF_FIRST_RUN
        budget = Budget(self._recipe.options.max_bad, lambda: length_of(self._recipe.dataset))
        budget.seen = _LONGEST_BAD_RUN
        return run >= _LONGEST_BAD_RUN or len(set(self._bad_run)) > budget.allowed


class _Shard:
    """The items of one key. After an error it is opened again, and read up to where it was."""

    _start: _rng.RngState

    def __init__(self, load: Callable[[Any], Any], heart: Heart) -> None:
        self._load = load
        self._heart = heart
        self._items: Iterator[Any] | None = None
        self.given = 0

    def advance(self, key: Any) -> Any:
        items, self._items = self._items, None
        if items is None:
            if not self.given:  # a new draw starts from another state
                self._start = _rng.capture()
            items = self._reopen(key) if self.given else iter(self._load(key))
        item = next(items, _END)
        self._items = items
        self.given += 1
        return item

    def _reopen(self, key: Any) -> Iterator[Any]:
        with _rng.preserved():
            _rng.restore(self._start)
            items: Iterator[Any] = iter(self._load(key))
            for _ in range(self.given):
                self._heart.beat(Phase.LOADING, self._heart.row[POSITION])
                if next(items, _END) is _END:
                    raise LoaderError("it gave fewer items when it was opened again")
        return items


def _name_of(load: Callable[[Any], Any]) -> str:
    return getattr(load, "__qualname__", type(load).__qualname__)


def _portable(key: Any) -> tuple[Any, bytes]:
    """The key, or its text if it can't be sent to the trainer, and the pickle of that."""
    try:
        note = pickle.dumps(key)
        if len(note) <= LONGEST_NOTE:
            return key, note
        text = f"{show_key(key)[:200]} ({zlib.crc32(note):08x})"
    except Exception:
        text = show_key(key)[:200]
    return text, pickle.dumps(text)
