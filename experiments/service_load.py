"""Load-test `itp serve` with back-to-back requests: failures, latency and the server's memory over time."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from itertools import cycle
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
import psutil

import itp
from experiments.cli import add_seed_option, format_markdown, parse_positive_int
from experiments.datasets import read_sample
from experiments.suggest_latency import PERCENTILES

REQUEST_MIX = {"/suggest": 0.9, "/fill": 0.03, "/verify": 0.01, "/classify": 0.03, "/health": 0.03}
BATCH_ROWS, LONG_BATCH_ROWS = 10, 5000
REQUESTS_PER_CLIENT, MEMORY_SAMPLE_COUNT = 1000, 6
RequestSpec = tuple[str, str, bytes | None]  # (name in the report, path, body)


@contextmanager
def start_server(model: Path) -> Iterator[tuple[psutil.Process, str]]:
    command = [sys.executable, "-m", "itp", "serve", str(model), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"ITP_TOKEN": ""}) as process:
        try:
            assert process.stdout
            if not (line := process.stdout.readline()):
                raise itp.InputError("The server did not start.")
            yield psutil.Process(process.pid), line.split()[2].removeprefix("http://")
        finally:
            process.terminate()


def generate_requests(rows: list[dict[str, Any]], label: str | None, rng: np.random.Generator) -> list[RequestSpec]:
    """Return requests with rows typed up to a random field, or small batches with 20% of the cells unknown."""
    requests: list[RequestSpec] = []
    for path in rng.choice(list(REQUEST_MIX), REQUESTS_PER_CLIENT, p=list(REQUEST_MIX.values())).tolist():
        sampled_rows = [rows[index] for index in rng.integers(len(rows), size=BATCH_ROWS)]
        body: dict[str, Any] = {"rows": sampled_rows if path == "/verify" else _drop_random_cells(sampled_rows, rng)}
        if path == "/suggest":
            body = {"row": dict(list(sampled_rows[0].items())[: rng.integers(len(sampled_rows[0]))])}
        elif path == "/classify":
            body["label"] = label
        if path != "/classify" or label:
            requests.append((path, path, None if path == "/health" else json.dumps(body).encode()))
    return requests


def _drop_random_cells(rows: list[dict[str, Any]], rng: np.random.Generator) -> list[dict[str, Any]]:
    return [{name: value for name, value in row.items() if rng.random() > 0.2} for row in rows]


def run_client(address: str, requests: list[RequestSpec], deadline: float) -> list[tuple[str, float, bool]]:
    """Cycle through `requests` until `deadline`; return (name, milliseconds, failed) for each one sent."""
    results = []
    with closing(HTTPConnection(address, timeout=60)) as connection:
        for name, path, body in cycle(requests):
            if (start := perf_counter()) > deadline:
                break
            try:
                connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                failed = not response.read() or response.status != 200
            except (OSError, HTTPException):
                connection.close()
                failed = True
            results.append((name, 1000 * (perf_counter() - start), failed))
    return results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model file from itp fit")
    parser.add_argument("table", type=Path, help="the table from which requests are sampled")
    parser.add_argument("--clients", type=parse_positive_int, default=8)
    parser.add_argument("--seconds", type=parse_positive_int, default=60)
    parser.add_argument(
        "--long-fills", action="store_true", help=f"add a client that fills {LONG_BATCH_ROWS} rows per request"
    )
    add_seed_option(parser)


def run_command(options: argparse.Namespace) -> int:
    """Exit status 1 if any request failed."""
    rng, frame = np.random.default_rng(options.seed), read_sample(options.table, LONG_BATCH_ROWS, options.seed)
    rows = json.loads(frame.to_json(orient="records", date_format="iso"))
    categorical_names = [str(column.name) for column in itp.load(options.model).columns if column.level_count]
    client_requests = [
        generate_requests(rows, categorical_names[-1] if categorical_names else None, rng)
        for _ in range(options.clients)
    ]
    if options.long_fills:
        client_requests.append(
            [(f"/fill, {len(rows):,} rows", "/fill", json.dumps({"rows": _drop_random_cells(rows, rng)}).encode())]
        )
    with start_server(options.model) as (process, address), ThreadPoolExecutor(len(client_requests)) as pool:
        if run_client(address, [("", "/health", None)], perf_counter() + 0.1)[0][2]:  # waits until the server responds
            raise itp.InputError("The server does not respond.")
        start, memory = perf_counter(), {0: process.memory_info().rss}
        clients = [pool.submit(run_client, address, requests, start + options.seconds) for requests in client_requests]
        for _ in range(MEMORY_SAMPLE_COUNT):
            wait(clients, options.seconds / MEMORY_SAMPLE_COUNT)
            memory[round(perf_counter() - start)] = process.memory_info().rss
        results = pd.DataFrame(
            [row for future in clients for row in future.result()], columns=["path", "time", "failed"]
        )
    by_path = results.groupby("path")
    table = pd.DataFrame({name: by_path["time"].quantile(percentile / 100) for name, percentile in PERCENTILES.items()})
    table = table.assign(calls=by_path.size(), failed=by_path["failed"].sum())
    print(format_markdown(table.rename_axis("milliseconds"), decimals=1), end="\n\n")
    print(format_markdown(pd.DataFrame([memory], pd.Index(["server's memory, MB"], name="second")) / 1e6, decimals=0))
    print(f"\n{len(results) / options.seconds:,.0f} requests per second, {results['failed'].sum():,} failed")
    return int(results["failed"].any())
