"""A position for a webdataset pipeline, from which it goes on with no sample repeated or lost.

A pipeline is a list of stages, which is run once for each **pass**; `with_epoch` and `repeat` make several.

    the listing           a list of shards, shuffled and split       run again in a recovery, which opens no shard
    the reader            URLs to samples                            run for each shard, through `guarded`
    the stages after it   filters, shuffles and `batched`            run as they are, with a ticket for each sample

A **ticket** is a sample's shard and its number there. It is handed in when the sample leaves the pipeline or a filter
drops it, and a shard is finished once it has been read and all its tickets are in. The position is the number of
shards listed, and the tickets handed in for those that are unfinished. A recovery reads those shards again, so
whatever the buffers held is delivered after all, though in another order.
"""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import os
import sys
import zlib
from collections import deque
from typing import Any, Callable, Iterator, List, NamedTuple, Sequence, Tuple

from ..._fetch.heartbeat import broken
from ..._fetch.stream.guard import draws_nothing, guarded
from ..._platform import generators
from .shards import Reader, function_of, reader_at

# These give at most one item for each that they take, before they take the next.
_FILTERS = (
    *("_associate", "_decode", "_extract_keys", "_info", "_log_keys", "_map", "_map_dict", "_map_tuple"),
    *("_rename", "_rename_keys", "_rsample", "_select", "_to_tuple", "_xdecode"),
)
_PIPELINE_METHODS = ("__iter__", "iterator", "iterator1", "invoke")
_LONGEST_BAD_RUN = 100  # with more, the stage is at fault, and an endless pipeline would never give a batch
_ORDER_HAS_CHANGED = (
    "The webdataset pipeline lists other shards than it did before, or lists them in another order, so its position "
    "can't be found again. Keep the URLs and the numbers of ranks and workers, and seed any stage that shuffles shards."
)

_Tickets = List[Tuple["_Shard", int]]
_Ticketed = Iterator[Tuple[_Tickets, Any]]


def adapt(dataset: Any) -> Any | None:
    """What to iterate in place of a webdataset pipeline. None for any other dataset, or a shape that isn't known."""
    wds = sys.modules.get("webdataset")
    if wds is None:
        return None
    try:
        shape = _shape_of(dataset, wds)
    except (AttributeError, TypeError):  # a version with other parts, or a stage with wrong arguments
        return None
    return None if shape is None else _Adapter(dataset, shape, wds)


# Recognising a pipeline


class _Shape(NamedTuple):
    listing: list[Any]
    reader: Reader
    followed: list[tuple[str, Any]]  # the stages after the reader, each with its kind
    rest: list[Any]  # from the first that makes many items of one, which tickets can't follow
    is_resampled: bool


def _shape_of(dataset: Any, wds: Any) -> _Shape | None:
    stages = _stages_of(dataset, wds)
    if not stages or not _is_list_of_shards(stages[0], wds):
        return None
    for at in range(1, len(stages)):
        if (reader := reader_at(stages[at:], wds)) is not None:
            break
    else:
        return None
    listing, later = stages[:at], stages[at + reader.length :]
    kinds = [_kind_of(stage, wds) for stage in later]
    if "unknown" in kinds or not all(_can_be_listed_again(stage, wds) for stage in listing[1:]):
        return None
    end = kinds.index("split") if "split" in kinds else len(kinds)
    is_resampled = hasattr(stages[0], "nshards") or any(
        function_of(stage, wds) is wds.shardlists.resampled_ for stage in listing
    )
    return _Shape(listing, reader, list(zip(kinds, later[:end])), later[end:], is_resampled)


def _stages_of(dataset: Any, wds: Any) -> list[Any] | None:
    plain = wds.DataPipeline
    if not isinstance(dataset, plain) or any(name in vars(dataset) for name in _PIPELINE_METHODS):
        return None
    if any(getattr(type(dataset), name) is not getattr(plain, name) for name in _PIPELINE_METHODS):
        return None
    if hasattr(dataset, "state_dict"):  # a subclass with a position of its own
        return None
    stages = list(dataset.pipeline)
    if stages and (inner := _stages_of(stages[0], wds)) is not None and stages[0].repetitions == 1:
        return inner + stages[1:]
    return stages


def _is_list_of_shards(source: Any, wds: Any) -> bool:
    """Unlike a queue or a watched folder, it can be read again."""
    if type(source) is list:
        urls = [each.get("url") if isinstance(each, dict) else each for each in source]
    elif type(source) is wds.SimpleShardList or isinstance(getattr(source, "nshards", None), int):
        urls = source.urls  # open_clip has a resampler of its own, with the attributes of webdataset's
    else:
        return False
    return isinstance(urls, list) and set(map(type, urls)) == {str} and "-" not in urls


