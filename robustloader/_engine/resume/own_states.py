"""Saving a sampler's or a dataset's own `state_dict` while none of its iterators is running, and putting it back.

`load_state_dict` is usually written for mid-epoch: it also leaves word for the next `__iter__` to go on from that
position. Given the state at the end of an epoch, that would make the next epoch empty. So the plain attributes that it
sets are then put back to what they were in the object that was saved.
"""

from __future__ import annotations

import copy
import inspect
from typing import Any

from ..._platform import generators
from ..._platform.members import Member, members
from ..._sources.state_dicts import are_equal
from .plain import plain_state, state_from

_PLAIN = (bool, int, float, type(None))


def _attributes(holder: Any) -> dict[str, Member]:
    found = members({"": holder}, with_scalars=True)
    return {each.path: each for each in found if each.step == "attribute" and each.holder is not None}


def plain_attributes(holder: Any) -> dict[str, Any]:
    return {path: each.value for path, each in _attributes(holder).items() if type(each.value) in _PLAIN}


def state_of(holder: Any) -> Any:
    with generators.preserved():
        return plain_state(copy.deepcopy(holder.state_dict()))


def load(holder: Any, saved: Any) -> None:
    holder.load_state_dict(copy.deepcopy(state_from(saved)))


def put_back(holder: Any, saved: Any, attributes: dict[str, Any] | None) -> bool:
    """Returns whether its `state_dict` then shows that state. The global generators are left alone."""
    state = state_from(saved)
    with generators.preserved():
        if _shows(holder, state):
            return True
        before = _attributes(holder)
        load(holder, saved)
        if attributes is None:  # a version 1 state
            return _shows(holder, state)
        for path, member in _attributes(holder).items():
            if path in before and before[path].value is member.value:
                continue
            if path in attributes:
                member.holder[member.key] = attributes[path]
            elif path not in before and _has_plain_default(member):
                del member.holder[member.key]
        if isinstance(state, dict) and not _shows(holder, state):  # it had put off setting its counters, too
            names = {str(name).strip("_") for name in state}
            own = {path[1:]: value for path, value in attributes.items() if path[1:].strip("_") in names}
            getattr(holder, "__dict__", {}).update(own)
        return _shows(holder, state)


def _has_plain_default(member: Member) -> bool:
    """Whether a plain value hides one of the class's, which the saved object was still using."""
    assert member.parent is not None
    default = inspect.getattr_static(type(member.parent.value), member.key, ())
    return type(member.value) in _PLAIN and type(default) in _PLAIN


def _shows(holder: Any, state: Any) -> bool:
    try:
        return are_equal(holder.state_dict(), state)
    except Exception:  # it may have none until it has been iterated
        return False
