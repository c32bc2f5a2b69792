"""The speed of `fill_file` on one and two Dask workers, and the bytes that pass through its client."""

import argparse
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

import pyarrow.parquet

import itp
from experiments.cli import parse_positive_int
from experiments.scale import add_table_arguments, write_table
from itp.errors import needs_extra

TRAINING_ROWS = 20_000


@dataclass
class Proxy:
    address: str
    byte_count: int = 0  # in both directions


@contextmanager
def open_proxy(target_address: str, bytes_per_second: float = float("inf")) -> Iterator[Proxy]:
    """Forward a loopback port to `target_address`, counting the bytes and limiting the rate of each connection."""
    target, lock = urlsplit(target_address), threading.Lock()

    def forward_bytes(source: socket.socket, destination: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(2**14):
                with lock:
                    proxy.byte_count += len(data)
                time.sleep(len(data) / bytes_per_second)
                destination.sendall(data)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)

    def serve_connection(client: socket.socket) -> None:
        with suppress(OSError), client, socket.create_connection((target.hostname, target.port or 0)) as server:
            for connection in (client, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (upload := threading.Thread(target=forward_bytes, args=(client, server), daemon=True)).start()
            forward_bytes(server, client)
            upload.join()

    def accept_connections() -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=serve_connection, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy = Proxy(f"tcp://127.0.0.1:{listener.getsockname()[1]}")
        threading.Thread(target=accept_connections, daemon=True).start()
        yield proxy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_table_arguments(parser)
    parser.add_argument("--files", type=parse_positive_int, default=8, help="in the directory (default: 8)")
    parser.add_argument(
        "--model",
        choices=("saved", "unsaved", "none"),
        default="saved",
        help="a model file on the shared storage (the default), a model in the client's memory, or a fit by fill_file",
    )
    parser.add_argument("--bytes-only", action="store_true", help="skip the run on one worker")


def run_command(options: argparse.Namespace) -> int:
    with TemporaryDirectory() as temp_directory:
        source, output, single_file = (Path(temp_directory, name) for name in ("data", "filled", "data.parquet"))
        write_table(single_file, options)
        rows, rows_per_file = pyarrow.parquet.read_table(single_file), -(-options.rows // options.files)
        source.mkdir()
        for index in range(options.files):
            pyarrow.parquet.write_table(rows.slice(index * rows_per_file, rows_per_file), source / f"{index}.parquet")
        # Without a model, a small fit still imports the modules, whose files would count as reads of the client.
        model = itp.TableModel(effort=options.effort, order=None)
        model.fit(rows[: 100 if options.model == "none" else TRAINING_ROWS].to_pandas())
        if options.model == "saved":
            model.save(model_path := Path(temp_directory, "model.itp"))
            model = itp.load(model_path)
            print(f"Before the runs, the client loaded the model file of {model_path.stat().st_size / 1e6:.1f} MB.")
        arguments = {"effort": options.effort} if options.model == "none" else {"model": model}
        seconds = [measure_fill(source, output, count, arguments) for count in (1, 2)[options.bytes_only :]]
        if not options.bytes_only:
            print(f"Two workers were {seconds[0] / seconds[1]:.2f} times as fast as one.")
    return 0


def measure_fill(source: Path, output: Path, worker_count: int, arguments: dict[str, Any]) -> float:
    """Fill `source` on a new cluster, print the bytes that pass through the client, and return the seconds."""
    with needs_extra("cluster"):
        from distributed import LocalCluster
        from psutil import Process

    def count_file_bytes() -> int:
        counters = Process().io_counters()  # Linux only; it does not count what sockets send and receive
        return counters.read_chars + counters.write_chars

    # Dask limits each worker process to one OpenMP thread.
    with (
        LocalCluster(
            n_workers=worker_count, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        cluster.get_client() as client,
        open_proxy(cluster.scheduler_address) as proxy,
    ):
        client.run(exec, "import itp.streaming.fill, lightgbm")
        fill_file, start_bytes, start = itp.fill_file, count_file_bytes(), time.perf_counter()
        fill_file(source, output, blanks="fill", scheduler=proxy.address, **arguments)
        seconds, file_bytes = time.perf_counter() - start, count_file_bytes() - start_bytes
    stored_bytes = sum(path.stat().st_size for path in (*source.iterdir(), *output.iterdir()))
    print(
        f"{worker_count} x 1 thread: {seconds:.1f} s for {stored_bytes / 1e6:.0f} MB of input and output. "
        f"The client's connection carried {proxy.byte_count / 1e6:.1f} MB ({proxy.byte_count / stored_bytes:.1%}). "
        f"The client read or wrote {file_bytes / 1e6:.1f} MB of files ({file_bytes / stored_bytes:.1%})."
    )
    return seconds