def _can_be_listed_again(stage: Any, wds: Any) -> bool:
    """A stage of the user's is let through, since a recovery checks the list against a digest."""
    function, tars = function_of(stage, wds), wds.tariterators
    if function is wds.filters._shuffle:
        return type(stage) is wds.filters.FilterFunction and _arguments_of(stage)["rng"] is None
    return not any(function is each for each in (tars.url_opener, tars.tar_file_expander, tars.group_by_keys))


def _kind_of(stage: Any, wds: Any) -> str:
    filters = wds.filters
    if type(stage) is filters.detshuffle:
        return "shuffle"
    if stage is wds.compat.check_empty or stage is wds.shardlists.non_empty:
        return "check"
    if type(stage) is not filters.FilterFunction:
        return "unknown"
    kinds = {"_shuffle": "shuffle", "_batched": "batch", "_unbatched": "split", "_unlisted": "split"}
    kinds.update(dict.fromkeys(_FILTERS, "filter"))
    return next((kind for name, kind in kinds.items() if stage.f is getattr(filters, name, None)), "unknown")


def _arguments_of(stage: Any) -> dict[str, Any]:
    """By name, with the defaults, and without the stage's input."""
    bound = inspect.signature(stage.f).bind(None, *stage.args, **stage.kw)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


# The position


class _Adapter:
    def __init__(self, dataset: Any, shape: _Shape, wds: Any) -> None:
        self._new_epoch = functools.partial(_Epoch, dataset, shape, wds)
        self._epoch: _Epoch | None = None
        self._loaded: dict[str, Any] | None = None
        self.loses_items = bool(shape.rest)

    def __iter__(self) -> Iterator[Any]:
        state, self._loaded = self._loaded, None
        self._epoch = self._new_epoch(state or {})
        return self._epoch.open()

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return self._loaded
        return {} if self._epoch is None else self._epoch.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state


class _Epoch:
    """It holds no iterator, so that the shard is closed as soon as the loader drops that."""

    def __init__(self, dataset: Any, shape: _Shape, wds: Any, state: dict[str, Any]) -> None:
        self._new_pass = functools.partial(_Pass, dataset.invoke, shape, wds)
        self._repetitions: int = dataset.repetitions
        self._length: int | None = dataset.nsamples if dataset.repetitions != 1 and dataset.nsamples > 0 else None
        self._given: int = state.get("given", 0)
        self._passes: int = state.get("passes", 0)  # finished
        self._pass = self._new_pass(state.get("pass"))  # the one that gave the latest item

    def state(self) -> dict[str, Any]:
        return {"given": self._given, "passes": self._passes, "pass": self._pass.state()} if self._given else {}

    def open(self) -> Iterator[Any]:
        # Even if no item is left, this takes the stages' counters to where the next epoch needs them.
        resumed = self._pass.open() if self._given else None
        left = None if self._length is None else max(0, self._length - self._given)
        return itertools.islice(self._items(resumed), left)

    def _items(self, resumed: Iterator[Any] | None) -> Iterator[Any]:
        first = self._passes
        if resumed is not None:
            for item in resumed:
                self._given += 1
                yield item
            first += 1
        for number in range(first, self._repetitions):
            current, given = self._new_pass(None), self._given
            for item in current.open():
                if self._pass is not current:
                    self._pass, self._passes = current, number
                    current.note_counters()
                self._given += 1
                yield item
            if self._given == given:
                return


class _Shard:
    """An unfinished shard. The tickets below `first` are in, and so is ticket `first + k` if `later` has bit k."""

    __slots__ = ("first", "later", "number", "out", "url")

    def __init__(self, number: int, first: int = 0, later: int = 0) -> None:
        self.number, self.first, self.later = number, first, later
        self.url = ""
        self.out = 1  # tickets, and one more until it has been read

    def state(self) -> list[Any]:
        return [self.number, self.first, f"{self.later:x}"]


