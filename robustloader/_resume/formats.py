"""The formats of a saved state, which docs/formats.md describes."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from .._platform import torch_internals
from .._text import show_error, show_key
from .plain import rng_from
from .position import load_workers

FORMAT, VERSION = "robustloader.StatefulDataLoader", 4
CONTENT_VERSION = 3  # version 4 is a wrapping around that
_OF_RANK, _OF_ANY_RANK = "state of rank ", "state of any rank"
_TORCHDATAS_KEYS = {"_snapshot", "_index_sampler_state", "_sampler_iter_yielded", "_steps_since_snapshot"}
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


def sealed(content: dict[str, Any]) -> dict[str, Any]:
    """`torch.distributed.checkpoint` takes dicts and lists apart, but not a tuple. Of equal keys it keeps any one."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "epochs": content["epochs"],
        f"{_OF_RANK}{torch_internals.rank()}": (content,),
        _OF_ANY_RANK: (content,),
    }


def _unsealed(state: dict[str, Any]) -> dict[str, Any]:
    """A rank that is new to the job, and loads only what a checkpoint has, still has a blank state as its own."""
    (other,), (own,) = state[_OF_ANY_RANK], state.get(f"{_OF_RANK}{torch_internals.rank()}", state[_OF_ANY_RANK])
    if not any(str(name).startswith(_OF_RANK) for name in state):
        raise KeyError(f"{_OF_RANK}{other['rank']}")
    return dict(own if own["loader"]["world size"] == other["loader"]["world size"] else other)


def in_latest_format(state: Any) -> dict[str, Any]:
    """Raises ValueError for anything but a state that this release can read."""
    if isinstance(state, dict) and state.keys() & _TORCHDATAS_KEYS:
        raise ValueError(
            "this state was saved by torchdata's StatefulDataLoader, and robustloader can't resume from it. Finish "
            "that epoch with torchdata's loader, or leave the state out and start a new epoch."
        )
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise ValueError(f"this is not the state of a {FORMAT}: {show_key(state)}")
    if state["version"] > VERSION:
        raise ValueError(
            f"the state has format version {state['version']}, and this robustloader reads only up to {VERSION}"
        )
    state = _unsealed(state) if state["version"] == VERSION else state
    state = _from_version_1(state) if state["version"] == 1 else state
    return _from_version_2(state) if state["version"] == 2 else state


def _from_version_2(state: dict[str, Any]) -> dict[str, Any]:
    """Only the streams' histories differ. Version 2 has no record of the keys that `guarded` had taken."""

    def trail_from(old: dict[str, Any]) -> dict[str, Any]:
        return {
            **old,
            **{"seconds": 0.0, "never_ends": False, "seeds_itself": False, "redraws": {}, "open_keys": {}},
            "taken": None,
            "old_fingerprints": old["position"],
            "start_state": old["start_state"] or [None, old["epoch_counts"] or {}],
            "end_state": old["end_state"] or (old["later_counts"] and [None, old["later_counts"]]),
        }

    parts = {name: state[name] for name in ("epoch", "workers") if state[name] is not None}
    parts = {name: {**part, "trails": list(map(trail_from, part["trails"]))} for name, part in parts.items()}
    return {**state, **parts, "version": CONTENT_VERSION}


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """What version 1 lacks becomes None or empty, and is then left as it is in the loader."""
    epoch = state["epoch"]
    if epoch is not None:
        lacking = {"rng_at": {}, "lacks_items": False, "start_state": None, "end_state": None}
        epoch = {
            **epoch,
            **dict.fromkeys(("share", "dataset", "keys_drawn")),
            "sampler": {**epoch["sampler"], "attributes": dict.fromkeys(epoch["sampler"]["own"])},
            "trails": [{**lacking, **each, "epoch": 0 if each["has_begun"] else -1} for each in epoch["trails"]],
            "dataset_states": [None] * len(epoch["trails"]),
            "epoch_seed": epoch["base_seed"],
            "job_epoch": 0,
            "in_order": True,
            "is_persistent": False,
            "sampler_ended": False,
            "outstanding_keys": {},
        }
    return {
        **{name: value for name, value in state.items() if name != "generators"},
        **dict.fromkeys(("dataset", "epochs", "rng", "workers")),
        "version": 2,
        "sampler": {"generators": state["generators"], "epochs": {}, "own": {}, "attributes": {}},
        "globals_used": [],
        "good_batch": [],
        "seed_marks": {},
        "epoch": epoch,
    }


# Refusing a damaged state as it is loaded, before it has changed anything.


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
