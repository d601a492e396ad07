"""A result as bytes: a pickle, followed by the memory of its arrays, which are then read with one copy."""

from __future__ import annotations

import io
import pickle
import struct
import sys
from typing import Any

import torch

from .._platform.torch_internals import TypedStorage
from .._transport.encoding import is_plain
from .store import ALIGNMENT

_PROTOCOL = 5
_COUNT = struct.Struct("<Q")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        # torch would pickle a storage's address, so that no two results were equal.
        if kind is TypedStorage and str(getattr(value, "_untyped_storage", value).device) == "cpu":
            return _storage, (torch.empty(0, dtype=value.dtype).set_(value),)
        if kind is torch.Tensor and is_plain(value) and not vars(value):
            if not value.numel():
                return _empty, (value.shape, value.dtype)
            order = sorted(range(value.dim()), key=value.stride, reverse=True)  # such as channels last
            dense = value.resolve_conj().resolve_neg().permute(order).contiguous()
            content = dense.reshape(-1).view(torch.uint8).numpy()
            places = sorted(range(len(order)), key=order.__getitem__)
            return _tensor, (pickle.PickleBuffer(content), value.dtype, tuple(dense.shape), places)
        if kind is getattr(sys.modules.get("PIL.Image"), "Image", None) and value.palette is None:
            return _image, (value.mode, value.size, value.info, pickle.PickleBuffer(value.tobytes()))
        return NotImplemented


def _storage(tensor: Any) -> Any:
    return getattr(tensor, "_typed_storage", tensor.storage)()


def _empty(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


def _tensor(content: Any, dtype: torch.dtype, shape: tuple[int, ...], places: list[int]) -> torch.Tensor:
    return torch.frombuffer(content, dtype=dtype).view(shape).permute(places)


def _image(mode: str, size: tuple[int, int], info: dict[Any, Any], content: Any) -> Any:
    from PIL import Image

    image = Image.new(mode, size, None)
    image.frombytes(content)
    image.info = info
    return image


def encode(value: Any, with_memo: bool = True) -> list[Any]:
    """Parts whose lengths are multiples of 8. The first has the number of pieces and their sizes."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, _PROTOCOL, buffer_callback=buffers.append)
    pickler.fast = not with_memo
    pickler.dump(value)
    pieces = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
    parts = []
    for piece in (memoryview(struct.pack(f"<{len(pieces) + 1}Q", len(pieces), *map(len, pieces))), *pieces):
        whole = len(piece) - len(piece) % ALIGNMENT
        parts += [piece[:whole], *[bytes(piece[whole:]).ljust(ALIGNMENT, b"\0")] * (whole < len(piece))]
    return parts


def decode(content: memoryview) -> Any:
    """Its arrays are views of `content`."""
    (count,) = _COUNT.unpack_from(content)
    end, pieces = _COUNT.size * (count + 1), []
    for size in struct.unpack_from(f"<{count}Q", content, _COUNT.size):
        start = end + -end % ALIGNMENT
        pieces.append(content[start : (end := start + size)])
    return pickle.loads(pieces[0], buffers=pieces[1:])


def is_the_same(value: Any, content: memoryview) -> bool:
    fresh = bytearray().join(encode(value))
    if content.tobytes() == fresh:
        return True
    try:  # equal values may differ in which of their parts are one object
        one, other = (b"".join(encode(decode(each), with_memo=False)) for each in (memoryview(fresh), content))
    except Exception:
        return False
    return one == other
