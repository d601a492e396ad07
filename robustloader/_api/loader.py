"""The DataLoader."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Literal, Sequence, TypeVar

import torch.utils.data
from torch.utils.data import IterableDataset

from .._engine.iterator import LoaderIterator
from .._observe.loader_state import LoaderState
from .._options import OPTIONS, Options, check_options
from .._tuning.look_ahead import Auto
from .health import Health
from .protection import Protection, inherited_health, keep_workers_if_overlapping, tag_loader, tagged

if TYPE_CHECKING:
    from .._observe.reporter import Event

_Init = TypeVar("_Init", bound=Callable[..., None])
_Parameter = inspect.Parameter
_T_co = TypeVar("_T_co", covariant=True)
_Self = TypeVar("_Self", bound="DataLoader[Any]")
_NUM_WORKERS_POSITION = 5
_ONLY_WITH_WORKERS = ("persistent_workers", "prefetch_factor", "multiprocessing_context")
_TORCHS_CONTEXT: Any = torch.utils.data.DataLoader.multiprocessing_context


def extends(base_init: Any) -> Callable[[_Init], _Init]:
    """List the base's parameters too. Lightning names the positional arguments by the signature, to replace some."""

    def decorate(init: _Init) -> _Init:
        *own, the_rest = inspect.signature(init).parameters.values()
        inherited = [each for each in inspect.signature(base_init).parameters.values() if each.kind != the_rest.kind]
        added = [each for each in own if each.kind == _Parameter.KEYWORD_ONLY]
        init.__signature__ = inspect.Signature([*inherited, *added, the_rest])  # type: ignore[attr-defined]
        return init

    return decorate


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's DataLoader, with supervised workers. It takes all of torch's arguments, and these:

    Args:
        prefetch_factor: As in torch, or "auto" to let workers load further ahead while a slow sample holds one up.
        on_error: For a bad sample: "replace" it, "skip" it, or "raise" at once as torch does. "auto" replaces it,
            except in inference, where it raises if the sample stays bad.
        max_bad: The distinct bad samples allowed in an epoch: a count, a share, or None for any number.
        retries: Further tries for a sample that fails.
        raise_on: An exception class, or a tuple of them, to raise at once and hold against no sample.
        validate: Called with each sample, in the worker. Raising or returning False marks it bad.
        sample_timeout: Seconds without progress before a worker counts as hung; "auto"; or None for never.
        recovery_timeout: Seconds that one recovery may go without progress before its cause is raised.
        memory_budget: Private memory for all the workers together: bytes, text such as "8G", "auto" or None.
        stream_recovery: For an IterableDataset: "auto", "replay", "restart" or "raise".
        checks: For a pipeline that is seen to give wrong data: "warn", "raise", or None for no checks.
        seeding: "worker", as in torch, or "sample": a sample's random numbers then don't depend on the workers.
        autotune: Add and retire workers, starting from `num_workers`, to keep the trainer fed. It seeds each sample.
        max_workers: The most that `autotune` may run.
        overlap_epochs: Let workers go on into the next epoch while this one ends. It seeds each sample.
        lockstep: True or a process group: all its ranks end each epoch, or fail, on the same step.
        log_dir: A folder for the event log and the saved quarantine. It falls back on ROBUSTLOADER_LOG_DIR.
        on_event: Called in the trainer with each event.
    """

    # `wrap` sets these on the class that it creates: the options, and the option names that the wrapped subclass
    # already uses for attributes of its own.
    _wrapped_with: Protection | None = None
    _foreign_names: frozenset[str] = frozenset()
    _wrapped_tag: Any = None  # carries `health`, in case the subclass's `__init__` drops `timeout`

    on_error: str
    max_bad: float | None
    retries: int
    raise_on: Any
    validate: Callable[[Any], Any] | None
    sample_timeout: float | str | None
    recovery_timeout: float
    memory_budget: float | str | None
    stream_recovery: str
    checks: str | None
    seeding: str
    autotune: bool
    max_workers: int
    overlap_epochs: bool
    lockstep: Any
    log_dir: str | os.PathLike[str] | None
    on_event: Callable[[Event], object] | None

    @extends(torch.utils.data.DataLoader.__init__)
    def __init__(
        self,
        dataset: Any,
        *args: Any,
        on_error: Literal["auto", "replace", "skip", "raise"] = "auto",
        max_bad: float | None = 0.01,
        retries: int = 2,
        raise_on: type[BaseException] | Sequence[type[BaseException]] = (),
        validate: Callable[[Any], Any] | None = None,
        sample_timeout: float | Literal["auto"] | None = "auto",
        recovery_timeout: float = 120,
        memory_budget: float | str | None = "auto",
        stream_recovery: Literal["auto", "replay", "restart", "raise"] = "auto",
        checks: Literal["warn", "raise"] | None = "warn",
        seeding: Literal["worker", "sample"] = "worker",
        autotune: bool = False,
        max_workers: int = 64,
        overlap_epochs: bool = False,
        lockstep: Any = False,
        log_dir: str | os.PathLike[str] | None = None,
        on_event: Callable[[Event], object] | None = None,
        **kwargs: Any,
    ) -> None:
        options = {name: value for name, value in locals().items() if name in OPTIONS}
        check_options("DataLoader", options)
        if (
            autotune
            and len(args) < _NUM_WORKERS_POSITION
            and (overlap_epochs or any(map(kwargs.get, _ONLY_WITH_WORKERS)))
        ):
            kwargs["num_workers"] = kwargs.get("num_workers") or 1  # where autotune starts anyway; torch refuses 0
        if "prefetch_factor" in kwargs:
            kwargs["prefetch_factor"] = Auto.in_place_of(kwargs["prefetch_factor"])
        wrapped = self._wrapped_with
        if wrapped is not None:  # a framework is rebuilding a wrapped loader
            options = {name: value for name, value in vars(wrapped.options).items() if name not in self._foreign_names}
        vars(self).update(options)  # frameworks rebuild a loader from attributes named after its arguments
        super().__init__(as_dataset(dataset), *args, **kwargs)
        keep_workers_if_overlapping(self, options)
        inherited = inherited_health(vars(self)["timeout"], self.dataset)
        inherited = inherited or inherited_health(self._wrapped_tag, self.dataset)
        tag_loader(self, inherited or self.health)

    @staticmethod
    def _public_class() -> type:
        """The class that a framework should rebuild this loader as. A subclass may take other arguments."""
        return DataLoader

    def _protection(self) -> Protection:
        """The current options. The defaults apply if a subclass calls torch's `__init__` and skips this class's."""
        own = {name: vars(self)[name] for name in OPTIONS if name in vars(self) and name not in self._foreign_names}
        options = vars(self._wrapped_with.options) if self._wrapped_with is not None else {}
        return Protection(Options(**{**options, **own}), self.health)

    @functools.cached_property
    def health(self) -> Health:
        """What has happened so far. It is live during and after iteration."""
        return Health(LoaderState())

    @property
    def timeout(self) -> Any:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("accelerate."):
            return vars(self)["timeout"] + 0  # a plain number, without the tag: a user may put it in a checkpoint
        from .._integrations.accelerate import hook_if_imported

        hook_if_imported()
        facts: dict[str, Any] = {
            "options": dict(vars(self._protection().options)),
            "loader_class": self._public_class(),
        }
        facts["state_keeper"] = vars(self).get("_state_keeper")
        return tagged(vars(self)["timeout"], self.health, self.dataset, **facts)

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        vars(self)["timeout"] = seconds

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
            context = context.get_start_method()  # multiprocess's pickler is used anyway whenever it is needed
        _TORCHS_CONTEXT.fset(self, context)

    def _get_iterator(self) -> LoaderIterator:
        if self.num_workers > 0:
            self.check_worker_number_rationality()
        iterator = self._make_iterator()
        self._live_iterators.add(iterator)
        return iterator

    def _make_iterator(self) -> LoaderIterator:
        return LoaderIterator(self, self._protection())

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


class FunctionStream(IterableDataset[Any]):
    """A function that returns an iterator, as a dataset."""

    def __init__(self, function: Callable[[], Iterable[Any]]) -> None:
        self.function = function

    def __iter__(self) -> Iterator[Any]:
        items = self.function()
        if not hasattr(items, "__next__"):  # a function that returns one sample would have its fields taken for samples
            raise TypeError(
                f"a function that is given as a dataset must return an iterator, not a {type(items).__name__}. "
                "Write a generator function that yields the samples."
            )
        return iter(items)


def as_dataset(given: Any) -> Any:
    """Anything but a function is left as it is."""
    if not callable(given) or hasattr(given, "__getitem__") or hasattr(given, "__iter__"):
        return given
    with contextlib.suppress(ValueError):  # some built-in functions have no signature
        try:
            inspect.signature(given).bind()
        except TypeError as error:
            raise TypeError(
                f"a function that is given as a dataset is called with no arguments ({error}). Bind them with "
                "functools.partial."
            ) from None
    return FunctionStream(given)
