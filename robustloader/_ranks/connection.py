"""Creating a gloo group in a way that Ctrl-C and a timeout can interrupt, which its constructor doesn't allow."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import threading
from typing import Any, Sequence

import torch.distributed as dist

from .._platform.torch_internals import peek
from .._text import show_error

INTERFACE_ADVICE = (
    "lockstep uses gloo, which picks its network interface by the host's name. If the ranks can't reach each other "
    "there, set GLOO_SOCKET_IFNAME to an interface on which they can."
)
_FAILURE = "failure"
_TIME_TO_END = 2.0
_Store: Any = getattr(dist, "Store", object)  # some builds of torch have no distributed package


class _PollingStore(_Store):  # type: ignore[misc]
    """The store through which gloo's ranks swap addresses. A real store's wait can't be ended, and locks it."""

    def __init__(self, store: Any) -> None:
        super().__init__()
        self._store = store
        self.cancelled = threading.Event()

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(key, amount))

    def get(self, key: str) -> bytes:
        pause = 0.001
        while not (value := peek(self._store, key)):
            if peek(self._store, _FAILURE) or self.cancelled.wait(pause := min(2 * pause, 0.5)):
                raise RuntimeError("it stopped waiting for them")
        return value

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)


class Connection:
    """Connects on a thread of its own. Once that is done, there is either a `group` or a `failure`."""

    def __init__(self, store: Any, ranks: tuple[int, ...], timeout: datetime.timedelta) -> None:
        self.group: Any = None
        self.failure = ""
        self._store, self._polling = store, _PollingStore(store)
        self._done = threading.Event()
        arguments = (dist.get_rank(), ranks, timeout)
        atexit.register(self._cancel)
        threading.Thread(target=self._connect, args=arguments, name="robustloader-lockstep", daemon=True).start()

    def is_done(self, seconds: float) -> bool:
        return self._done.wait(seconds)

    def _connect(self, rank: int, ranks: tuple[int, ...], timeout: datetime.timedelta) -> None:
        try:
            self.group = dist.ProcessGroupGloo(self._polling, ranks.index(rank), len(ranks), timeout)
        except Exception as error:
            self.failure = f"rank {rank} could not connect to the other ranks: {show_error(error)}. {INTERFACE_ADVICE}"
            with contextlib.suppress(RuntimeError):  # the store's host may have gone
                self._store.compare_set(_FAILURE, "", self.failure)  # the first failure is the cause of the rest
                self.failure = peek(self._store, _FAILURE).decode()
        finally:
            if not self._polling.cancelled.is_set():
                atexit.unregister(self._cancel)
            self._done.set()

    def _cancel(self) -> None:
        """A thread that comes back from gloo while Python is shutting down would abort the process."""
        self._polling.cancelled.set()
        self.is_done(_TIME_TO_END)
