"""Values over time, in bins that widen so that any number of them takes bounded memory."""

from __future__ import annotations

from typing import Callable, Generic, Hashable, Iterator, TypeVar

_Row = TypeVar("_Row", bound=Hashable)
_Value = TypeVar("_Value")
_WIDEST = 1e11  # seconds, which holds every time in one bin


class Bins(Generic[_Row, _Value]):
    def __init__(self, most: int, merge: Callable[[_Value, _Value], _Value]) -> None:
        self._most = most
        self._merge = merge
        self._width = 1 / 64
        self._cells: dict[tuple[_Row, int], tuple[float, _Value]] = {}

    def add(self, row: _Row, moment: float, value: _Value) -> None:
        self._put(row, moment, value)
        while len(self._cells) > self._most and self._width < _WIDEST:
            self._width *= 2
            cells, self._cells = self._cells, {}
            for (each, _), (first, content) in cells.items():
                self._put(each, first, content)

    def _put(self, row: _Row, moment: float, value: _Value) -> None:
        place = (row, int(moment / self._width))
        held = self._cells.get(place)
        self._cells[place] = (moment, value) if held is None else (min(held[0], moment), self._merge(held[1], value))

    def __iter__(self) -> Iterator[tuple[_Row, float, _Value]]:
        """The bins in order of time, each with the time of its earliest value."""
        cells = ((row, moment, value) for (row, _), (moment, value) in self._cells.items())
        return iter(sorted(cells, key=lambda cell: cell[1]))
