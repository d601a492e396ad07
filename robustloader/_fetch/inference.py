"""Telling inference from training, for `on_error="auto"`. A substitute would give one row another's prediction.

| `next()` is called                                          | A sample that stays bad |
|-------------------------------------------------------------|-------------------------|
| Inside a framework's `predict`                              | Is raised               |
| Inside its training or validation                           | Is replaced             |
| For keys in order, and gradients have never been on for one | Is raised               |
| In any other way                                            | Is replaced             |

The frameworks come first, since Lightning validates with gradients off before it trains, and the Hugging Face Trainer
predicts with them on. Only `note_read` runs for a clean batch.
"""

from __future__ import annotations

import contextlib
import inspect
import operator
import sys
from types import CodeType, FrameType
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from .._faults.errors import LoaderError
from .._faults.records import Failure
from .._observe.loader_state import RecentKeys
from .._observe.messages import original_error
from .._text import show_keys
from .incidents import KNOWN

# Whether each method of a module's `Trainer` predicts. A process that Lightning spawns never enters the public ones.
_LIGHTNING = {"_predict_impl": True, "_fit_impl": False, "_validate_impl": False, "_test_impl": False}
_TRAINERS = {
    "lightning.pytorch.trainer.trainer": _LIGHTNING,
    "pytorch_lightning.trainer.trainer": _LIGHTNING,
    "transformers.trainer": {"predict": True, "train": False, "evaluate": False},
}
_MOST_WRAPPERS = 8
_BATCHES_COMPARED = 8
_ADVICE = (
    'A substitute would give one row another row\'s result, so on_error="auto" raises here. To go on, pass '
    'on_error="replace", and discard the rows that loader.health.substituted(batch_index) lists.'
)

_has_trained = False  # a loader in this process has been read with gradients on


def note_read() -> None:
    global _has_trained
    if not _has_trained and torch.is_grad_enabled():
        _has_trained = not torch.is_inference_mode_enabled()  # `enable_grad` has no effect in that mode


def sign_of_inference(dataset: Any, sampler: Any, recent_keys: RecentKeys, keys: Sequence[Any]) -> str | None:
    """Why the `next()` that is under way is taken for inference, or None if it isn't. `keys` are its batch's."""
    is_predicting = _is_trainer_predicting()
    if is_predicting is not None:
        return "The loader is being read by a Trainer's predict()." if is_predicting else None
    if _has_trained or isinstance(dataset, IterableDataset) or not _reads_in_order(sampler, recent_keys, keys):
        return None
    return "This looks like inference: the loader reads in order, and none has been read with gradients on."


def refusal(origin: str, failures: Sequence[tuple[Any, Failure]], sign: str) -> BaseException:
    """The error for a batch with these bad keys, which is the first one's. `origin` names that sample."""
    if not failures:  # `guarded` yields the substitutes for a run of bad keys together, so they can span batches
        return LoaderError(
            f"{origin}: this batch has a substitute for a bad sample of an earlier one. {sign} {_ADVICE}"
        )
    (_, failure), *others = failures
    note = f"Raised in {origin}"
    if failure.kind.endswith(KNOWN):
        note += ", which is in quarantine and was not loaded again (loader.health.quarantine.release lets it out)"
    if others:
        note += f". Also bad in this batch: {show_keys(key for key, _ in others)}"
    return original_error(failure, f"{note}. {sign} {_ADVICE}")


# The frameworks


def _is_trainer_predicting() -> bool | None:
    """None outside any Trainer. The innermost call decides, since a callback may predict during training."""
    methods: dict[CodeType, bool] = {}
    for module, names in _TRAINERS.items():
        if isinstance(trainer := getattr(sys.modules.get(module), "Trainer", None), type):
            methods.update(_code_of(trainer, names))
    # Frames are known by their code: before Python 3.13, reading `f_locals` keeps the user's tensors alive.
    frame: FrameType | None = sys._getframe(1) if methods else None
    while frame is not None and frame.f_code not in methods:
        frame = frame.f_back
    return None if frame is None else methods[frame.f_code]


def _code_of(trainer: Any, names: Mapping[str, bool]) -> Iterator[tuple[CodeType, bool]]:
    """With the subclasses' own, since one that overrides `predict` often doesn't call the original."""
    for name in names.keys() & vars(trainer).keys():
        code = getattr(inspect.unwrap(vars(trainer)[name]), "__code__", None)
        if code is not None and code.co_name == name:  # or it is a decorator's, which other methods may share
            yield code, names[name]
    for subclass in trainer.__subclasses__():
        yield from _code_of(subclass, names)


# The order of the keys


def is_unshuffled(sampler: Any) -> bool:
    return _shuffles(sampler) is False


def _shuffles(sampler: Any) -> bool | None:
    """None if neither the sampler nor any that it wraps says."""
    shuffles = None
    for _ in range(_MOST_WRAPPERS):
        flag = getattr(sampler, "shuffle", None)
        if flag is True or isinstance(sampler, (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)):
            return True
        if flag is False or isinstance(sampler, (SequentialSampler, range)):
            shuffles = False
        sampler = _wrapped_by(sampler)
    return shuffles


def _wrapped_by(sampler: Any) -> Any:
    shared_out: Any = getattr(sampler, "dataset", None) if isinstance(sampler, DistributedSampler) else None
    if type(shared_out).__name__ == "_DatasetSamplerWrapper":  # Lightning's
        return getattr(shared_out, "_sampler", None)
    inner = getattr(sampler, "sampler", None)
    return getattr(sampler, "batch_sampler", None) if inner is None else inner  # the second is Accelerate's


def _reads_in_order(sampler: Any, recent_keys: RecentKeys, keys: Sequence[Any]) -> bool:
    """A list, or a sampler of the user's own, is in order if its latest keys are rising numbers."""
    if (shuffles := _shuffles(sampler)) is not None:
        return not shuffles
    latest = list(keys)
    with contextlib.suppress(IndexError):  # the epoch has had fewer batches
        for back in range(_BATCHES_COMPARED):
            latest[:0] = recent_keys.of(-1 - back)
    try:
        numbers = [operator.index(key) for key in latest]
    except TypeError:
        return False
    return all(map(operator.lt, numbers, numbers[1:]))
