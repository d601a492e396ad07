"""All that a `StatefulDataLoader` keeps for saving its state, and for going on from one."""

from __future__ import annotations

import contextlib
import copy
import logging
import time
from typing import Any, NamedTuple

from .._faults.errors import LoaderError
from .._faults.keys import public_key
from .._faults.quarantine import Record
from .._observe.loader_state import LoaderState
from .._observe.reporter import logger
from .._platform import generators, torch_internals
from .._platform.generator_states import HeldStates
from .._text import count
from . import samplers
from .fit import Fit, fit_of, samplers_rank, shape_of
from .formats import CONTENT_VERSION, FORMAT
from .own_states import TrainersDataset
from .plain import NotPlain, plain_key, plain_rng
from .position import EpochPosition
from .samplers import Sampling
from .sharing import Share, share_of

_NO_TEXT = "it was found bad before the loader's state was saved"
_IN_MID_BATCH = (
    "the dataset is in the middle of a batch, so its state_dict doesn't fit the loader's position. With no workers, "
    "have a signal handler only set a flag, and save the state between two batches."
)


class Loaded(NamedTuple):
    """A state that the next `iter()` goes on from."""

    state: dict[str, Any]
    epoch: dict[str, Any] | None  # None between epochs
    workers: dict[str, Any] | None  # of that epoch, or persistent ones
    fit: Fit
    seeded_otherwise: frozenset[str]  # the generators for which another rank's state has no value of use
    sets_globals: bool  # a loader that has been iterated is being rewound, and the trainer's numbers must go on
    unmade_generators: HeldStates = ()  # those that the dataset makes on first use

    def share(self, index_sampler: Any) -> Share | None:
        """This rank's part of the saved epoch."""
        own = share_of(index_sampler)
        if own is None or self.epoch is None or self.epoch["share"] is None:
            return own
        saved = Share(*self.epoch["share"])
        # A rank may have dropped batches that the others have not, but all have delivered as many.
        skipped = saved.skipped_after(self.epoch["delivered"]) if self.fit.is_shared_anew else saved.skipped
        return own._replace(skipped=skipped)


class StateKeeper:
    """Made when the loader is first used, before it has drawn anything. It doesn't refer to the loader."""

    def __init__(self, loader: Any) -> None:
        self.sampling = Sampling.of(loader)
        is_stream = loader._dataset_kind == torch_internals.STREAM
        self.dataset = TrainersDataset(loader.dataset, loader.collate_fn, is_stream)
        self._seed_marks = samplers.seed_marks(self.sampling)
        self.globals_used: set[str] = set()  # the global generators that the loader has drawn from
        self.position: EpochPosition | None = None
        self.loaded: Loaded | None = None
        self.has_iterated = False

    def without_position(self) -> StateKeeper:
        twin = copy.copy(self)
        twin.position, twin.globals_used = None, set(self.globals_used)
        return twin

    def forget_workers(self) -> None:
        """The loader has been closed, so its next epoch has new ones."""
        if self.position is not None:
            self.position.at_start["is_persistent"] &= not self.position.finished
        if self.loaded is not None and self.loaded.epoch is None:
            self.loaded = self.loaded._replace(workers=None)

    def save(self, loader: Any, loader_state: LoaderState) -> dict[str, Any]:
        position, loaded, epoch, workers = self.position, self.loaded, None, None
        if loaded is not None and loaded.epoch is not None:
            return dict(loaded.state)
        if position is not None and not position.finished:
            if position.is_loading and self.dataset.has_position:
                raise LoaderError(_IN_MID_BATCH)
            epoch = position.save()
        elif position is not None and position.at_start["is_persistent"]:
            workers = position.save_workers()
        elif loaded is not None and loaded.fit.keeps_workers:
            workers = loaded.workers
        return {
            "format": FORMAT,
            "version": CONTENT_VERSION,
            "rank": torch_internals.rank(),
            "sampler's rank": samplers_rank(loader),
            "loader": shape_of(loader),
            "epochs": loader_state.epochs,
            "sampler": self.sampling.save(),
            "dataset": self.dataset.save(),
            "next_start": self.dataset.next_start(),
            "rng": epoch["rng"] if epoch else plain_rng(generators.capture()),
            "globals_used": sorted(self.globals_used),
            "seed_marks": self._seed_marks,
            "quarantine": _save_quarantine(loader_state),
            "first_seed": loader_state.first_seed,
            "has_loaded": loader_state.has_loaded,
            "good_batch": _plain_keys(loader_state.good_batch),
            "epoch": epoch,
            "workers": workers,
        }

    def check(self, loader: Any, state: dict[str, Any], is_over: bool) -> Loaded:
        """Changes nothing. `is_over` says that the saved epoch is not to be finished."""
        epoch, workers = state["epoch"], state["epoch"] or state["workers"]
        if is_over and epoch is not None:
            workers = epoch if epoch["is_persistent"] else None
            epoch = None
        marks = state["seed_marks"]
        otherwise = frozenset(name for name, mark in marks.items() if self._seed_marks.get(name, mark) != mark)
        fit = fit_of(loader, state, epoch, workers, seeded_alike=bool(marks) and not otherwise & {"torch", "generator"})
        otherwise = frozenset() if fit.is_own else otherwise
        return Loaded(state, epoch, workers, fit, otherwise, not self.has_iterated)

    def load(self, loaded: Loaded, loader_state: LoaderState) -> None:
        """What belongs to the saved epoch itself is left to the iterator."""
        state, epoch, _, fit, otherwise, sets_globals, _ = loaded
        loader_state.recent_epochs.clear()  # to go through an epoch again is no mistake now
        loader_state.epochs = loader_state.epochs if state["epochs"] is None else state["epochs"]
        if (seed := state.get("first_seed")) is not None:
            is_another = bool(otherwise & {"torch", "generator"})
            loader_state.first_seed = generators.derive_seed(seed, torch_internals.rank()) if is_another else seed
        if fit.is_own:
            loader_state.has_loaded |= state["has_loaded"]
            loader_state.good_batch = loader_state.good_batch or state["good_batch"]
            for key, reason, error, traceback, after, was_tried in state["quarantine"]:
                tried_in = epoch["number"] if epoch is not None and was_tried else -1
                loader_state.quarantine.reinstate(
                    Record(key, reason, error or _NO_TEXT, traceback), after, tried_in, time.monotonic()
                )
                loader_state.quarantine.from_a_state.append(key)
        if epoch is None:
            self.dataset.go_on_from(state.get("next_start"))
            self.sampling.put_back(state["sampler"], but=otherwise)
            loaded = loaded._replace(unmade_generators=self.dataset.put_back(state["dataset"], fit.is_own))
        self.globals_used = set(state["globals_used"])
        if self.globals_used and sets_globals:
            samplers.restore_globals(state["rng"], self.globals_used - otherwise)
        unused = set(samplers.GLOBAL_NAMES) - (self.globals_used if sets_globals else set())
        samplers.move_on(self.sampling, otherwise - unused, loader_state.epochs, epoch["drawn"] if epoch else 0)
        self.position, self.loaded = None, loaded


