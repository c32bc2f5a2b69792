"""Apply a function to every chunk of a file, locally or on a Dask cluster, and yield the results in file order.

A cluster's workers read Parquet files and model files themselves if they share their storage. Otherwise they are sent
the chunks and the model.
"""

import asyncio
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, wait
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import Progress

from itp.errors import ErrorCode, InputError, needs_extra
from itp.files.chunked import Chunk, TableReader
from itp.files.chunked.base import ChunkedReader, FilePath, InMemoryReader, Partition
from itp.files.output import check_outside, is_same_file
from itp.locations import format_location, get_suffix
from itp.streaming.transfer import embed_model_files, pack_object, unpack_object

if TYPE_CHECKING:
    from distributed import Client, Future

CONNECT_TIMEOUT_SECONDS = 4
WORKER_TIMEOUT_SECONDS = 60  # how long to wait while there is no worker
POLL_INTERVAL_SECONDS = 1.0  # of the check for workers while a result is awaited
PARTITIONS_PER_THREAD = 8  # so that the workers finish at about the same time
_DISTRIBUTION = "itp-tables"
ChunkMapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]  # like `map`


@contextmanager
def open_executor(scheduler: str | ChunkMapper | None) -> Iterator[ChunkMapper]:
    """Yield a `map`-like function: a Dask cluster's if `scheduler` is an address, else a local one."""
    if not isinstance(scheduler, str):
        yield scheduler or map  # the engine parallelizes within each chunk
        return
    with connect_cluster(scheduler) as cluster:
        yield cluster


def get_cluster(map_chunks: ChunkMapper) -> "Cluster | None":
    return map_chunks if isinstance(map_chunks, Cluster) else None


@contextmanager
def offload_scans(file: TableReader, map_chunks: ChunkMapper) -> Iterator[None]:
    """Within the block, make `file.run_scan` use a worker if `map_chunks` is a cluster's."""
    with ExitStack() as stack:
        if isinstance(file, ChunkedReader) and (cluster := get_cluster(map_chunks)):
            file.scan_runner = cluster.run_scan
            stack.callback(setattr, file, "scan_runner", None)
        yield


def process_chunks(
    file: TableReader,
    process_chunk: Callable[[Chunk], Any],
    map_chunks: ChunkMapper,
    description: str,
    show_progress: bool,
) -> Iterator[Any]:
    """Yield `process_chunk(chunk)` for each chunk. Each result needs a `row_count`, for the progress bar."""
    if isinstance(file, InMemoryReader):
        yield process_chunk(file)
        return
    console = Console(stderr=True)
    progress_bar = Progress(console=console, transient=True)
    with progress_bar if show_progress and console.is_terminal else nullcontext():
        task = progress_bar.add_task(f"{description} {file.row_count:,} rows", total=file.row_count)
        cluster = get_cluster(map_chunks)
        results = cluster.map_file(process_chunk, file) if cluster else map_chunks(process_chunk, file.iter_chunks())
        for result in results:
            progress_bar.advance(task, result.row_count)
            yield result


def check_output_paths(file: TableReader, copy_paths: list[FilePath], report_paths: list[FilePath]) -> None:
    """Check that outputs are distinct and outside table directories, and that only a copy replaces the input."""
    paths, source = [*copy_paths, *report_paths], file.origin.location
    for index, path in enumerate(paths):
        if any(is_same_file(path, other) for other in paths[:index]):
            raise InputError(
                f"Two results would be written to {format_location(path)}. Give each its own path.",
                code=ErrorCode.UNWRITABLE_OUTPUT,
            )
        if source and index >= len(copy_paths) and is_same_file(path, source):
            raise InputError(
                f"{format_location(path)} is the table that is being read. Name another file.",
                code=ErrorCode.UNWRITABLE_OUTPUT,
            )
        for directory in filter(None, (source, *copy_paths)):
            check_outside(path, directory)


def check_highlight(highlight: bool, paths: list[FilePath]) -> None:
    """Raise `InputError` if `highlight` is set and no output in `paths` is a workbook."""
    if highlight and not any(get_suffix(path) in (".xlsx", ".xlsm") for path in paths):
        raise InputError(
            "highlight=True colours the changed cells of a workbook. Name an .xlsx file to write.",
            code=ErrorCode.INVALID_OPTION,
            option="highlight",
        )


@contextmanager
def connect_cluster(address: str) -> Iterator["Cluster"]:
    """Connect to the scheduler at `address` and check its workers. Raises `InputError` on failure."""
    with needs_extra("cluster"):
        import dask
        from distributed import Client

    if not address.strip():
        raise InputError(
            "The scheduler's address is empty. Give one such as tcp://HOST:8786.",
            code=ErrorCode.INVALID_OPTION,
            option="scheduler",
        )
    with ExitStack() as stack:
        # Silence Dask's warnings about chunk size, and its logs of failures that are raised here.
        stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}))
        logger = logging.getLogger("distributed")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        try:
            client = stack.enter_context(Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {address!r}. Check the address, such as tcp://HOST:8786, "
                "and that `dask scheduler` is running there.",
                code=ErrorCode.INVALID_OPTION,
                option="scheduler",
            ) from error
        cluster = Cluster(client, address)
        cluster.check_workers()
        yield cluster


