"""Whether a saved state fits a loader, and what has changed since it was saved."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._faults.budget import length_of
from .._fetch.sampling import distributed_sampler_of
from .._platform import torch_internals
from .sharing import share_of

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
