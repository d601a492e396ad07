"""Measures a user's dataset: its good samples, speed and memory, and whether it is deterministic."""

from __future__ import annotations

import os
import random
import time
from dataclasses import replace
from typing import Any

import torch

from ..._platform.memory import private_bytes
from ..._text import count, lines, show_error, show_key
from ..scan.scanner import Data, Scanner
from .faulty import Numbered, NumberedStream, digest, shared_array
from .schedule import BATCH_SIZE, WORKERS
from .trainers import ParentLink, supervise
from .trial import TorchLoader
from .workload import Workload

_SAMPLES = 128
_SHARE_OF_TIME = 200.0
_SLOWEST, _MEMORY = range(2)


class Unfit(ValueError):
    """There is no clean run of this dataset to compare with."""


def survey(data: Data, seed: int) -> Workload:
    def trainer(parent_link: ParentLink) -> None:
        try:
            workload = _measure(_good_part(data, seed, parent_link), parent_link)
        except Exception as error:
            cause = str(error) if isinstance(error, Unfit) else f"torch's loader fails on it: {_last_line(error)}"
            parent_link.send_result(cause)
        else:
            parent_link.send_result({name: value for name, value in vars(workload).items() if name != "data"})

    verdict = supervise([trainer], _SHARE_OF_TIME, is_quiet=True)
    (found,) = verdict.results
    if not isinstance(found, dict):
        raise Unfit(f"the dataset can't be used even with no fault: {found or 'loading it hangs or crashes'}")
    return Workload(data, **found)


def _last_line(error: Exception) -> str:
    """torch puts the worker's traceback in the message."""
    return lines(str(error) or show_error(error)).rsplit("\n", 1)[-1]


def _good_part(data: Data, seed: int, parent_link: ParentLink) -> Workload:
    keys = None
    if not data.is_stream:
        if not (all_keys := data.keys()):
            raise Unfit("it is empty, or has no length")
        keys = [all_keys[at] for at in random.Random(seed).sample(range(len(all_keys)), min(len(all_keys), _SAMPLES))]
    scanner = Scanner(data, keys, _SAMPLES, num_workers=WORKERS, sample_timeout=60, multiprocessing_context="fork")
    findings = scanner.run(lambda _: parent_link.beat())
    bad = [
        finding for cause in findings.by_cause() for finding in cause.findings if keys or finding.reason != "collate"
    ]
    if findings.error is not None or (bad and keys is None):
        raise Unfit(bad[0].error if bad else show_error(findings.error or ValueError()))
    bad_keys = [finding.key for finding in bad]
    notes = [f"Left out {count(len(bad), 'sample')} that the dataset has bad already: {show_key(bad_keys)}."] * bool(
        bad
    )
    good = [key for key in keys or () if key not in bad_keys]
    return Workload(data, good, as_lists=scanner.shapes.vary or len(bad) < len(findings.bad), notes=tuple(notes))


class _Timed(Numbered):
    def __init__(self, workload: Workload, figures: Any) -> None:
        super().__init__(workload, 2 * len(workload.keys) or _SAMPLES, seed=0)
        self._figures = figures

    def numbered(self, number: int, load: Any) -> Any:
        began = time.monotonic()
        sample = super().numbered(number, load)
        self._figures[_SLOWEST] = max(self._figures[_SLOWEST], time.monotonic() - began)
        return sample

    def collate(self, samples: list[Any]) -> Any:
        began = time.monotonic()
        batch = super().collate(samples)
        self._figures[_SLOWEST] = max(self._figures[_SLOWEST], time.monotonic() - began)
        self._figures[_MEMORY] = max(self._figures[_MEMORY], private_bytes(os.getpid()))
        return batch


def _measure(workload: Workload, parent_link: ParentLink) -> Workload:
    figures, began = shared_array(2), time.monotonic()
    try:
        first = _epoch(workload, figures, parent_link)
    except (TypeError, RuntimeError):
        if workload.as_lists or workload.data.collate_fn is not None:
            raise
        return _measure(replace(workload, as_lists=True), parent_link)
    seconds = time.monotonic() - began
    if not first:
        raise Unfit("it is empty")
    is_repeatable = first == _epoch(workload, figures, parent_link, backwards=True)
    if not is_repeatable and workload.data.is_stream:
        raise Unfit("the stream doesn't repeat itself from the same seeds, so no recovery of it can be exact")
    note = (
        "Its samples depend on more than their keys and the global generators, so only the order and size of "
        "batches were checked, not their content."
    )
    sample_timeout = max(workload.sample_timeout, 10 * float(figures[_SLOWEST]))
    return replace(
        workload,
        is_repeatable=is_repeatable,
        sample_timeout=sample_timeout,
        memory_budget=workload.memory_budget + 3 * WORKERS * int(figures[_MEMORY]),
        stuck_after=workload.stuck_after + 5 * (sample_timeout + seconds),
        notes=(*workload.notes, *[note] * (not is_repeatable)),
    )


def _epoch(workload: Workload, figures: Any, parent_link: ParentLink, backwards: bool = False) -> list[bytes]:
    """The digests of an epoch that loads each key twice.

    Going backwards in one worker exposes any state that a map-style dataset keeps.
    """
    samples = _Timed(workload, figures)
    options: dict[str, Any] = {"collate_fn": samples.collate, "worker_init_fn": samples.set_up_worker}
    options.update(num_workers=WORKERS, multiprocessing_context="fork", generator=torch.Generator().manual_seed(0))
    step = -1 if backwards and not workload.data.is_stream else 1
    if workload.data.is_stream:
        loader = TorchLoader(NumberedStream(samples, is_guarded=False), BATCH_SIZE, **options)
    else:
        batches = [range(len(samples))[at : at + BATCH_SIZE] for at in range(0, len(samples), BATCH_SIZE)]
        options["num_workers"] = 1 if backwards else WORKERS
        loader = TorchLoader(samples, batch_sampler=[list(batch) for batch in batches[::step]], **options)
    digests = []
    for batch in loader:
        parent_link.beat()
        digests.append(digest(batch))
    return digests[::step]
