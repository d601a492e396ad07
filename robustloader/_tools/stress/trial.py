"""One rank's part in a round: a clean epoch, then the same epoch under faults.

The clean epoch is torch's. torch has no `seeding="sample"`, so under that it is ours, with another number of workers.
"""

from __future__ import annotations

import contextlib
import datetime
import gc
import os
import signal
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Iterator, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from ..._api.loader import DataLoader
from ..._cache.function import cached
from ..._platform import generators
from ..._text import show_error
from .faulty import FaultInjector, Numbered, NumberedStream, digest
from .killer import Killer
from .schedule import BATCH_SIZE, FROM_OUTSIDE, MAP, MOST_TUNED_WORKERS, RESEEDED, STREAM, WORKERS, Fault, Kind, Round
from .trainers import ParentLink
from .workload import Workload, decoded

TorchLoader: Any = torch.utils.data.DataLoader
_HELD = 12  # batches, to see whether one changes after delivery
_SURPLUS = 3  # batches to read past the expected end before giving up

_LATENCY_WHEN_TUNED = 0.003  # samples that wait make autotune add workers


class Batch(NamedTuple):
    numbers: list[int]
    digest: bytes
    waited: float = 0.0
    substituted: list[int] = []
    checksums: list[int] = []


@dataclass
class Observation:
    clean: list[Batch]
    faults: list[Fault]
    delivered: list[Batch] = field(default_factory=list)
    victims: list[tuple[int, int]] = field(default_factory=list)  # for each fault; zeros if it didn't happen
    rebuilt: dict[int, bytes] = field(default_factory=dict)  # torch's digests of the batches that have substitutes
    changed: list[int] = field(default_factory=list)
    events: list[tuple[str, Any]] = field(default_factory=list)  # kinds, and the pids that they name
    quarantine: dict[Any, str] = field(default_factory=dict)
    ever_quarantined: list[Any] = field(default_factory=list)
    error: str | None = None
    waited_for_error: float = 0.0
    has_torchs_rng_state: bool = True
    leak_went_unchecked: bool = False
    next_epoch_differs: bool = False
    descriptors_left: list[str] = field(default_factory=list)


def numbers_struck(fault: Fault, clean: list[Batch]) -> list[int]:
    numbers = [number for batch in clean[fault.batch : fault.batch + 4] for number in batch.numbers]
    return numbers[fault.position :][: fault.samples]


