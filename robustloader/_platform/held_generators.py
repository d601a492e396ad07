"""The random generators that a dataset or a `collate_fn` holds: in transforms, containers, closures or its module."""

from __future__ import annotations

import contextlib
import random
from typing import Any, Mapping

import numpy as np
import torch

from .generator_states import KINDS, HeldStates, kind_of
from .members import Member, members

GLOBAL_GENERATORS = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator)
_MOST_GENERATORS = 64  # their states travel with every batch


def _kind_if_held(value: Any) -> str | None:
    kind = kind_of(value)
    if kind is None or any(value is each for each in GLOBAL_GENERATORS):
        return None
    return None if kind == "torch" and value.device.type != "cpu" else kind


class _Held:
    """A generator, by its place: a dataset may put a new one there at any time."""

    def __init__(self, member: Member, kind: str) -> None:
        self.path = member.path
        self._holder, self._key = member.holder, member.key
        self._adopt(member.value, kind)

    def _adopt(self, generator: Any, kind: str) -> None:
        self.generator, self.kind = generator, kind
        self._read = KINDS[kind].make_reader(generator)

    def follow(self) -> None:
        """Take up the generator that is in this place now."""
        if self._holder is not None:
            try:
                there = self._holder[self._key]
            except LookupError:
                there = None
            if there is not self.generator and (kind := _kind_if_held(there)) is not None:
                self._adopt(there, kind)

    def read(self) -> tuple[str, str, Any]:
        self.follow()
        return self.path, self.kind, self._read()


class HeldGenerators:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self.found: list[_Held] = []
        # A predecessor's states, until the dataset has run here: it may make or seed its generators on first use.
        self.inherited: HeldStates = ()
        self.find()

    def find(self) -> bool:
        """Returns whether any is new."""
        known = {held.path for held in self.found}
        found = [_Held(member, kind) for member in members(self._roots) if (kind := _kind_if_held(member.value))]
        self.found = found[:_MOST_GENERATORS]
        return any(held.path not in known for held in self.found)

    def forget_roots(self) -> None:
        """So that they aren't kept alive. It can then find no more."""
        self._roots = {}

    def twins(self) -> dict[str, str]:
        """For each generator, the first that has the same state. One may be for an image and the other for its mask."""
        states = self.read()
        return {path: next(first for first, *its in states if its == same) for path, *same in states}

    def read(self) -> HeldStates:
        return tuple([held.read() for held in self.found])

    def write(self, states: HeldStates) -> None:
        """Generators that `states` lacks are left as they are."""
        wanted = {(path, kind): state for path, kind, state in states}
        for held in self.found:
            path, name, present = held.read()
            if (state := wanted.get((path, name), present)) != present:
                with contextlib.suppress(ValueError):  # numpy's, with another bit generator by now
                    KINDS[name].set_state(held.generator, KINDS[name].spell_out(state))

    def reseed(self, seed: int) -> None:
        for number, held in enumerate(self.found):
            KINDS[held.read()[1]].reseed(held.generator, seed + number)
