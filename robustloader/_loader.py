"""The DataLoader."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import TYPE_CHECKING, Any, Callable, Literal, TypeVar

import torch.utils.data

from ._health import Health
from ._options import read_options
from ._trainer.iterator import LoaderIterator
from ._trainer.ledger import Ledger

if TYPE_CHECKING:
    from ._trainer.reporter import Event

_T_co = TypeVar("_T_co", covariant=True)
_Self = TypeVar("_Self", bound="DataLoader[Any]")
_TORCHS_CONTEXT: Any = torch.utils.data.DataLoader.multiprocessing_context


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's DataLoader, with supervised workers. It takes all of torch's arguments, and these:

    Args:
        on_error: For a bad sample: "replace" it, "skip" it, or "raise" at once as torch does.
        max_bad: The distinct bad samples allowed in an epoch: a count, a share, or None for any number.
        retries: Further tries for a sample that raises.
        validate: Called with each sample, in the worker. Raising or returning False marks it bad.
        sample_timeout: Seconds without progress before a worker counts as hung; "auto"; or None for never.
        recovery_timeout: Seconds that one recovery may go without progress before its cause is raised.
        memory_budget: Private memory for all the workers together: bytes, text such as "8G", "auto" or None.
        stream_recovery: For an IterableDataset: "auto", "replay", "restart" or "raise".
        on_event: Called in the trainer with each event.
    """

    # The defaults also serve a subclass that calls torch's __init__ and not this one.
    on_error: str = "replace"
    max_bad: float | None = 0.01
    retries: int = 2
    validate: Callable[[Any], Any] | None = None
    sample_timeout: float | str | None = "auto"
    recovery_timeout: float = 120
    memory_budget: float | str | None = "auto"
    stream_recovery: str = "auto"
    on_event: Callable[[Event], object] | None = None

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        on_error: Literal["replace", "skip", "raise"] = "replace",
        max_bad: float | None = 0.01,
        retries: int = 2,
        validate: Callable[[Any], Any] | None = None,
        sample_timeout: float | Literal["auto"] | None = "auto",
        recovery_timeout: float = 120,
        memory_budget: float | str | None = "auto",
        stream_recovery: Literal["auto", "replay", "restart", "raise"] = "auto",
        on_event: Callable[[Event], object] | None = None,
        **kwargs: Any,
    ) -> None:
        # Frameworks rebuild a loader from the attributes that are named as its arguments are.
        self.on_error = on_error
        self.max_bad = max_bad
        self.retries = retries
        self.validate = validate
        self.sample_timeout = sample_timeout
        self.recovery_timeout = recovery_timeout
        self.memory_budget = memory_budget
        self.stream_recovery = stream_recovery
        self.on_event = on_event
        read_options(self)
        self.health = Health(Ledger())
        super().__init__(dataset, *args, **kwargs)

    @functools.cached_property
    def health(self) -> Health:
        """What has happened so far. It is live during and after iteration."""
        return Health(Ledger())

    @functools.cached_property
    def _live_iterators(self) -> weakref.WeakSet[LoaderIterator]:
        return weakref.WeakSet()

    @property
    def multiprocessing_context(self) -> Any:
        return _TORCHS_CONTEXT.fget(self)

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        twin = sys.modules.get("multiprocess.context")
        if twin is not None and isinstance(context, twin.BaseContext):
            context = context.get_start_method()  # its pickling is used whenever it is needed
        _TORCHS_CONTEXT.fset(self, context)

    def _get_iterator(self) -> LoaderIterator:
        if self.num_workers > 0:
            self.check_worker_number_rationality()
        iterator = LoaderIterator(self, self.health._ledger)
        self._live_iterators.add(iterator)
        return iterator

    def close(self) -> None:
        """Stop the workers. The loader can be iterated again, which starts new ones."""
        self._iterator = None
        for iterator in list(self._live_iterators):
            iterator._shutdown_workers()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no workers."""
        state = {**vars(self), "_iterator": None}
        state.pop("_live_iterators", None)
        return state
