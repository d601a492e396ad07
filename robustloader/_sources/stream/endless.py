"""Looking into a generator: proving that it never ends, and reading what it may be counting."""

from __future__ import annotations

import dis
import functools
from types import CodeType, GeneratorType
from typing import Any

_RETURNS = ("RETURN_VALUE", "RETURN_CONST")


def never_ends(items: Any) -> bool:
    """Whether it is a generator that can't return, or is now yielding from one. False proves nothing."""
    while type(items) is GeneratorType:
        if _cannot_return(items.gi_code):
            return True
        items = items.gi_yieldfrom
    return False


def local_integers(items: Any) -> dict[str, int]:
    """Those of a generator, and of any that it is now yielding from."""
    found = {}
    while type(items) is GeneratorType and items.gi_frame is not None:
        found.update({name: value for name, value in items.gi_frame.f_locals.items() if type(value) is int})
        items = items.gi_yieldfrom
    return found


@functools.lru_cache(maxsize=256)
def _cannot_return(code: CodeType) -> bool:
    instructions = list(dis.get_instructions(code))
    # Before Python 3.10 the code ends in `return None` even if nothing leads there.
    if instructions[-3].opname == "JUMP_ABSOLUTE" and not any(each.is_jump_target for each in instructions[-2:]):
        del instructions[-2:]
    return not any(each.opname in _RETURNS for each in instructions)
