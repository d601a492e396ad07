"""Sending an exception to the trainer with its class, attributes, frames and causes."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
import traceback
import types
from typing import Any, NamedTuple, Tuple, cast

import tblib

from .._text import show_error, without_secrets
from .errors import RemoteError

_Frame = Tuple[str, str, int]  # file, function, line
_FRAMES_AT_EACH_END = 100  # tblib recurses once per frame
_LONGEST_CHAIN = 20


class PickledError:
    """Holds an exception, and can be pickled whether or not the exception can."""

    def __init__(self, content: BaseException | _Packed) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        content = self._content
        return PickledError, (_pack(content) if isinstance(content, BaseException) else content,)

    def open(self) -> BaseException:
        content = self._content
        return content if isinstance(content, BaseException) else _unpack(content)


def format_error(error: BaseException) -> str:
    try:
        return without_secrets("".join(traceback.format_exception(type(error), error, error.__traceback__)))
    except Exception:  # its class has a __getattr__ that raises something else than AttributeError
        frames = without_secrets("".join(traceback.format_tb(error.__traceback__)))
        return f"Traceback (most recent call last):\n{frames}{show_error(error)}\n"


def add_note(error: BaseException, note: str) -> None:
    notes = vars(error).get("__notes__", [])
    if note in notes:
        return
    with contextlib.suppress(AttributeError):  # a frozen dataclass
        object.__setattr__(error, "__notes__", [*notes, note])
    if sys.version_info < (3, 11):  # these versions print no notes, so show the note as a traceback frame
        frame = _traceback_of([("<robustloader>", note, 1)])
        assert frame is not None
        frame.tb_next = error.__traceback__
        error.with_traceback(frame)


class _Packed(NamedTuple):
    body: bytes | None
    text: str
    frames: list[_Frame]
    cause: _Packed | None
    context: _Packed | None
    suppress_context: bool


def _pack(error: BaseException, above: tuple[BaseException, ...] = ()) -> _Packed:
    chain = (*above, error)

    def link(other: BaseException | None) -> _Packed | None:
        if other is None or len(chain) > _LONGEST_CHAIN or any(other is seen for seen in chain):
            return None
        return _pack(other, chain)

    frames = [
        (frame.f_code.co_filename, frame.f_code.co_name, line or 0)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    del frames[_FRAMES_AT_EACH_END:-_FRAMES_AT_EACH_END]
    cause = link(error.__cause__)
    context = cause if error.__context__ is error.__cause__ else link(error.__context__)
    return _Packed(_pickle_body(error), format_error(error), frames, cause, context, error.__suppress_context__)


def _unpack(packed: _Packed) -> BaseException:
    error: BaseException = RemoteError(f"an error that can't be rebuilt in this process:\n{packed.text}")
    if packed.body is not None:
        with contextlib.suppress(Exception):
            error = pickle.loads(packed.body)
    cause = packed.cause and _unpack(packed.cause)
    context = cause if packed.context is packed.cause else packed.context and _unpack(packed.context)
    object.__setattr__(error, "__cause__", cause)
    object.__setattr__(error, "__context__", context)
    object.__setattr__(error, "__suppress_context__", packed.suppress_context)
    return error.with_traceback(_traceback_of(packed.frames))


def _traceback_of(frames: list[_Frame]) -> types.TracebackType | None:
    nested = None
    for file, function, line in reversed(frames):
        code = {"co_filename": file, "co_name": function}
        frame = {"f_globals": {}, "f_locals": {}, "f_code": code, "f_lineno": line}
        nested = {"tb_frame": frame, "tb_lineno": max(line, 1), "tb_next": nested}
    if nested is None:
        return None
    # tblib's frames link to their callers, whose variables hold the error and the iterator. A generator
    # ends that chain, or the cycle would keep a dropped iterator's workers alive.
    (built,) = (tblib.Traceback.from_dict(each).as_traceback() for each in [nested])
    return cast(types.TracebackType, built)


def _pickle_body(error: BaseException) -> bytes | None:
    """The exception without its frames and causes, if it survives a round trip."""
    own_way = not isinstance(type(error).__reduce__, types.MethodDescriptorType)
    for by_parts in (False, True) if own_way else (True, False):
        with contextlib.suppress(Exception):
            file = io.BytesIO()
            _BodyPickler(file, error, by_parts).dump(error)
            if type(pickle.loads(file.getvalue())) is type(error):
                return file.getvalue()
    return None


class _BodyPickler(pickle.Pickler):
    """With `by_parts`, bypasses the exception's constructor, whose arguments often differ from its `args`."""

    def __init__(self, file: io.BytesIO, error: BaseException, by_parts: bool) -> None:
        super().__init__(file)
        self._error = error
        self._by_parts = by_parts

    def reducer_override(self, obj: Any) -> Any:
        if obj is self._error:
            if self._by_parts:
                return _blank, (type(obj), obj.args), _attributes_of(obj), None, None, _set_attributes
        elif isinstance(obj, BaseException):  # a member of a group, or an attribute
            return _unpack, (_pack(obj, (self._error,)),)
        return NotImplemented


def _attributes_of(error: BaseException) -> dict[str, Any]:
    attributes = dict(vars(error))
    for kind in type(error).__mro__:
        for name, member in vars(kind).items():
            # AttributeError.obj is the object that lacked the attribute, often the whole dataset.
            if isinstance(member, types.MemberDescriptorType) and (kind, name) != (AttributeError, "obj"):
                value = getattr(error, name, None)
                if value is not None or kind.__module__ != "builtins":
                    attributes[name] = value
    return attributes


def _blank(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind, *args)
    object.__setattr__(error, "args", args)
    return error


def _set_attributes(error: BaseException, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError):  # read-only, so __new__ has set it
            object.__setattr__(error, name, value)
