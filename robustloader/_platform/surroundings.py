"""What a new process takes from its parent and from disk, which may have changed since the first workers did."""

from __future__ import annotations

import contextlib
import os
import sys
import sysconfig
from typing import NamedTuple


class Surroundings(NamedTuple):
    folder: str | None  # None if it has been deleted
    environment: dict[str, str]
    import_path: list[str]

    @classmethod
    def now(cls) -> Surroundings:
        folder = None
        with contextlib.suppress(OSError):
            folder = os.getcwd()
        return cls(folder, dict(os.environ), list(sys.path))

    def restore(self) -> None:
        if self.folder is not None:
            with contextlib.suppress(OSError):
                os.chdir(self.folder)
        os.environ.clear()
        os.environ.update(self.environment)
        sys.path[:] = self.import_path


class SourceFiles:
    """The program's own modules, as they are on disk. Installed packages are left out, since they are many."""

    def __init__(self) -> None:
        installed = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
        paths = (vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys))
        own = (os.path.abspath(path) for path in paths if isinstance(path, str) and not path.startswith(installed))
        self._versions = {path: _version_of(path) for path in own}

    def newly_edited(self) -> list[str]:
        before, self._versions = self._versions, {path: _version_of(path) for path in self._versions}
        return [path for path in before if before[path] != self._versions[path]]


def _version_of(path: str) -> tuple[int, int] | None:
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return facts.st_mtime_ns, facts.st_size