def report_changes(loaded: Loaded, seeds_samples: bool, shape: dict[str, Any]) -> None:
    """Say what the loader can't restore. With `seeding="sample"` the batches are the same all the same."""
    state, epoch, workers, fit, otherwise, *_ = loaded
    saved = state["loader"]
    changes = [f"{name} was {saved[name]} and is {shape[name]}" for name in saved if saved[name] != shape[name]]
    if changes:
        logger.info("Resuming with other settings: %s.", "; ".join(changes))
    if fit.is_own or fit.is_shared_anew:
        return
    origin = f"rank {torch_internals.rank()} was given the state of rank {state['rank']}"
    has_streams_state = shape["dataset kind"] == "stream" and (workers is not None or "own" in (state["dataset"] or ()))
    if has_streams_state:
        logger.warning("%s. Its stream's own state is not restored; save each rank's state.", origin)
    elif epoch is not None:
        is_exact = seeds_samples and not otherwise & {*state["globals_used"], *state["sampler"]["generators"]}
        lost = "quarantine is" if is_exact else "random state and quarantine are"
        level = logging.INFO if is_exact else logging.WARNING
        logger.log(level, "%s. It resumes at the same step, but its own %s not restored.", origin, lost)


def _plain_keys(keys: Any) -> list[Any]:
    """Only keys that need no conversion and hold no secret, since they will be loaded."""
    with contextlib.suppress(NotPlain):
        if repr(plain := plain_key(public_key(list(keys)))) == repr(list(keys)):
            return list(plain)
    return []


def _save_quarantine(loader_state: LoaderState) -> list[list[Any]]:
    """Checkpoints get published, so no error's text goes in."""
    saved, entries = [], loader_state.quarantine.entries()
    for record, after, tried_in in entries:
        try:
            key = plain_key(public_key(record.key))
        except NotPlain:
            continue
        saved.append([key, record.reason, "", "", after, tried_in == loader_state.epochs])
    if len(saved) < len(entries) and loader_state.reported.add("unsaved keys") == 1:
        left_out = count(len(entries) - len(saved), "quarantined sample")
        logger.warning("The state leaves out %s: only keys made of numbers and text can be saved.", left_out)
    return saved
