"""`robustloader.lightning.HealthCallback`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any

from ._api.health import HealthMetrics

# Lightning is published under two names, and a Trainer accepts only callbacks of its own.
_NAMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_IN_USE = [name for name in _NAMES if name in sys.modules] or [
    name for name in _NAMES if importlib.util.find_spec(name)
]
_Callback: Any = type(
    "_Callback", tuple(importlib.import_module(_NAMES[name]).Callback for name in _IN_USE or _NAMES), {}
)


class HealthCallback(_Callback):  # type: ignore[misc]
    """Sends each training loader's `health.as_dict()` to the loggers, every `log_every_n_steps` and each epoch."""

    def __init__(self, prefix: str = "loader/") -> None:
        self._metrics = HealthMetrics(prefix)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.log_every_n_steps and (batch_idx + 1) % trainer.log_every_n_steps == 0:
            self._log(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._log(trainer)

    def _log(self, trainer: Any) -> None:
        if trainer.loggers and (metrics := self._metrics.of(trainer.train_dataloader)):
            for each in trainer.loggers:
                each.log_metrics(metrics, step=trainer.global_step)
