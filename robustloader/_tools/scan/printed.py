"""What loading a sample prints on standard error. A decoder may only print of damage, and return half a picture."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from ..._api.loader import DataLoader

_LONGEST = 2000  # characters


class StderrTap:
    """As a `worker_init_fn`, it sends the worker's standard error to a file."""

    def __init__(self, then: Callable[[int], None] | None) -> None:
        self._then = then

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """In the trainer. At the end it passes on what is left, such as the last words of a worker that crashed."""
        with tempfile.TemporaryDirectory() as self._folder:
            try:
                yield
            finally:
                for path in Path(self._folder).iterdir():
                    sys.stderr.write(path.read_text(errors="replace"))

    def __call__(self, worker: int) -> None:
        self._path, self._real = Path(self._folder, str(os.getpid())), os.dup(2)
        with self._path.open("ab") as file:
            os.dup2(file.fileno(), 2)
        if self._then is not None:
            self._then(worker)
        self.take()

    def take(self, passes_it_on: bool = True) -> str:
        """What has been printed since the last call."""
        sys.stderr.flush()
        if not (content := self._path.read_bytes()):
            return ""
        os.truncate(self._path, 0)
        if passes_it_on:
            os.write(self._real, content)
        return content.decode(errors="replace").strip()[:_LONGEST]


class _Listening:
    def __init__(self, load: Callable[[Any], Any], keys: Sequence[Any], tap: StderrTap) -> None:
        self._load, self._keys, self._tap = load, keys, tap

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, at: int) -> tuple[int, str]:
        """It must print twice, or it may be only a library's greeting."""
        self._tap.take(passes_it_on=False)
        for _ in range(2):
            self._load(self._keys[at])
            if not (text := self._tap.take(passes_it_on=False)):
                break
        return at, text


def printed_by(
    load: Callable[[Any], Any], keys: Sequence[Any], tap: StderrTap, **options: Any
) -> Iterator[tuple[Any, str]]:
    """Those of the keys whose samples print, each with its text."""
    if not keys:
        return
    options.update(on_error="skip", max_bad=None, checks=None, worker_init_fn=tap, collate_fn=list)
    with tempfile.TemporaryDirectory() as folder:
        loader: DataLoader[Any] = DataLoader(_Listening(load, keys, tap), **{**options, "log_dir": folder})
        yield from ((keys[at], text) for batch in loader for at, text in batch if text)
