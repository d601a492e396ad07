"""Under `robustloader run`, every Python of the job imports this as it starts.

It imports nothing heavy, since a script may set variables for torch or numpy before importing them.
The patch is made once the script itself has imported torch.
"""

from __future__ import annotations

import atexit
import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


class _Watcher:
    """An import hook that patches torch once torch, and any robustloader module importing it, is fully imported."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._job = job
        self._under_way = 0
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if (name != "torch" and name.partition(".")[0] != "robustloader") or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None and not isinstance(spec.loader, type):
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_then_patch(module: Any) -> None:
            self._under_way += 1
            try:
                execute(module)
            finally:
                self._under_way -= 1
            if not self._under_way and "torch.utils.data" in sys.modules and self in sys.meta_path:
                sys.meta_path.remove(self)
                self.patch()

        loader.exec_module = execute_then_patch

    def patch(self) -> None:
        try:
            if "robustloader" not in sys.modules:
                _import_package()
            importlib.import_module("robustloader._tools.cli.run_patch").protect(self._job)
        except ImportError as error:  # the job has started a Python of another environment
            print(f"robustloader: {sys.executable} runs unprotected: {error}", file=sys.stderr)


def _import_package() -> None:
    """Import the copy of robustloader that started the job, which may not be on this process's `sys.path`."""
    spec = importlib.util.spec_from_file_location("robustloader", os.path.join(_PACKAGE, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _warn_if_no_loader(job: dict[str, Any]) -> None:
    if os.getpid() != job["pid"] or hasattr(sys, "last_value") or not os.path.isdir("/proc/self/fd"):
        return
    try:
        tally = os.fstat(job["fd"])
    except OSError:
        return
    if tally.st_ino == job["inode"] and not tally.st_size:
        print("robustloader: no torch DataLoader was found in this run, so nothing was protected.", file=sys.stderr)


def _run_the_hidden_one() -> None:
    """Run the sitecustomize that this one shadows, if the distribution or environment has one."""
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None and spec.origin != __file__:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
    if "ROBUSTLOADER_RUN" in os.environ:
        _job = json.loads(os.environ["ROBUSTLOADER_RUN"])
        _watcher = _Watcher(_job)
        atexit.register(_warn_if_no_loader, _job)
        if "torch.utils.data" in sys.modules:  # already imported by a .pth file
            _watcher.patch()
        else:
            sys.meta_path.insert(0, _watcher)
    _run_the_hidden_one()
