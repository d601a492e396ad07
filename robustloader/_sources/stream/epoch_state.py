"""Giving a new worker's dataset the state that its predecessor's had between two epochs.

A state can't simply be loaded. Hugging Face's datasets, and others, take it for the place at which the next
iterator starts, so the state at the end of an epoch would make the next one empty.
"""

from __future__ import annotations

import pickle

from ..._core.rng_state import RngState
from ..._core.stream_history import RAISED, EpochState
from ..._faults.records import Phase
from ..._platform import generators
from ..state_dicts import are_equal
from .cursor import Cursor, Finished


def read_epoch_state(cursor: Cursor) -> EpochState:
    return EpochState(cursor.state(of_iterator=False), cursor.counts())


def restore_epoch_state(cursor: Cursor, saved: EpochState, rng: RngState, first_fingerprint: int | None) -> None:
    """Load the saved state, but only if the dataset then starts correctly.

    `first_fingerprint` is that of the epoch's first item, or None if the epoch has not begun.
    """
    if saved.state is None or _has_state(cursor, saved.state):
        return
    attributes, counts = cursor.attributes(), cursor.counts()
    cursor.set_counts(saved.counts)
    if _has_state(cursor, saved.state):
        return
    cursor.set_counts(counts)
    with generators.preserved():
        is_right = cursor.load(saved.state) and _starts_well(cursor, saved.state, rng, first_fingerprint)
        attributes.put_back()
        if is_right:
            cursor.load(saved.state)


def _starts_well(cursor: Cursor, state: bytes, rng: RngState, first_fingerprint: int | None) -> bool:
    # A dataset that keeps a loaded state for its next iterator doesn't report it in `state_dict` until then.
    shows_it = _has_state(cursor, state)
    if first_fingerprint is None and not shows_it:
        return False
    generators.restore(rng)
    try:
        cursor.reopen(from_the_start=True)
        slot = cursor.pull(Phase.CONTROL)
    except Finished:
        return False
    finally:
        cursor.close()
    if slot is None:
        return False
    return shows_it if first_fingerprint in (None, RAISED) else slot.fingerprint() == first_fingerprint


def _has_state(cursor: Cursor, state: bytes) -> bool:
    own = cursor.state(of_iterator=False)
    return own is not None and (own == state or are_equal(pickle.loads(own), pickle.loads(state)))
