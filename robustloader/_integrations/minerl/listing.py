"""Lists the trajectories in minerl's order, along with the damaged ones that minerl skips or fails on."""

from __future__ import annotations

import os
from typing import Any, Callable

from .recordings import FILES


class Listing:
    def __init__(self, root: str, objection: Callable[[str], object], shuffle: Callable[[Any], None]) -> None:
        """`objection` says why minerl wouldn't list a trajectory. Names are relative to `root`."""
        self._root = root
        self._objection = objection
        self._shuffle = shuffle
        self.unlisted: list[str] = []
        self.listed = self._walk(root)
        shuffle(self.listed)

    @property
    def names(self) -> list[str]:
        """All names. Those that minerl wouldn't list come last, so that they don't change the order of the rest."""
        return [*self.listed, *self.unlisted]

    def _walk(self, folder: str) -> list[str]:
        """minerl shuffles once in each folder, and then once more."""
        name = os.path.relpath(folder, self._root)
        try:
            entries = os.listdir(folder)
        except OSError:
            if folder == self._root:
                raise
            self.unlisted.append(name)
            return []
        suffixes = {os.path.splitext(entry)[1] for entry in entries}
        found = []
        if suffixes >= {".mp4", ".npz"} and self._objection(name) is None:
            found.append(name)
        elif folder != self._root and (set(entries) & set(FILES) or _is_empty_trajectory(name, entries)):
            self.unlisted.append(name)
        for entry in entries:
            if os.path.isdir(path := os.path.join(folder, entry)):
                found += self._walk(path)
        self._shuffle(found)
        return found


def _is_empty_trajectory(name: str, entries: list[str]) -> bool:
    """Whether this is an empty folder that is named like a trajectory."""
    version, underscore, _ = os.path.basename(name).partition("_")
    return not entries and bool(underscore) and version[:1] == "v" and version[1:].isdecimal()
