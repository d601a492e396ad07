"""What becomes of a batch that has bad samples, under each value of `on_error`.

| `on_error` | A sample that fails           | A batch with no good sample |
|------------|-------------------------------|-----------------------------|
| "replace"  | A good one takes its position | Spare samples take its turn |
| "skip"     | It is left out                | It is dropped               |
| "raise"    | Its error is raised, at once  | Can't happen                |

Under "raise" nothing is retried, waited for or quarantined, as in torch. "auto" is "replace", except that in inference
the trainer raises a bad sample's error in place of its batch. Other code asks these rules, and never compares
`on_error` itself.
"""

from __future__ import annotations

from typing import Any, Collection, NamedTuple


class Ruling(NamedTuple):
    """What `next()` does for one job: return its batch, raise an error, or drop the batch and go on to the next."""

    batch: Any = None
    error: BaseException | None = None
    dropped: bool = False


class BatchRules(NamedTuple):
    raises: bool
    replaces: bool
    raises_in_inference: bool = False

    @property
    def may_drop_batches(self) -> bool:
        return not self.raises and not self.replaces

    def none_is_bad(self, has_own_collate: bool) -> bool:
        """Whether a None sample counts as bad. A user's `collate_fn` may filter None out, so it gets the chance to."""
        return not self.raises and not has_own_collate

    def substitutes(self, size: int, bad: Collection[int]) -> dict[int, int]:
        """Map each bad position to a good one. Good positions are used in rotation, to repeat as few as possible."""
        good = [position for position in range(size) if position not in bad] if bad and self.replaces else []
        return {position: good[turn % len(good)] for turn, position in enumerate(sorted(bad))} if good else {}

    def line_up(self, size: int, bad: Collection[int]) -> list[int]:
        """The positions whose samples make the batch, in order."""
        substitutes = self.substitutes(size, bad)
        return [substitutes.get(position, position) for position in range(size) if position not in bad or substitutes]


RULES = {
    "auto": BatchRules(raises=False, replaces=True, raises_in_inference=True),
    "replace": BatchRules(raises=False, replaces=True),
    "skip": BatchRules(raises=False, replaces=False),
    "raise": BatchRules(raises=True, replaces=False),
}
