"""Everything that a process needs to make this loader's batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

from .._options import Options
from .._platform import torch_internals
from .._tuning.look_ahead import TORCHS_DEPTH


@dataclass
class LoaderSpec:
    """The loader as it was at `iter()`."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    options: Options
    dataset_kind: int  # torch's; only `choice.py` reads it
    batched: bool
    drop_last: bool
    workers: int  # as `get_worker_info` gives it; under autotune, the most that there may be
    base_seed: int
    shared_seed: int | None
    resumable: bool = False  # the loader can save its state
    tuned_from: int | None = None  # the workers to start with, under autotune
    depth: int = TORCHS_DEPTH  # the least batches under way at each worker
    worker: int = 0

    @property
    def first_workers(self) -> int:
        return self.tuned_from or self.workers

    @property
    def roots(self) -> dict[str, Any]:
        """The user's objects that loading uses, by the names that messages give them."""
        return {"dataset": self.dataset, "collate_fn": self.collate_fn}

    def set_up_worker(self, worker: int) -> None:
        self.worker = worker
        torch_internals.become_worker(self.dataset, worker, self.workers, self.base_seed, self.shared_seed)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)
