"""`short_epoch`: a map-style epoch ended by itself with under half of `len(loader)`."""

from __future__ import annotations

from typing import Any

from .._faults.budget import length_of
from .._text import count

NAME = "short_epoch"


def finding(sampler: Any, batches: int) -> str | None:
    length = length_of(sampler)
    if length is None or 2 * batches >= length:
        return None
    return (
        f"the epoch ended after {count(batches, 'batch', 'batches')}, though len(loader) is {length}. The sampler may "
        "give an iterator that an earlier epoch has used up: have its __iter__ make a new one. If the epoch is meant "
        "to be this short, correct the sampler's __len__."
    )
