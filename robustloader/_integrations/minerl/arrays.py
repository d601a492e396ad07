"""Reads the array headers in a trajectory's npz file, and checks them against the expected layout."""

from __future__ import annotations

import contextlib
import zipfile
from collections import Counter
from typing import Any, Dict, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

_SURVEYED = 25
Layout = Dict[str, Tuple[Tuple[int, ...], str]]  # by array: the shape of a row, and "text" or "numbers"


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def read_headers(path: str) -> dict[str, Header]:
    """The headers of the arrays that go into a batch."""
    headers = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            name = member[: -len(".npy")]
            if name == "reward" or name.startswith(("action$", "observation$")):
                with archive.open(member) as file:
                    is_first_version = np.lib.format.read_magic(file) == (1, 0)
                    read = (
                        np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
                    )
                    shape, _, dtype = read(file)
                headers[name] = Header(shape, dtype)
    return headers


def layout_of(headers: dict[str, Header]) -> Layout:
    return {
        name: (header.shape[1:], "text" if header.dtype.kind in "OSU" else "numbers")
        for name, header in headers.items()
    }


def shapes_in(space: Any, name: str) -> dict[str, tuple[int, ...]]:
    """The arrays that a gym space calls for, under the names that they have in the files."""
    if not isinstance(getattr(space, "spaces", None), Mapping):
        return {name: tuple(space.shape or ())}
    return {
        path: shape
        for part, inner in space.spaces.items()
        for path, shape in shapes_in(inner, f"{name}${part}").items()
    }


def usual_layout(paths: Sequence[str], expected: dict[str, tuple[int, ...]]) -> Layout | None:
    """The layout to expect: among a sample of the files, the closest to the environment's, then the most common.

    The environment's spaces alone won't do: the names in the files differ between versions of the data.
    """
    votes: Counter[Any] = Counter()
    stride = len(paths) // _SURVEYED + 1
    for first in range(stride):
        for path in paths[first::stride]:
            with contextlib.suppress(Exception):  # the worker that loads this file will report the error
                votes[tuple(sorted(layout_of(read_headers(path)).items()))] += 1
        if votes:
            break

    def merit(layout: Any) -> tuple[int, int, int]:
        return sum(expected.get(name) == form[0] for name, form in layout), votes[layout], len(layout)

    return dict(max(votes, key=merit)) if votes else None


def count_steps(headers: dict[str, Header], usual: Layout | None) -> int:
    """Raises ValueError unless the arrays agree with each other and with the other trajectories'."""
    layout = layout_of(headers)
    for name in sorted({"reward", *(usual or ())} - layout.keys()):
        raise ValueError(f"rendered.npz lacks the array {name}")
    for name, form in layout.items():
        if usual is not None and name not in usual:
            raise ValueError(f"rendered.npz has an array {name}, which the other trajectories lack")
        if usual is not None and form != usual[name]:
            theirs = f"{usual[name][1]} of shape {usual[name][0]}"
            raise ValueError(f"{name} in rendered.npz has {form[1]} of shape {form[0]}; the others have {theirs}")
    steps = (headers["reward"].shape or (0,))[0]
    if steps == 0:
        raise ValueError("the trajectory has no steps")
    for name, header in headers.items():
        rows, needed = (header.shape or (0,))[0], steps + name.startswith("observation$")
        if rows != needed:
            raise ValueError(f"{name} in rendered.npz has {rows} rows, and {steps} steps need {needed}")
    return steps
