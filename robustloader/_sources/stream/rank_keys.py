"""Finding out whether ranks give the same keys to `guarded`. They then share out its items, which row 3 would shift."""

from __future__ import annotations

import contextlib

import torch.distributed as dist

from ..._platform import torch_internals


def is_taken_by_two_ranks(epoch: int, first_key: int) -> bool:
    """Says that this rank's epoch began with the key of this digest. It never waits, so ask again later."""
    if not torch_internals.has_job_store():
        return False
    with contextlib.suppress(RuntimeError):  # the store's host may have finished
        store, name, rank = torch_internals.job_store("first keys"), f"{epoch}/{first_key}", str(dist.get_rank())
        first = store.compare_set(name, "", rank).decode()
        if first != rank:
            store.set(name, "several")
            return True
    return False
