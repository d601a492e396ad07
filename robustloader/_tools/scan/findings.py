"""What a scan has found so far."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Callable, Hashable, Iterator, NamedTuple, Tuple

import torch.utils.data

from ..._api.loader import DataLoader
from ..._faults.keys import identify
from ..._fetch import shapes
from ..._observe.reporter import Event

Outline = Tuple[Tuple[str, str], ...]
_MOST_OUTLINES = 1000
_ODD_SHARE = 0.1
_MOST_BATCHES_PER_WORKER = 64


class Finding(NamedTuple):
    key: Any
    reason: str
    error: str
    file: str | None = None


@dataclass
class Cause:
    traceback: str
    findings: list[Finding] = field(default_factory=list)


class Findings:
    def __init__(self, dataset: str, total: int | None) -> None:
        self.dataset = dataset
        self.total = total
        self.scanned = 0
        self.causes: dict[str, Cause] = {}
        self.bad: set[Hashable] = set()
        self.wrong_data: dict[str, str] = {}  # the message of each check that failed, by its name
        self.printed: dict[str, list[Any]] = {}  # the keys of samples that load, by what they print
        self.interrupted = self.reached_limit = False
        self.error: BaseException | None = None  # that ended the scan early
        self.saved_in: str | None = None
        self.accepted = False

    def add(self, finding: Finding, cause: str, traceback: str) -> None:
        self.causes.setdefault(cause, Cause(traceback)).findings.append(finding)
        self.bad.add(identify(finding.key))

    def by_cause(self) -> list[Cause]:
        for cause in self.causes.values():
            if all(type(finding.key) is int for finding in cause.findings):
                cause.findings.sort(key=lambda finding: finding.key)
        return sorted(self.causes.values(), key=lambda cause: -len(cause.findings))


class Shapes:
    """Finds the few samples whose shapes differ from the rest. If many differ, that is taken to be by design."""

    def __init__(self) -> None:
        self._keys: defaultdict[Outline, list[Any]] = defaultdict(list)
        self._counts: Counter[Outline] = Counter()
        self._seen = 0
        self.vary = False

    def add(self, key: Any, outline: Outline) -> None:
        if self.vary:
            return
        self._seen += 1
        self._counts[outline] += 1
        if self._counts[outline] <= max(1000, 2 * _ODD_SHARE * self._seen):
            self._keys[outline].append(key)
        self.vary = len(self._counts) > _MOST_OUTLINES

    def odd_ones(self) -> Iterator[tuple[Any, str]]:
        if self.vary or not self._counts:
            return
        usual, votes = self._counts.most_common(1)[0]
        odd = self._seen - votes
        self.vary = odd > max(2, _ODD_SHARE * self._seen) or (odd > 0 and votes <= 2 * odd)
        for outline, keys in self._keys.items():
            if outline != usual and not self.vary:
                yield from ((key, shapes.difference(dict(outline), dict(usual))) for key in keys)


# The checks for wrong data on a DataLoader that is being scanned.
#
# A scan has its own workers and order, so the start of an epoch is first loaded as the user's loader would load it.


def check_first_batches(given: Any, on_finding: Callable[[Event], None], **options: Any) -> None:
    """Errors are left to the scan, which finds them too and says more."""
    if isinstance(given.dataset, torch.utils.data.IterableDataset):
        batching = {"batch_size": given.batch_size, "drop_last": given.drop_last}
    elif given.batch_sampler is None:
        batching = {"batch_size": None, "sampler": given.sampler}
    else:
        batching = {"batch_sampler": given.batch_sampler}
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Exception):
        loader: DataLoader[Any] = DataLoader(
            given.dataset,
            collate_fn=given.collate_fn,
            worker_init_fn=given.worker_init_fn,
            on_error="skip",
            max_bad=None,
            on_event=lambda event: on_finding(event) if event.kind == "check" else None,
            **batching,
            **{**options, "num_workers": given.num_workers, "log_dir": folder},
        )
        with loader:
            batches: Any = iter(loader)
            for _ in itertools.islice(batches, _MOST_BATCHES_PER_WORKER * given.num_workers):
                if not batches._watcher.checks:
                    return