class _Pass:
    def __init__(self, invoke: Callable[..., Any], shape: _Shape, wds: Any, state: dict[str, Any] | None) -> None:
        self._invoke, self._shape, self._wds = invoke, shape, wds
        self._stages = [*shape.listing, *(stage for _, stage in shape.followed), *shape.rest]
        self._is_resumed = state is not None
        self._shards_read = 0  # to their end, with no error
        state = state or {}
        self._listed: int = state.get("listed", 0)
        self._digest: int = state.get("digest", 0)
        self._unfinished = {
            number: _Shard(number, first, int(later, 16)) for number, first, later in state.get("unfinished", ())
        }
        # What the listing began with: its stages' seeds, the counters that a pass moves, and any generator it draws on.
        self._seeds: list[Any] = state.get("seeds") or [_seed_of(stage, wds) for stage in shape.listing]
        self._counters: list[list[Any]] = state.get("counters", [])
        self._generators: list[bytes | None] = state.get("generators", [])
        self._numbers_at_start: list[list[Any]] = []

    def state(self) -> dict[str, Any]:
        return {
            "listed": self._listed,
            "digest": self._digest,
            "unfinished": [shard.state() for shard in self._unfinished.values()],
            "seeds": self._seeds,
            "counters": self._counters,
            "generators": self._generators,
        }

    def open(self) -> Iterator[Any]:
        if len(self._seeds) != len(self._shape.listing) or any(at >= len(self._stages) for at, *_ in self._counters):
            raise broken("The saved position is that of a webdataset pipeline with other stages.")
        for at, name, value in self._counters:
            setattr(self._stages[at], name, value)
        self._numbers_at_start = self._numbers()
        items = self._samples(self._shards_left() if self._is_resumed else self._shards())
        for are_filters, run in itertools.groupby(self._shape.followed, lambda each: each[0] == "filter"):
            if are_filters:
                items = self._filtered([stage for _, stage in run], items)
                continue
            for kind, stage in run:
                items = {"shuffle": self._invoke, "batch": self._batched, "check": self._checked}[kind](stage, items)
        plain = self._delivered(items)
        for stage in self._shape.rest:
            plain = self._invoke(stage, plain)
        return plain

    def note_counters(self) -> None:
        """Call this once every stage has started. Those that count epochs do it then."""
        now = self._numbers()
        self._counters = [each for each in self._numbers_at_start if each not in now]

    def _numbers(self) -> list[list[Any]]:
        fields = (getattr(stage, "__dict__", {}).items() for stage in self._stages)
        return [[at, name, value] for at, each in enumerate(fields) for name, value in each if type(value) is int]

    # The listing

    def _urls(self) -> Iterator[str]:
        inputs: list[Any] = []
        for stage, seed in zip(self._shape.listing, self._seeds):
            inputs = [self._invoke(_with_seed(stage, seed, self._wds), *inputs)]
        return (shard["url"] if isinstance(shard, dict) else shard for shard in inputs[0])

    def _shards(self) -> Iterator[_Shard]:
        before, urls = generators.capture(), self._urls()
        first = list(itertools.islice(urls, 1))
        pairs = list(zip(before, generators.capture()))[: len(generators.GLOBALS)]
        self._generators = [None if old == new else old for old, new in pairs]
        yield from self._numbered(itertools.chain(first, urls))

    def _shards_left(self) -> Iterator[_Shard]:
        digest = 0
        with generators.preserved():
            drawn = [number for number, part in enumerate(self._generators) if part]
            generators.restore_globals(self._generators, drawn)  # type: ignore[arg-type]
            urls = self._urls()
            for number, url in enumerate(itertools.islice(urls, self._listed)):
                digest = _with_url(digest, url)
                if number in self._unfinished:
                    self._unfinished[number].url = url
        unfinished = list(self._unfinished.values())
        # Where shards are drawn at random, one is as good as another.
        if (digest != self._digest and not self._shape.is_resampled) or not all(shard.url for shard in unfinished):
            raise broken(_ORDER_HAS_CHANGED)
        return itertools.chain(unfinished, self._numbered(urls))

    def _numbered(self, urls: Iterator[str]) -> Iterator[_Shard]:
        for url in urls:
            shard = self._unfinished[self._listed] = _Shard(self._listed)
            shard.url = url
            self._listed += 1
            self._digest = _with_url(self._digest, url)
            yield shard

    # The samples and their tickets

    def _samples(self, shards: Iterator[_Shard]) -> _Ticketed:
        """`guarded` gets each shard from its start, and may have taken several URLs before it gives a sample."""
        taken: deque[_Shard] = deque()

        def urls() -> Iterator[str]:
            for shard in shards:
                taken.append(shard)
                yield shard.url

        current = None
        for url, number, sample in guarded(self._read, urls(), flatten=True):
            if number == 0:
                while taken[0] is current or taken[0].url != url:
                    self._release(taken.popleft())
                current = taken[0]
            shard = taken[0]
            if number >= shard.first and not shard.later >> (number - shard.first) & 1:
                shard.out += 1
                yield [(shard, number)], sample
        while taken:
            self._release(taken.popleft())

    @draws_nothing
    def _read(self, url: str) -> Iterator[tuple[str, int, Any]]:
        for number, sample in enumerate(self._shape.reader.samples(url)):
            yield url, number, sample
        self._shards_read += 1

    def _hand_in(self, tickets: _Tickets) -> None:
        for shard, number in tickets:
            later = shard.later | 1 << (number - shard.first)
            if later & 1:
                run = (later ^ (later + 1)).bit_length() - 1  # of ones, from the lowest bit
                shard.first += run
                later >>= run
            shard.later = later
            self._release(shard)

    def _release(self, shard: _Shard) -> None:
        shard.out -= 1
        if not shard.out:
            del self._unfinished[shard.number]

    def _filtered(self, stages: Sequence[Any], source: _Ticketed) -> _Ticketed:
        """A sample that a filter can't take would come back in each recovery, so it climbs the ladder here."""
        inside: list[tuple[_Tickets, Any]] = []

        def feed() -> Iterator[Any]:
            for tickets, sample in source:
                inside.append((tickets, _spare(sample)))
                yield sample
                if inside:  # it was dropped
                    self._hand_in(inside.pop()[0])

        bad_run = 0
        while True:
            try:
                for item in _chained(stages, feed()):
                    bad_run = 0
                    yield inside.pop()[0], item
                return
            except Exception as error:
                if not inside or len(inside[0][0]) != 1 or bad_run == _LONGEST_BAD_RUN:
                    raise
                errors = [error]
            tickets, sample = inside.pop()
            if cured := _tried_again(stages, sample, *tickets[0], errors):
                yield tickets, cured[0]
            else:
                bad_run += 1
                self._hand_in(tickets)

    def _batched(self, stage: Any, source: _Ticketed) -> _Ticketed:
        """The stage takes the next batch's first sample before it gives a batch."""
        inside: list[_Tickets] = []
        size = _arguments_of(stage)["batchsize"]

        def feed() -> Iterator[Any]:
            for tickets, sample in source:
                inside.append(tickets)
                yield sample

        for batch in stage(feed()):
            tickets = [ticket for each in inside[:size] for ticket in each]
            del inside[:size]
            yield tickets, batch

    def _checked(self, stage: Any, source: _Ticketed) -> _Ticketed:
        """The stage raises if it gets nothing, which is no error if the samples were delivered or quarantined."""
        first = list(itertools.islice(source, 1))
        if not first and not self._is_resumed and self._shards_read >= self._listed:
            list(stage(iter(())))
        while first:
            yield first.pop()
        yield from source

    def _delivered(self, source: _Ticketed) -> Iterator[Any]:
        for tickets, item in source:
            self._hand_in(tickets)
            yield item


