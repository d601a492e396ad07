"""`robustloader.StatefulDataLoader`."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
import traceback
from typing import Any, TypeVar

from .._core.budget import length_of
from .._core.quarantine import Record
from .._core.text import count, show_key
from .._engine.resume.epoch_position import EpochPosition
from .._engine.resume.iterator import ResumableIterator
from .._engine.resume.plain import NotPlain, plain_key
from .._engine.resume.samplers import generator_states, set_generator_states
from .._observe.reporter import logger
from .._platform import torch_internals
from .loader import DataLoader

FORMAT, VERSION = "robustloader.StatefulDataLoader", 1
_T_co = TypeVar("_T_co", covariant=True)


class StatefulDataLoader(DataLoader[_T_co]):
    """A DataLoader that can be saved in mid-epoch and resumed, bit for bit, in another process."""

    _epoch_position: EpochPosition | None = None
    _loaded: dict[str, Any] | None = None  # a loaded state, which the next `iter()` resumes

    def state_dict(self) -> dict[str, Any]:
        """The loader's state as of the last delivered batch."""
        if self._loaded is not None:
            return dict(self._loaded)
        mark = self._epoch_position
        epoch = None if mark is None or mark.finished else {**mark.save(), "rank": torch_internals.rank()}
        return {
            "format": FORMAT,
            "version": VERSION,
            "rank": torch_internals.rank(),
            "loader": self._shape(),
            "generators": generator_states(self),
            "quarantine": self._save_quarantine(),
            "has_loaded": self.health._loader_state.has_loaded,
            "epoch": epoch,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The next iteration gives the rest of the saved epoch. Raises ValueError if the state doesn't fit."""
        if not state_dict:  # torchdata's way of saying "from the start"
            return
        self._check(state_dict)
        self.close()
        loader_state, epoch = self.health._loader_state, state_dict["epoch"]
        loader_state.recent_epochs.clear()  # to go through an epoch again is no mistake now
        if epoch is not None and _is_over(state_dict):
            epoch = None
        if state_dict["rank"] == torch_internals.rank():
            loader_state.has_loaded |= state_dict["has_loaded"]
            for *fields, after, was_tried in state_dict["quarantine"]:
                tried_in = epoch["number"] if epoch is not None and was_tried else -1
                loader_state.quarantine.reinstate(Record(*fields), after, tried_in, time.monotonic())
                loader_state.quarantine.from_a_state.append(fields[0])
        if epoch is None:
            set_generator_states(self, state_dict["generators"])
        self._epoch_position, self._loaded = None, None if epoch is None else state_dict

    def _check(self, state: Any) -> None:
        if not isinstance(state, dict) or state.get("format") != FORMAT:
            raise ValueError(f"this is not the state of a {FORMAT}: {show_key(state)}")
        if state["version"] > VERSION:
            raise ValueError(
                f"the state has format version {state['version']}, and this robustloader reads only up to {VERSION}"
            )
        own, saved = self._shape(), state["loader"]
        differences = [f"{name} was {saved[name]} and is {own[name]}" for name in own if saved[name] != own[name]]
        if differences:
            raise ValueError(f"the state doesn't fit this loader: {'; '.join(differences)}")
        if state["rank"] != torch_internals.rank() and state["epoch"] is not None:
            origin = f"rank {torch_internals.rank()} was given the state of rank {state['rank']}"
            if own["dataset kind"] == "stream":
                raise ValueError(f"{origin}, and a stream's position holds for one rank only. Save each rank's state.")
            logger.warning(
                "%s. It resumes at the same step, but its own random state and quarantine are not restored.", origin
            )

    def _shape(self) -> dict[str, Any]:
        is_stream = self._dataset_kind == torch_internals.STREAM
        return {
            "dataset kind": "stream" if is_stream else "map-style",
            "dataset length": None if is_stream else length_of(self.dataset),  # a replay buffer grows
            "batch_size": getattr(self.batch_sampler, "batch_size", self.batch_size),
            "drop_last": getattr(self.batch_sampler, "drop_last", self.drop_last),
            "num_workers": self.num_workers,
            "number of batches": None if is_stream else length_of(self._index_sampler),
        }

    def _save_quarantine(self) -> list[list[Any]]:
        loader_state, saved = self.health._loader_state, []
        entries = loader_state.quarantine.entries()
        for record, after, tried_in in entries:
            try:
                key = plain_key(record.key)
            except NotPlain:
                continue
            saved.append([key, record.reason, record.error, record.traceback, after, tried_in == loader_state.epochs])
        if len(saved) < len(entries) and loader_state.reported.add("unsaved keys") == 1:
            left_out = count(len(entries) - len(saved), "quarantined sample")
            logger.warning("The state leaves out %s: only keys made of numbers and text can be saved.", left_out)
        return saved

    @staticmethod
    def _public_class() -> type:
        return StatefulDataLoader

    def _make_iterator(self) -> ResumableIterator:
        loaded = self._loaded
        try:
            iterator = ResumableIterator(self, self._protection(), loaded and loaded["epoch"])
        except BaseException:
            self._epoch_position = None
            raise
        self._loaded = None
        return iterator

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_epoch_position": None}


def _is_over(state: dict[str, Any]) -> bool:
    """Whether the framework has finished the saved epoch, although it never saw StopIteration.

    Accelerate records this in the state. Lightning stops at a length or a limit of its own, which only its loop
    knows, so the loop is looked up on the call stack.
    """
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), 5):
        if "lightning" in frame.f_globals.get("__name__", "").partition(".")[0]:
            with contextlib.suppress(KeyError, AttributeError):
                loop = frame.f_locals["self"].epoch_loop
                # Before 2.5, Lightning asks the old epoch for more batches.
                moves_on = hasattr(loop, "restarted_on_train_batch_end")
                return moves_on and bool(loop.batch_progress.is_last_batch)
    return bool(state.get("_iterator_finished"))
