"""The records of the checks for wrong data, which are in `_checks/`."""

from __future__ import annotations

from typing import Any, NamedTuple


class Change(NamedTuple):
    """An attribute of the dataset that has changed in the trainer. The values are as a message shows them."""

    old: str
    old_checksum: int
    new: str


class EpochRecord:
    """What the checks remember of an epoch, to compare later ones with."""

    def __init__(self, number: int) -> None:
        self.number = number  # from 1, and again from 1 after a saved state is loaded
        self.is_finished = False
        self.facts: dict[str, Any] = {}  # by the name of the check
