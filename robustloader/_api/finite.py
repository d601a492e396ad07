"""A ready-made `validate` function."""

from __future__ import annotations

import cmath
import dataclasses
from collections.abc import Mapping, Sequence, Set

import numpy as np
import torch


def all_finite(sample: object) -> bool:
    """Whether the sample is free of NaN and infinity.

    It looks at tensors, arrays and numbers, inside mappings, sequences, sets and dataclasses.
    """
    if isinstance(sample, torch.Tensor):
        return _tensor_is_finite(sample)
    if isinstance(sample, (np.ndarray, np.generic)):
        return _array_is_finite(np.asarray(sample))
    if isinstance(sample, (float, complex)):
        return cmath.isfinite(sample)
    if isinstance(sample, Mapping):
        return all(map(all_finite, sample.values()))
    if isinstance(sample, (Sequence, Set)) and not isinstance(sample, (str, bytes, bytearray)):
        return all(map(all_finite, sample))
    if dataclasses.is_dataclass(sample):
        return all(all_finite(getattr(sample, field.name)) for field in dataclasses.fields(sample))
    return True


def _tensor_is_finite(tensor: torch.Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    if getattr(tensor, "is_nested", False):
        return all(map(_tensor_is_finite, tensor.unbind()))
    if tensor.layout != torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    if tensor.element_size() == 1:  # isfinite lacks some 8-bit floats
        tensor = tensor.float()
    return bool(torch.isfinite(tensor).all())


def _array_is_finite(array: np.ndarray) -> bool:
    if array.dtype.names:
        return all(_array_is_finite(array[name]) for name in array.dtype.names)
    if array.dtype.kind == "O":
        return all(map(all_finite, array.flat))
    return array.dtype.kind not in "fc" or bool(np.isfinite(array).all())
