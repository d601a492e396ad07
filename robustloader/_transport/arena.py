"""A worker's shared memory: blocks that batches are collated into and that the trainer borrows.

Each block is a separate memory file, mapped once on each side. So the kernel frees a block when the last process
unmaps it, and a block that can't safely be reused only has to be forgotten.
"""

from __future__ import annotations

import mmap
import os
import time
import weakref
from typing import Any, Callable, Iterable, NamedTuple, Sequence

from .._platform import forks, libc, rlimits
from .._platform.pages import HUGE, Filler, Pages, map_shared

SMALLEST_BLOCK = 32 << 10  # below this, copying is cheaper than lending
_MOST_BLOCKS = 512
_MOST_NEW_BLOCKS = 64  # their descriptors go in one message
_UNUSED_FOR = 32  # batches
_SPARE_BATCHES = 4
_MOST_WAITING = 0.2  # seconds
_ROOM_TO_GROW = 3
_BATCHES_ALWAYS_OUT = 2  # one with the trainer, and one being made
_SMALLEST_THAT_GROWS = 2 * HUGE  # from here on, a size class is a whole number of huge pages


class Changes(NamedTuple):
    """What the trainer must do to keep its table of blocks in step."""

    added: list[int]  # in the order of the message's descriptors
    dropped: list[int]
    copies: Sequence[tuple[int, bytes]] = ()  # the content of new blocks whose descriptors couldn't be sent


