"""The one place that asks which kind of dataset a loader has."""

from __future__ import annotations

from typing import Any

from .._platform import torch_internals
from .interface import Source
from .keyed.source import KeyedSource
from .libraries import litdata, mosaic
from .spec import LoaderSpec
from .stream.source import StreamSource


def source_class(dataset_kind: int) -> type[Source]:
    return StreamSource if dataset_kind == torch_internals.STREAM else KeyedSource


def source_for(spec: LoaderSpec) -> Source:
    kind = source_class(spec.dataset_kind)
    if kind is StreamSource and mosaic.is_mosaics(spec.dataset):
        kind = mosaic.MosaicSource
    elif kind is StreamSource and litdata.is_litdatas(spec.dataset):
        kind = litdata.LitdataSource
    elif kind is StreamSource and spec.workers and mosaic.holds_mosaics(spec.dataset):
        kind = mosaic.HiddenMosaicSource
    return kind(spec)


def has_library(dataset: Any) -> bool:
    return mosaic.is_mosaics(dataset) or litdata.is_litdatas(dataset)


def next_start(dataset: Any) -> dict[str, Any] | None:
    """Where the next epoch would start, if the dataset's library counts the epochs."""
    if mosaic.is_mosaics(dataset):
        return mosaic.next_start(dataset)
    return litdata.next_start(dataset) if litdata.is_litdatas(dataset) else None


def go_on_from(dataset: Any, start: dict[str, Any] | None) -> None:
    if start is not None and mosaic.is_mosaics(dataset):
        mosaic.go_on_from(dataset, start)
    elif start is not None and litdata.is_litdatas(dataset):
        litdata.go_on_from(dataset, start)
