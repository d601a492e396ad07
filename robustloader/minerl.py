"""MineRL's `batch_iter`, on supervised workers. minerl itself is imported on use."""

from ._integrations.minerl.batches import batch_iter

__all__ = ["batch_iter"]