class Trial:
    def __init__(self, workload: Workload, plan: Round, rank: int, loader_class: Any) -> None:
        self._workload = workload
        self._plan = plan
        self._rank = rank
        self._loader_class = loader_class

    def __call__(self, parent_link: ParentLink) -> None:
        self._parent_link = parent_link
        clean = self.clean_epoch(parent_link)
        clean_rng = generators.capture()
        faults = [fault for fault in self._plan.faults if fault.rank == self._rank and fault.batch < len(clean) - 4]
        at_sample = {
            number: place
            for place, fault in enumerate(faults)
            if fault.kind not in FROM_OUTSIDE
            for number in numbers_struck(fault, clean)
        }
        self._injector = FaultInjector(faults, at_sample, self._workload, parent_link.scratch, self._plan.samples)
        self._killer = Killer(self._injector, not self._workload.is_builtin, self._send_result)
        self._seen = seen = Observation(clean, faults)
        if self._plan.ranks > 1:
            store, timeout = f"file://{parent_link.scratch}/store", datetime.timedelta(hours=1)
            dist.init_process_group("gloo", store, timeout, self._plan.ranks, self._rank)
        before = _descriptors()
        self._faulty_epoch()
        seen.has_torchs_rng_state = generators.capture() == clean_rng
        # gloo's descriptors stay open. Collecting torch's iterator after an error takes seconds, and would look like a
        # hang.
        if self._plan.ranks == 1 and self._loader_class is not TorchLoader:
            seen.descriptors_left = sorted(_descriptors() - before)
        self._send_result()

    def clean_epoch(self, parent_link: ParentLink) -> list[Batch]:
        batches, less = [], self._plan.does_less
        if self._plan.seeding == "sample":
            loader = self._loader(DataLoader, None, workers=1, seeding="sample", checks=None, overlap_epochs=less)
        else:
            loader = self._loader(TorchLoader, None)
        for batch in loader:
            parent_link.beat()
            batches.append(Batch(batch[0].tolist(), digest(batch), checksums=batch[3].tolist()))
        self._next_epoch = self._digests_of_next_epoch(loader, parent_link)
        return batches

    def _digests_of_next_epoch(self, loader: Any, parent_link: ParentLink) -> list[bytes]:
        digests = []
        for batch in loader if self._plan.does_less else ():
            parent_link.beat()
            digests.append(digest(batch))
        return digests

    def _samples(self, injector: FaultInjector | None) -> Numbered:
        plan = self._plan
        seed = plan.seed if plan.has(*RESEEDED) and plan.seeding == "worker" else None
        samples = Numbered(self._workload, plan.samples, seed, injector)
        samples.decode = (cached(decoded) if injector else decoded) if plan.does_less else None
        samples.has_checksums = plan.seeding == "sample"
        samples.latency = _LATENCY_WHEN_TUNED if plan.autotune and injector else 0.0
        return samples

    def _loader(self, kind: Any, injector: FaultInjector | None, workers: int = WORKERS, **options: Any) -> Any:
        plan, samples = self._plan, self._samples(injector)
        samples.edits_in_place = plan.has(Kind.IN_PLACE)
        dataset: Any = samples
        if plan.layout == STREAM or self._workload.data.is_stream:
            samples.length //= plan.ranks
            dataset = NumberedStream(samples, is_guarded=plan.has(*RESEEDED))
        elif plan.layout == MAP:
            options["shuffle"] = True
        else:
            options["sampler"] = DistributedSampler(dataset, plan.ranks, self._rank, seed=plan.seed)
        generators.seed(plan.seed, self._rank)
        return kind(dataset, BATCH_SIZE, num_workers=workers, **self._shared_options(samples), **options)

    def _shared_options(self, samples: Numbered) -> dict[str, Any]:
        return {
            "collate_fn": None if self._workload.is_builtin else samples.collate,
            "worker_init_fn": samples.set_up_worker,
            "multiprocessing_context": "fork",
        }

    def _protection(self) -> dict[str, Any]:
        plan, workload = self._plan, self._workload
        if self._loader_class is TorchLoader:
            return {}
        return {
            "max_bad": None,
            "sample_timeout": workload.sample_timeout if plan.has(Kind.FREEZE, Kind.HANG, Kind.HANGS) else "auto",
            "recovery_timeout": workload.sample_timeout if plan.has(Kind.LOST_STORAGE) else 6 * workload.stuck_after,
            "memory_budget": workload.memory_budget if plan.has(Kind.LEAK) else "auto",
            "checks": None,  # the harness wraps the dataset and gives it other workers than its own loader does
            "seeding": plan.seeding,
            "autotune": plan.autotune,
            "overlap_epochs": plan.does_less,
            "max_workers": MOST_TUNED_WORKERS,
            "lockstep": plan.lockstep,
            "on_event": self._note_event,
        }

    def _note_event(self, event: Any) -> None:
        if event.kind != "autotune":
            self._seen.events.append((event.kind, event.details.get("pid")))
        if event.kind == "quarantine":
            self._seen.ever_quarantined.append(event.key)

    def _faulty_epoch(self) -> None:
        seen = self._seen
        loader = self._loader(self._loader_class, self._injector, **self._protection())
        health = getattr(loader, "health", None)
        held: deque[tuple[int, Any]] = deque()
        asked_at = time.monotonic()
        try:
            with self._errors_end_with_the_epoch():
                for index, batch in enumerate(loader):
                    waited = time.monotonic() - asked_at
                    self._parent_link.beat()
                    substituted = health.substituted(index) if health else []
                    numbers, checksums = batch[0].tolist(), batch[3].tolist()
                    seen.delivered.append(Batch(numbers, digest(batch), waited, substituted, checksums))
                    held.append((index, batch))
                    self._check_unchanged(held, _HELD)
                    if index >= len(seen.clean) + _SURPLUS:
                        break
                    if self._plan.ranks > 1:
                        dist.all_reduce(torch.ones(1))
                    self._strike_from_outside(index, health)
                    asked_at = time.monotonic()
                seen.next_epoch_differs = self._digests_of_next_epoch(loader, self._parent_link) != self._next_epoch
        except Exception as error:
            seen.error = f"{show_error(error)} {' '.join(vars(error).get('__notes__', []))}".strip()
            seen.waited_for_error = time.monotonic() - asked_at
        self._check_unchanged(held, 0)
        seen.quarantine = {record.key: record.reason for record in health.quarantine} if health else {}

    @contextlib.contextmanager
    def _errors_end_with_the_epoch(self) -> Iterator[None]:
        """torch raises a worker's death from a signal handler, which may run after the epoch has already failed."""
        try:
            yield
        finally:
            if self._loader_class is TorchLoader:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def _check_unchanged(self, held: deque[tuple[int, Any]], to_keep: int) -> None:
        while len(held) > to_keep:
            index, batch = held.popleft()
            if digest(batch) != self._seen.delivered[index].digest:
                self._seen.changed.append(index)

    def _strike_from_outside(self, index: int, health: Any) -> None:
        for place, fault in enumerate(self._seen.faults):
            if fault.batch == index and fault.kind in FROM_OUTSIDE:
                self._killer.strike(place, fault, health)

    def _send_result(self) -> None:
        seen = self._seen
        seen.victims = [(int(pid), int(parent)) for pid, parent in self._injector.victims]
        seen.leak_went_unchecked = self._injector.leak_went_unchecked
        patched = {index: batch.numbers for index, batch in enumerate(seen.delivered) if batch.substituted}
        if patched and not self._workload.data.is_stream and self._plan.seeding == "worker":
            samples = self._samples(None)
            loader = TorchLoader(
                samples, batch_sampler=patched.values(), num_workers=1, **self._shared_options(samples)
            )
            seen.rebuilt = dict(zip(patched, [digest(batch) for batch in loader]))
        self._parent_link.send_result(seen)


def _descriptors() -> set[str]:
    gc.collect()
    targets = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            targets.add(os.readlink(f"/proc/self/fd/{name}"))
    return targets