class Cluster:
    def __init__(self, client: "Client", address: str) -> None:
        self._client, self._address = client, address

    def check_workers(self) -> None:
        """Wait for a worker, and check that all workers have the same version of itp as this process."""
        self._wait_for_worker()
        local_version = version(_DISTRIBUTION)
        for worker, worker_version in self._client.run(version, _DISTRIBUTION, on_error="return").items():
            # OSError: the worker has just died.
            if worker_version != local_version and not isinstance(worker_version, OSError):
                description = f"itp {worker_version}" if isinstance(worker_version, str) else "no itp"
                raise InputError(
                    f"The worker {worker} has {description}, and this machine has itp {local_version}. "
                    "Install the same version.",
                    code=ErrorCode.INVALID_OPTION,
                    option="scheduler",
                )

    def _wait_for_worker(self) -> None:
        deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
        while not self._client.nthreads():
            if time.monotonic() > deadline:
                raise InputError(
                    f"The scheduler at {self._address} has had no worker for {WORKER_TIMEOUT_SECONDS} seconds. "
                    f"Start some with: dask worker {self._address}",
                    code=ErrorCode.INVALID_OPTION,
                    option="scheduler",
                )
            time.sleep(0.2)

    def map_file(self, process_chunk: Callable[[Chunk], Any], file: TableReader) -> Iterator[Any]:
        """Yield `process_chunk(chunk)` for each chunk of `file`, in order."""
        partitions = []
        with self._translate_lost_scheduler():
            if isinstance(file, ChunkedReader):
                partitions = file.split_partitions(
                    file.row_count // (PARTITIONS_PER_THREAD * self._count_threads() or 1)
                )
        if not (partitions and self._is_shared(partitions[0].reader)):
            yield from self(process_chunk, file.iter_chunks())
            return
        for partition, results in zip(
            partitions, self(partial(_process_partition, process_chunk), partitions), strict=True
        ):
            # None: the worker joined later and lacks the storage, or the file has changed, which reading it reports.
            yield from self(process_chunk, partition.iter_chunks()) if results is None else results

    def run_scan(self, scan: Callable[[ChunkedReader], Any], file: ChunkedReader) -> Any:
        """Return `scan(file)`, which a worker computes if it shares the file's storage."""
        reader = file.copy_for_worker()
        if reader is not None and self._is_shared(reader):
            [result] = self(partial(_scan_file, scan), [reader])
            if result is not None:
                return unpack_object(result)
        return scan(file)

    def _is_shared(self, reader: ChunkedReader) -> bool:
        with self._translate_lost_scheduler():
            probes = self._client.run(ChunkedReader.is_reachable, reader, on_error="return")
        return all(is_reachable is not False for is_reachable in probes.values())

    def __call__(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Yield `function(item)` in order, with about two pending items per worker thread."""
        pending: deque[Future] = deque()
        with self._translate_lost_scheduler():
            function_future = self._upload_function(function)
            for item in items:
                pending.append(self._client.submit(_run_pickled_task, function_future, pickle.dumps(item), pure=False))
                while pending and len(pending) > 2 * self._count_threads():
                    yield self._wait_for_result(pending.popleft())
            while pending:
                yield self._wait_for_result(pending.popleft())

    def _upload_function(self, function: Callable[[Any], Any]) -> "Future":
        """Return the future of the packed `function`. A worker adds a saved model, if it finds the model's file."""
        # Submit rather than scatter, so that the scheduler can recompute the function if its workers die.
        future = self._client.submit(embed_model_files, pack_object(function, refer_to_files=True), pure=False)
        try:
            self._wait_for_result(self._client.submit(len, future))
        except (InputError, PermissionError) as error:  # a worker may run as another user
            if isinstance(error, InputError) and error.option == "scheduler":
                raise
            return self._client.submit(bytes, pack_object(function), pure=False)
        return future

    def _count_threads(self) -> int:
        return sum(self._client.nthreads().values())

    @contextmanager
    def _translate_lost_scheduler(self) -> Iterator[None]:
        try:
            yield
        except (CancelledError, OSError, RuntimeError) as error:
            if self._client.status == "running" and not isinstance(error, CancelledError):
                raise
            raise ConnectionError(f"The scheduler at {self._address} was lost, and nothing was written.") from error

    def _wait_for_result(self, future: "Future") -> Any:
        # A timeout of `future.result` would abort the result's transfer, which on a slow link would never finish.
        loop: Any = self._client.loop
        transfer = asyncio.run_coroutine_threadsafe(self._client.gather(future, asynchronous=True), loop.asyncio_loop)
        try:
            while not (wait([transfer], POLL_INTERVAL_SECONDS).done or transfer.cancelled()):
                self._wait_for_worker()
            return transfer.result()
        finally:
            transfer.cancel()


def _run_pickled_task(function: bytes, item: bytes) -> Any:
    return unpack_object(function)(pickle.loads(item))


def _scan_file(scan: Callable[[ChunkedReader], Any], reader: ChunkedReader) -> bytes | None:
    return pack_object(scan(reader)) if reader.is_reachable() else None


def _process_partition(process_chunk: Callable[[Chunk], Any], partition: Partition) -> list[Any] | None:
    return list(map(process_chunk, partition.iter_chunks())) if partition.reader.is_reachable() else None
