"""Allocates ("steers") the large tensors that a user's `collate_fn` builds in the arena, to save copying them there.

A `TorchFunctionMode` sees each call, at a few microseconds apiece. So it is on only if the first samples
are large or a large batch has had to be copied, and only for as long as it saves more than it costs.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import itertools
import math
import weakref
from typing import Any, Callable, ContextManager, Iterator, Sequence

import torch

from ..._platform import torch_internals
from ..._transport.arena import Arena
from ..._transport.encoding import is_plain
from .stacking import Stacker

_WORTH_STEERING = 512 << 10
_CALL_COSTS = 32 << 10  # as much as copying this many bytes
_BATCHES_ON_TRIAL = 4
_NOT_FOR_THE_ARENA = frozenset({"pin_memory", "names"})
_RESIZERS = frozenset({torch.Tensor.resize_, torch.Tensor.resize_as_, torch.resize_as_})
_TO_NUMPY = frozenset({torch.Tensor.numpy, torch.Tensor.__array__})


class Steering:
    def __init__(self, stacker: Stacker) -> None:
        self._mode = _Mode(stacker) if torch_internals.HAS_FUNCTION_MODES else None
        self._batches = self._profit = 0
        self._has_looked = False

    def __call__(self, samples: Any) -> ContextManager[Any]:
        if not self._has_looked:
            self._has_looked = True
            if type(samples) is list and samples and len(samples) * _tensor_bytes(samples[0]) >= _WORTH_STEERING:
                self._batches = 1
        mode = self._mode
        # A tensor that the collate_fn has kept may be resized in any later batch.
        if mode is not None and self._batches and (mode.steers or mode.handles):
            return self._under(mode)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _under(self, mode: _Mode) -> Iterator[None]:
        try:
            with torch_internals.unnoticed(mode), mode:
                yield
        except RuntimeError as error:
            # A storage was resized directly, which no mode can intercept; the retry uses ordinary memory.
            if _is_refusal_to_grow(error):
                mode.steers = False
            raise

    def note_batch(self, arena: Arena) -> None:
        """Call it once the batch is sealed."""
        mode, copied = self._mode, arena.copied
        if mode is None or not mode.steers or not (self._batches or copied >= _WORTH_STEERING):
            return
        if self._batches:
            self._profit += min(mode.steered, arena.lent_bytes) - copied - _CALL_COSTS * mode.calls
        self._batches, mode.steered, mode.calls = self._batches + 1, 0, 0
        if self._batches > _BATCHES_ON_TRIAL and self._profit <= 0:
            mode.steers = False


class _Mode(torch_internals.FunctionMode):  # type: ignore[misc]
    """Each rule returns None for a call whose values and strides it can't reproduce exactly."""

    def __init__(self, stacker: Stacker) -> None:
        super().__init__()
        self._stacker = stacker
        self.steers = True
        self.steered = self.calls = 0
        self.handles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # of steered storages
        self._rules: dict[Any, Callable[..., torch.Tensor | None]] = {
            torch.stack: self._stack,
            **dict.fromkeys((torch.cat, torch.concat), self._cat),
            torch_internals.pad_sequence: self._pad,
            **dict.fromkeys((torch.zeros, torch.ones), self._constant),
            **dict.fromkeys((torch.Tensor.new_zeros, torch.Tensor.new_ones), self._constant_like),
            torch.full: self._full,
            torch.Tensor.new_full: self._full_like,
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        kwargs = kwargs or {}
        if function in _RESIZERS or "out" in kwargs:
            return self._call_that_may_resize(function, args, kwargs)
        if function in _TO_NUMPY:  # a tensor with a numpy view must not be moved; torch refuses to grow one too
            self.handles.pop(_storage_address(args[0]), None)
        rule = self._rules.get(function) if self.steers else None
        if rule is not None and _NOT_FOR_THE_ARENA.isdisjoint(kwargs) and all(kind is torch.Tensor for kind in types):
            with contextlib.suppress(Exception):  # the user should see the error that torch's own code gives
                if (result := rule(function, *args, **kwargs)) is not None:
                    return result
        return function(*args, **kwargs)

    def _call_that_may_resize(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A block can't grow, so a steered tensor that needs to is moved to ordinary memory.

        Only torch knows what size an `out=` needs, so the call is tried first. torch raises before it computes
        anything or draws a random number.
        """
        given = args[:1] if function in _RESIZERS else kwargs["out"]
        targets = given if isinstance(given, (tuple, list)) else [given]
        steered = [(each, _geometry(each)) for each in targets if _storage_address(each) in self.handles]
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if not (steered and _is_refusal_to_grow(error)):
                raise
        self.steers = False
        for tensor, geometry in steered:
            _set(tensor, tensor.untyped_storage(), geometry)  # the refused call may have changed its shape
        for tensor, _ in steered:
            if _storage_address(tensor) in self.handles:
                _move_to_ordinary_memory(tensor)
        return function(*args, **kwargs)

    def _empty(self, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor | None:
        size = math.prod(shape) * like.element_size()
        if size < _WORTH_STEERING or min(shape) <= 0:
            return None
        self.steered += size
        return self._stacker.empty(shape, like.dtype, size, self.handles)

    def _stack(self, stack: Any, tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor | None:
        shape = list(tensors[0].shape)
        shape.insert(range(len(shape) + 1)[dim], len(tensors))
        return self._join(stack, tensors, dim, shape)

    def _cat(self, cat: Any, tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor | None:
        shape = list(tensors[0].shape)
        shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
        return self._join(cat, tensors, dim, shape)

    def _join(self, join: Any, tensors: Sequence[torch.Tensor], dim: int, shape: list[int]) -> torch.Tensor | None:
        first = tensors[0]
        # Otherwise torch may treat the inputs as channels-last, and give the result that layout.
        is_row_major = len(shape) < 4 or (first.is_contiguous() and 1 not in first.shape[1:] and 1 not in shape)
        out = self._empty(shape, first) if is_row_major and _are_alike(tensors) else None
        return None if out is None else join(tensors, dim, out=out)

    def _pad(
        self, _: Any, sequences: Sequence[torch.Tensor], batch_first: bool, value: float, side: str = "right"
    ) -> torch.Tensor | None:
        first, lengths = sequences[0], [sequence.shape[0] for sequence in sequences]
        longest, rest = max(lengths), first.shape[1:]
        is_worth_a_loop = longest * math.prod(rest) * first.element_size() >= 2 * _CALL_COSTS
        if not (is_worth_a_loop and side == "right" and _are_alike(sequences)):
            return None
        if any(sequence.shape[1:] != rest for sequence in sequences):
            return None
        out = self._empty((len(lengths), longest, *rest) if batch_first else (longest, len(lengths), *rest), first)
        if out is not None and batch_first and repr(float(value)) == "0.0" and all(map(_is_its_bytes, sequences)):
            _pad_with_zero_bytes(out, sequences)
        elif out is not None:
            for row, sequence, length in zip(out.unbind(0 if batch_first else 1), sequences, lengths):
                row[:length].copy_(sequence)
                row[length:].fill_(float(value))
        return out

    def _filled(self, shape: Sequence[int], scalar: torch.Tensor) -> torch.Tensor | None:
        """`scalar` is what the same call gives for no dimensions."""
        is_ordinary = is_plain(scalar) and all(type(size) is int for size in shape)
        out = self._empty(shape, scalar) if is_ordinary else None
        return None if out is None else out.fill_(scalar)

    def _constant(self, make: Any, *shape: Any, **options: Any) -> torch.Tensor | None:
        return self._filled(_shape_in(shape), make((), **options))

    def _constant_like(self, make: Any, like: torch.Tensor, *shape: Any, **options: Any) -> torch.Tensor | None:
        return self._filled(_shape_in(shape), make(like, (), **options))

    def _full(self, make: Any, shape: Any, *value: Any, **options: Any) -> torch.Tensor | None:
        return self._filled(shape, make((), *value, **options))

    def _full_like(self, make: Any, like: torch.Tensor, shape: Any, *value: Any, **options: Any) -> torch.Tensor | None:
        return self._filled(shape, make(like, (), *value, **options))


def _is_refusal_to_grow(error: RuntimeError) -> bool:
    return "not resizable" in str(error)


def _storage_address(tensor: Any) -> int:
    """The address of the tensor's storage, or 0. Unlike `data_ptr()`, this works for a tensor resized to zero."""
    try:
        return torch.Tensor.untyped_storage(tensor).data_ptr()
    except Exception:  # a subclass may raise anything
        return 0


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _set(tensor: torch.Tensor, storage: Any, geometry: tuple[Any, ...]) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.set_(storage, *geometry)


def _move_to_ordinary_memory(tensor: torch.Tensor) -> None:
    """Move the tensor and all others on its storage, so that they still share it. Only a gc search can find them."""
    address, copy = _storage_address(tensor), tensor.untyped_storage().clone()
    others = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    for each in (tensor, *others):
        if _storage_address(each) == address:
            _set(each, copy, _geometry(each))


def _tensor_bytes(sample: Any, depth: int = 2) -> int:
    """A quick estimate of the size of a sample's tensors, which runs none of the user's code."""
    if type(sample) is torch.Tensor:
        return sample.numel() * sample.element_size() if is_plain(sample) else 0
    parts = sample.values() if type(sample) is dict else sample if type(sample) in (tuple, list) else ()
    return sum(_tensor_bytes(part, depth - 1) for part in itertools.islice(parts, 64)) if depth else 0


def _is_its_bytes(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _pad_with_zero_bytes(out: torch.Tensor, sequences: Sequence[torch.Tensor]) -> None:
    width = out.element_size()
    start, row = out.data_ptr(), out.stride(0) * width
    for sequence in sequences:
        size = sequence.numel() * width
        ctypes.memmove(start, sequence.data_ptr(), size)
        ctypes.memset(start + size, 0, row - size)
        start += row


def _shape_in(arguments: tuple[Any, ...]) -> Sequence[int]:
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], (list, tuple)) else arguments


def _are_alike(tensors: Sequence[torch.Tensor]) -> bool:
    dtype, dimensions = tensors[0].dtype, tensors[0].ndim
    return all(each.dtype is dtype and each.ndim == dimensions and is_plain(each) for each in tensors)
