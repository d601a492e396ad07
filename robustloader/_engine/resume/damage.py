"""Refusing a damaged state as it is loaded, before it has changed anything."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from ..._text import show_error
from .plain import rng_from
from .saved_workers import load_workers

_WORKERS = "base_seed job_epoch is_persistent dataset worker_rngs trails dataset_states"
_PARTS = {
    "": "rank loader epochs sampler dataset rng globals_used seed_marks quarantine has_loaded good_batch epoch workers",
    "loader": "batch_size num_workers",
    "sampler": "generators epochs own attributes",
    "dataset": "held counts",
    "workers": _WORKERS,
    "epoch": f"{_WORKERS} sampler rng_before_iter number epoch_seed shared_seed share in_order drawn keys_drawn rng "
    "sampler_ended delivered next_worker outstanding outstanding_keys key_prints spares samples_seen bad_samples "
    "rng_before_draw generators_before_first trainers_draws",
}


@contextlib.contextmanager
def damage_refused() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"the loader's state is damaged: reading it gave {show_error(error)}") from error


def check_whole(state: dict[str, Any]) -> None:
    """Call it under `damage_refused`."""
    for name, keys in _PARTS.items():
        _require(state[name] if name else state, keys.split())
    _require(state["loader"], ["dataset kind"])
    rng_from(state["rng"])
    for _key, _reason, _error, _traceback, _after, _was_tried in state["quarantine"]:
        pass
    if (epoch := state["epoch"]) is not None:
        _require(epoch["sampler"], _PARTS["sampler"].split())
        for rng in (epoch["rng"], epoch["rng_before_iter"], *epoch["rng_before_draw"].values()):
            rng_from(rng)
    if (workers := epoch or state["workers"]) is not None:
        _require(workers["dataset"], _PARTS["dataset"].split())
        if not len(load_workers(workers)) == len(workers["trails"]) == len(workers["worker_rngs"]) > 0:
            raise IndexError("a worker's part is missing")


def _require(part: dict[str, Any] | None, keys: list[str]) -> None:
    for key in keys if part is not None else ():
        part[key]  # type: ignore[index]
