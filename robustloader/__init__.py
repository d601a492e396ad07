"""A drop-in DataLoader whose workers are supervised: `from robustloader import DataLoader`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ._faults.errors import (
    CheckFailed,
    LoaderError,
    RankFailed,
    RemoteError,
    StreamBroken,
    TooManyBadSamples,
    WorkerDied,
)

if TYPE_CHECKING:
    from . import minerl as minerl
    from ._api.finite import all_finite
    from ._api.loader import DataLoader
    from ._api.shared_list import SharedList
    from ._api.stateful import StatefulDataLoader
    from ._cache.function import cached
    from ._fetch.stream.guard import guarded
    from ._integrations.torch_loaders import patch, wrap
    from ._tools.stress.harness import stress

__version__ = "0.1.0"
__all__ = [
    "CheckFailed",
    "DataLoader",
    "LoaderError",
    "RankFailed",
    "RemoteError",
    "SharedList",
    "StatefulDataLoader",
    "StreamBroken",
    "TooManyBadSamples",
    "WorkerDied",
    "all_finite",
    "cached",
    "guarded",
    "patch",
    "stress",
    "wrap",
]

# Imported on first use, since most need torch, which takes seconds.
_HOMES = {
    "DataLoader": "._api.loader",
    "all_finite": "._api.finite",
    "cached": "._cache.function",
    "guarded": "._fetch.stream.guard",
    "SharedList": "._api.shared_list",
    "StatefulDataLoader": "._api.stateful",
    "patch": "._integrations.torch_loaders",
    "stress": "._tools.stress.harness",
    "wrap": "._integrations.torch_loaders",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in ("minerl", "lightning", "transformers"):
            return importlib.import_module(f".{name}", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name], __name__), name)

    def __dir__():
        return sorted({*globals(), *__all__})
