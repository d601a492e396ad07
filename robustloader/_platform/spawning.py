"""Running this package's code in a spawned process before the script is imported there.

multiprocessing imports the script first, which takes seconds, and only then reads the process's arguments from a pipe.
Meanwhile nothing ends the process with its parent, and a parent with large arguments waits: for ever, if the process
dies. So the import is put off, and the arguments go in a file. This module must stay quick to import.
"""

from __future__ import annotations

import mmap
import multiprocessing
import os
import pickle
import sys
from multiprocessing import spawn
from multiprocessing.reduction import ForkingPickler
from typing import Any, Callable

from . import libc
from .handover import Descriptor

_KEYS_OF_THE_SCRIPT = ("init_main_from_name", "init_main_from_path")


class Scriptless(str):
    """As a process's name, it keeps the script from being imported. `_preparation_data` is given nothing else."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _preparation_data(name: str, original: Callable[[str], dict[str, Any]] = spawn.get_preparation_data) -> Any:
    data = original(name)
    if isinstance(name, Scriptless):
        return {key: value for key, value in data.items() if key not in _KEYS_OF_THE_SCRIPT}
    return data


spawn.get_preparation_data = _preparation_data  # it has no hook, and for other processes this changes nothing


def main_is_importable() -> bool:
    main = sys.modules["__main__"]
    name = getattr(getattr(main, "__spec__", None), "name", None)
    if name is not None:
        return not name.endswith("__main__")  # multiprocessing doesn't run these again
    return os.path.isfile(getattr(main, "__file__", None) or "")  # a script from standard input has "<stdin>"


def this_script() -> dict[str, Any]:
    """What another process needs for `import_script`."""
    data = spawn.get_preparation_data("") if main_is_importable() else {}
    return {key: data[key] for key in _KEYS_OF_THE_SCRIPT if key in data}


def import_script(script: dict[str, Any]) -> None:
    flags = vars(multiprocessing.current_process())
    was_set, flags["_inheriting"] = flags.get("_inheriting"), True  # so a script with no main guard raises
    spawn.prepare(script)
    if not was_set:
        del flags["_inheriting"]


class TwoSteps:
    """The target of a process named `self.name`. A spawned one imports the script between `first` and `then`."""

    def __init__(self, name: str, first: Callable[[], None], then: Callable[[], None]) -> None:
        self.name = Scriptless(name)
        self._first, self._then = first, then
        self._file: int | None = None

    def __call__(self) -> None:
        self._first()
        self._then()

    def __reduce__(self) -> tuple[Any, ...]:
        pickled = bytes(ForkingPickler.dumps(self._then))  # shared objects can be pickled only now
        self._file = libc.memory_file_of(pickled)
        return _import_and_load, (self._first, this_script(), Descriptor(self._file))

    def close(self) -> None:
        """Call it once the process has started."""
        if self._file is not None:
            os.close(self._file)


def _import_and_load(first: Callable[[], None], script: dict[str, Any], file: int) -> Any:
    first()
    import_script(script)
    with mmap.mmap(file, 0, access=mmap.ACCESS_READ) as pages:
        os.close(file)
        return pickle.loads(pages)
