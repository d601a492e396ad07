"""Building loaders like the one that is being profiled."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch.utils.data

from ..._api.loader import DataLoader
from ..._api.protection import Protection
from ..._faults.budget import length_of

_BATCH_SIZE = 16  # for a dataset that comes without a loader
_KEPT_OPTIONS = ("validate", "retries", "raise_on", "seeding", "memory_budget", "stream_recovery", "max_workers")
_SAMPLE_TIMEOUT = 60


class Target(NamedTuple):
    arguments: dict[str, Any]  # those that every trial has
    setting: dict[str, Any] | None  # the rest of a loader's own
    is_stream: bool

    @staticmethod
    def of(given: Any) -> Target:
        is_loader = isinstance(given, torch.utils.data.DataLoader)
        dataset = given.dataset if is_loader else given
        is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
        # Bad samples are left out, and nothing is written to the user's log folder or read from it.
        arguments = {"dataset": dataset, "on_error": "skip", "max_bad": None, "checks": None}
        arguments.update(sample_timeout=_SAMPLE_TIMEOUT, recovery_timeout=5)
        if not is_loader:
            arguments.update(
                batch_size=_BATCH_SIZE, collate_fn=list, shuffle=not is_stream and bool(length_of(dataset))
            )
            return Target(arguments, None, is_stream)
        if is_stream or given.batch_sampler is None:
            arguments.update(batch_size=given.batch_size, sampler=None if is_stream else given.sampler)
        else:
            arguments.update(batch_sampler=given.batch_sampler)
        protection = given._protection() if isinstance(given, DataLoader) else Protection()
        arguments.update({name: getattr(protection, name) for name in _KEPT_OPTIONS})
        arguments.update(collate_fn=given.collate_fn, worker_init_fn=given.worker_init_fn)
        arguments.update(multiprocessing_context=given.multiprocessing_context)
        setting = {"num_workers": given.num_workers, **({"autotune": True} if protection.autotune else {})}
        if given.num_workers and given.prefetch_factor != 2:
            setting["prefetch_factor"] = given.prefetch_factor
        return Target(arguments, setting, is_stream)

    def loader(self, **options: Any) -> DataLoader[Any]:
        arguments = {**self.arguments, **options}
        if not arguments["num_workers"]:
            arguments.pop("multiprocessing_context", None)
        return DataLoader(**arguments)
