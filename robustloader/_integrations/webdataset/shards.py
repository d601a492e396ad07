"""Reading one shard with a webdataset pipeline's own stages, so that a failure shows what it is.

Left alone, webdataset hides them. Its handlers may swallow any error, `tarfile` takes data that stops in a header for
the end, and a `pipe:` whose command has failed just ends. So the shard's bytes are watched on their way to `tarfile`.
"""

from __future__ import annotations

import contextlib
import copy
import dis
import functools
import inspect
import io
import tarfile
from types import ModuleType
from typing import Any, Callable, Iterator, Sequence

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x5d\x00\x00\x80", b"\x28\xb5\x2f\xfd")
_CANNOT_RUN = (126, 127)  # the shell's statuses for a command that it can't find or start


def function_of(stage: Any, wds: Any) -> Any:
    """The stage without the arguments that are bound to it."""
    if type(stage) is wds.filters.FilterFunction:
        return stage.f
    return stage.func if type(stage) is functools.partial else stage


def reader_at(stages: Sequence[Any], wds: Any) -> Reader | None:
    """The first one or three of these stages, if they turn URLs into samples and do nothing else."""
    tars = wds.tariterators
    first, *others = (function_of(stage, wds) for stage in stages[:3])
    if first is tars.tarfile_samples or _is_own_reader(first):
        return Reader(wds, None, stages[:1])
    if len(others) < 2 or others[0] is not tars.tar_file_expander or not _is_grouper(others[1]):
        return None
    if first is tars.url_opener:
        return Reader(wds, None, stages[:3])
    if type(stages[0]) in (wds.cache.StreamingOpen, wds.cache.FileCache):
        return Reader(wds, stages[0], stages[1:3])
    return None


def _is_own_reader(function: Any) -> bool:
    """Whether it only chains webdataset's opener and expander with a grouper, as open_clip's does."""
    if not inspect.isfunction(function):
        return False
    code = function.__code__
    steps = [step.opname for step in dis.get_instructions(code)]
    if "FOR_ITER" in steps or "MAKE_FUNCTION" in steps:
        return False
    calls = sum(step.startswith("CALL") and "INTRINSIC" not in step for step in steps)
    names = {*code.co_names, *code.co_freevars}
    if "tarfile_samples" in names:
        return calls == 1
    named = [function.__globals__.get(name) for name in code.co_names]
    named += [vars(each).get(name) for each in named if isinstance(each, ModuleType) for name in code.co_names]
    with contextlib.suppress(ValueError):  # a cell may be empty
        named += [cell.cell_contents for cell in function.__closure__ or ()]
    has_grouper = "group_by_keys" in names or any(map(_is_grouper, named))
    return calls == 3 and {"url_opener", "tar_file_expander"} <= names and has_grouper


def _is_grouper(function: Any) -> bool:
    """Whether it makes samples of a tar's files."""
    return inspect.isgeneratorfunction(function) and "fname" in function.__code__.co_consts


class Reader:
    def __init__(self, wds: Any, opener: Any, stages: Sequence[Any]) -> None:
        """With no `opener`, the stages open the shard themselves, with `url_opener`."""
        self._wds = wds
        self._opener = opener
        self._stages = stages
        self.length = len(stages) + (opener is not None)  # in the pipeline

    def samples(self, url: str) -> Iterator[Any]:
        source = _Source(url, lambda: self._open(url)["stream"])
        try:
            if self._opener is not None:
                source.update(**self._open(url))
            items: Any = iter([source])
            for stage in self._stages:
                items = stage(items)
            yield from items
            if "stream" not in source:  # a handler has swallowed the reason
                source.update(**self._open(url))
                raise OSError("the shard could not be opened")
        except GeneratorExit:  # which may come as Python exits, when this module's names are gone
            if "stream" in source:
                source["stream"].abandon()
            raise
        except _PastHandlers as carrier:
            raise carrier.error from carrier.error.__cause__
        finally:
            if "stream" in source:
                source["stream"].close()

    def _open(self, url: str) -> dict[str, Any]:
        if self._opener is None:
            return {"stream": self._wds.gopen(url)}
        opener = copy.copy(self._opener)
        opener.handler = self._wds.reraise_exception
        try:
            (opened,) = opener([url])
        except Exception as error:
            is_download = type(opener) is self._wds.cache.FileCache and not self._wds.cache.islocal(url)
            if is_download and getattr(error, "errno", None) is None:  # or it is the cache's disk that failed
                raise ConnectionError("the shard could not be downloaded to the cache") from error
            raise
        return dict(opened)


