"""`robustloader run`.

This process execs the script, so its signals, `__main__` and exit status need no forwarding. A `sitecustomize` on
PYTHONPATH applies the patch in the script and in every Python process that it starts.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile

from . import targets
from .arguments import UsageError, loader_options

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def main(options: argparse.Namespace) -> int:
    command = _command_for(options.program)
    settings, environment = loader_options(options), dict(os.environ)
    if log_dir := settings.pop("log_dir", None) or environment.get("ROBUSTLOADER_LOG_DIR"):
        environment["ROBUSTLOADER_LOG_DIR"] = os.path.abspath(os.path.expanduser(log_dir))
    validate = options.validate and ":".join(targets.split(options.validate))
    raise_on = [":".join(targets.split(name)) for name in options.raise_on]
    paths = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path and path != _STARTUP]
    environment["PYTHONPATH"] = os.pathsep.join([_STARTUP, *paths])
    # Any process of the job that iterates a loader marks this unnamed file.
    with tempfile.TemporaryFile() as tally:
        os.set_inheritable(tally.fileno(), True)
        root = {"pid": os.getpid(), "fd": tally.fileno(), "inode": os.fstat(tally.fileno()).st_ino}
        job = {"options": settings, "validate": validate, "raise_on": raise_on, "profile": options.profile, **root}
        environment["ROBUSTLOADER_RUN"] = json.dumps(job)
        try:
            if sys.platform == "win32":  # exec on Windows starts a new process
                return subprocess.call(command, env=environment)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a shell doesn't expect that
                signal.signal(number, signal.SIG_DFL)
            os.execve(command[0], command, environment)
        except OSError as error:
            raise UsageError(f"can't run {command[0]!r}: {error.strerror}") from None


def _command_for(program: list[str]) -> list[str]:
    if not program or program == ["-m"]:
        raise UsageError("run needs a script, -m and a module, or a command (see robustloader run --help)")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise UsageError("run needs PYTHONPATH and the site module, so it can't work under python -E, -I or -S")
    first = program[0]
    is_for_python = first == "-m" or first.endswith(".py")
    if not is_for_python and (found := shutil.which(os.path.abspath(first) if os.path.isfile(first) else first)):
        return [found, *program[1:]]
    if first != "-m" and not os.path.exists(first):
        raise UsageError(f"there is no script or command {first!r}")
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.stdout, "write_through", False):
        flags.append("-u")
    return [sys.executable, *flags, *(["--"] if first.startswith("-") and first != "-m" else []), *program]
