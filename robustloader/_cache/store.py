"""Entries in two files that any number of processes use at once, with no lock.

    entries     appended, each by one write: digest, size, checksum, content, digest
    index       levels of buckets, each level eight times the last; a slot has a tag and an entry's offset

A slot is written only once its entry is whole, and is only a hint: a reader checks the entry that it leads to. So a
kill, a full disk, two writers in one slot or a file that is cut short can lose an entry, and can't spoil one. Nothing
is mapped, since a mapping turns such trouble into SIGBUS.
"""

from __future__ import annotations

import os
import struct
import sys
from typing import Any, Sequence

import numpy as np

ALIGNMENT = 64  # of an entry's content, once it is read
_HEAD, _DIGEST = struct.Struct("<16sQQ32x"), 16
_BUCKET, _SLOT = struct.Struct("<8Q"), struct.Struct("<Q")
_OFFSET_BITS = 44
_OFFSET = (1 << _OFFSET_BITS) - 1
_LEVELS = [(_BUCKET.size * sum(4096 << 3 * lower for lower in range(level)), 4096 << 3 * level) for level in range(5)]
_MOST_PARTS = 512  # in one system call

if sys.platform == "win32":  # processes share the offset, so these may miss their place, which the checks then find

    def _read(fd: int, size: int, offset: int) -> bytes:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.read(fd, size)

    def _read_into(fd: int, buffers: Sequence[Any], offset: int) -> int:
        content = _read(fd, len(buffers[0]), offset)
        memoryview(buffers[0])[: len(content)] = content
        return len(content)

    def _write(fd: int, content: bytes, offset: int) -> int:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, content)

    def _append(fd: int, parts: Sequence[Any]) -> int:
        os.lseek(fd, 0, os.SEEK_END)
        return os.write(fd, b"".join(parts))

else:
    _read, _read_into, _write, _append = os.pread, os.preadv, os.pwrite, os.writev


class Store:
    def __init__(self, index: int, entries: int, has_checksums: bool) -> None:
        """`entries` must be open for appending. Checksums are for files that something else may damage."""
        self._index, self._entries = index, entries
        self._has_checksums = has_checksums

    @property
    def size(self) -> int:
        return os.fstat(self._entries).st_size

    def get(self, digest: bytes) -> memoryview | None:
        """The content, in new memory."""
        _, offset, head = self._find(digest)
        if head is None:
            return None
        _, size, checksum = _HEAD.unpack(head)
        if size > 1 << 26 and size > self.size:  # it is damaged, and may be more than there is memory for
            return None
        whole = np.empty(_HEAD.size + size + _DIGEST, np.uint8).data
        # With its digest at both ends, it was not replaced while it was being read.
        if (
            _read_into(self._entries, [whole], offset) != len(whole)
            or not whole[:_DIGEST] == digest == whole[-_DIGEST:]
        ):
            return None
        content = whole[_HEAD.size : -_DIGEST]
        return None if self._has_checksums and _checksum([content]) != checksum else content

    def put(self, digest: bytes, parts: Sequence[Any]) -> None:
        """Each part's length must be a multiple of 8. Raises OSError."""
        size = sum(map(len, parts))
        head = _HEAD.pack(digest, size, _checksum(parts) if self._has_checksums else 0)
        pieces = [head, *(parts if len(parts) <= _MOST_PARTS else [b"".join(parts)]), digest]
        length = _HEAD.size + size + _DIGEST
        if _append(self._entries, pieces) != length:
            raise OSError("the entry could not be written whole")
        offset = os.lseek(self._entries, 0, os.SEEK_CUR) - length  # another thread may have moved it
        is_found = 0 <= offset < _OFFSET and _read(self._entries, _HEAD.size, offset) == head
        if is_found and (place := self._find(digest)[0]) is not None:
            _write(self._index, _SLOT.pack(_tag_of(digest) << _OFFSET_BITS | offset), place)

    def _find(self, digest: bytes) -> tuple[int | None, int, bytes | None]:
        """The place of the digest's slot or of a free one; and its entry's offset and head, if it has one."""
        number, tag, dead = int.from_bytes(digest[:8], "little"), _tag_of(digest), None
        for start, buckets in _LEVELS:
            start += _BUCKET.size * (number % buckets)
            slots = _BUCKET.unpack(_read(self._index, _BUCKET.size, start).ljust(_BUCKET.size, b"\0"))
            for at, slot in enumerate(slots):
                if slot >> _OFFSET_BITS == tag:
                    head = _read(self._entries, _HEAD.size, slot & _OFFSET)
                    if len(head) == _HEAD.size and head.startswith(digest):
                        return start + _SLOT.size * at, slot & _OFFSET, head
                    dead = start + _SLOT.size * at if len(head) < _HEAD.size else dead
                elif not slot:
                    return start + _SLOT.size * at if dead is None else dead, 0, None
        return dead, 0, None

    def count(self) -> int:
        end, total, step = self.size, 0, 1 << 22
        for start in range(0, os.fstat(self._index).st_size, step):
            content = _read(self._index, step, start)
            slots = np.frombuffer(content, "<u8", len(content) // _SLOT.size)
            total += int(np.count_nonzero((slots != 0) & (slots & np.uint64(_OFFSET) < end)))
        return total

    def shrink(self, size: int) -> None:
        """Keep the oldest entries, up to so many bytes."""
        os.ftruncate(self._entries, min(size, self.size))
        if not size:
            os.ftruncate(self._index, 0)


def _tag_of(digest: bytes) -> int:
    return int.from_bytes(digest[8:11], "little") >> 4 | 1


def _checksum(parts: Sequence[Any]) -> int:
    """A sum costs a tenth of a CRC, and finds flipped bits and lost pages as well."""
    return sum(int(np.frombuffer(part, "<u8").sum()) for part in parts) % (1 << 64)
