"""Finding the samples whose form (structure, shapes and dtypes) differs from the rest of their batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, Iterator, NamedTuple

from .._text import one_line

_DEEPEST = 12
_ITEMS_OUTLINED = 32
_MISSING = "missing"


class Comparison(NamedTuple):
    odd: dict[int, str]  # by position, how the sample differs from a clear majority
    disputes: list[str]  # the fields that have no clear majority


def is_clear_majority(votes: int, voters: int) -> bool:
    return votes >= 2 and 2 * votes > voters


def compare(samples: dict[int, Any]) -> Comparison:
    result = Comparison({}, [])
    for path, forms in _differences(samples, "", 0):
        tally = Counter(forms.values())
        usual, votes = tally.most_common(1)[0]
        name = one_line(path.lstrip(".") or "the sample", 200)
        if is_clear_majority(votes, len(forms)):
            for position, form in forms.items():
                if form != usual:
                    result.odd.setdefault(position, f"{name} is {form}; the others are {usual}")
        else:
            spread = ", ".join(f"{form} in {count}" for form, count in tally.most_common(5))
            result.disputes.append(f"{name} is {spread} of {len(forms)} samples")
    return result


def _differences(values: dict[int, Any], path: str, depth: int) -> Iterator[tuple[str, dict[int, str]]]:
    """Each field and aspect on which the values disagree, with every value's form."""
    for aspect in (_family, _shape, _dtype):
        forms = {position: aspect(value) for position, value in values.items()}
        tally = Counter(forms.values())
        if len(tally) > 1:
            yield path, forms
            usual, votes = tally.most_common(1)[0]
            if is_clear_majority(votes, len(forms)) or aspect is _family:
                values = {position: value for position, value in values.items() if forms[position] == usual}
    first = next(iter(values.values()))
    if depth >= _DEEPEST:
        return
    if isinstance(first, Mapping):
        for name in dict.fromkeys(name for value in values.values() for name in value):
            present = {position: value[name] for position, value in values.items() if name in value}
            if len(present) < len(values):
                yield f"{path}.{name}", {at: "present" if at in present else _MISSING for at in values}
            yield from _differences(present, f"{path}.{name}", depth + 1)
    elif isinstance(first, (list, tuple)):
        names = getattr(first, "_fields", ())
        for index in range(min(map(len, values.values()))):
            step = f".{names[index]}" if names else f"[{index}]"
            yield from _differences({at: value[index] for at, value in values.items()}, path + step, depth + 1)


def outline(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each field with its form, for comparing samples that are in different processes. Dtypes are left out."""
    name = path.lstrip(".") or "the sample"
    if isinstance(value, Mapping):
        steps = sorted(((f".{field}", part) for field, part in value.items()), key=lambda step: step[0])
    elif isinstance(value, (list, tuple)):
        yield name, _shape(value)
        steps = [(f"[{index}]", part) for index, part in enumerate(value[:_ITEMS_OUTLINED])]
    else:
        steps = []
        yield (
            name,
            "()" if isinstance(value, (int, float)) else _shape(value) if hasattr(value, "shape") else _family(value),
        )
    for step, part in steps if depth < _DEEPEST else ():
        yield from outline(part, path + step, depth + 1)


def form_of(sample: Any) -> dict[str, str]:
    try:
        return dict(outline(sample))
    except Exception:  # a mapping of the user's own may raise anything
        return {}


def difference(odd: dict[str, str], usual: dict[str, str]) -> str:
    """Describe the first field in which two outlines differ."""
    name = next(name for name in {**usual, **odd} if odd.get(name) != usual.get(name))
    return one_line(f"{name} is {odd.get(name, _MISSING)}; the others are {usual.get(name, _MISSING)}")


def _family(value: Any) -> str:
    if value is None:
        return "None"
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, (list, tuple)):
        return "a sequence"
    return f"of type {type(value).__name__}"


def _shape(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"of length {len(value)}"
    try:
        return str(tuple(value.shape))
    except Exception:  # not an array, or a nested tensor
        return "without a shape"


def _dtype(value: Any) -> str:
    return str(getattr(value, "dtype", ""))
