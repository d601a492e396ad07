"""Fetching from a map-style dataset: load the samples, check them, and collate them."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Mapping
from typing import Any

from ..._core import shapes
from ..._core.answers import (
    Answer,
    Batch,
    BatchError,
    Faults,
    NoGoodSample,
    Outage,
    Ready,
    SpareBatch,
    TrialResult,
    as_flawed,
)
from ..._core.jobs import Job, Purpose
from ..._core.rng_state import RngState
from ..._faults.budget import length_of
from ..._faults.pickled_error import PickledError
from ..._faults.records import WHOLE_BATCH, Phase
from ..._platform import generators
from ..._transport.messages import FindPosition
from .. import failures
from ..assembly import Assembler, Packaging
from ..attempts import try_known_good
from ..draft import Draft, duplicate
from ..heartbeat import Heartbeat, RaiseError, StorageDown
from ..interface import Fetcher
from ..spec import LoaderSpec
from .dataset_state import DatasetState
from .loading import Batched, KeyLoader, StartOver, are_samples
from .review import KnownGoodBatch, SampleReview

_BATCHES_HELD = 4  # how long samples are held after a fault, since the trainer may ask for that batch again
_MOST_RESTARTS = 8  # of one batch, in addition to one for each sample


class KeyFetcher(Fetcher):
    def __init__(self, spec: LoaderSpec, heartbeat: Heartbeat, packaging: Packaging) -> None:
        self._spec = spec
        self._heartbeat = heartbeat
        self._assembler = Assembler(spec, heartbeat, packaging)
        self._loader = KeyLoader(spec, heartbeat, self._assembler.own_collate)
        self._known_good_keys = self._loader.known_good_keys
        self._first_loads = self._loader.first_loads
        self._known_good_batch = KnownGoodBatch(heartbeat, self._loader, self._assembler)
        self._dataset_state = DatasetState(spec, heartbeat)
        self._state: bytes | None = None
        self._first_rng = generators.capture()
        self._epoch = -1
        self._is_new = True
        self._held_batches: deque[list[Any]] = deque()
        self._loads_repeat: bool | None = None
        self._spares: list[tuple[Any, Any]] = []  # keys and samples, kept only if a second load would differ

    def fetch(self, job: Job, keys: Any, start: RngState) -> Answer:
        if job.known_good_keys or job.good_batch:
            self._known_good_keys.given, self._known_good_batch.given = job.known_good_keys, job.good_batch
        if job.epoch != self._epoch:
            self._epoch, self._spares = job.epoch, []
            self._first_loads.clear()
        answer = self._fetch_first(job, keys, start) if self._is_new else self._fetch_seeded(job, keys, start)
        if self._dataset_state.is_kept:
            if job.seeds is not None:  # the state may include the generators, which make no difference then
                generators.restore(self._first_rng)
            self._state = self._dataset_state.read_if_changed()
        return answer

    def take_state(self) -> bytes | None:
        state, self._state = self._state, None
        return state

    def inherit_state(self, state: bytes | None) -> None:
        self._dataset_state.inherited = state

    def _fetch_first(self, job: Job, keys: Any, start: RngState) -> Answer:
        """A dataset may make or seed its own generators on first use, so they are looked for again after that."""
        held = generators.current.held
        if held.inherited:
            with contextlib.suppress(RaiseError):  # the job itself will meet the same error
                self._known_good_batch.current_failure()
            held.find()
            held.write(held.inherited)
            start = generators.capture()
        try:
            self._dataset_state.load_inherited()
        except RaiseError as raised:
            return raised.answer
        answer = self._fetch_seeded(job, keys, start)
        if not isinstance(answer, Outage):
            self._is_new, held.inherited = False, ()
            held.find()
        return answer

    def _fetch_seeded(self, job: Job, keys: Any, start: RngState) -> Answer:
        if job.seeds is not None and self._loader.load_many is not None:
            self._loader.seed_sample(job, 0)
            start = generators.capture()
        if job.side_seed is None or job.seeds is not None:
            return self._fetch(job, keys, start)
        with generators.preserved():
            generators.seed(self._spec.base_seed, job.side_seed)
            return self._fetch(job, keys, generators.capture())

    def find_position(self, request: FindPosition, keys: Any, rng: RngState) -> Answer:
        return Ready()  # each job has its keys

    def _fetch(self, job: Job, given: Any, start: RngState) -> Answer:
        is_one_key = not self._spec.batched and job.purpose < Purpose.TRIAL
        keys = [given] if is_one_key else given if type(given) is list else list(given)
        self._known_good_keys.nearby, self._known_good_keys.were_lacking = keys, False
        try:
            if job.check_first:
                self._check_storage(job)
            answer = self._serve(job, keys, given, start) if job.purpose else self._make(job, keys, given, start)
        except RaiseError as raised:
            return raised.answer
        except StorageDown as outage:
            generators.restore(start)
            return Outage(outage.failure)
        if self._known_good_keys.were_lacking and isinstance(answer, (NoGoodSample, BatchError)):
            answer.unchecked = True
        return answer

    def _make(self, job: Job, keys: list[Any], given: Any, start: RngState) -> Answer:
        if job.sift:
            self._sift(job, keys)
        review = SampleReview(self._heartbeat, self._loader, self._known_good_batch, job, keys, start)
        for _ in range(len(keys) + _MOST_RESTARTS):
            try:
                return self._make_once(job, keys, given, start, review)
            except StartOver:
                generators.restore(start)
        raise RaiseError(
            RuntimeError("gave up on this batch: its samples keep alternating between loading and failing")
        )

    def _make_once(self, job: Job, keys: list[Any], given: Any, start: RngState, review: SampleReview) -> Answer:
        draft: Draft | Answer
        if job.redraws:
            self._loader.redraw(job, WHOLE_BATCH)
        if self._loader.load_many is not None:
            draft = self._load_together(job, keys, given)
        elif job.purpose == Purpose.SPARES and not self._loads_repeat:  # these keys may still be due in their own batch
            draft = self._loader.load_carefully(
                job, keys, Draft([], job.avoid), load=self._first_loads.load_out_of_turn
            )
        else:
            draft = self._loader.load(job, keys, start)
        if not isinstance(draft, Draft):
            return draft
        if draft.failures:
            if self._known_good_keys.were_lacking and not job.is_first_batch:
                self._confirm_unchecked(job, keys, draft)
            if job.after_outage and job.once:
                self._check_storage(job)  # a second outage may have begun since the first check
        return self._finish(job, keys, draft, review)

    def _finish(self, job: Job, keys: list[Any], draft: Draft, review: SampleReview) -> Answer:
        if job.usual_form:
            draft.usual_form = job.usual_form
        if self._assembler.validates:
            self._loader.seed_batch(job)
        self._assembler.screen(draft, review)
        if job.round_trip:
            self._assembler.blame_unsendable(draft)
        if draft.held:
            self._loader.hold(keys, draft)
        candidates = self._copy_before_collating(draft)
        if self._assembler.own_collate:
            self._loader.seed_batch(job)
        answer = self._assembler.assemble(draft, review)
        if review.retried and isinstance(answer, Batch):
            answer = as_flawed(answer)
            answer.faults.cured += [each for each in review.retried.items() if each[0] not in draft.bad]
        if isinstance(answer, Batch) and keys:
            self._note_good(keys, draft, candidates)
        if (draft.held or self._held_batches) and job.side_seed is None:
            self._release_old(keys if draft.held else [])
        return answer

    def _copy_before_collating(self, draft: Draft) -> dict[int, Any]:
        """Snapshots of the samples to keep as the reference or as spares, should the batch turn out good."""
        if self._first_loads.reference is not None and self._loads_repeat is not False:
            return {}
        kept = list(draft.good().items())[: None if self._loads_repeat is False else 1]
        if self._heartbeat.in_worker and not self._assembler.own_collate and self._loads_repeat is not False:
            return {position: self._first_loads.uncopied(sample) for position, sample in kept}
        return {position: self._first_loads.held_form(sample, plain_only=True) for position, sample in kept}

    def _note_good(self, keys: list[Any], draft: Draft, candidates: dict[int, Any]) -> None:
        good_keys = self._known_good_batch.own = [keys[position] for position in draft.good()] if draft.bad else keys
        self._known_good_keys.note(good_keys[0])
        if candidates:
            kept = [
                (keys[at], held) for at, held in candidates.items() if at not in draft.bad and held.live is not None
            ]
            if kept and not draft.redrawn and not draft.cured:
                self._first_loads.note_reference(*kept[0])
                self._spares = [(key, held.intact) for key, held in kept]

    def _release_old(self, keys: list[Any]) -> None:
        held = self._held_batches
        held.append(keys)
        if len(held) > _BATCHES_HELD:
            for key in held.popleft():
                self._first_loads.forget(key)
        if not any(held):
            held.clear()

    # Through `__getitems__`

    def _load_together(self, job: Job, keys: list[Any], given: Any) -> Draft | Answer:
        """Load through `__getitems__`. Samples are loaded one by one only to find the bad ones."""
        draft = Draft([], job.avoid, job.once)
        for position in sorted(job.redraws.keys() - {WHOLE_BATCH}) if job.redraws else ():
            self._loader.redraw(job, position)
        start = generators.capture()
        if not job.avoid:
            has_loaded, samples = self._loader.load_together(job, given, draft, start)
            if has_loaded:
                return self._adopt(samples, keys, draft, start)
        self._loader.load_carefully(job, keys, draft)
        if not draft.good():
            return draft
        if (draft.bad or draft.redrawn) and not any(isinstance(sample, Batched) for sample in draft.samples):
            self._load_good_ones_together(keys, draft)
            return draft
        if draft.bad and self._spec.validate is not None:
            draft.samples = [each.content[0] if isinstance(each, Batched) else each for each in draft.samples]
            self._assembler.screen(draft)
        return self._load_together_again(keys, given, draft, start)

    def _load_good_ones_together(self, keys: list[Any], draft: Draft) -> None:
        """Reload the good samples in one call if their shapes differ, since `__getitems__` may pad within a call."""
        good = {position: sample for position, sample in draft.good().items() if sample is not None}
        forms = list(map(shapes.form_of, good.values()))
        if any(form != forms[0] for form in forms):
            together = Draft([])
            samples, error = self._loader.call_getitems([keys[position] for position in good], together)
            if error is None and are_samples(samples, len(good)):
                together.take(samples)
                for position, sample in zip(good, together.samples):
                    draft.samples[position] = sample

    def _load_together_again(self, keys: list[Any], given: Any, draft: Draft, start: RngState) -> Draft | Answer:
        """Call `__getitems__` again, when every sample has loaded alone or when it makes the batch itself."""
        if draft.bad and not draft.good():
            return draft
        rules = self._spec.options.rules
        substitutes = rules.substitutes(len(keys), draft.bad)
        if draft.bad:
            given = [keys[position] for position in rules.line_up(len(keys), draft.bad)]
        generators.restore(start)
        samples, error = self._loader.call_getitems(given, draft)
        if error is not None:
            samples = self._draw_together_again(given, draft, start, error)
        if draft.bad:
            return self._collate_whole(samples, draft, substitutes)
        return self._adopt(samples, keys, draft, start)

    def _draw_together_again(self, given: Any, draft: Draft, start: RngState, error: BaseException) -> Any:
        failure = failures.from_error("error", error)
        if self._known_good_keys.current_failure(self._first_loads.probe):
            raise StorageDown(failure)
        for _ in self._loader.attempts.new_draws(failure) if generators.capture() != start else ():
            samples, failed = self._loader.call_getitems(given, draft)
            if failed is None:
                self._loader.attempts.note_cure_by_draw(failure)
                draft.redrawn = draft.redrawn or [(WHOLE_BATCH, failure)]
                return samples
        raise RaiseError(error)

    def _adopt(self, result: Any, keys: list[Any], draft: Draft, start: RngState) -> Draft | Answer:
        self._heartbeat.show_passed(1)
        if are_samples(result, len(keys)):
            draft.take(result)
            return draft
        if self._spec.validate is not None:
            if isinstance(result, Mapping) or length_of(result) != len(keys):
                raise RaiseError(TypeError("validate needs __getitems__ to return one sample for each key"))
            draft.take(list(result))
            self._assembler.screen(draft)
            if draft.bad:
                return self._load_together_again(keys, keys, draft, start)
        if keys:
            self._known_good_keys.note(keys[0])
        return self._collate_whole(result, draft, {})

    def _collate_whole(self, content: Any, draft: Draft, substitutes: dict[int, int]) -> Answer:
        batch, error = self._heartbeat.attempt(self._assembler.collate, content)
        if error is not None:
            return BatchError(PickledError(error))
        return draft.as_batch(batch, substitutes)

    # Checks for an outage or a crashing sample

    def _confirm_unchecked(self, job: Job, keys: list[Any], draft: Draft) -> None:
        """Recheck samples that failed before any key was known to be good: an outage may have been just ending."""
        first_good = next(iter(draft.good()), 0)
        doubted = [at for at in draft.failures if at < first_good and at not in job.once]
        self._loader.hold(keys, draft)
        with generators.preserved():
            for position in doubted:
                generators.restore(draft.rng_before.get(position) or generators.capture())
                self._heartbeat.beat(Phase.LOADING, position)
                _, error = self._heartbeat.attempt(self._first_loads.probe, keys[position])
                if error is None or self._known_good_keys.current_failure(self._first_loads.probe, [keys[position]]):
                    raise StorageDown(draft.failures[position])

    def _check_storage(self, job: Job) -> None:
        """Take a good sample through every step. If that hangs or crashes too, the heartbeat shows it."""
        for _ in range(1 + self._spec.options.retries):
            outage = self._known_good_keys.current_failure(
                self._first_loads.probe
            ) or self._known_good_batch.current_failure(size=len(self._known_good_keys.nearby))
            if outage is None or not job.after_outage:
                return
        assert outage is not None
        raise StorageDown(outage)

    def _sift(self, job: Job, keys: list[Any]) -> None:
        """Run each sample through every step alone, so that the heartbeat names the one that kills the worker."""
        self._heartbeat.show_passed(0)
        with generators.preserved():
            for position, key in enumerate(keys):
                if position not in job.avoid:
                    self._loader.seed_sample(job, position)
                    self._loader.redraw(job, position)
                    self._known_good_batch.failure_of([key], Phase.SIFTING, position)
                    self._heartbeat.show_passed(position + 1)

    # Side jobs

    def _serve(self, job: Job, keys: list[Any], given: Any, start: RngState) -> Answer:
        if job.purpose == Purpose.TRIAL:
            return self._try_keys(job, keys)
        if job.purpose == Purpose.PAUSE:
            self._heartbeat.pause(job.pause)
            return TrialResult(Faults(), any_loaded=False)
        if job.purpose == Purpose.AWAIT:
            if (failure := self._known_good_batch.failure_of_any(keys)) is not None:
                raise StorageDown(failure)
            return TrialResult(Faults(), any_loaded=True)
        if self._loads_repeat is None and self._first_loads.reference is not None:
            try_known_good(self._heartbeat, self._see_if_loads_repeat)
        if self._loads_repeat is not False or not self._spares:
            return self._make(job, keys, given, start)
        spares = [self._spares[position % len(self._spares)] for position in range(len(keys))]
        self._loader.seed_batch(job)
        answer = self._assembler.assemble(Draft([duplicate(sample) for _, sample in spares]))
        return (
            SpareBatch(answer.content, [key for key, _ in spares]) if type(answer) is Batch else NoGoodSample(Faults())
        )

    def _see_if_loads_repeat(self) -> None:
        self._loads_repeat = self._heartbeat.attempt(self._first_loads.loads_repeat)[0]

    def _try_keys(self, job: Job, keys: list[Any]) -> Answer:
        job = job._replace(once=range(len(keys)))
        draft = self._loader.load_carefully(job, keys, Draft([], job.avoid), load=self._first_loads.load_out_of_turn)
        self._assembler.screen(draft)
        samples = {at: each for at, each in draft.good().items() if not isinstance(each, Batched)}
        forms = {position: shapes.form_of(sample) for position, sample in samples.items()}
        if self._first_loads.reference is not None:
            self._assembler.blame_misfits(draft, samples, self._first_loads.reference[1].intact)
        elif samples:  # nothing is known to collate, so only a hang or a crash would tell anything
            self._heartbeat.beat(Phase.BATCH)
            self._heartbeat.attempt(self._assembler.collate_alone, list(samples.values()))
        return TrialResult(Faults(draft.failures, forms=forms), any_loaded=bool(draft.good()))
