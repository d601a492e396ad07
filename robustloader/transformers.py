"""A callback for the Hugging Face Trainer. Importing this module imports transformers."""

from ._integrations.transformers_callback import HealthCallback

__all__ = ["HealthCallback"]
