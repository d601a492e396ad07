"""A function that returns an iterator, as a dataset."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, Callable, Iterable, Iterator

from torch.utils.data import IterableDataset


class FunctionStream(IterableDataset[Any]):
    def __init__(self, function: Callable[[], Iterable[Any]]) -> None:
        self.function = function

    def __iter__(self) -> Iterator[Any]:
        items = self.function()
        if not hasattr(items, "__next__"):  # a function that returns one sample would have its fields taken for samples
            raise TypeError(
                f"a function that is given as a dataset must return an iterator, not a {type(items).__name__}. "
                "Write a generator function that yields the samples."
            )
        return iter(items)


def as_dataset(given: Any) -> Any:
    """Anything but a function is left as it is."""
    if not callable(given) or hasattr(given, "__getitem__") or hasattr(given, "__iter__"):
        return given
    with contextlib.suppress(ValueError):  # some built-in functions have no signature
        try:
            inspect.signature(given).bind()
        except TypeError as error:
            raise TypeError(
                f"a function that is given as a dataset is called with no arguments ({error}). Bind them with "
                "functools.partial."
            ) from None
    return FunctionStream(given)
