"""`robustloader.StatefulDataLoader`."""

from __future__ import annotations

import functools
import numbers
from typing import Any, TypeVar

from .._integrations.lightning import FitLoop, is_read_ahead_by_lightning
from .._resume.fit import shape_of
from .._resume.formats import check_whole, damage_refused, in_latest_format, sealed
from .._resume.iterator import ResumableIterator
from .._resume.keeper import StateKeeper, report_changes
from .._text import show_key
from .loader import DataLoader, extends

_T_co = TypeVar("_T_co", covariant=True)


class StatefulDataLoader(DataLoader[_T_co]):
    """A DataLoader that can be saved at any step and resumed, bit for bit, in another process.

    Args:
        snapshot_every_n_steps: Accepted as in torchdata, and has no effect: the state is exact at every step.
    """

    @extends(DataLoader.__init__)
    def __init__(self, dataset: Any, *args: Any, snapshot_every_n_steps: int | None = 1, **kwargs: Any) -> None:
        steps = snapshot_every_n_steps
        if steps is not None and not (isinstance(steps, numbers.Integral) and steps >= 0):
            raise ValueError(f"snapshot_every_n_steps must be an int, 0 or more, or None, not {show_key(steps)}")
        self.snapshot_every_n_steps = steps
        super().__init__(dataset, *args, **kwargs)

    @functools.cached_property
    def _state_keeper(self) -> StateKeeper:
        return StateKeeper(self)

    def state_dict(self) -> dict[str, Any]:
        """The loader's state as of the last delivered batch."""
        return sealed(self._state_keeper.save(self, self.health._loader_state))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The next iteration goes on from the state. Raises ValueError if the state doesn't fit.

        If the loader has not been iterated, it also puts back the global random generators that it draws from.
        """
        if not state_dict:  # torchdata's way of saying "from the start"
            return
        keeper, loop = self._state_keeper, FitLoop.on_the_stack()
        with damage_refused():
            check_whole(state := in_latest_format(state_dict))
            # A framework may have finished the saved epoch without seeing StopIteration. Accelerate marks the state.
            is_over = loop.has_finished_its_epoch if loop else bool(state_dict.get("_iterator_finished"))
            loaded = keeper.check(self, state, is_over)
        self.close()
        keeper.load(loaded, self.health._loader_state)
        report_changes(loaded, self._protection().options.checked().seeds_samples, shape_of(self))
        if loop is not None:
            loop.follow(self, loaded)

    def close(self) -> None:
        super().close()
        if "_state_keeper" in vars(self):
            self._state_keeper.forget_workers()

    @staticmethod
    def _public_class() -> type:
        return StatefulDataLoader

    def _make_iterator(self) -> ResumableIterator:
        if "_state_keeper" not in vars(self) and (loop := FitLoop.on_the_stack()) is not None:
            self.load_state_dict(loop.state_left_unloaded(self))
        keeper = self._state_keeper
        try:
            iterator = ResumableIterator(self, self._protection(), keeper, is_read_ahead_by_lightning)
        except BaseException:
            keeper.position = None
            raise
        keeper.loaded, keeper.has_iterated = None, True
        return iterator

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the state that was loaded, if any, and no position."""
        state = super().__getstate__()
        if "_state_keeper" in state:
            state["_state_keeper"] = self._state_keeper.without_position()
        return state
