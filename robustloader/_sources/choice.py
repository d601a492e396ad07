"""The one place that asks which kind of dataset a loader has."""

from __future__ import annotations

from .._platform import torch_internals
from .interface import Source
from .keyed.source import KeyedSource
from .spec import LoaderSpec
from .stream.source import StreamSource


def source_class(dataset_kind: int) -> type[Source]:
    return StreamSource if dataset_kind == torch_internals.STREAM else KeyedSource


def source_for(spec: LoaderSpec) -> Source:
    return source_class(spec.dataset_kind)(spec)
