"""What a trainer does between batches. Each function prepares a step and returns it."""

from __future__ import annotations

from typing import Callable

import torch

Step = Callable[[], object]


def model() -> Step:
    """A small model's forward and backward pass, on one core. It is mostly outside the GIL."""
    torch.set_num_threads(1)
    layers = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10))
    inputs = torch.rand(128, 512)
    return lambda: layers(inputs).square().mean().backward()


def launches() -> Step:
    """Hundreds of operations that each take next to no time, as when launching GPU kernels. It is mostly Python."""
    torch.set_num_threads(1)
    layers = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(400)))
    inputs = torch.rand(4)
    return lambda: layers(inputs)


STEPS = {"model": model, "launches": launches}
