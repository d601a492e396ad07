"""A callback for Lightning. Importing this module imports Lightning."""

from ._integrations.lightning_callback import HealthCallback

__all__ = ["HealthCallback"]
