"""Finding what `module:name` or `file.py:name` stands for."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import traceback
from types import ModuleType
from typing import Any, Iterator

from ..._text import show_error
from .arguments import UsageError

_MOST_SPLITS = 8


def split(target: str) -> tuple[str, str]:
    """The module or file, and the name. A file's path is made absolute."""
    place, _, name = target.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"expected module:name or file.py:name, not {target!r}")
    if not place.endswith(".py") and os.sep not in place:
        return place, name
    if not os.path.isfile(place):
        raise UsageError(f"there is no file {place!r}")
    return os.path.abspath(place), name


def find(target: str) -> Any:
    place, name = split(target)
    with _users_code(f"importing {place}"):
        module = _import_file(place) if os.path.isabs(place) else _import_module(place)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"{place} has no {name!r}") from None


def find_function(target: str) -> Any:
    function = find(target)
    if not callable(function):
        raise UsageError(f"{target} is not a function")
    return function


def find_dataset(target: str) -> Any:
    """A dataset or a DataLoader."""
    sys.argv = [target.rpartition(":")[0]]  # a script may read its flags as it is imported
    found = find(target)
    if isinstance(found, type) or (callable(found) and not _is_data(found)):
        with _users_code(f"calling {target}"):
            function, found = found, found()
        if hasattr(found, "__next__") and not _is_data(found):
            from ..._api.loader import FunctionStream

            found = FunctionStream(function)
    if not _is_data(found) or isinstance(found, (str, bytes)):
        raise UsageError(f"{target} gives a {type(found).__name__}, which is not a dataset")
    if isinstance(found, (list, tuple, dict)) and 0 < len(found) <= _MOST_SPLITS:
        from ..._observe.dataset_digest import is_dataset

        parts = found.values() if isinstance(found, dict) else found
        if any(is_dataset(part) or _is_torchs(part) for part in parts):
            raise UsageError(f"{target} holds several datasets: name one, or a function that returns one")
    return found


def _is_data(value: Any) -> bool:
    return hasattr(type(value), "__getitem__") or _is_torchs(value)


def _is_torchs(value: Any) -> bool:
    return any(kind.__module__.startswith("torch.utils.data") for kind in type(value).__mro__)


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # as under `python -m`
        sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def _import_file(path: str) -> ModuleType:
    """Import a file, under its own module name if that is free, so that spawned workers can import it too."""
    folder, name = os.path.split(os.path.splitext(path)[0])
    while os.path.isfile(os.path.join(folder, "__init__.py")):  # its relative imports need its package
        sys.path.append(folder)
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    sys.path[:0] = [folder, os.getcwd()]
    with contextlib.suppress(ImportError, ValueError):
        if getattr(importlib.util.find_spec(name), "origin", None) == path:
            return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location("_robustloader_target", path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _users_code(doing: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        ours = (os.path.dirname(__file__), os.path.dirname(importlib.__file__), "<")
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise UsageError(f"{doing} raised {show_error(error)}{where}") from error
