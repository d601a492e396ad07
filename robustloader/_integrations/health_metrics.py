"""The health of a framework's training loaders, as metrics for its logger."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

from .._api.health import Health
from .._observe.reporter import logger


class HealthMetrics:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._has_warned = False

    def of(self, loaders: Any) -> dict[str, float]:
        """`loaders` is one loader, or lists and dicts of them."""
        found = list(_healths_in(loaders, self._prefix))
        if not found and not self._has_warned:
            self._has_warned = True
            logger.warning("HealthCallback has nothing to log: no training loader is robustloader's, or patched.")
        return {f"{prefix}{name}": float(value) for prefix, health in found for name, value in health.as_dict().items()}


def _healths_in(loaders: Any, prefix: str) -> Iterator[tuple[str, Health]]:
    if isinstance(health := getattr(loaders, "health", None), Health):
        yield prefix, health
    elif isinstance(loaders, (Mapping, list, tuple)):
        for name, each in loaders.items() if isinstance(loaders, Mapping) else enumerate(loaders):
            yield from _healths_in(each, f"{prefix}{name}/")
