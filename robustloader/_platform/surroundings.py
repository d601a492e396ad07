"""What a new process takes from its parent and from disk, which may have changed since the first workers did."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.process
import os
import sys
from typing import Iterator, Mapping, NamedTuple

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_THIS_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Surroundings(NamedTuple):
    folder: str | None  # None if it has been deleted
    environment: dict[str, str] | None  # None if it is the fork server's
    import_path: list[str]

    @classmethod
    def now(cls, method: str) -> Surroundings:
        """As a process that started now by this method would have them."""
        folder, import_path = None, list(sys.path)
        with contextlib.suppress(OSError):
            folder = os.getcwd()
        if method != "fork" and "" in import_path:
            import_path[import_path.index("")] = multiprocessing.process.ORIGINAL_DIR  # type: ignore[attr-defined]
        return cls(folder, None if method == "forkserver" else dict(os.environ), import_path)

    @contextlib.contextmanager
    def for_a_new_python(self) -> Iterator[None]:
        """Python reads variables such as PYTHONHASHSEED before `restore` can run, so the parent must have them."""
        own = dict(os.environ)
        try:
            _set_pythons_variables(own if self.environment is None else self.environment)
            yield
        finally:
            _set_pythons_variables(own)

    def restore(self) -> None:
        if self.folder is not None:
            with contextlib.suppress(OSError):
                os.chdir(self.folder)
        if self.environment is not None:
            os.environ.clear()
            os.environ.update(self.environment)
        sys.path[:] = self.import_path


def _set_pythons_variables(environment: Mapping[str, str]) -> None:
    for name in {*os.environ, *environment}:
        if name.startswith("PYTHON") and os.environ.get(name) != environment.get(name):
            if name in environment:
                os.environ[name] = environment[name]
            else:
                del os.environ[name]


@functools.lru_cache(maxsize=1024)
def is_users_file(path: str) -> bool:
    is_installed = f"{os.sep}site-packages{os.sep}" in path or f"{os.sep}dist-packages{os.sep}" in path
    return not is_installed and not path.startswith((_STANDARD_LIBRARY, _THIS_PACKAGE, "<frozen"))


class SourceFiles:
    """The program's own modules, as they are on disk. Installed packages are left out, since they are many."""

    def __init__(self) -> None:
        paths = (vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys))
        own = (os.path.abspath(path) for path in paths if isinstance(path, str) and is_users_file(path))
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
