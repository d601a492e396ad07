"""A loader's options and health as one value, and how they reach the loaders that frameworks rebuild."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset

from .._observe.loader_state import LoaderState
from .._options import Options
from .health import Health


@dataclass(frozen=True)
class Protection:
    options: Options
    health: Health = field(default_factory=lambda: Health(LoaderState()))

    @property
    def loader_state(self) -> LoaderState:
        return self.health._loader_state


def keep_workers_if_overlapping(loader: Any, options: dict[str, Any]) -> None:
    """torch's `__iter__` reads this attribute, and so do frameworks."""
    if options.get("overlap_epochs") and loader.num_workers and not isinstance(loader.dataset, IterableDataset):
        vars(loader)["persistent_workers"] = True


class Tagged:
    """A loader's `timeout`: still a number, but also carrying the loader's health and options.

    Lightning and Accelerate build a new loader from the old one's arguments, and pass `timeout` on unchanged.
    """

    health: Health
    dataset_id: int
    options: dict[str, Any] | None = None
    loader_class: Any = None  # the class to rebuild the loader as
    state_keeper: Any = None


class _TaggedInt(Tagged, int):
    pass


class _TaggedFloat(Tagged, float):
    pass


def tagged(timeout: Any, health: Health, dataset: Any, **more: Any) -> Any:
    tag = _TaggedInt(timeout) if isinstance(timeout, int) else _TaggedFloat(timeout)
    vars(tag).update(health=health, dataset_id=id(dataset), **more)
    return tag


def inherited_health(timeout: Any, dataset: Any) -> Health | None:
    """The health that `timeout` carries, if it is for the same dataset.

    A quarantine is valid for one dataset only, and a user may reuse a timeout just for its value.
    """
    return timeout.health if isinstance(timeout, Tagged) and timeout.dataset_id == id(dataset) else None


def tag_loader(loader: Any, health: Health) -> None:
    """Attach `health` to the loader and to its `timeout`. Call this after torch's `__init__`."""
    state = vars(loader)
    state["health"] = health
    state["timeout"] = tag = tagged(state["timeout"], health, loader.dataset)
    # A loader made inside one of Lightning's hooks is rebuilt from the arguments that Lightning saved.
    saved = state.get("__pl_saved_kwargs")
    if saved is not None and _takes_timeout_by_keyword(loader, state["__pl_saved_args"]):
        saved["timeout"] = tag


def _takes_timeout_by_keyword(loader: Any, positional: tuple[Any, ...]) -> bool:
    """Only torch's `__init__` and ours are known to accept `timeout` and pass it on."""
    owner = next(kind for kind in type(loader).__mro__ if "__init__" in vars(kind))
    return owner.__module__.partition(".")[0] in ("torch", "robustloader") and len(positional) <= _TIMEOUT_POSITION


_TIMEOUT_POSITION = 9
