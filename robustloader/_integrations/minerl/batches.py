"""`batch_iter`: the arguments, the epochs, and the iterator that users hold."""

from __future__ import annotations

import errno
import importlib
import inspect
import itertools
import numbers
import os
from typing import Any, Callable, Generator

import numpy as np
import torch

from ..._api.health import Health
from ..._api.loader import DataLoader
from ..._faults.errors import LoaderError
from ..._observe.reporter import logger
from ..._text import count, one_line, show_key
from .arrays import shapes_in, usual_layout
from .recordings import Listing, Recordings
from .windows import Windows, compact

_OPTIONS = (
    *("num_workers", "on_error", "max_bad", "retries", "raise_on", "validate", "sample_timeout", "recovery_timeout"),
    *("memory_budget", "log_dir", "on_event", "timeout", "worker_init_fn", "multiprocessing_context"),
    "prefetch_factor",
)
_DROP_WORTH_A_WARNING = 0.1


def batch_iter(
    data: Any,
    batch_size: int,
    seq_len: int,
    num_epochs: int = -1,
    preload_buffer_size: int = 2,
    seed: int | None = None,
    **options: Any,
) -> Batches:
    """The batches of `data.batch_iter`, as `[obs, action, reward, next_obs, done]`, less any bad trajectory.

    Args:
        data: What `minerl.data.make` returned.
        num_epochs: 0 or less is for ever.
        preload_buffer_size: Trajectories to load ahead, besides the one that each worker is on.
        seed: For the order. With None, the order comes from numpy's global generator.
        **options: Those of `robustloader.DataLoader` that apply, such as `num_workers` and `max_bad`.
    """
    _check_arguments(data, {"batch_size": batch_size, "seq_len": seq_len}, num_epochs, preload_buffer_size, options)
    shuffle = np.random.shuffle if seed is None else np.random.RandomState(seed).shuffle
    recordings = _survey(data, batch_size)
    if options.get("num_workers") is None:
        options["num_workers"] = min(data.number_of_workers, _usable_cores())
    workers = options["num_workers"]
    if workers > 0:
        options.setdefault("prefetch_factor", 1 + -(-preload_buffer_size // workers))
    loader: DataLoader[Any] = DataLoader(
        recordings,
        batch_size=None,
        sampler=[],
        collate_fn=compact,
        generator=torch.Generator(),  # minerl leaves torch's global generator alone
        persistent_workers=workers > 0,
        **{"on_error": "skip", **options},
    )
    yields_tuples = "include_metadata" in inspect.signature(data.batch_iter).parameters  # as 0.3 does
    batches = _epochs(loader, recordings, shuffle, batch_size, seq_len, num_epochs, tuple if yields_tuples else list)
    return Batches(loader, batches)


class Batches:
    """An iterator with `health` and `close()`, and a context manager."""

    def __init__(self, loader: DataLoader[Any], batches: Generator[Any, None, None]) -> None:
        self._loader = loader
        self._batches = batches
        self._ended_early: str | None = None

    @property
    def health(self) -> Health:
        return self._loader.health

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        if self._ended_early is not None:  # an early end must not look like the end of the data
            raise LoaderError(f"these batches {self._ended_early}; call batch_iter again")
        try:
            return next(self._batches)
        except BaseException as error:
            if not isinstance(error, StopIteration):
                self._ended_early = f"ended with {type(error).__name__}"
            self._loader.close()
            raise

    def close(self) -> None:
        """Stop the workers."""
        if inspect.getgeneratorstate(self._batches) != inspect.GEN_CLOSED:
            self._ended_early = "were closed"
        self._loader.close()
        if inspect.getgeneratorstate(self._batches) != inspect.GEN_RUNNING:
            self._batches.close()

    def __enter__(self) -> Batches:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _epochs(
    loader: DataLoader[Any],
    recordings: Recordings,
    shuffle: Callable[[Any], None],
    batch_size: int,
    seq_len: int,
    num_epochs: int,
    container: Callable[[list[Any]], Any],
) -> Generator[Any, None, None]:
    has_warned = False
    keys: Any = loader.sampler
    for _ in range(num_epochs) if num_epochs > 0 else itertools.count():
        # Shuffle at the same moment as minerl, to draw the same random numbers.
        keys[:] = Listing(recordings.root, recordings.objection, shuffle).names
        windows = Windows(batch_size, seq_len)
        yield from map(container, windows.cut(iter(loader)))
        if not windows.steps_delivered:
            raise ValueError(_why_no_batch(windows, batch_size, seq_len, loader.health))
        dropped = 1 - windows.steps_delivered / windows.steps_loaded
        if dropped > _DROP_WORTH_A_WARNING and not has_warned:
            has_warned = True
            logger.warning(
                "%s",
                f"The end of the epoch dropped {dropped:.0%} of its {windows.steps_loaded} steps. As in minerl, an "
                f"epoch ends when one of its {batch_size} rows can't be refilled, and what the others hold is lost. "
                f"With {count(windows.trajectories, 'trajectory', 'trajectories')}, a smaller batch_size loses less.",
            )


def _why_no_batch(windows: Windows, batch_size: int, seq_len: int, health: Health) -> str:
    good = count(windows.trajectories, "good trajectory", "good trajectories")
    if windows.trajectories < batch_size:
        text = f"batch_size is {batch_size}, and each row needs a trajectory of its own, but there are only {good}."
    else:
        text = f"the {good}, of {windows.steps_loaded} steps, can't fill {batch_size} rows of seq_len {seq_len}."
    return text + "".join(f"\n  {show_key(record.key)}: {record.error}" for record in list(health.quarantine)[:10])


def _check_arguments(data: Any, sizes: dict[str, Any], num_epochs: Any, preload: Any, options: dict[str, Any]) -> None:
    try:
        importlib.import_module("minerl.data")
    except ImportError as error:
        raise ImportError(
            f"robustloader.minerl needs minerl 0.3 or 0.4, the versions that have minerl.data ({error}).", name="minerl"
        ) from error
    if not hasattr(data, "_load_data_pyfunc"):
        raise TypeError(f"data must be what minerl.data.make returns, not {show_key(data)}")
    for name, value, least in (
        *((name, value, 1) for name, value in sizes.items()),
        ("preload_buffer_size", preload, 0),
    ):
        if not isinstance(value, numbers.Integral) or value < least:
            raise ValueError(f"{name} must be an int, {least} or more, not {show_key(value)}")
    if not isinstance(num_epochs, numbers.Integral):
        raise ValueError(f"num_epochs must be an int, 0 or less meaning for ever, not {show_key(num_epochs)}")
    for name in options.keys() - _OPTIONS:
        raise TypeError(f"batch_iter has no option {name!r}. It takes {', '.join(_OPTIONS)}.")
    if options.get("on_error", "skip") not in ("skip", "raise"):
        raise ValueError('on_error must be "skip" or "raise": a trajectory is never replaced by a duplicate')


def _survey(data: Any, batch_size: int) -> Recordings:
    """Check the folder and learn the arrays' layout, without drawing a random number."""
    root = os.path.abspath(data.data_dir)  # the program may change its working folder
    if not os.path.isdir(root):
        raise FileNotFoundError(errno.ENOENT, f"There is no folder of {data.environment} trajectories", root)
    recordings = Recordings(type(data), root)
    listing = Listing(root, recordings.objection, list.sort)
    if len(listing.listed) < batch_size:
        names = show_key(listing.unlisted)
        damaged = f" (and {len(listing.unlisted)} with a missing file or a bad name: {names})" * bool(listing.unlisted)
        found = count(len(listing.listed), "trajectory", "trajectories") if listing.listed else "no trajectories"
        raise ValueError(
            f"{one_line(root)} has {found}{damaged}, but batch_size is {batch_size}, and each row of a batch "
            "needs a trajectory of its own."
        )
    paths = [os.path.join(root, name, "rendered.npz") for name in listing.listed]
    expected = {**shapes_in(data.action_space, "action"), **shapes_in(data.observation_space, "observation")}
    recordings.layout = usual_layout(paths, expected)
    recordings.frame_shape = expected.get("observation$pov")
    return recordings


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