class _HandleRef(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("block",)
    block: int


class Block:
    def __init__(self, number: int, pages: Pages, note_release: Callable[[_HandleRef], None]) -> None:
        self.number = number
        self.pages = pages
        self.size = 0  # the rest of its pages is room to grow, which takes no memory
        self.address = pages.address
        self.lent = False
        self.used_in = 0
        self.fork_mark = 0
        self._handle: _HandleRef | None = None
        self._note_release = note_release

    def handle(self) -> Any:
        handle = self.pages.handle()
        self._handle = _HandleRef(handle, self._note_release)
        self._handle.block = self.number
        self.fork_mark = forks.mark()
        return handle

    @property
    def held_here(self) -> bool:
        return self._handle is not None and self._handle() is not None

    @property
    def seen_by_child(self) -> bool:
        return self._handle is not None and forks.forked_since(self.fork_mark)

    def let_go(self) -> None:
        self._handle = None

    def suits(self, size: int) -> bool:
        """Whether `size` fills over a quarter of the block. A small tensor must not tie up a large block."""
        return 4 * size > self.size

    def has_room_for(self, size: int) -> bool:
        return _size_class(size) <= self.pages.length

    @property
    def is_scratch(self) -> bool:
        """Whether the block held only temporaries: worker code used it, and every tensor on it is gone."""
        return self._handle is not None and not (self.lent or self.held_here or self.seen_by_child)


def _size_class(size: int) -> int:
    """Four classes for each doubling, so that batches of changing shape still share blocks."""
    step = max(HUGE if size > 2 * HUGE else mmap.PAGESIZE, 1 << max(0, (size - 1).bit_length() - 3))
    return -(-size // step) * step


def _capacity(size: int) -> int:
    """Room to grow costs only address space, so there is none under `ulimit -v`."""
    may_grow = size > _SMALLEST_THAT_GROWS and rlimits.unused_pages_are_free()
    roomy = _size_class(size) * _ROOM_TO_GROW
    return roomy if may_grow and roomy <= rlimits.largest_file() else _size_class(size)


class Arena:
    def __init__(self, await_returns: Callable[[float], bool]) -> None:
        """`await_returns(seconds)` waits for blocks and calls `take_back`.

        It returns False if none can come any more.
        """
        self._await_returns = await_returns
        self._wait_allowance = 0.0  # seconds
        self._blocks: dict[int, Block] = {}
        self._by_address: dict[int, Block] = {}
        self._free: dict[int, list[Block]] = {}  # by size
        self._taken: dict[int, Block] = {}  # taken for the current batch
        self._released: list[_HandleRef] = []  # blocks whose last tensor died during this batch
        self._added: dict[int, int] = {}  # number to descriptor
        self._dropped: list[int] = []
        self._filler = Filler()
        self._made = 0
        self.has_large_blocks = False
        self.copied = 0  # bytes of this batch that were built elsewhere
        self._batch = 0
        self._batch_bytes = 0
        self._usual_bytes = 0.0

    def take(self, size: int, beyond_quota: bool = False) -> Block | None:
        """A block of at least `size` bytes, or None if none is available."""
        block = self._reuse(size) or self._regrow(size) or self._wait_for_one(size)
        if block is None:
            if not beyond_quota and (len(self._blocks) >= _MOST_BLOCKS or len(self._added) >= _MOST_NEW_BLOCKS):
                return None
            try:
                block = self._make(size)
            except OSError:  # such as running out of descriptors, which must not look like an error in the collate_fn
                return None
        block.used_in = self._batch
        self._batch_bytes += block.size
        self._taken[block.number] = block
        return block

    def reclaim(self) -> None:
        """Free the blocks of a `collate_fn`'s temporaries.

        Don't call this during `seal`, whose blocks have no tensor.
        """
        while self._released:
            block = self._taken.get(self._released.pop().block)
            if block is not None and block.is_scratch:
                del self._taken[block.number]
                self._batch_bytes -= block.size
                self._shelve(block)

    @property
    def lent_bytes(self) -> int:
        """The size of the blocks that the current batch lends to the trainer."""
        return sum(block.size for block in self._taken.values() if block.lent)

    @property
    def taken_bytes(self) -> int:
        return self._batch_bytes

    def block_at(self, address: int) -> Block | None:
        return self._by_address.get(address)

    def take_back(self, freed: Iterable[int], kept: Iterable[int]) -> None:
        """The trainer has finished with the `freed` blocks, and will never return the `kept` ones."""
        for number in freed:
            self._shelve(self._blocks[number])
        for number in kept:
            self._forget(self._blocks[number])

    def end_batch(self) -> tuple[Changes, list[int]]:
        taken, self._taken = self._taken, {}
        self._released.clear()
        for block in taken.values():
            if block.lent:
                block.let_go()
            elif block.held_here or block.seen_by_child:  # user code or a forked child may still use the block
                self._drop(block)
            else:
                self._shelve(block)
        self._usual_bytes = max(self._batch_bytes, 0.9 * self._usual_bytes)
        self._batch += 1
        self._batch_bytes = self.copied = 0
        if self._free:
            self.trim(_SPARE_BATCHES * self._usual_bytes)
        changes = Changes(list(self._added), self._dropped)
        fds = list(self._added.values())
        self._added, self._dropped = {}, []
        return changes, fds

    def copy_out(self, changes: Changes) -> Changes:
        """The last batch's changes, with the new blocks' bytes in place of descriptors. Those blocks are forgotten."""
        copies = []
        for block in filter(None, map(self._blocks.get, changes.added)):
            if block.lent:
                copies.append((block.number, block.pages[block.pages.start : block.pages.start + block.size]))
            else:
                self._unshelve(block)
            self._forget(block)
        return Changes([], [number for number in changes.dropped if number not in changes.added], copies)

    def trim(self, spare_bytes: float) -> None:
        """Give back the free blocks that have long been unused or are beyond `spare_bytes`."""
        free = [block for shelf in self._free.values() for block in shelf]
        for block in sorted(free, key=lambda block: -block.used_in):
            spare_bytes -= block.size
            if spare_bytes < 0 or self._batch - block.used_in > _UNUSED_FOR:
                self._unshelve(block)
                block.pages.discard()
                self._drop(block)

    def _reuse(self, size: int) -> Block | None:
        best = min((have for have in self._free if have >= size), default=None)
        if best is None or not (block := self._free[best][-1]).suits(size):
            return None
        self._unshelve(block)
        return block

    def _regrow(self, size: int) -> Block | None:
        """Grow a free block to `size`.

        Allocating pages is the main cost of a large batch, so reuse as many as possible.
        """
        if size <= _SMALLEST_THAT_GROWS:
            return None
        smaller = (block for have, shelf in self._free.items() if have < size for block in shelf)
        roomy = (block for block in smaller if block.has_room_for(size))
        block = max(roomy, key=lambda block: block.size, default=None)
        if block is not None:
            self._unshelve(block)
            self._fill(block, size)
        return block

    def _wait_for_one(self, size: int) -> Block | None:
        """Wait for the trainer to return a block, instead of making one.

        Two batches' blocks are enough for a trainer that keeps up, and making more can take as long as many batches.

        In total, a worker waits no longer than it took to make the blocks of those first two batches.
        """
        block = None
        while block is None and size >= HUGE and self._wait_allowance > 0 and self._batch >= _BATCHES_ALWAYS_OUT:
            if not any(each.lent and each.suits(size) and each.has_room_for(size) for each in self._blocks.values()):
                break
            began = time.monotonic()
            may_come = self._await_returns(self._wait_allowance)
            self._wait_allowance = self._wait_allowance - (time.monotonic() - began) if may_come else 0.0
            block = self._reuse(size) or self._regrow(size)
        return block

    def _fill(self, block: Block, size: int) -> None:
        began = time.monotonic()
        self._filler.fill(block.pages, block.size, _size_class(size), size)
        block.size = _size_class(size)
        if self._batch < _BATCHES_ALWAYS_OUT:
            self._wait_allowance = min(self._wait_allowance + time.monotonic() - began, _MOST_WAITING)

    def _make(self, size: int) -> Block:
        fd = libc.memory_file(_capacity(size))
        try:
            block = Block(self._made, map_shared(fd), self._released.append)
        except BaseException:
            os.close(fd)
            raise
        self._fill(block, size)
        self._made += 1
        self.has_large_blocks |= block.size >= HUGE
        self._added[block.number] = fd
        self._blocks[block.number] = self._by_address[block.address] = block
        return block

    def _shelve(self, block: Block) -> None:
        block.lent = False
        block.let_go()
        self._free.setdefault(block.size, []).append(block)

    def _unshelve(self, block: Block) -> None:
        shelf = self._free[block.size]
        shelf.remove(block)
        if not shelf:
            del self._free[block.size]

    def _drop(self, block: Block) -> None:
        self._forget(block)
        self._dropped.append(block.number)

    def _forget(self, block: Block) -> None:
        del self._blocks[block.number], self._by_address[block.address]
