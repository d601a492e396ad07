"""`copy_on_read`: workers have grown by over 256 MiB together through copying what they inherited.

Reading a Python object changes its reference count, so the kernel copies its page. Nothing is measured unless the
dataset holds enough objects to matter.
"""

from __future__ import annotations

import mmap
import os
import sys
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from .._platform import memory
from .._platform.members import CONTAINERS, Member, attributes_of, first_items, length_of_container, members
from .._text import one_line, size
from .._transport.status_page import COPIED, Row

NAME = "copy_on_read"
_LIMIT = 256 << 20
_ALWAYS_COPIED = 16 << 20  # of the interpreter's and torch's own pages, in each worker
_LEAST_STEP = 4 << 20
_ITEMS_WEIGHED = 8
_DEEPEST = 4
_COLLECTIONS = (*CONTAINERS, set, frozenset)
_SIZED = (str, bytes, int, float, dict, list, tuple, set, frozenset)


def _bytes_of_objects(value: Any, depth: int = 0) -> float:
    """An estimate of what reading all of it would copy. Of a long string or an array, that is only the first page."""
    kind = type(value)
    own = min(sys.getsizeof(value), mmap.PAGESIZE) if kind in _SIZED else kind.__basicsize__
    if kind is np.ndarray and value.dtype.kind == "O":
        length, items = value.size, list(value.flat[:_ITEMS_WEIGHED])
    elif issubclass(kind, _COLLECTIONS):
        length, items = length_of_container(value), first_items(value, _ITEMS_WEIGHED)
        if issubclass(kind, dict):  # the keys of a small one are field names, which all records share
            items = items if depth == 0 else [item for _, item in items]
    else:
        items = list(attributes_of(value).values()) if depth else []
        length, items = len(items), items[:_ITEMS_WEIGHED]
    if not items or depth >= _DEEPEST:
        return own
    distinct = {id(item): item for item in items}.values()
    return float(own + length * sum(_bytes_of_objects(item, depth + 1) for item in distinct) / len(items))


def _length_of(value: Any) -> int:
    if type(value) is np.ndarray:
        return int(value.size) if value.dtype.kind == "O" else 0
    return length_of_container(value) if issubclass(type(value), _COLLECTIONS) else 0


class CopyOnRead:
    def __init__(
        self,
        roots: Mapping[str, Any],
        row: Row,
        rows: Sequence[Row],
        inherited: int,
        report: Callable[[str, str], None],
    ) -> None:
        self._row, self._rows = row, rows
        self._inherited = inherited
        self._report = report
        row[COPIED] = 0
        long = (
            sorted(members(roots), key=lambda member: -_length_of(member.value))[:64]
            if inherited > _ALWAYS_COPIED
            else []
        )
        sizes = {member: _bytes_of_objects(member.value) for member in long if _length_of(member.value) > 64}
        self._largest = max(sizes, key=sizes.__getitem__, default=None)
        self._most = int(2 * sum(sizes.values()))  # any more is not the dataset's doing
        self.is_watching = self._most * len(rows) > _LIMIT
        self._copied = self._faults = 0
        self._patience = 1

    def after_batch(self) -> None:
        """Counting pages takes milliseconds, so it waits for enough page faults to pass the limit."""
        import resource  # Windows lacks it

        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        touched = (faults - self._faults) * mmap.PAGESIZE
        missing = _LIMIT - sum(row[COPIED] for row in self._rows)
        if touched < self._patience * max(_LEAST_STEP, missing // (2 * len(self._rows))):
            return
        pid = os.getpid()
        copied = self._inherited - (memory.anonymous_bytes(pid) - memory.private_bytes(pid))
        self._patience = self._patience * 2 if copied - self._copied < touched / 8 else 1  # new memory faults too
        self._copied, self._faults = copied, faults
        self._row[COPIED] = min(max(0, copied - _ALWAYS_COPIED), self._most)
        if (total := sum(row[COPIED] for row in self._rows)) > _LIMIT and self._largest is not None:
            self.is_watching = False
            self._report(NAME, _describe(total, self._largest))


def _describe(total: int, largest: Member) -> str:
    return (
        f"the workers have grown by {size(total)} together, by copying memory that they inherited: reading a Python "
        f"object writes to its reference count. The largest attribute is {one_line(largest.path)}, with "
        f"{_length_of(largest.value):,} items. Keep them in a robustloader.SharedList(items) or in numeric arrays, "
        "which workers read without copying."
    )
