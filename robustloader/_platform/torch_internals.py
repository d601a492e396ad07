"""Every use of torch's private API, and the differences between its versions."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import random
import socket
import sys
import threading
import types
from typing import Any, Callable, Collection, Iterator, Sequence

import numpy as np
import torch
import torch.multiprocessing
from torch.multiprocessing import reductions
from torch.utils.data import IterDataPipe, MapDataPipe, Subset, _utils, dataloader, graph_settings

BaseIterator = dataloader._BaseDataLoaderIter
WorkerIterator = dataloader._MultiProcessingDataLoaderIter
STREAM = dataloader._DatasetKind.Iterable
_private: Any = _utils
_reductions: Any = reductions
_settings: Any = graph_settings

DEFAULT_COLLATES = (dataloader.default_collate, dataloader.default_convert)
TypedStorage: Any = getattr(torch.storage, "TypedStorage", None) or vars(torch.storage)["_TypedStorage"]
UntypedStorage: Any = getattr(torch, "UntypedStorage", None) or vars(torch)["_UntypedStorage"]
STORAGE_CLASSES = (TypedStorage, *torch._storage_classes)

_CALLS_GETITEMS = "__getitems__" in _private.fetch._MapDatasetFetcher.fetch.__code__.co_names
_NO_SUCH_VALUE = "no key has this value"
_HAS_UNTYPED = hasattr(torch.Tensor, "untyped_storage")
_STORAGES_KEEP_ATTRIBUTES = torch.__version__ >= "2.2"  # and torch 2.0 never frees them
_QUIET = {"_internal": True} if "_internal" in inspect.signature(TypedStorage.__init__).parameters else {}


def rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    from_launcher = os.environ.get("RANK", "")
    return int(from_launcher) if from_launcher.isdecimal() else 0


def ranks_of(group: Any) -> tuple[int, ...]:
    """The global ranks of a process group, or of the default one."""
    distributed: Any = torch.distributed
    if group is None:
        return tuple(range(distributed.get_world_size()))
    to_global = getattr(distributed, "get_global_rank", None) or distributed.distributed_c10d._get_global_rank
    return tuple(sorted(to_global(group, place) for place in range(distributed.get_world_size(group))))


def world_size() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    from_launcher = os.environ.get("WORLD_SIZE", "")
    return int(from_launcher) if from_launcher.isdecimal() else 1


def collectives_started(with_rank: int | None = None) -> dict[str, int]:
    """How many each of this rank's groups has started, by its name, if its backend counts them."""
    c10d: Any = torch.distributed.distributed_c10d
    counts = {}
    for group, name in list(c10d._pg_names.items()):
        with contextlib.suppress(AttributeError, RuntimeError, ValueError, KeyError):
            if with_rank is None or with_rank in _members_of(group):
                counts[name] = int(group._get_sequence_number_for_group())
    return counts


def has_gpu_groups() -> bool:
    c10d: Any = torch.distributed.distributed_c10d
    return any(str(backend).lower() != "gloo" for backend, *_ in list(c10d._pg_map.values()))


def _members_of(group: Any) -> tuple[int, ...]:
    return ranks_of(None if group is torch.distributed.group.WORLD else group)


def ranks_awaited_in(frame: types.FrameType) -> tuple[int, ...]:
    """If this is one of `torch.distributed`'s own functions, the ranks that it waits for."""
    names = frame.f_locals if frame.f_globals is vars(torch.distributed.distributed_c10d) else {}
    with contextlib.suppress(RuntimeError, ValueError, KeyError):
        if frame.f_code.co_name in ("send", "recv") and (peer := names.get("src", names.get("dst"))) is not None:
            return (peer,)
        return _members_of(names["group"])
    return ()


def has_job_store() -> bool:
    """Whether this is one of several ranks that can reach each other so. MPI has only a stand-in, which may crash."""
    distributed = torch.distributed
    is_in_a_job = distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    return is_in_a_job and distributed.get_backend() != "mpi"


