"""The saved form of each worker's generators, stream and dataset."""

from __future__ import annotations

import pickle
from array import array
from typing import Any

import numpy as np
import torch

from ..._core.saved_worker import SavedWorker
from ..._core.stream_history import Checkpoint, EpochState, Step, StreamHistory
from ..._sources.state_dicts import are_equal
from .plain import plain_rng, plain_state, rng_from, state_from

_HISTORY_FACTS = (
    *("position", "ahead", "restarts", "is_random", "length", "collating_draws", "ended", "first_item_seconds"),
    *("seconds", "never_ends", "seeds_itself", "old_fingerprints", "redraws", "open_keys"),
)
_EPOCH_STATES = ("start_state", "end_state")


def save_workers(workers: list[SavedWorker]) -> dict[str, Any]:
    """A dataset's state is saved unpickled: nested in a pickle, it would bypass `weights_only`."""
    return {
        "worker_rngs": [plain_rng(each.rng) for each in workers],
        "trails": [_save_history(each.history) for each in workers],
        "dataset_states": [each.dataset_state and [_unpickled(each.dataset_state)] for each in workers],
    }


def load_workers(saved: dict[str, Any]) -> list[SavedWorker]:
    return [
        SavedWorker(rng_from(rng), _load_history(history), state and _pickled(state[0]))
        for rng, history, state in zip(saved["worker_rngs"], saved["trails"], saved["dataset_states"])
    ]


def with_shared_values(saved: dict[str, Any], at_save: Any, now: Any) -> dict[str, Any]:
    """Bring up to date what persistent workers' datasets share with the trainer's, which the script may have changed.

    The last two are states of the trainer's. A value is shared if it had changed alike there and in the worker.
    """

    def updated(own: Any, first: Any, then: Any, latest: Any) -> Any:
        if are_equal(own, then) and not are_equal(own, first):
            return latest
        if any(type(each) is not dict for each in (own, first, then, latest)):
            return own
        return {
            name: updated(part, first.get(name), then.get(name), latest.get(name, part)) for name, part in own.items()
        }

    if not all(each and "own" in each for each in (saved["dataset"], at_save, now)):
        return saved
    trainers = saved["dataset"]["own"], at_save["own"], now["own"]
    return {**saved, "dataset_states": [each and [updated(each[0], *trainers)] for each in saved["dataset_states"]]}


def _unpickled(state: bytes) -> Any:
    return plain_state(pickle.loads(state))


def _pickled(plain: Any) -> bytes:
    return pickle.dumps(state_from(plain))


def _save_history(history: StreamHistory) -> dict[str, Any]:
    states = {name: getattr(history, name) for name in _EPOCH_STATES}
    return {
        **{name: getattr(history, name) for name in _HISTORY_FACTS},
        **{name: each and [each.state and _unpickled(each.state), each.counts] for name, each in states.items()},
        "epoch": history.epoch,
        "counter": history.counter,
        "taken": None if history.taken is None else torch.from_numpy(np.array(history.taken, np.int64)),
        "origin": plain_rng(history.origin),
        "prints": [list(pair) for pair in history.outer_fingerprints()],
        "rng_at": {position: plain_rng(state) for position, state in history.rng_at.items()},
        "checkpoints": [
            [position, plain_rng(rng), state and _unpickled(state)] for position, rng, state in history.checkpoints
        ],
    }


def _load_history(saved: dict[str, Any]) -> StreamHistory:
    history = StreamHistory(epoch=saved["epoch"], counter=saved.get("counter", ""))
    history.advance(Step(saved["position"], [tuple(pair) for pair in saved["prints"]], None, {}))
    vars(history).update({name: saved[name] for name in _HISTORY_FACTS})
    history.taken = None if saved["taken"] is None else array("q", saved["taken"].numpy().tobytes())
    history.origin = rng_from(saved["origin"])
    history.rng_at = {position: rng_from(state) for position, state in saved["rng_at"].items()}
    for name in _EPOCH_STATES:
        if each := saved[name]:
            setattr(history, name, EpochState(each[0] and _pickled(each[0]), each[1]))
    for position, rng, state in saved["checkpoints"]:
        history.checkpoints.append(Checkpoint(position, rng_from(rng), state and _pickled(state)))
    return history
