"""Running the command line in a fork of this process, which has torch imported already."""

import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from robustloader._tools.cli.main import main


class Forked:
    """A function in a process of its own, with its output in files. Its result is the exit status."""

    def __init__(self, function, cwd=None, stderr=None):
        self._out, self._err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._run, args=(function, cwd, stderr or self._err.fileno()))
        self._process.start()
        self.pid = self._process.pid

    def _run(self, function, cwd, stderr):
        os.setsid()
        os.chdir(cwd or ".")
        os.dup2(self._out.fileno(), 1), os.dup2(stderr, 2)
        sys.stdout, sys.stderr = (open(fd, "w", encoding="utf-8", closefd=False) for fd in (1, 2))  # noqa: SIM115
        sys.modules["logging"].root.handlers.clear()  # pytest's
        sys.exit(function() or 0)  # Python 3.8's multiprocessing takes None for a failure

    def finish(self):
        self._process.join(200)
        self._process.kill()
        self._process.join()
        self.status = self._process.exitcode
        self._process.close()
        with self._out, self._err:
            self.out, self.err = (os.pread(file.fileno(), 1 << 26, 0).decode() for file in (self._out, self._err))
        return self

    @property
    def json(self):
        return json.loads(self.out)


def start(*arguments, **options):
    return Forked(lambda: main(list(map(str, arguments))), **options)


def command(*arguments, **options):
    return start(*arguments, **options).finish()


def assert_usage_error(done, words):
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1) and words in done.err, done.err


def events_in(folder):
    lines = (line for path in sorted(Path(folder).glob("*.jsonl")) for line in path.read_bytes().splitlines())
    return sorted(map(json.loads, lines), key=lambda event: event["time"])


def saved_in(folder):
    """The reason for each key, over all the quarantine files."""
    lines = (line for path in Path(folder).glob("quarantine-*.txt") for line in path.read_bytes().splitlines())
    records = (json.loads(line) for line in lines if line.startswith(b'{"key"'))
    return {
        json.dumps(each["key"]) if type(each["key"]) in (list, dict) else each["key"]: each["reason"]
        for each in records
    }