def job_store_is_there() -> bool:
    """Its host may have finished. torch would then try to connect for as long as the group's timeout."""
    store: Any = torch.distributed.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    try:
        socket.create_connection((store.host, store.port), timeout=5).close()
    except (AttributeError, OSError) as error:  # another kind of store has no host
        return not isinstance(error, ConnectionRefusedError)
    return True


def job_store(purpose: str, own_connection: bool = False) -> Any:
    """A prefixed view of the job's store.

    torchrun keeps one store across restarts, so each attempt has its own prefix.
    """
    distributed: Any = torch.distributed
    store = distributed.distributed_c10d._get_default_store()
    if own_connection:  # a shared connection is locked while another thread waits for a key
        with contextlib.suppress(AttributeError, RuntimeError):
            store = store.clone()
    return distributed.PrefixStore(f"robustloader/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{purpose}", store)


def peek(store: Any, key: str) -> bytes:
    """The key's value, or nothing if it isn't set.

    `get` would wait for it. `add`, or a `compare_set` that matches, makes a `file://` store longer with each call.
    """
    value: bytes = store.compare_set(key, _NO_SUCH_VALUE, _NO_SUCH_VALUE)
    return b"" if value == _NO_SUCH_VALUE.encode() else value


profiler_is_on: Callable[[], bool] = torch._C._autograd._profiler_enabled


def batched_loader_of(dataset: Any) -> Callable[[Any], Any] | None:
    """The dataset's `__getitems__`, if torch would call it and it is more than a loop.

    A Subset's is a loop, and loading one sample at a time gives a heartbeat for each.
    """
    inner = dataset
    while all(
        getattr(type(inner), name, None) is getattr(Subset, name, NotImplemented)
        for name in ("__getitem__", "__getitems__")
    ):
        inner = inner.dataset
    if _CALLS_GETITEMS and getattr(inner, "__getitems__", None):
        load: Callable[[Any], Any] = dataset.__getitems__
        return load
    return None


# Setting up a worker


def become_worker(dataset: Any, worker: int, workers: int, base_seed: int, shared_seed: int | None) -> None:
    """Leave this process as torch leaves a worker just before `worker_init_fn`."""
    torch.set_num_threads(1)
    seed_generators(base_seed, worker)
    seed_datapipe(dataset, shared_seed)
    _private.worker._worker_info = _private.worker.WorkerInfo(
        id=worker, num_workers=workers, seed=base_seed + worker, dataset=dataset
    )


