"""The data that a run loads, and the limits that suit it."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
import torch

from ..scan.scanner import Data


class BuiltIn:
    """Augmented from all three generators, and large enough to travel in shared memory."""

    def __len__(self) -> int:
        return 1000

    def __getitem__(self, key: int) -> dict[str, Any]:
        return augmented(decoded(key), key)


def decoded(key: int) -> torch.Tensor:
    return torch.full((3, 32, 32), float(key))


def augmented(image: torch.Tensor, key: int) -> dict[str, Any]:
    image.add_(torch.randn(3, 1, 32))
    return {"image": image, "state": np.random.normal(size=5), "reward": random.gauss(0, 1), "name": f"#{key}"}


@dataclass(frozen=True)
class Workload:
    data: Data
    keys: Sequence[Any] = ()  # good ones; a stream has none
    as_lists: bool = False  # default_collate can't batch its samples
    is_repeatable: bool = True
    sample_timeout: float = 0.4
    memory_budget: int = 160 << 20
    stuck_after: float = 20.0  # seconds with no batch, after which a loader counts as stuck
    notes: tuple[str, ...] = ()

    @property
    def is_builtin(self) -> bool:
        return type(self.data.dataset) is BuiltIn


def builtin() -> Workload:
    return Workload(Data(BuiltIn()), range(len(BuiltIn())))
