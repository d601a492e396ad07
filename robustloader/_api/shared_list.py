"""`robustloader.SharedList`."""

from __future__ import annotations

import io
import mmap
import multiprocessing.context
import pickle
import sys
import tempfile
import weakref
import zlib
from array import array
from multiprocessing import reduction
from pickle import loads
from typing import Any, BinaryIO, Iterable, Iterator, Sequence, TypeVar, overload

from .._text import show_error

_T = TypeVar("_T")
_WORD = 8  # the bytes of an offset


class SharedList(Sequence[_T]):
    """A read-only sequence of picklable items, kept in one buffer that all workers share.

    Each worker ends up with its own copy of a plain list, since reading a Python object changes its reference count.
    Here each read unpickles a new object, so changing that doesn't change the list.
    """

    __module__ = "robustloader"
    # The buffer has each item's pickle, then the offset of each and of their end.
    __slots__ = ("__weakref__", "_checksum", "_ends", "_file", "_pages", "_starts")

    def __init__(self, items: Iterable[_T] = ()) -> None:
        self._file = self._own(_new_file())
        offsets, checksum = array("q", [0]), 0
        with open(self._file.fileno(), "wb", closefd=False) as file:
            for index, item in enumerate(items):
                try:
                    content = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
                except Exception as error:
                    text = f"item {index} of the SharedList can't be pickled: {show_error(error)}"
                    raise pickle.PicklingError(text) from error
                offsets.append(offsets[-1] + file.write(content))
                checksum = zlib.crc32(content, checksum)
            file.write(bytes(-offsets[-1] % _WORD))
            file.write(offsets)
        # With every page mapped here, memory figures count none as one worker's own.
        self._map(len(offsets) - 1, checksum, getattr(mmap, "MAP_POPULATE", 0))

    def _own(self, file: BinaryIO) -> BinaryIO:
        weakref.finalize(self, file.close)
        return file

    def _map(self, length: int, checksum: int, flags: int = 0) -> None:
        self._checksum = checksum  # a saved quarantine is valid only for the same items
        how = {"flags": mmap.MAP_SHARED | flags, "prot": mmap.PROT_READ} if flags else {"access": mmap.ACCESS_READ}
        self._pages = mmap.mmap(self._file.fileno(), 0, **how)
        offsets = memoryview(self._pages)[-_WORD * (length + 1) :].cast("q")
        self._starts, self._ends = offsets[:-1], offsets[1:]

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> _T: ...
    @overload
    def __getitem__(self, index: slice) -> list[_T]: ...
    def __getitem__(self, index: Any) -> Any:
        try:
            content = self._pages[self._starts[index] : self._ends[index]]
        except (IndexError, TypeError, NotImplementedError):
            return self._get_slice(index)
        return loads(content)

    def _get_slice(self, index: Any) -> list[_T]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if hasattr(index, "__index__") and not getattr(index, "ndim", 0):
            raise IndexError(f"index {index} is out of range for a SharedList of {len(self)} items") from None
        raise TypeError(f"a SharedList's index must be an integer or a slice, not {type(index).__name__}") from None

    def __iter__(self) -> Iterator[_T]:
        return (loads(self._pages[start:end]) for start, end in zip(self._starts, self._ends))

    def __repr__(self) -> str:
        return f"<SharedList of {len(self)} items, {len(self._pages)} bytes>"

    def __copy__(self) -> SharedList[_T]:
        return self

    def __deepcopy__(self, memo: Any) -> SharedList[_T]:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that is being started gets the buffer itself. Any other pickle has the items."""
        is_starting = multiprocessing.context.get_spawning_popen() is not None
        if is_starting and sys.platform != "win32":
            return _attach, (reduction.DupFd(self._file.fileno()), len(self), self._checksum)
        return SharedList, (list(self),)


def _attach(descriptor: Any, length: int, checksum: int) -> SharedList[Any]:
    shared: SharedList[Any] = SharedList.__new__(SharedList)
    shared._file = shared._own(io.FileIO(descriptor.detach()))
    shared._map(length, checksum)
    return shared


def _new_file() -> BinaryIO:
    if not sys.platform.startswith("linux"):
        return tempfile.TemporaryFile(buffering=0)
    from .._platform import libc

    return io.FileIO(libc.memory_file(), "r+")