def draw_seed(generator: Any) -> int:
    """Moves the generator, or the global one, as far as torch's own draw of the workers' seed does."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


class WithoutDraws:
    """A loader from which `BaseIterator.__init__` can read its settings, and start no sampler and move no generator."""

    _index_sampler = ()

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.generator = torch.Generator(torch.empty(()).device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def seed_generators(base_seed: int, worker: int) -> None:
    random.seed(base_seed + worker)
    with _without_stacks():
        torch.manual_seed(base_seed + worker)
    np.random.seed(_private.worker._generate_state(base_seed, worker))


@contextlib.contextmanager
def _without_stacks() -> Iterator[None]:
    """Speed up `manual_seed`, which formats the stack, reading its source files, for each uninitialised device type."""
    if threading.active_count() > 1:  # `sys.tracebacklimit` would affect the other threads too
        yield
        return
    users_limit = {name: value for name, value in vars(sys).items() if name == "tracebacklimit"}
    sys.tracebacklimit = 0
    try:
        yield
    finally:
        del sys.tracebacklimit
        vars(sys).update(users_limit)


def seed_datapipe(dataset: Any, shared_seed: int | None) -> None:
    if isinstance(dataset, IterDataPipe) and shared_seed is not None:
        apply = getattr(_settings, "apply_random_seed", None) or _settings.apply_shuffle_seed
        apply(dataset, torch.Generator().manual_seed(shared_seed))


def _needs_sharding(iterator: Any) -> bool:
    # Where the iterator has no world size, torch's DataLoader.__init__ did the sharding.
    return isinstance(iterator._dataset, (IterDataPipe, MapDataPipe)) and hasattr(iterator, "_world_size")


def shard_inline(iterator: Any) -> None:
    if _needs_sharding(iterator):
        groups = getattr(dataloader, "SHARDING_PRIORITIES", None)  # only torch 2.0 uses them
        group = {"sharding_group": groups.DISTRIBUTED} if groups else {}
        _settings.apply_sharding(iterator._dataset, iterator._world_size, iterator._rank, **group)


def sharding_init_fn(iterator: Any, init_fn: Callable[[int], None] | None) -> Callable[[int], None] | None:
    if not _needs_sharding(iterator):
        return init_fn
    return functools.partial(dataloader._sharding_worker_init_fn, init_fn, iterator._world_size, iterator._rank)


collate_rules: dict[Any, Any] = getattr(_private.collate, "default_collate_fn_map", {})  # new in torch 1.13
_STOCK_RULES = {
    torch.Tensor: "collate_tensor_fn",
    np.ndarray: "collate_numpy_array_fn",
    (np.bool_, np.number, np.object_): "collate_numpy_scalar_fn",
    float: "collate_float_fn",
    int: "collate_int_fn",
    str: "collate_str_fn",
    bytes: "collate_str_fn",
}


def _is_stock(kind: Any, rule: Any) -> bool:
    return rule is not None and rule is getattr(_private.collate, _STOCK_RULES.get(kind, ""), None)


def has_stock_collate_rules(kinds: Collection[type]) -> bool:
    """Whether `default_collate` still uses torch's own rules for these types."""
    changed = [kind for kind, rule in collate_rules.items() if not _is_stock(kind, rule)]
    return not any(issubclass(kind, other) for kind in kinds for other in changed)


HAS_FUNCTION_MODES = torch.__version__ >= "2" and hasattr(torch.overrides, "_pop_mode_temporarily")
FunctionMode: Any = torch.overrides.TorchFunctionMode if HAS_FUNCTION_MODES else object
pad_sequence: Any = torch._C._nn.pad_sequence


def makes_tensors_on_the_cpu() -> bool:
    """False if it may not: a function mode or the default tensor type can name another device."""
    private: Any = torch._C
    return HAS_FUNCTION_MODES and not private._len_torch_function_stack() and private._get_default_device() == "cpu"


@contextlib.contextmanager
def unnoticed(mode: Any) -> Iterator[None]:
    """Hide a function mode from torch's attention modules, which would leave their fast path and give other values."""
    overrides: Any = torch.overrides
    real = overrides.has_torch_function

    def has_torch_function(arguments: Any) -> Any:
        if overrides._get_current_function_mode() is not mode:
            return real(arguments)
        with overrides._pop_mode_temporarily():
            return real(arguments)

    overrides.has_torch_function = has_torch_function
    try:
        yield
    finally:
        overrides.has_torch_function = real


def replace_collate_rules(make: dict[type, Callable[[Callable[..., Any]], Callable[..., Any]]]) -> None:
    """Wrap `default_collate`'s rule for each type, unless the user has set their own."""
    for kind, wrap in make.items():
        if _is_stock(kind, collate_rules.get(kind)):
            collate_rules[kind] = wrap(collate_rules[kind])


# Pinning


def pin(batch: Any, device: str | None) -> Any:
    return _private.pin_memory.pin_memory(batch, device)


