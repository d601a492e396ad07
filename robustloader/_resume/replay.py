"""Taking a map-style loader's sampler to a saved position, with no sample loaded.

The sampler is put back as it was before the epoch, and run again. If it then gives other keys, and has a `state_dict`,
it goes on from its state at the save instead.
"""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Callable, Iterator, Protocol

from .._faults.budget import length_of
from .._fetch.fingerprint import fingerprint_of_keys
from .._fetch.tasks import Task
from .._platform import generators
from . import samplers
from .keeper import Loaded
from .plain import rng_from
from .samplers import Sampling
from .sharing import Share, whole_order

_CHANGED = "It has changed, or it has a state that it doesn't offer through state_dict and load_state_dict."


class Drawer(Protocol):
    """What a replay needs of the iterator."""

    def _draw_from(self, keys: Iterator[Any], batches_before: int = 0, keys_before: int = 0) -> None: ...

    def _next_task(self) -> Task | None: ...


class _OtherKeys(ValueError):
    pass


class SamplerReplay:
    def __init__(self, loaded: Loaded, sampling: Sampling, drawer: Drawer, is_batched: bool) -> None:
        assert loaded.epoch is not None
        self._loaded, self._saved = loaded, loaded.epoch
        self._sampling = sampling
        self._drawer = drawer
        self._is_batched = is_batched
        self._globals = set(samplers.GLOBAL_NAMES) - loaded.seeded_otherwise

    def run(self) -> dict[int, tuple[Task, int]]:
        """Returns the batches that the state refers to, by their index, each with the number of keys before it."""
        fit, state = self._loaded.fit, self._loaded.state
        try:
            found = self._from_the_start()
        except _OtherKeys as other_keys:
            if not fit.is_own or fit.is_shared_anew or (went_on := self._from_its_state(state["sampler"])) is None:
                raise ValueError(*other_keys.args) from None
            return went_on
        share = self._loaded.share(self._sampling.sampler)
        if share is not None and share.skipped:  # the sampler itself is not being iterated
            self._sampling.set_generator_states(state["sampler"]["generators"], self._loaded.seeded_otherwise)
        else:
            self._sampling.catch_up(state["sampler"], self._loaded.seeded_otherwise)
        return found

    def _from_the_start(self) -> dict[int, tuple[Task, int]]:
        saved, sampling, loaded = self._saved, self._sampling, self._loaded
        sampling.put_back(saved["sampler"], but=loaded.seeded_otherwise)
        samplers.restore_globals(saved["rng_before_iter"], self._globals)
        share = loaded.share(sampling.sampler)
        if share is not None and (share.skipped or loaded.fit.is_shared_anew):
            self._before_draw(0)
            self._drawer._draw_from(iter(share.keys_in(self._checked_order())))
        else:
            self._drawer._draw_from(iter(sampling.sampler))
        sampling.set_generator_states(saved["generators_before_first"], but=loaded.seeded_otherwise)
        return {} if loaded.fit.is_shared_anew else self._draw_again(self._before_draw)

    def _before_draw(self, index: int) -> None:
        if index in self._saved["rng_before_draw"]:
            samplers.restore_globals(self._saved["rng_before_draw"][index], self._globals)

    def _checked_order(self) -> list[Any]:
        """The order of all ranks. The saver's share of it must be what the saver had."""
        order, prints = whole_order(self._sampling.sampler), self._saved["key_prints"]
        share = Share(*self._saved["share"])
        for index, keys in enumerate(itertools.islice(share.keys_in(order), self._saved["drawn"])):
            if index in prints and fingerprint_of_keys(keys if share.batch_size else [keys]) != prints[index]:
                raise _OtherKeys(
                    "the rest of the epoch can't be shared out anew: the sampler's order is not the saved one. Its "
                    "seed has changed, or it doesn't deal out its samples as torch's DistributedSampler does."
                )
        return order

    def _draw_again(self, before_draw: Callable[[int], None]) -> dict[int, tuple[Task, int]]:
        saved, found, keys_before = self._saved, {}, 0
        prints, spares = saved["key_prints"], dict(saved["spares"])
        for index in range(saved["drawn"]):
            before_draw(index)
            if (task := self._drawer._next_task()) is None:
                raise _OtherKeys(f"the state is at batch {saved['drawn']} of its epoch, and this sampler gives {index}")
            if self._loaded.fit.is_own and index in prints and fingerprint_of_keys(task.keys) != prints[index]:
                raise _OtherKeys(f"the sampler gives other keys for batch {index} than when it was saved. {_CHANGED}")
            if index in prints or index in spares:
                found[index] = task, keys_before
            keys_before += len(task.keys)
        if saved["sampler_ended"]:  # its last lines may draw, or count the epoch
            before_draw(saved["drawn"])
            self._drawer._next_task()
        return found

    def _from_its_state(self, state: dict[str, Any]) -> dict[int, tuple[Task, int]] | None:
        """None if that state doesn't hold the order either."""
        saved, sampling, drawer = self._saved, self._sampling, self._drawer
        if not state["own"] or saved["outstanding_keys"].keys() != saved["outstanding"].keys():
            return None
        length = length_of(sampling.sampler)
        trial = None if saved["sampler_ended"] else self._try(state, length)
        if trial is not None and (trial != self._try(state, length) or length not in (None, trial[0] + saved["drawn"])):
            if trial[0] != length:
                return None
            sampling.load(state)  # the state has the order, and no position
            drawer._draw_from(iter(sampling.sampler))
            with contextlib.suppress(_OtherKeys):
                return self._draw_again(lambda index: None)
            return None
        found = {}
        for index, (keys, keys_before) in saved["outstanding_keys"].items():
            drawer._draw_from(iter([keys if self._is_batched else keys[0]]), index, keys_before)
            task = drawer._next_task()
            assert task is not None
            found[index] = task, keys_before
        if trial is None:
            sampling.put_back(state)
        else:
            sampling.load(state)
        drawer._draw_from(iter(sampling.sampler if trial else ()), saved["drawn"], saved["keys_drawn"])
        return found

    def _try(self, state: dict[str, Any], length: int | None) -> tuple[int, int]:
        """How many batches the sampler gives from that state, and the fingerprint of the first."""
        self._sampling.load(state)
        generators.restore(rng_from(self._saved["rng"]))
        batches = itertools.islice(self._sampling.sampler, 1 if length is None else length + 1)
        first = list(itertools.islice(batches, 1))
        return len(first) + sum(1 for _ in batches), fingerprint_of_keys(first)
