"""Which errors say that storage is out of reach."""

import errno
import http.client
import socket
import urllib.error
from types import SimpleNamespace

import pytest

from robustloader._faults.causes import is_unreachable


def with_attributes(**attributes):
    error = RuntimeError()
    vars(error).update(attributes)
    return error


def caused_by(cause):
    error = RuntimeError("applying the transform")
    error.__cause__ = cause
    return error


def http_error(status):
    return urllib.error.HTTPError("http://127.0.0.1/a", status, "", {}, None)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ConnectionResetError(), True),
        (socket.timeout(), True),
        (socket.gaierror(-3, "Temporary failure in name resolution"), True),
        (http.client.IncompleteRead(b""), True),
        (OSError(errno.EIO, ""), True),
        (OSError(errno.ESTALE, ""), True),
        (caused_by(TimeoutError()), True),
        (http_error(503), True),
        (http_error(429), True),
        (with_attributes(response=SimpleNamespace(status_code=502)), True),
        (with_attributes(response={"ResponseMetadata": {"HTTPStatusCode": 500}}), True),
        (FileNotFoundError(errno.ENOENT, "", "gone/a.jpg"), True),
        (FileNotFoundError("Unable to open file (name = 'gone/a.h5', errno = 2)"), True),
        (RuntimeError("[Errno 2] No such file or directory: 'gone/a.jpg'"), True),
        (http_error(404), False),
        (FileNotFoundError(errno.ENOENT, "", "here/a.jpg"), False),
        (FileNotFoundError("bucket/a.jpg"), False),
        (OSError("image file is truncated"), False),
        (PermissionError(errno.EACCES, "", "gone/a.jpg"), False),
        (ValueError("'gone/a.jpg' has 503 channels"), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unreachable(error, expected):
    assert is_unreachable(error, lambda path: path.startswith("here/")) == expected