def pin_thread_setup(device: str | None) -> Callable[[], None]:
    """A function that gives a new thread the calling thread's current device."""
    accelerator = getattr(torch, "accelerator", None)
    select: Callable[[], None] = lambda: None  # noqa: E731
    if accelerator is not None and accelerator.is_available():
        select = functools.partial(accelerator.set_device_index, accelerator.current_device_index())
    elif device in (None, "cuda") and torch.cuda.is_available():
        select = functools.partial(torch.cuda.set_device, torch.cuda.current_device())

    def setup() -> None:
        torch.set_num_threads(1)  # holds for this thread alone
        select()

    return setup


# Storages


def storage_address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()


def owns_its_memory(tensor: torch.Tensor) -> bool:
    """False for a tensor on a mapped file, shared memory or another library's buffer."""
    return _HAS_UNTYPED and hasattr(UntypedStorage, "resizable") and tensor.untyped_storage().resizable()


def tie_to_storage(tensor: torch.Tensor, owner: object) -> None:
    """Keep `owner` alive with the storage.

    `share_memory_` moves a storage's bytes and releases the old ones, which a numpy array may still view.
    """
    if _STORAGES_KEEP_ATTRIBUTES:
        vars(tensor.untyped_storage())["_robustloader_loan"] = owner


def untyped(storage: Any) -> Any:
    if isinstance(storage, TypedStorage):
        return storage._untyped_storage if hasattr(storage, "_untyped_storage") else storage._storage
    return storage


def storage_as_bytes(storage: Any) -> torch.Tensor:
    source = TypedStorage(wrap_storage=untyped(storage), dtype=torch.uint8, **_QUIET)
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(source)


def storage_of(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if _HAS_UNTYPED else untyped(tensor.storage())


def descriptor_of(storage: Any) -> int:
    return int(storage._get_shared_fd())


def storage_on(fd: int, size: int) -> Any:
    """The storage on a descriptor of shared memory, which is mapped once however often this is called."""
    handle = types.SimpleNamespace(detach=lambda: os.dup(fd))
    return _reductions.rebuild_storage_fd(UntypedStorage, handle, size)


def storage_from_bytes(data: torch.Tensor, dtype: torch.dtype | None) -> Any:
    storage = storage_of(data)
    return storage if dtype is None else TypedStorage(wrap_storage=storage, dtype=dtype, **_QUIET)


def tensor_on(
    data: torch.Tensor, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    """A tensor on the storage of `data` that autograd doesn't treat as a view."""
    storage = storage_from_bytes(data, None if _HAS_UNTYPED else dtype)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


def reduce_unusual_tensor(tensor: torch.Tensor) -> Any:
    """Reduce it as torch does between processes, where that works, and otherwise as pickle does.

    A CUDA tensor goes by way of the host. torch shares the sender's memory, which is lost when a worker is replaced.
    """
    if tensor.is_cuda and tensor.is_leaf:
        return _on_device, (tensor.detach().cpu(), str(tensor.device), tensor.requires_grad)
    if tensor.is_quantized or (tensor.layout != torch.strided and not hasattr(reductions, "reduce_sparse_tensor")):
        return tensor.__reduce_ex__(4)
    return _reductions.reduce_tensor(tensor)


def wait_for_kernels() -> None:
    """On each GPU that this process uses. Waiting on another would take memory there."""
    for device in range(torch.cuda.device_count()):
        if vars(torch._C)["_cuda_hasPrimaryContext"](device):
            torch.cuda.synchronize(device)


def _on_device(tensor: torch.Tensor, device: str, requires_grad: bool) -> torch.Tensor:
    return tensor.to(device).requires_grad_(requires_grad)


def reduce_for_many_readers(storage: Any) -> Any:
    """Like torch's reducer for shared storage, whose result may be unpickled only once."""
    rebuild, arguments = _reductions.reduce_storage(storage)
    if rebuild is not _reductions.rebuild_storage_filename:
        return rebuild, arguments
    storage._shared_decref()
    return _rebuild_named_storage, arguments


def _rebuild_named_storage(*arguments: Any) -> Any:
    storage = _reductions.rebuild_storage_filename(*arguments)
    storage._shared_incref()
    return storage
