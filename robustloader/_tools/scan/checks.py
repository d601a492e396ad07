"""The checks for wrong data on a DataLoader that is being scanned.

A scan has its own workers and order, so the start of an epoch is first loaded as the user's loader would load it.
"""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from typing import Any, Callable

import torch.utils.data

from ..._api.loader import DataLoader
from ..._observe.reporter import Event

_MOST_BATCHES_PER_WORKER = 64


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
