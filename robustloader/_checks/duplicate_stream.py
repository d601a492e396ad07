"""`duplicate_stream`: workers give the same sequence of varied items."""

from __future__ import annotations

from .._fetch.stream_history import RAISED, Step
from .._fetch.tasks import Task

_ITEMS_COMPARED = 48
_LEAST_DISTINCT = 4


class DuplicateStream:
    name = "duplicate_stream"

    def __init__(self, workers: int, dataset: str) -> None:
        self._dataset = dataset
        self._first_items: list[list[int]] = [[] for _ in range(workers)]  # fingerprints
        self._have_enough: set[int] = set()

    def observe(self, task: Task) -> bool:
        if task.worker is None or len(self._first_items) < 2:
            return True
        if task.progress is None:  # only an answer from a stream has any
            return not any(self._first_items)
        step, items = Step(*task.progress.step), self._first_items[task.worker]
        for position, fingerprint in step.fingerprints:
            if position == len(items) < _ITEMS_COMPARED:
                items.append(fingerprint)
        if step.position >= _ITEMS_COMPARED or step.facts.get("ended"):
            self._have_enough.add(task.worker)
        return len(self._have_enough) == len(self._first_items)

    def conclude(self) -> str | None:
        workers_by_items: dict[tuple[int, ...], list[int]] = {}
        for worker, items in enumerate(self._first_items):
            workers_by_items.setdefault(tuple(items), []).append(worker)
        for same, workers in workers_by_items.items():
            # Few distinct values, such as labels or a placeholder, can line up in a stream that is split properly.
            if len(workers) > 1 and len(set(same) - {RAISED}) >= max(_LEAST_DISTINCT, len(same) / 3):
                return (
                    f"{len(workers)} workers gave the same first {len(same)} items of {self._dataset}, so the epoch "
                    f"has each item {len(workers)} times. Every worker runs the whole of __iter__, which must take "
                    "only its share: info = torch.utils.data.get_worker_info(), then "
                    "itertools.islice(items, info.id, None, info.num_workers)."
                )
        return None
