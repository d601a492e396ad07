"""What the adapters share. Each shows its library's dataset as a stream that has a `state_dict`.

These libraries fix the order of a worker's samples when the epoch starts, so that start and a count are a position.
The general code for streams then serves a death, an error and a resume, and reads nothing twice.
"""

from __future__ import annotations

import contextlib
import sys
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Iterator

from ..._faults import causes
from ..._faults.pickled_error import add_note
from ..._fetch.answers import Answer
from ..._fetch.assembly import Packaging
from ..._fetch.failures import from_error
from ..._fetch.heartbeat import Heartbeat, RaiseError
from ..._fetch.jobs import FindPosition, Job
from ..._fetch.spec import LoaderSpec
from ..._fetch.stream.cursor import Finished
from ..._fetch.stream.fetcher import StreamFetcher
from ..._fetch.stream_history import StreamHistory
from ..._platform.generator_states import RngState


def loaded_class(module: str, name: str) -> type | None:
    """None unless the program has imported the library."""
    return getattr(sys.modules.get(module), name, None)


def is_read_by(dataset: Any, kind: type | None, *methods: str) -> bool:
    """Whether the dataset is of the library's class, and leaves the order of its samples to it."""
    if kind is None or not issubclass(type(dataset), kind):
        return False
    return all(getattr(type(dataset), name, None) is getattr(kind, name, None) for name in methods)


@contextlib.contextmanager
def lent(holder: Any, **attributes: Any) -> Iterator[None]:
    """The object has these attributes for a while, in place of its own or its class's."""
    own = vars(holder)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


class CountedStream(ABC):
    """One worker's share of an epoch. However often it is opened, it gives the same samples."""

    def __init__(self, spec: LoaderSpec, heartbeat: Heartbeat) -> None:
        self.dataset = spec.dataset
        self.given = 0  # by the latest iterator, counting those that it skipped and those that failed
        self.first = 0  # for the next iterator
        self._spec = spec
        self._heartbeat = heartbeat
        self._epoch = -1
        self._samples: Iterator[Any] | None = None

    @abstractmethod
    def _begin(self, job: Job) -> None:
        """Before this process first reads in the job's epoch."""

    @abstractmethod
    def _open(self, skipped: int) -> Iterator[Any]:
        """No generator, so that it can go on after the user's transform has raised."""

    @abstractmethod
    def _shards_error(self, error: BaseException) -> BaseException | None:
        """The true cause, if the error came from the library's reading and not from the user's transform."""

    def release(self) -> None:  # noqa: B027
        """Take back what was lent to a dataset that outlives this stream."""

    def follow(self, job: Job) -> None:
        if job.epoch != self._epoch:
            self._begin(job)
            self._epoch, self.given, self.first = job.epoch, 0, 0

    def start_over(self) -> None:
        self.given, self.first, self._samples = self.first, 0, None

    def read(self) -> Any:
        try:
            if self._samples is None:
                self._samples = self._open(self.given)
            sample = next(self._samples)
        except StopIteration:
            raise
        except Exception as error:
            cause = self._shards_error(error) if self._samples is not None else error
            if cause is None or self._heartbeat.is_from_a_signal(error) or causes.exhausted_resource(cause):
                self.given += 1
                raise
            if from_error("error", cause).is_unreachable:
                raise Finished(cause) from None
            if self._samples is not None:
                add_note(cause, "A shard can't be read. The library's order has no way round it, so repair it.")
            raise RaiseError(cause, is_fatal=True) from None
        self.given += 1
        return sample


class _View:
    """What the general code sees. It has no `__dict__`, whose numbers would be handed on to a new worker."""

    __slots__ = ("_stream",)

    def __init__(self, stream: CountedStream) -> None:
        self._stream = stream

    def state_dict(self) -> dict[str, int]:
        return {"given": self._stream.given}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._stream.given = self._stream.first = state["given"]

    def __iter__(self) -> _Reader:
        self._stream.start_over()
        return _Reader(self._stream)


class _Reader:
    def __init__(self, stream: CountedStream) -> None:
        self._stream = stream

    def __next__(self) -> Any:
        return self._stream.read()


class LibraryFetcher(StreamFetcher):
    def __init__(self, spec: LoaderSpec, heartbeat: Heartbeat, packaging: Packaging, stream: CountedStream) -> None:
        self._counted = stream
        super().__init__(replace(spec, dataset=_View(stream)), heartbeat, packaging)

    def fetch(self, job: Job, keys: Any, start: RngState) -> Answer:
        return self._follow(job) or super().fetch(job, keys, start)

    def find_position(self, request: FindPosition, keys: Any, rng: RngState) -> Answer:
        return self._follow(request.job) or super().find_position(request, keys, rng)

    def _follow(self, job: Job) -> Answer | None:
        try:
            self._counted.follow(job)
        except Exception as error:
            return RaiseError(error, is_fatal=True).answer
        return None

    def _take_over_dataset(self, job: Job, keys: Any, history: StreamHistory, rng: RngState) -> None:
        """An epoch doesn't depend on where the last one stopped."""

    def close(self) -> None:
        super().close()
        self._counted.release()
