"""Tells what a worker's dataset inherited from the trainer apart from what the worker has opened since."""

from __future__ import annotations

import contextlib
import gc
import io
import os
from typing import Any, Iterator

from .._core.text import one_line
from .._sources.attributes import Attributes


class Inheritance:
    def __init__(self, dataset: Any, forked: bool) -> None:
        self._attributes = Attributes(dataset)
        self._shared_file = next(self._open_files(), None) if forked else None

    def _open_files(self) -> Iterator[str]:
        for value in self._attributes.values():
            name = None
            with contextlib.suppress(Exception):
                if issubclass(type(value), io.IOBase) and value.readable() and os.path.isfile(value.name):
                    name = one_line(str(value.name))
            if name is not None:
                yield name

    def hint(self) -> str:
        """Advice for a failure that may come from a file shared across the fork, not from the sample."""
        if self._shared_file is None:
            return ""
        return (
            f"The dataset holds {self._shared_file} open from before the fork, so its workers share one "
            "offset in it and good data can look corrupt. Open the file in each worker, on first use."
        )

    def let_go_of_the_rest(self) -> None:
        """Close what this worker opened on the dataset, such as an LMDB reader, but nothing inherited."""
        self._attributes.put_back()
        gc.collect()
