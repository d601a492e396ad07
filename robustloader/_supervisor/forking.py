"""Whether a supervisor that was itself spawned may fork its workers, which is 200 times quicker."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings
from typing import Collection

import psutil
import torch

from .._platform import descriptors
from .._platform.generator_states import GENERATOR_TYPES
from .._platform.openmp import remove_openmp_file


def can_fork_after_importing(modules: list[str], passed: Collection[int]) -> bool:
    """Import what the dataset needs. True if that left nothing that forked workers would lose or share.

    `passed` has the descriptors that the trainer gave to this process.
    """
    for name in modules:
        with contextlib.suppress(Exception):  # the worker will hit the same error, and report it
            importlib.import_module(name)
    # `torch.cuda.is_available()` opens the driver, which a forked child can't use, yet doesn't initialise CUDA.
    if (descriptors.sockets().keys() | descriptors.devices()) - set(passed):
        return False
    # Once numba has loaded this, a parallel function in a forked child only raises SIGTERM, which workers outlive,
    # and returns with nothing computed.
    if "numba.np.ufunc.omppool" in sys.modules:
        return False
    return not (
        torch.cuda.is_initialized() or descriptors.reads_files() or _holds_generators(modules) or _has_threads()
    )


def _holds_generators(modules: list[str]) -> bool:
    """Spawned workers would each seed a module's own generator afresh; forked ones would repeat each other."""
    return any(
        issubclass(type(value), GENERATOR_TYPES)
        for name in ("__main__", *modules)
        if name.partition(".")[0] not in ("torch", "numpy", "random", "robustloader")
        for value in list(getattr(sys.modules.get(name), "__dict__", {}).values())
    )


def _has_threads() -> bool:
    process = psutil.Process()
    if process.num_threads() > 1:
        # A fork-safe thread pool, such as OpenBLAS's, stops its threads at a fork. So fork once and count again.
        with contextlib.suppress(OSError), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
            if pid == 0:
                os._exit(0)
            os.waitpid(pid, 0)
            remove_openmp_file(pid)
    return process.num_threads() > 1
