"""Device and precision selection, the thread pool, and torch's global state."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from itp.errors import check_choice

T = TypeVar("T")
Item = TypeVar("Item")
_worker = threading.local()
_cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)
_SEED_LOCK = threading.Lock()


def select_device(name: str) -> torch.device:
    """Return the device `name`. "auto" is the CPU, because the CUDA and MPS paths are untested."""
    if name in ("auto", "cpu"):
        return torch.device("cpu")
    available = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    available = ["cuda"] * bool(available) + available + ["cpu"] + ["mps"] * torch.backends.mps.is_available()
    check_choice("device", name, ("auto", *available))
    return torch.device(name)


def select_training_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, else float32, which is faster than emulation."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


class _SharedContext:
    """A reference-counted context manager for a process-wide setting, which the last concurrent call restores."""

    def __init__(self, make_context: Callable[[], AbstractContextManager[object]]) -> None:
        self._make_context = make_context
        self._lock, self._user_count, self._stack = threading.Lock(), 0, ExitStack()

    @contextmanager
    def hold(self) -> Iterator[None]:
        with self._lock:
            if not self._user_count:
                self._stack.enter_context(self._make_context())
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    self._stack.close()


limit_blas_threads = _SharedContext(lambda: _get_threadpool_controller().limit(limits=1, user_api="blas")).hold
_CUDNN_FLAGS = _SharedContext(partial(torch.backends.cudnn.flags, enabled=True, deterministic=True, allow_tf32=False))
_STARTUP_LOCK = threading.Lock()


def use_deterministic_cudnn(device: torch.device) -> AbstractContextManager[None]:
    """Make convolutions on a CUDA `device` reproducible, and disable TF32, which has about 3 significant digits."""
    return _CUDNN_FLAGS.hold() if device.type == "cuda" else nullcontext()


def _initialize_worker(barrier: threading.Barrier) -> None:
    _worker.inside = True
    torch.get_num_threads()  # torch sets a new thread up on first use, which would undo the next line
    torch.set_num_threads(1)
    with suppress(threading.BrokenBarrierError):
        barrier.wait()


def run_cancellable(task: Callable[[], T], cancellation: threading.Event | None) -> T:
    """Return `task()`. Once `cancellation` is set, `raise_if_cancelled` raises in it and in its parallel tasks."""
    token = _cancellation.set(cancellation)
    try:
        raise_if_cancelled()
        return task()
    finally:
        _cancellation.reset(token)


def raise_if_cancelled() -> None:
    if (cancellation := _cancellation.get()) and cancellation.is_set():
        raise CancelledError


@contextmanager
def limit_device_threads(device: torch.device) -> Iterator[None]:
    """Make `run_parallel` use only the calling thread if `device` is MPS, which is not thread-safe in torch."""
    was_inside = getattr(_worker, "inside", False)
    _worker.inside = was_inside or device.type == "mps"
    try:
        yield
    finally:
        _worker.inside = was_inside


def run_parallel(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Run `tasks` on a thread pool of at most `torch.get_num_threads()` workers, and return results in order.

    Each task uses one thread, so results do not depend on the core count.
    """
    if getattr(_worker, "inside", False) or not tasks:
        return [task() for task in tasks]
    with limit_blas_threads(), ExitStack() as stack:
        # A worker's set_num_threads also sets the count that new threads inherit, until it is restored here.
        with _STARTUP_LOCK:
            thread_limit = torch.get_num_threads()
            worker_count = min(thread_limit, len(tasks), os.cpu_count() or 1)
            barrier = threading.Barrier(worker_count + 1)
            pool = ThreadPoolExecutor(worker_count, initializer=_initialize_worker, initargs=(barrier,))
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            try:
                futures = [pool.submit(run_cancellable, task, _cancellation.get()) for task in tasks]
                barrier.wait()
            finally:
                barrier.abort()
                torch.set_num_threads(thread_limit)
        for future in as_completed(futures):
            future.result()  # raises the first failure at once, without waiting for earlier tasks
        return [future.result() for future in futures]


def run_once(task: Callable[[], T]) -> Callable[[], T]:
    """Return a function that runs `task` on its first call. Later calls, from any thread, wait for that result."""
    lock, cached_task = threading.Lock(), cache(task)

    def get_result() -> T:
        with lock:
            return cached_task()

    return get_result


def map_overlapped(function: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
    """Like `map`, but with two calls at once, so that the serial part of one overlaps the other's `run_parallel`."""
    if getattr(_worker, "inside", False) or _get_thread_limit() == 1:
        yield from map(function, items)
        return
    cancellation = threading.Event()
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(2, initializer=_get_thread_limit) as pool:
        try:
            for item in items:
                task = partial(run_cancellable, partial(function, item), cancellation)
                pending.append(pool.submit(copy_context().run, task))
                if len(pending) > 2:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            cancellation.set()


def _get_thread_limit() -> int:
    """Return torch's thread count. A thread inherits it on first use, which must not be while a pool starts."""
    with _STARTUP_LOCK:
        return torch.get_num_threads()


@contextmanager
def use_torch_seed(seed: int) -> Iterator[None]:
    """Initialize the layers built in this context as float32 from `seed`, then restore torch's global state."""
    with _SEED_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(default_dtype)
