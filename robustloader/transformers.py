"""`robustloader.transformers.HealthCallback`."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from ._api.health import HealthMetrics

_TrainerCallback: Any = importlib.import_module("transformers").TrainerCallback


class HealthCallback(_TrainerCallback):  # type: ignore[misc]
    """Adds the training loader's `health.as_dict()` to what the Trainer logs, every `logging_steps`."""

    def __init__(self, prefix: str = "loader/") -> None:
        self._metrics = HealthMetrics(prefix)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Callbacks share one dict of logs, and those that report it come first. So this one moves ahead of them."""
        handler = sys._getframe(1).f_locals.get("self")
        if self in getattr(handler, "callbacks", ()):
            vars(handler)["callbacks"] = sorted(vars(handler)["callbacks"], key=lambda each: each is not self)

    def on_log(
        self, args: Any, state: Any, control: Any, logs: Any = None, train_dataloader: Any = None, **_: Any
    ) -> None:
        if logs is not None and train_dataloader is not None and not any(name.startswith("eval_") for name in logs):
            metrics = self._metrics.of(train_dataloader)
            for record in (logs, *state.log_history[-1:]):
                record.update(metrics)
