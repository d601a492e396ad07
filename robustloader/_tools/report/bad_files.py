"""The files behind the samples that are still bad, for `report --bad-files`."""

from __future__ import annotations

import os
from typing import Hashable

from ..._faults.keys import identify
from ..._observe.event_file import NO_KEY, Entry, text_in
from ..._text import show_file


class BadFiles:
    """The list may be used to delete files, so it has none that is only a candidate."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, Hashable], tuple[float, str | None]] = {}  # None once it is released

    def add(self, entry: Entry) -> None:
        if entry.kind in ("quarantine", "release") and entry.key is not NO_KEY:
            sample = entry.loader, identify(entry.key)
            is_a_path = isinstance(entry.key, (str, os.PathLike)) and os.path.isfile(entry.key)
            file = text_in(entry.details, "file") or (os.fspath(entry.key) if is_a_path else "")
            if sample not in self._latest or self._latest[sample][0] <= entry.time:
                self._latest[sample] = entry.time, file if entry.kind == "quarantine" else None

    @property
    def paths(self) -> list[str]:
        return sorted({show_file(file) for _, file in self._latest.values() if file})

    @property
    def samples_with_no_file(self) -> int:
        return sum(file == "" for _, file in self._latest.values())
