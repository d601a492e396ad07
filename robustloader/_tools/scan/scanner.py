"""A scan is one epoch of a loader that skips bad samples and sends back only the outlines of good ones."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import pickle
import random
import sys
import time
from collections.abc import Mapping
from typing import Any, Callable, Hashable, Iterator, NamedTuple, Sequence

import torch.utils.data

from ..._api.loader import DataLoader
from ..._faults.budget import length_of
from ..._faults.errors import LoaderError, TooManyBadSamples
from ..._faults.keys import identify
from ..._fetch import failures, shapes
from ..._fetch.assembly import duplicate
from ..._observe.reporter import Event, Reporter, logger
from ..._platform import torch_internals
from .findings import Finding, Findings, Outline, Shapes, check_first_batches
from .printed import StderrTap, printed_by

STREAM_LIMIT = 100_000
_SPREAD_FIRST = 16
_BATCHES_AT_LEAST = 2000  # so that progress shows, and Ctrl-C loses little
_LARGEST_BATCH = 64
_TOLD_IN_THE_RESULT = (
    "quarantine",
    "restart",
    "substitute",
    "skip",
    "summary",
    "retry",
    "recycle",
    "resample",
    "check",
)


class Data(NamedTuple):
    """A dataset, with what its DataLoader adds if one was given."""

    dataset: Any
    collate_fn: Callable[[Any], Any] | None = None  # the user's own
    worker_init_fn: Callable[[int], None] | None = None
    is_batched: bool = True
    sampler: Any = None  # of keys, or of batches of them
    loader: Any = None

    @staticmethod
    def of(given: Any) -> Data:
        if not isinstance(given, torch.utils.data.DataLoader):
            return Data(given)
        own = None if given.collate_fn in torch_internals.DEFAULT_COLLATES else given.collate_fn
        is_batched = given.batch_sampler is not None
        return Data(given.dataset, own, given.worker_init_fn, is_batched, given._index_sampler, given)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, torch.utils.data.IterableDataset)

    @property
    def has_checks(self) -> bool:
        return not isinstance(self.loader, DataLoader) or self.loader._protection().options.checks is not None

    def keys(self) -> Sequence[Any] | None:
        """All the dataset's keys, or None if unknown. Keys that aren't indices can only come from a sampler."""
        if isinstance(self.dataset, Mapping):
            return list(self.dataset)
        length = length_of(self.dataset)
        if self.sampler is not None:
            drawn = iter(itertools.chain.from_iterable(self.sampler) if self.is_batched else self.sampler)
            first = list(itertools.islice(drawn, 1))
            if length is None or any(type(identify(key)) is not int for key in first):
                rest = itertools.islice(drawn, 10 * (length or STREAM_LIMIT))  # it may be endless
                return list({identify(key): key for key in itertools.chain(first, rest)}.values())
        return None if length is None else range(length)

    def load(self, key: Any) -> Any:
        load_many = torch_internals.batched_loader_of(self.dataset) if self.is_batched else None
        if load_many is not None and type(samples := load_many([key])) is list:
            return samples[0]
        return self.dataset[key]

    def collate(self, samples: list[Any]) -> Any:
        assert self.collate_fn is not None
        return self.collate_fn(samples) if self.is_batched else [self.collate_fn(sample) for sample in samples]


class _Outliner:
    """The scan's collate_fn: returns the samples' shapes, and raises for samples that a loader couldn't deliver."""

    def __init__(self, data: Data, validate: Callable[[Any], Any] | None, tap: StderrTap) -> None:
        self._tap = tap
        self._data = data._replace(dataset=None, sampler=None, loader=None)
        self._validate = validate

    def check(self, sample: Any) -> Any:
        """The scan's `validate`.

        It also runs the user's `collate_fn`, so that a failure is blamed on this one sample.
        """
        verdict = None if self._validate is None else self._validate(sample)
        if self._data.collate_fn is not None and (verdict is None or verdict):
            self._data.collate([duplicate(sample), duplicate(sample)])
        return verdict

    def __call__(self, samples: Any) -> tuple[list[Outline], str]:
        """With what was printed since the last batch."""
        return self._outlines(samples), self._tap.take()

    def _outlines(self, samples: Any) -> list[Outline]:
        if type(samples) is not list:  # `__getitems__` made the batch itself
            return []
        if any(sample is None for sample in samples):
            if self._data.collate_fn is None:
                raise TypeError("a sample is None")
            self._data.collate(samples)
        if self._data.collate_fn is not None:
            return []
        _pack(samples)
        return [tuple(shapes.outline(sample)) for sample in samples]


