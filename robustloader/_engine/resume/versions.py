"""The formats of a saved state, which docs/resuming.md describes."""

from __future__ import annotations

from typing import Any

from ..._text import show_key

FORMAT, VERSION = "robustloader.StatefulDataLoader", 2
_TORCHDATAS_KEYS = {"_snapshot", "_index_sampler_state", "_sampler_iter_yielded", "_steps_since_snapshot"}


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
    return _from_version_1(state) if state["version"] == 1 else state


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
        "version": VERSION,
        "sampler": {"generators": state["generators"], "epochs": {}, "own": {}, "attributes": {}},
        "globals_used": [],
        "good_batch": [],
        "seed_marks": {},
        "epoch": epoch,
    }
