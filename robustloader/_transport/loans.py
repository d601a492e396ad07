"""The trainer's side of one worker's arena: which blocks are on loan, and which can go back."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, Sequence

from .._platform import forks
from .._platform.descriptors import close_all
from .._platform.pages import HUGE, Pages, map_shared
from .arena import Changes

_MOST_LOANS = 256  # from one worker; a user who holds more is keeping batches
_MOST_MAPPINGS = 16384  # in this process; Linux allows 65,530 by default
_mappings: set[weakref.ref[Pages]] = set()


def may_borrow() -> bool:
    """Whether there is room to keep another block mapped. If not, its content is copied out."""
    return len(_mappings) < _MOST_MAPPINGS


def map_blocks(fds: Sequence[int]) -> list[Pages]:
    """Closes the descriptors."""
    try:
        blocks = list(map(map_shared, fds))
    finally:
        close_all(fds)
    _mappings.update(weakref.ref(pages, _mappings.discard) for pages in blocks)
    return blocks


class _Loan(weakref.ref):  # type: ignore[type-arg]
    """A weak reference that dies with the last tensor on the block. Its callback is C code, so it loses no Ctrl-C."""

    __slots__ = ("block", "fork_mark", "is_large")
    block: int
    fork_mark: int
    is_large: bool


class Loans:
    def __init__(self) -> None:
        self._blocks: dict[int, Pages] = {}
        self.copies: dict[int, bytes] = {}  # of the last message's blocks that came without descriptors
        self._open: dict[int, _Loan] = {}
        self._ended: deque[_Loan] = deque()
        forks.keep_from_children(self)

    def update(self, changes: Changes, blocks: Sequence[Pages]) -> None:
        self._blocks.update(zip(changes.added, blocks))
        self.copies = dict(changes.copies)
        for number in changes.dropped:
            del self._blocks[number]

    def borrow(self, number: int) -> Any:
        """A buffer over the block, which goes back to the worker once nothing refers to it."""
        handle = self._blocks[number].handle()
        loan = self._open[number] = _Loan(handle, self._ended.append)
        loan.block, loan.fork_mark, loan.is_large = number, forks.mark(), len(handle) >= HUGE
        return handle

    @property
    def has_large_returns(self) -> bool:
        return bool(self._ended) and any(loan.is_large for loan in list(self._ended))

    def settle(self, keep_all: bool = False) -> tuple[list[int], list[int]]:
        """The blocks that the worker may reuse, and those that it must forget."""
        freed: list[int] = []
        kept: list[int] = []
        while self._ended:
            loan = self._ended.popleft()
            if self._open.get(loan.block) is loan:
                del self._open[loan.block]
                # A child forked during the loan, to write a checkpoint say, may still be reading it.
                (kept if forks.forked_since(loan.fork_mark) else freed).append(loan.block)
        while len(self._open) > (0 if keep_all else _MOST_LOANS):
            kept.append(self._open.pop(next(iter(self._open))).block)
        for number in kept:
            del self._blocks[number]
        return freed, kept

    def close(self) -> None:
        """Unmap every block except those on loan, which are unmapped when their last tensor is freed."""
        self._blocks.clear()
        self._open.clear()
        self._ended.clear()
