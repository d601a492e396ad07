"""The one place that asks which kind of dataset a loader has."""

from __future__ import annotations

from .._platform import torch_internals
from . import libraries
from .keyed.source import KeyedSource
from .source import Source
from .spec import LoaderSpec
from .stream.source import StreamSource


def source_class(dataset_kind: int) -> type[Source]:
    return StreamSource if dataset_kind == torch_internals.STREAM else KeyedSource


def source_for(spec: LoaderSpec) -> Source:
    kind = source_class(spec.dataset_kind)
    if kind is StreamSource:
        kind = libraries.source_class(spec) or kind
    return kind(spec)