def _pack(samples: list[Any]) -> None:
    """Raise any error that sending the samples to a trainer would raise."""
    if sys.platform.startswith("linux"):
        from ..._transport import encoding  # imports what only Linux has

        encoding.pack(samples)
    else:
        pickle.dumps(samples)


class _Batches:
    """The scan's batch sampler.

    A few random keys come first, so that a run of bad samples at the start doesn't look like a dataset that is all
    bad.
    """

    def __init__(self, keys: Sequence[Any]) -> None:
        self._keys = keys
        self._first = random.Random(0).sample(range(len(keys)), min(len(keys), _SPREAD_FIRST))
        self._size = min(max(1, len(keys) // _BATCHES_AT_LEAST), _LARGEST_BATCH)

    def __iter__(self) -> Iterator[list[Any]]:
        yield from ([self._keys[at]] for at in self._first)
        first = set(self._first)
        rest = (key for at, key in enumerate(self._keys) if at not in first)
        yield from iter(lambda: list(itertools.islice(rest, self._size)), [])


class Scanner:
    """With no `keys`, the dataset is a stream."""

    def __init__(self, data: Data, keys: Sequence[Any] | None, limit: int, **options: Any) -> None:
        self._limit = limit
        self._batches = None if keys is None else _Batches(keys)
        self._good = 0
        self._accepted: set[Hashable] = set()  # accepted before this scan; they stay accepted if they are still bad
        self._on_progress: Callable[[Findings], None] = lambda _: None
        self.shapes = Shapes()
        self.findings = Findings(type(data.dataset).__name__, None if keys is None else len(keys))
        validate = options.pop("validate", None)
        self._data, self._tap = data._replace(sampler=None, loader=None), StderrTap(data.worker_init_fn)
        self._noisy_keys: list[Any] = []  # of the batches during which something was printed
        outliner = _Outliner(data, validate, self._tap)
        # The checks that one epoch allows are all about what workers share, so they go by the loader's workers.
        checked_workers = data.loader.num_workers if data.loader is not None and data.has_checks else 0
        self._checked_loader, self._options = data.loader if checked_workers else None, options
        if checked_workers and options.get("multiprocessing_context") is None:
            options["multiprocessing_context"] = data.loader.multiprocessing_context
        self._loader: DataLoader[Any] = DataLoader(
            data.dataset,
            batch_sampler=self._batches,
            collate_fn=outliner,
            validate=outliner.check if validate or data.collate_fn else None,
            worker_init_fn=self._tap,
            on_error="skip",
            max_bad=limit if keys is None else None,
            on_event=self._note,
            checks="warn" if checked_workers > 1 else None,
            **options,
        )
        self._loader_state = self._loader.health._loader_state
        self._loader_state.recalls_saved_quarantine = False
        self._loader_state.quarantine.is_provisional = True  # until a sample loads
        self._loader_state.takes_storage_for_up = keys is not None  # so it goes on even if every sample is bad

    def run(self, on_progress: Callable[[Findings], None], any_shape: bool = False, accept: bool = False) -> Findings:
        findings, self._on_progress = self.findings, on_progress
        self.shapes.vary = any_shape
        try:
            if self._checked_loader is not None:
                with _unlogged(lambda kind: True):
                    check_first_batches(self._checked_loader, self._note, **self._options)
            with self._tap.opened():
                with _unlogged(_TOLD_IN_THE_RESULT.__contains__), self._loader:
                    self._scan_stream() if self._batches is None else self._scan_keys(self._batches)
                with _unlogged(lambda kind: True):
                    for key, text in printed_by(self._data.load, self._noisy_keys, self._tap, **self._options):
                        findings.printed.setdefault(text, []).append(key)
        except KeyboardInterrupt:
            findings.interrupted = True
        except TooManyBadSamples:
            findings.reached_limit = True
        except Exception as error:
            findings.error = error
        findings.scanned = self._good + len(findings.bad)
        if findings.bad and not self._good and self._batches is not None:
            findings.error = findings.error or LoaderError("no sample loaded, so the code or the storage is at fault")
        self._save(self._blame_odd_shapes(), accept)
        return findings

    def _start(self) -> Iterator[Any]:
        batches = iter(self._loader)
        if (event_log := self._loader_state.event_log) is not None:
            self._accepted = event_log.store.accepted_keys()
        return batches

    def _scan_keys(self, batches: _Batches) -> None:
        good = ([key for key in batch if identify(key) not in self.findings.bad] for batch in batches)
        for (outlines, printed), keys in zip(self._start(), filter(None, good)):
            self._noisy_keys += keys if printed else ()
            self._count(keys, outlines if len(outlines) == len(keys) else [])

    def _scan_stream(self) -> None:
        for outlines, printed in self._start():
            key = f"item {self._good + len(self.findings.bad)}"
            if printed:
                self.findings.printed.setdefault(printed, []).append(key)
            self._count([key], outlines)
            if self.findings.scanned >= self._limit:
                self.findings.reached_limit = True
                return

    def _count(self, good_keys: list[Any], outlines: list[Outline]) -> None:
        for key, outline in zip(good_keys, outlines):
            self.shapes.add(key, outline)
        self._good += len(good_keys)
        self._loader_state.quarantine.is_provisional = not self._good
        self.findings.scanned = self._good + len(self.findings.bad)
        self._on_progress(self.findings)

    def _note(self, event: Event) -> None:
        if event.kind == "check":
            self.findings.wrong_data.setdefault(event.details["check"], event.details["finding"])
        elif event.kind == "quarantine":
            details = event.details
            finding = Finding(event.key, details["reason"], details["error"], details["file"])
            self.findings.add(finding, details["cause"], details.get("traceback", ""))
            self._count([], [])

    def _blame_odd_shapes(self) -> list[tuple[Any, str]]:
        odd = list(self.shapes.odd_ones())
        for key, difference in odd:
            self.findings.add(Finding(key, "collate", difference), f"collate {difference.partition(' is ')[0]}", "")
        return odd

    def _save(self, odd: list[tuple[Any, str]], accept: bool) -> None:
        """The saved quarantine gains the odd shapes, and loses the samples that have now loaded."""
        event_log, quarantine = self._loader_state.event_log, self._loader_state.quarantine
        if event_log is None:
            return
        if not self._good:
            if self.findings.error is not None:
                event_log.note_raised(self.findings.error, self._loader_state.batches)
            return
        reporter = Reporter(torch_internals.rank(), None, self._loader_state.reported)
        reporter.event_log = event_log
        if self._batches is not None:
            for key, difference in odd:
                quarantine.admit(
                    key, failures.from_error("collate", ValueError(difference), difference), 0, time.monotonic()
                )
            saved = {identify(key) for key, _ in event_log.store.read(reporter.say)}
            for key in itertools.islice(itertools.chain.from_iterable(self._batches), self.findings.scanned):
                if identify(key) in saved and identify(key) not in self.findings.bad:
                    quarantine.release(key)
        elif self.findings.error is None and not (self.findings.interrupted or self.findings.reached_limit):
            for key, _ in event_log.store.read(reporter.say):
                if identify(key) not in self.findings.bad:
                    quarantine.release(key)
        for record in quarantine:
            if accept or identify(record.key) in self._accepted:
                quarantine.accept(record.key, is_news=True)
        event_log.store.save(reporter.say)
        if len(quarantine) and not quarantine.changes and os.path.exists(event_log.store.path):
            self.findings.saved_in, self.findings.accepted = event_log.store.path, accept


@contextlib.contextmanager
def _unlogged(is_left_out: Callable[[Any], bool]) -> Iterator[None]:
    """`is_left_out` gets the kind of each event."""

    def is_news(record: logging.LogRecord) -> bool:
        return not is_left_out(getattr(record, "kind", None))

    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)
