"""The saved form of each worker's generators, stream and dataset."""

from __future__ import annotations

import pickle
from typing import Any

from ..._core.saved_worker import SavedWorker
from ..._core.stream_history import Checkpoint, EpochState, Step, StreamHistory
from .plain import plain_rng, rng_from

_HISTORY_FACTS = (
    *("position", "ahead", "restarts", "is_random", "length", "collating_draws", "has_crashed", "ended"),
    *("first_item_seconds", "epoch_counts", "later_counts", "lacks_items"),
)
_EPOCH_STATES = ("start_state", "end_state")


def save_workers(workers: list[SavedWorker]) -> dict[str, Any]:
    """A dataset's state is saved unpickled: nested in a pickle, it would bypass `weights_only`."""
    return {
        "worker_rngs": [plain_rng(each.rng) for each in workers],
        "trails": [_save_history(each.history) for each in workers],
        "dataset_states": [each.dataset_state and [pickle.loads(each.dataset_state)] for each in workers],
    }


def load_workers(saved: dict[str, Any]) -> list[SavedWorker]:
    return [
        SavedWorker(rng_from(rng), _load_history(history), state and pickle.dumps(state[0]))
        for rng, history, state in zip(saved["worker_rngs"], saved["trails"], saved["dataset_states"])
    ]


def _save_history(history: StreamHistory) -> dict[str, Any]:
    states = {name: getattr(history, name) for name in _EPOCH_STATES}
    return {
        **{name: getattr(history, name) for name in _HISTORY_FACTS},
        **{name: each and [each.state and pickle.loads(each.state), each.counts] for name, each in states.items()},
        "epoch": history.epoch,
        "origin": plain_rng(history.origin),
        "prints": [list(pair) for pair in history.outer_fingerprints()],
        "rng_at": {position: plain_rng(state) for position, state in history.rng_at.items()},
        "checkpoints": [
            [position, plain_rng(rng), state and pickle.loads(state)] for position, rng, state in history.checkpoints
        ],
    }


def _load_history(saved: dict[str, Any]) -> StreamHistory:
    history = StreamHistory(epoch=saved["epoch"])
    history.advance(Step(saved["position"], [tuple(pair) for pair in saved["prints"]], None, {}, ()))
    vars(history).update({name: saved[name] for name in _HISTORY_FACTS})
    history.origin = rng_from(saved["origin"])
    history.rng_at = {position: rng_from(state) for position, state in saved["rng_at"].items()}
    for name in _EPOCH_STATES:
        if each := saved[name]:
            setattr(history, name, EpochState(each[0] and pickle.dumps(each[0]), each[1]))
    for position, rng, state in saved["checkpoints"]:
        history.checkpoints.append(Checkpoint(position, rng_from(rng), state and pickle.dumps(state)))
    return history
