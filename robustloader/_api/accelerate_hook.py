"""Keeps a loader protected under Accelerate, which would rebuild it as a plain torch DataLoader."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch.utils.data

from .._observe.reporter import logger
from . import accelerate_states
from .protection import Tagged, tag_loader

_TorchLoader: Any = torch.utils.data.DataLoader


class _Builder(type):
    """Metaclass of a stand-in for torch's DataLoader, which builds a robustloader when given a tagged `timeout`."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _TorchLoader)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, _TorchLoader)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        tag = kwargs.get("timeout")
        if not isinstance(tag, Tagged) or tag.options is None:
            return _TorchLoader(*args, **kwargs)
        loader = tag.loader_class(*args, **kwargs, **tag.options)
        tag_loader(loader, tag.health)  # the new loader's dataset may be a shard of the original's
        if tag.state_keeper is not None:
            accelerate_states.hand_over(tag.state_keeper, loader)
        return loader


def hook_if_imported() -> None:
    """Install the stand-in. Called when Accelerate reads a loader's `timeout`, just before it rebuilds the loader."""
    module: Any = sys.modules.get("accelerate.data_loader")
    if module is None or isinstance(getattr(module, "DataLoader", None), _Builder):
        return
    module.DataLoader = _Builder("DataLoader", (), {})
    if not hasattr(module, "DataLoaderAdapter"):
        logger.warning("This Accelerate's prepare() drops robustloader's protection. Upgrade it, or call patch().")
        return
    accelerate_states.install(module)
    build = module.DataLoaderAdapter.__init__

    @functools.wraps(build)
    def build_or_warn(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        if self.use_stateful_dataloader and isinstance(kwargs.get("timeout"), Tagged):
            logger.warning(
                "With use_stateful_dataloader, Accelerate builds torchdata's StatefulDataLoader, which is not "
                "protected. Turn that off and pass a robustloader.StatefulDataLoader to prepare()."
            )

    module.DataLoaderAdapter.__init__ = build_or_warn
