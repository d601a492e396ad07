"""Cutting trajectories into batches of windows, as minerl does but copying each step once."""

from __future__ import annotations

from collections import deque
from typing import Any, Dict, Iterator, Mapping, NamedTuple, Tuple

import numpy as np

_Path = Tuple[Any, ...]
Leaves = Dict[_Path, np.ndarray]
_OBS, _NEXT_OBS, _DONE = 0, 3, 4


class Trajectory(NamedTuple):
    """A trajectory's arrays. `next_obs` is `obs` shifted by one step, so only its last row is sent."""

    leaves: Leaves

    @property
    def steps(self) -> int:
        return len(self.leaves[_DONE,])

    def copy_into(self, path: _Path, target: np.ndarray, start: int) -> None:
        if path[0] != _NEXT_OBS:
            target[:] = self.leaves[path][start : start + len(target)]
            return
        rows = self.leaves[(_OBS, *path[1:])][start + 1 : start + 1 + len(target)]
        target[: len(rows)] = rows
        target[len(rows) :] = self.leaves[path]


def compact(parts: list[Any]) -> Trajectory:
    leaves = {path: leaf for index, part in enumerate(parts) for path, leaf in _leaves_of(part, (index,))}
    return Trajectory({path: leaf[-1:].copy() if path[0] == _NEXT_OBS else leaf for path, leaf in leaves.items()})


def _leaves_of(tree: Any, path: _Path) -> Iterator[tuple[_Path, np.ndarray]]:
    if isinstance(tree, Mapping):
        for name in sorted(tree):
            yield from _leaves_of(tree[name], (*path, name))
    else:
        yield path, tree


class _Lane:
    """One row of the batches: trajectories laid end to end."""

    def __init__(self, first: Trajectory) -> None:
        self._queue = deque([first])
        self._start = 0
        self.steps = first.steps

    def extend(self, trajectory: Trajectory) -> None:
        self._queue.append(trajectory)
        self.steps += trajectory.steps

    def pour(self, batch: Leaves, row: int, length: int) -> None:
        filled = 0
        while filled < length:
            trajectory = self._queue[0]
            taken = min(length - filled, trajectory.steps - self._start)
            for path, leaf in batch.items():
                trajectory.copy_into(path, leaf[row, filled : filled + taken], self._start)
            filled += taken
            self._start += taken
            if self._start == trajectory.steps:
                self._queue.popleft()
                self._start = 0
        self.steps -= length


class Windows:
    """Cuts one epoch into batches. The epoch ends when a row can't be refilled; the other rows' steps are dropped."""

    def __init__(self, batch_size: int, seq_len: int) -> None:
        self._batch_size = batch_size
        self._seq_len = seq_len
        self.trajectories = self.steps_loaded = self.steps_delivered = 0

    def cut(self, source: Iterator[Trajectory]) -> Iterator[list[Any]]:
        rows: list[_Lane] = []
        shapes: dict[_Path, tuple[int, ...]] = {}
        dtypes: dict[_Path, np.dtype] = {}
        for trajectory in source:
            self.trajectories += 1
            self.steps_loaded += trajectory.steps
            shapes = shapes or {path: leaf.shape[1:] for path, leaf in trajectory.leaves.items()}
            for path in shapes:  # as in concatenation, the widest dtype wins: strings get longer
                own = trajectory.leaves[path].dtype
                dtypes[path] = np.promote_types(dtypes.get(path, own), own)
            if len(rows) < self._batch_size:
                rows.append(_Lane(trajectory))
            else:
                next(row for row in rows if row.steps < self._seq_len).extend(trajectory)
            del trajectory  # so that it is freed as soon as its row has used it up
            while len(rows) == self._batch_size and all(row.steps >= self._seq_len for row in rows):
                size = (self._batch_size, self._seq_len)
                batch = {path: np.empty((*size, *shape), dtypes[path]) for path, shape in shapes.items()}
                for index, row in enumerate(rows):
                    row.pour(batch, index, self._seq_len)
                self.steps_delivered += self._batch_size * self._seq_len
                yield _nest(batch)


def _nest(leaves: Leaves) -> list[Any]:
    top: dict[Any, Any] = {}
    for path, leaf in leaves.items():
        branch = top
        for name in path[:-1]:
            branch = branch.setdefault(name, {})
        branch[path[-1]] = leaf
    return list(top.values())
