"""Recognises a dataset or a sample in a later run, without loading any sample.

Missing a match costs two workers for each sample that kills them. A false match would exclude a good sample.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import operator
import os
import threading
import types
from typing import Any, Callable, Hashable, Iterator, Sequence

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from .._faults.budget import length_of
from .._faults.keys import identify
from .._platform.members import attributes_of
from .dataset_digest import ARRAYS, Digester, captured_by, is_dataset, state_of_file
from .quarantine_file import Header

_MOST_PATHS = 8
_DEEPEST = 4
_TIME_TO_STAT = 2.0


class DatasetIdentity:
    """Identifies the dataset underneath any Subsets, so that all its splits share one set of keys."""

    def __init__(self, dataset: Any) -> None:
        dataset, self._indices = unwrap_subsets(dataset)
        self._dataset = dataset
        self._digester = Digester()
        self._storage_hangs = False
        self.is_stream = isinstance(dataset, IterableDataset)
        length = None if self.is_stream else length_of(dataset)
        has_id = hasattr(type(dataset), "robustloader_id") or "robustloader_id" in attributes_of(dataset)
        content = [str(dataset.robustloader_id)] if has_id else [dataset, *_surroundings(dataset, length)]
        name = type(dataset).__name__
        self.header = Header(name, length, self._digester.digest([name, length, *content]))
        self.label = f"{name}-{self.header.id[:4]}" + "".join(f"[{len(each)}]" for each in self._indices[:1])

    def is_like(self, other: DatasetIdentity) -> bool:
        is_same_split = list(map(id, self._indices)) == list(map(id, other._indices))
        return self._dataset is other._dataset and self.header == other.header and is_same_split

    def key_for(self, loaders_key: Any) -> Any:
        return underlying_key(self._indices, loaders_key)

    def loaders_keys(self, wanted: dict[Hashable, Any]) -> list[tuple[Any, Hashable]]:
        """Map the dataset's keys back to the loader's.

        `wanted` holds dataset keys by identity. Returns each loader key that leads to one of them, with that
        identity.
        """
        pairs = [(key, identity) for identity, key in wanted.items()]
        for indices in reversed(self._indices if wanted else []):
            found = {identify(key): identity for key, identity in pairs}
            listed = indices.tolist() if hasattr(indices, "tolist") else indices
            listed = listed if set(map(type, listed)) <= {int} else list(map(identify, listed))
            places = itertools.compress(itertools.count(), map(found.__contains__, listed))
            pairs = [(at, found[listed[at]]) for at in places]
        return pairs

    def stamps(self, keys: Sequence[Any]) -> list[str | None]:
        """For each key, a digest of the dataset's entries for it, and of the size and mtime of the files they name.

        None if the storage doesn't respond: a file that hung a worker must not hang the trainer.
        """
        stamps: list[str | None] = []
        if keys and not self._storage_hangs:
            thread = threading.Thread(target=self._add_stamps, args=(keys, stamps), daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread starts while Python is ending
                thread.start()
                done = -1
                while thread.is_alive() and done < (done := len(stamps)):
                    thread.join(_TIME_TO_STAT)
            self._storage_hangs = thread.is_alive()
        return (stamps + [None] * len(keys))[: len(keys)]

    def _add_stamps(self, keys: Sequence[Any], stamps: list[str | None]) -> None:
        is_folder = functools.lru_cache(maxsize=1024)(os.path.isdir)
        for key in itertools.takewhile(lambda _: not self._storage_hangs, keys):
            stamps.append(self._stamp(key, is_folder))

    def _stamp(self, key: Any, is_folder: Callable[[str], bool]) -> str:
        listed: list[Any] = []
        folders = [""]
        for dataset, own_key in holders_of(self._dataset, key, 0):
            length = length_of(dataset)
            for value in [dataset] if type(dataset) in (list, dict) else attributes_of(dataset).values():
                with contextlib.suppress(Exception):
                    if isinstance(value, (str, os.PathLike)):
                        folders += filter(is_folder, [os.fsdecode(value)])
                    else:
                        listed.append(self._entry_in(value, own_key, length))
        names = itertools.islice(_paths_in([key, *listed], 0), _MOST_PATHS)
        paths = [os.path.join(folder, name) for name in names for folder in folders[:_MOST_PATHS]]
        return self._digester.digest([listed, list(map(state_of_file, paths))])

    def _entry_in(self, column: Any, key: Any, length: int | None) -> Any:
        """The column's entry for this key. Raises unless the column has one entry for each sample."""
        if type(column) is dict:
            return column[key]
        is_table = type(column).__module__.startswith("pandas.")
        if not (is_table or isinstance(column, (list, tuple, *ARRAYS))) or len(column) != length:
            raise LookupError
        at = operator.index(key)
        if is_table:
            return column.iloc[at : at + 1].to_numpy().tolist()
        if not isinstance(column, ARRAYS):
            return column[at]
        row = column[at : at + 1]  # a view, so that a mapped file isn't read
        may_name_files = isinstance(row, np.ndarray) and row.dtype.kind in "OSU"
        return row.tolist() if may_name_files and self._digester.place_in_file(row) is None else row


def unwrap_subsets(dataset: Any) -> tuple[Any, list[Sequence[Any]]]:
    """The dataset behind any Subsets, and their indices, outermost first."""
    indices = []
    while _is_a(Subset, dataset):
        indices.append(dataset.indices)
        dataset = dataset.dataset
    return dataset, indices


def underlying_key(indices: list[Sequence[Any]], key: Any) -> Any:
    for each in indices:
        key = each[key]
    return key


def _is_a(kind: Any, dataset: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is kind.__getitem__


def holders_of(dataset: Any, key: Any, depth: int) -> Iterator[tuple[Any, Any]]:
    """The dataset and the datasets that it wraps, each with the sample's key in that dataset."""
    inner = []
    with contextlib.suppress(Exception):
        if _is_a(Subset, dataset):
            inner = [(dataset.dataset, dataset.indices[key])]
        elif _is_a(ConcatDataset, dataset):
            part = bisect.bisect(dataset.cumulative_sizes, key)
            inner = [(dataset.datasets[part], key - [0, *dataset.cumulative_sizes][part])]
        else:
            yield dataset, key
            wrapped = filter(is_dataset, attributes_of(dataset).values())
            inner = [(each, key) for each in wrapped if length_of(each) == length_of(dataset)]
    for each, own_key in inner if depth < _DEEPEST else ():
        yield from holders_of(each, own_key, depth + 1)


def _paths_in(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, (str, bytes, os.PathLike)):
        yield os.fsdecode(value if isinstance(value, os.PathLike) else value[:4096])
    elif isinstance(value, (list, tuple, dict)) and depth < _DEEPEST:
        for part in itertools.islice(value.values() if isinstance(value, dict) else value, 256):
            yield from _paths_in(part, depth + 1)


def _surroundings(dataset: Any, length: int | None) -> Iterator[Any]:
    """The folders and sample lists that the dataset's code reads from its class, a closure or its module."""
    method = getattr(type(dataset), "__iter__" if isinstance(dataset, IterableDataset) else "__getitem__", None)
    if not isinstance(method, types.FunctionType):
        return
    values = [getattr(type(dataset), name, method.__globals__.get(name)) for name in method.__code__.co_names]
    for value in (*values, *captured_by(method)):
        if isinstance(value, (str, os.PathLike)):
            yield from filter(os.path.isdir, [value])
        elif (isinstance(value, (list, tuple, *ARRAYS)) or is_dataset(value)) and length_of(value) == length:
            yield value
