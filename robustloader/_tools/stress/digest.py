"""A digest of every byte of a batch."""

from __future__ import annotations

import hashlib
import io
import pickle
from typing import Any

import numpy as np
import torch


class _ByContent(pickle.Pickler):
    """Pickles values only. A plain pickle would also record storage addresses and object identity."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            dense = value.detach().cpu()
            dense = dense.dequantize() if dense.is_quantized else dense.to_dense() if dense.is_sparse else dense
            content = dense.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
            return tuple, (["tensor", str(value.dtype), tuple(value.shape), content.tobytes()],)
        if isinstance(value, np.ndarray):
            data = value.tolist() if value.dtype.hasobject else value.tobytes()
            return tuple, (["array", value.dtype.str, value.shape, data],)
        return NotImplemented


def digest(batch: Any) -> bytes:
    file = io.BytesIO()
    pickler = _ByContent(file, 4)
    pickler.fast = True
    pickler.dump(batch)
    return hashlib.sha1(file.getbuffer()).digest()
