"""Whether a saved state fits a loader, and what has changed since it was saved."""

from __future__ import annotations

import copy
import itertools
from typing import Any, Iterable, NamedTuple

from torch.utils.data import BatchSampler

from .._faults.budget import length_of
from .._fetch.sampling import distributed_sampler_of
from .._platform import torch_internals

_ALWAYS = ("dataset kind", "dataset length")
_SHARING = ("batch_size", "number of ranks")


class Fit(NamedTuple):
    is_own: bool  # this rank saved it, or a replica of it
    has_same_workers: bool
    is_shared_anew: bool  # the rest of its epoch goes to other ranks, or into other batches

    @property
    def keeps_workers(self) -> bool:
        """Whether each worker can go on from where one was."""
        return self.is_own and self.has_same_workers and not self.is_shared_anew


def shape_of(loader: Any) -> dict[str, Any]:
    is_stream = loader._dataset_kind == torch_internals.STREAM
    sampler = distributed_sampler_of(loader._index_sampler)
    return {
        "dataset kind": "stream" if is_stream else "map-style",
        "dataset length": None if is_stream else length_of(loader.dataset),  # a replay buffer grows
        "batch_size": getattr(loader.batch_sampler, "batch_size", loader.batch_size),
        "drop_last": getattr(loader.batch_sampler, "drop_last", loader.drop_last),
        "num_workers": loader.max_workers if loader.autotune and not is_stream else loader.num_workers,
        "number of batches": None if is_stream else length_of(loader._index_sampler),
        "number of ranks": None if sampler is None else int(sampler.num_replicas),
        "overlap_epochs": loader.overlap_epochs and not is_stream,
        "world size": torch_internals.world_size(),
    }


def samplers_rank(loader: Any) -> int | None:
    sampler = distributed_sampler_of(loader._index_sampler)
    return None if sampler is None else int(sampler.rank)


def fit_of(
    loader: Any, state: dict[str, Any], epoch: dict[str, Any] | None, workers: dict[str, Any] | None, seeded_alike: bool
) -> Fit:
    """Raises ValueError if the state can't be honoured. `epoch` is None between epochs."""
    own, saved = shape_of(loader), state["loader"]
    changed = [name for name in own if name in saved and saved[name] != own[name]]
    is_stream = own["dataset kind"] == "stream"
    rank = torch_internals.rank()
    share = samplers_rank(loader)
    is_replicas = seeded_alike and share is not None and "sampler's rank" in state and not changed
    is_own = (state["rank"] == rank or is_replicas) and state.get("sampler's rank", share) == share

    def refuse_any(*names: str, why: str = "") -> None:
        if any(name in changed for name in names):
            differences = "; ".join(f"{name} was {saved[name]} and is {own[name]}" for name in changed)
            raise ValueError(f"the state doesn't fit this loader: {differences}{why}")

    refuse_any(*_ALWAYS)
    if None in (saved["batch_size"], own["batch_size"]):
        refuse_any("batch_size")
    has_dataset_states = workers is not None and (
        any(each is not None for each in workers["dataset_states"])
        or any((each.get("end_state") or [None])[0] is not None for each in workers["trails"])
    )
    if has_dataset_states:
        refuse_any("num_workers", why=". Each worker's dataset has a state of its own, which can't be shared out.")
    if epoch is not None and is_stream:
        refuse_any(*own, why=". A stream's position holds only for the same ranks, workers and batches.")
        if not is_own:
            raise ValueError(
                f"rank {rank} was given the state of rank {state['rank']}, and a stream's position holds for one rank "
                "only. Save each rank's state."
            )
    is_shared_anew = epoch is not None and any(name in changed for name in _SHARING)
    if epoch is not None:
        refuse_any("drop_last", "overlap_epochs")
        if not is_shared_anew:
            refuse_any("number of batches")
        elif epoch["share"] is None or share_of(loader._index_sampler) is None:
            refuse_any(*_SHARING, why=". Only under torch's DistributedSampler can those change in mid-epoch.")
        elif not epoch["in_order"]:
            refuse_any(*_SHARING, why=". With in_order=False it isn't known which samples the other ranks have had.")
    return Fit(is_own, "num_workers" not in changed, is_shared_anew)


# Sharing out the rest of an epoch among another number of ranks, under torch's `DistributedSampler`.
#
# That sampler deals one order to the ranks in turn. So when every rank has had the same number of batches, they have
# had the start of that order between them, and any one rank's state tells how much of it.


class Share(NamedTuple):
    """One rank's part of the order."""

    rank: int
    ranks: int
    batch_size: int | None
    drops_last_batch: bool
    drops_last_samples: bool
    skipped: int = 0  # the samples that all ranks together had had when the rest was shared out

    def _samples_in(self, total: int) -> int:
        rest = max(0, total - self.skipped)
        return rest // self.ranks if self.drops_last_samples else -(-rest // self.ranks)

    def batches_in(self, total: int) -> int:
        samples, size = self._samples_in(total), self.batch_size or 1
        return samples // size if self.drops_last_batch else -(-samples // size)

    def keys_in(self, order: list[Any]) -> Iterable[Any]:
        """What the loader's sampler would give. As in torch, the order is padded with its own start."""
        places = itertools.islice(itertools.count(self.skipped + self.rank, self.ranks), self._samples_in(len(order)))
        keys = [order[place % len(order)] for place in places]
        return keys if self.batch_size is None else BatchSampler(keys, self.batch_size, self.drops_last_batch)

    def skipped_after(self, batches: int) -> int:
        return self.skipped + batches * (self.batch_size or 1) * self.ranks


def share_of(index_sampler: Any) -> Share | None:
    """None unless the sampler is a `DistributedSampler`, or makes plain batches of one."""
    sampler = distributed_sampler_of(index_sampler)
    is_batched = sampler is not index_sampler
    if sampler is None or (is_batched and not isinstance(index_sampler, BatchSampler)):
        return None
    size = getattr(index_sampler, "batch_size", None) if is_batched else None
    drops_batch, drops_samples = (bool(getattr(each, "drop_last", False)) for each in (index_sampler, sampler))
    return Share(int(sampler.rank), int(sampler.num_replicas), size, is_batched and drops_batch, drops_samples)


def whole_order(index_sampler: Any) -> list[Any]:
    """The order of all ranks together, which is what the sampler gives to a job of one rank."""
    alone = copy.copy(distributed_sampler_of(index_sampler))
    alone.rank, alone.num_replicas = 0, 1
    alone.num_samples = alone.total_size = len(alone.dataset)
    return list(alone)