class _Source(dict):  # type: ignore[type-arg]
    """A shard as the stages pass it on. `url_opener` adds its stream with `update`."""

    def __init__(self, url: str, reopen: Callable[[], Any]) -> None:
        super().__init__(url=url)
        self._reopen = reopen

    def update(self, *, stream: Any, **others: Any) -> None:  # type: ignore[override]
        super().update(stream=_Watched(stream, self._reopen), **others)


class _PastHandlers(BaseException):
    """Carries an error through `except Exception`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Watched:
    """A shard's bytes. `tarfile` stops at an archive's closing zeros, so it never reads to the end of a whole one."""

    _SECONDS_TO_END = 0.5

    def __init__(self, stream: Any, reopen: Callable[[], Any] | None) -> None:
        self._stream = stream
        self._reopen = reopen
        self._is_compressed = False
        self._has_ended = False
        self.size = 0

    def __str__(self) -> str:
        return str(self._stream)

    def close(self) -> None:
        """A command fails if its last bytes are not read, which is no fault."""
        try:
            self._stream.close()
        except OSError:
            return

    def abandon(self) -> None:
        """A command ends at its next write. If its connection has gone quiet, closing would wait hours for that."""
        command = getattr(self._stream, "proc", None)
        if command is not None:
            command.stdout.close()
            try:
                command.wait(self._SECONDS_TO_END)
            except Exception:
                command.kill()
                command.wait()

    def read(self, size: int) -> bytes:
        try:
            data: bytes = self._stream.read(size)
            if not data:
                self._check_end()
            elif not self.size:
                self._check_start(data)
        except Exception as error:
            raise _PastHandlers(self._failure_of_command() or error) from None
        self.size += len(data)
        return data

    def _check_start(self, data: bytes) -> None:
        self._is_compressed = data.startswith(_COMPRESSED)
        block = data[: tarfile.BLOCKSIZE]
        if not self._is_compressed and len(block) == tarfile.BLOCKSIZE and any(block) and not _is_header(block):
            raise self._damage("the data is not a tar archive")

    def _check_end(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        self._stream.close()  # only now does a pipe wait for its command
        if self._reopen is not None and not self._lacks_only_its_zeros(self._reopen):
            raise self._damage(f"the data ends after {self.size:,} bytes, which is not a whole tar archive")

    def _lacks_only_its_zeros(self, reopen: Callable[[], Any]) -> bool:
        """A writer that was never closed leaves such a shard. A dropped connection would not end there twice."""
        if not self.size or (self.size % tarfile.BLOCKSIZE and not self._is_compressed):
            return False
        again: Any = _Watched(reopen(), None)
        try:
            with tarfile.open(fileobj=again, mode="r|*") as tar:
                while tar.next() is not None:
                    pass
                return bool(again.size == self.size and tar.offset == tar.fileobj.tell())
        except (tarfile.TarError, _PastHandlers):
            return False
        finally:
            again.close()

    def _damage(self, text: str) -> Exception:
        """From anything but a file, it may be an error page or a dropped connection, which is worth a wait."""
        if isinstance(self._stream, (io.BufferedReader, io.FileIO)):
            return tarfile.ReadError(text)
        return ConnectionError(f"{text}. Either the transfer failed or the shard is damaged")

    def _failure_of_command(self) -> Exception | None:
        """In place of webdataset's error, which quotes the command with any token in it."""
        status = getattr(self._stream, "status", None)
        if not hasattr(self._stream, "proc") or status is None or status in self._stream.ignore_status:
            return None
        kind = OSError if status in _CANNOT_RUN else ConnectionError
        return kind(f"the command that reads the shard ended with status {status}, after {self.size:,} bytes")


def _is_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True
