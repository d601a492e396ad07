"""What a saved state keeps of one worker."""

from __future__ import annotations

from dataclasses import dataclass, field

from .jobs import Landmark
from .rng_state import RngState
from .stream_history import Step, StreamHistory
from .tasks import Task


@dataclass
class SavedWorker:
    rng: RngState | None = None
    history: StreamHistory = field(default_factory=StreamHistory)  # of an earlier epoch, until this one has a batch
    dataset_state: bytes | None = None  # a map-style dataset's pickled `state_dict`, once loading has changed it
    landmark: Landmark | None = None

    def advance(self, task: Task) -> None:
        """Move past a finished task. Safe to repeat."""
        self.rng = task.rng or self.rng
        self.dataset_state = task.dataset_state or self.dataset_state
        if task.landmark is not None:
            first = (self.landmark or task.landmark).first
            self.landmark = task.landmark._replace(keys=[task.keys[at] for at in task.landmark.keys], first=first)
        if task.progress is not None:
            step = Step(*task.progress.step)
            if step.facts.get("epoch", self.history.epoch) != self.history.epoch:
                self.history = StreamHistory()
            self.history.advance(step)
