"""`overlapping_ranks`: under `DistributedSampler`, the ranks deal from different orders, so their shares overlap.

Each rank compares its deal with that of the first rank to post one. If the sampler's ranks are not the job's, there may
be several groups, each with its own order. A deal is then wrong only if no rank with the next share has it.
"""

from __future__ import annotations

import json
import zlib
from collections import Counter, defaultdict
from typing import Any, Iterator, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler, Subset

from .._faults.budget import length_of
from .._fetch.fingerprint import fingerprint
from .._fetch.sampling import distributed_sampler_of
from .._observe.dataset_identity import holders_of
from .._platform.members import attributes_of
from .._platform.torch_internals import peek
from .._text import one_line

NAME = "overlapping_ranks"
_DEALS_COMPARED = 4  # of each kind of loader
_PROBES, _MOST_COLUMNS, _MOST_SEARCHED = 16, 4, 2_000_000
_deals: defaultdict[str, list[int]] = defaultdict(list)  # the seeds that this process has dealt from, by the kind


class _Post(NamedTuple):
    rank: int
    seed: int
    epoch: int
    probes: dict[str, list[int]]  # for each list with an entry for every sample, the digests of a few


class Deal:
    """One epoch's sampler and dataset, as they were at `iter()`."""

    def __init__(self, sampler: Any, dataset: Any, rank: int, ranks: int) -> None:
        self._share, self._shares, self._ranks = int(sampler.rank), int(sampler.num_replicas), ranks
        self._kind = f"{type(dataset).__name__}/{length_of(dataset)}/{self._shares}/{bool(sampler.shuffle)}"
        self._columns = dict(list(_columns_of(dataset))[:_MOST_COLUMNS])
        probes = {name: list(map(fingerprint, _probed(column))) for name, column in self._columns.items()}
        self._post = _Post(rank, *((int(sampler.seed), int(sampler.epoch)) if sampler.shuffle else (0, 0)), probes)
        self._name = ""
        self._suspicion: str | None = None
        self.is_settled = False

    @staticmethod
    def of(index_sampler: Any, dataset: Any, rank: int, ranks: int) -> Deal | None:
        sampler = distributed_sampler_of(index_sampler)
        is_torchs = sampler is not None and type(sampler).__iter__ is DistributedSampler.__iter__
        return Deal(sampler, dataset, rank, ranks) if is_torchs and sampler.num_replicas > 1 else None

    def enrol(self) -> bool:
        """Call it once the epoch is more than a peek, which one rank may take alone. Returns whether to compare it."""
        earlier, seed = _deals[self._kind], self._post.seed + self._post.epoch
        if len(earlier) == _DEALS_COMPARED or earlier[-1:] == [seed]:
            return False
        earlier.append(seed)
        self._name = f"{self._kind}/{len(earlier)}"
        return True

    def exchange(self, store: Any) -> str | None:
        """Call it until `is_settled`. Returns the finding, if there is one."""
        own, has_groups = self._post, self._shares != self._ranks
        order = f"{self._name}/{own.seed + own.epoch}/{zlib.crc32(json.dumps(own.probes).encode())}"
        if self._suspicion is None:
            self._suspicion = self._conflict_with(
                _Post(*json.loads(store.compare_set(self._name, "", json.dumps(own))))
            )
            if has_groups:
                store.set(f"{order}/{self._share}", "dealt")
                store.add(f"{self._name}/ranks", 1)
        if self._suspicion and has_groups:
            if int(peek(store, f"{self._name}/ranks")) < self._ranks:
                return None
            if peek(store, f"{order}/{(self._share + 1) % self._shares}"):
                self._suspicion = ""
        self.is_settled = True
        return self._suspicion or None

    def _conflict_with(self, other: _Post) -> str:
        own, harm = self._post, "so some samples come on several ranks and others on none."
        if own.seed + own.epoch != other.seed + other.epoch:
            return (
                f"this rank's DistributedSampler has seed {own.seed} and epoch {own.epoch}, and rank {other.rank}'s "
                f"has seed {other.seed} and epoch {other.epoch}, {harm} Give all ranks' samplers one seed, and call "
                "set_epoch on all of them."
            )
        for name, probes in other.probes.items():
            if own.probes.get(name, probes) != probes and _has_elsewhere(self._columns[name], own.probes[name], probes):
                return (
                    f"{one_line(name)} has the same samples as on rank {other.rank} in another order, {harm} Sort it, "
                    "or shuffle and split it with the same seed on every rank."
                )
        return ""


def _columns_of(dataset: Any) -> Iterator[tuple[str, Any]]:
    holders = [dataset] * isinstance(dataset, Subset) + [holder for holder, _ in holders_of(dataset, 0, 0)]
    for holder in holders:
        parts = {f"{type(holder).__name__}.{name}": part for name, part in attributes_of(holder).items()}
        for name, part in {"the dataset": holder, **parts}.items():
            is_list = type(part) in (list, tuple) or (type(part) is np.ndarray and part.ndim == 1)
            if is_list and len(part) == length_of(holder):
                yield name, part


def _probed(column: Any) -> Any:
    return column[:: len(column) // _PROBES + 1]


def _has_elsewhere(column: Any, own: list[int], probes: list[int]) -> bool:
    """Entries that occur more than once, such as labels, name no sample."""
    if len(column) > _MOST_SEARCHED:
        return False
    times = Counter(digest for digest in map(fingerprint, column) if digest in probes)
    return 2 * sum(times[probe] == 1 and probe != mine for probe, mine in zip(probes, own)) > len(probes)