def _chained(stages: Sequence[Any], items: Iterator[Any]) -> Iterator[Any]:
    for stage in stages:
        items = stage(items)
    return items


def _spare(sample: Any) -> Any:
    """Filters such as `map_dict` write into a sample."""
    return sample.copy() if type(sample) is dict else sample


def _tried_again(stages: Sequence[Any], sample: Any, shard: _Shard, number: int, errors: list[Exception]) -> list[Any]:
    """What the stages make of a sample on which they have raised `errors[0]`. Empty if it stays bad."""
    own_key = f"{shard.url}#{sample.get('__key__', number) if type(sample) is dict else number}"

    def load(key: str) -> list[Any]:
        if key != own_key:  # a control, whose data is gone
            return []
        if errors:
            raise errors.pop()
        return list(_chained(stages, iter([_spare(sample)])))

    return list(guarded(load, [own_key], flatten=True))


def _with_url(digest: int, url: str) -> int:
    """Without its query, since a signature in it may be new in each run."""
    return zlib.crc32(url.partition("?")[0].encode(errors="replace"), digest)


def _seed_of(stage: Any, wds: Any) -> Any:
    """A listing stage's seed for one pass. `WebDataset` draws its own, so a resumed run may have another."""
    new = int.from_bytes(os.urandom(7), "big")  # where webdataset would take the clock
    if type(stage) is wds.filters.FilterFunction and stage.f is wds.filters._shuffle:
        seed = _arguments_of(stage)["seed"]
        seed = new if seed is None else seed
    elif type(stage) is wds.ResampledShards:
        seed = stage.seed if stage.deterministic else new
    else:
        seed = stage.seed if type(stage) in (wds.SimpleShardList, wds.filters.detshuffle) else None
    return seed if type(seed) in (int, float, str, bytes) else None


def _with_seed(stage: Any, seed: Any, wds: Any) -> Any:
    """The stage, or a copy of it if it has another seed."""
    if seed is None:
        return stage
    if type(stage) is wds.filters.FilterFunction:
        return wds.filters.FilterFunction(stage.f, **{**_arguments_of(stage), "seed": seed})
    if seed == stage.seed:
        return stage
    twin = copy.copy(stage)
    twin.seed = seed
    if type(stage) is wds.ResampledShards:
        twin.deterministic = True
    if hasattr(stage, "epoch"):  # as running the stage itself would
        stage.epoch += 1
    return twin
