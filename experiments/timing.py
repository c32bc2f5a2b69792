"""Time each feature through Python, the command line and the service, on synthetic tables."""

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

import itp
import synth
from experiments.cli import add_effort_option, format_markdown, parse_positive_int, run_itp
from experiments.service_load import start_server

COLUMN_COUNT, BLANK_FRACTION, DRAW_COUNT = 20, 0.1, 5
LABEL = f"group_{COLUMN_COUNT}"
REQUEST_ROWS, MAX_IMAGES = 5000, 2000
REPEAT_THRESHOLD_SECONDS, MAX_REPEATS = 0.3, 5  # fast calls are repeated, and the median is used
Times = dict[str, float]


def time_call(call: Callable[[], Any]) -> float:
    times: list[float] = []
    while not times or (times[-1] < REPEAT_THRESHOLD_SECONDS and len(times) < MAX_REPEATS):
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return float(np.median(times))


def iterate_partial_rows(frame: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Return a row for each call of `suggest`, which would answer a repeated row from its cache.

    Each has the non-blank cells among the first four of a row of `frame`.
    """
    return iter([json.loads(row.dropna().to_json()) for _, row in frame.iloc[: MAX_REPEATS + 1, :4].iterrows()])


def time_python_api(data_path: Path, effort: str) -> Times:
    from itp.vision import BarEncoder

    table, model, classifier = itp.read_table(data_path), itp.TableModel(effort=effort), itp.Classifier(effort=effort)
    features, labels, model_path = (
        table.frame.drop(columns=LABEL),
        table.frame[LABEL],
        data_path.with_name("python.itp"),
    )
    times = {"read": time_call(lambda: itp.read_table(data_path)), "fit": time_call(lambda: model.fit(table))}
    model.save(model_path)
    filled, partial_rows = model.fill(table), iterate_partial_rows(table.frame)
    calls: dict[str, Callable[[], Any]] = {
        "load": lambda: itp.load(model_path),
        "fill, fit included": lambda: itp.fill(table, effort=effort),
        "fill": lambda: model.fill(table),
        "sample": lambda: model.sample(table, n=DRAW_COUNT),
        "suggest": lambda: model.suggest(next(partial_rows)),
        "verify, fit included": lambda: itp.verify(table, effort=effort),
        "verify": lambda: model.verify(table),
        "classify, fit included": lambda: classifier.fit(features, labels).predict_proba(features),
        "classify": lambda: classifier.predict_proba(features),
        "draw, fit included": lambda: BarEncoder(effort=effort).fit(features).transform(features[:MAX_IMAGES]),
        "write": lambda: table.write(filled, data_path.with_name("written.csv")),
    }
    return times | {name: time_call(call) for name, call in calls.items()}


def time_command_line(data_path: Path, effort: str) -> Times:
    model, classifier, output = (data_path.with_name(name) for name in ("model.itp", "classifier.itp", "output.csv"))
    row = [f"{name}={value}" for name, value in next(iterate_partial_rows(pd.read_csv(data_path, nrows=1))).items()]
    fit_arguments: list[Any] = [data_path, "--effort", effort]
    label_arguments = [*fit_arguments, "--label", LABEL]
    commands: dict[str, list[Any]] = {
        "help": ["--help"],
        "read": ["inspect", data_path],
        "fit": ["fit", *fit_arguments, "-o", model],
        "load": ["inspect", model],
        "fill, fit included": ["fill", *fit_arguments, "-o", output],
        "fill": ["fill", data_path, "--model", model, "-o", output],
        "sample": ["fill", data_path, "--model", model, "-o", output, "--draws", str(DRAW_COUNT)],
        "suggest": ["suggest", model, *row],
        "verify, fit included": ["verify", *fit_arguments, "-o", output],
        "verify": ["verify", data_path, "--model", model, "-o", output],
        "classify, fit included": ["classify", *label_arguments, "--folds", "0", "-o", classifier],
        "classify": ["classify", data_path, "--model", classifier, "--predictions", output],
        "draw, fit included": [
            "draw",
            *label_arguments,
            "--limit",
            str(MAX_IMAGES),
            "-o",
            data_path.with_name("images"),
        ],
    }
    return {name: run_itp(*arguments).seconds for name, arguments in commands.items()}


def time_service(data_path: Path) -> Times:
    frame = pd.read_csv(data_path)
    rows = json.loads(frame.to_json(orient="records"))
    batches = [rows[start : start + REQUEST_ROWS] for start in range(0, len(rows), REQUEST_ROWS)]
    bodies = {
        "fill": [{"rows": batch} for batch in batches],
        "verify": [{"rows": batch} for batch in batches],
        "classify": [{"rows": batch, "label": LABEL} for batch in batches],
    }
    start = perf_counter()
    with start_server(data_path.with_name("model.itp")) as (_, address), closing(HTTPConnection(address)) as connection:

        def post_payloads(path: str, payloads: list[bytes]) -> None:
            for payload in payloads:
                connection.request("POST", f"/{path}", payload, {"Content-Type": "application/json"})
                response = connection.getresponse()
                if (response_body := response.read()) and response.status != 200:
                    raise itp.InputError(f"/{path} returned status {response.status}: {response_body.decode()}")

        encoded = {path: [json.dumps(body).encode() for body in path_bodies] for path, path_bodies in bodies.items()}
        suggest_payloads = ([json.dumps({"row": row}).encode()] for row in iterate_partial_rows(frame))
        post_payloads("suggest", next(suggest_payloads))
        times = {"load": perf_counter() - start}
        times["suggest"] = time_call(lambda: post_payloads("suggest", next(suggest_payloads)))
        return times | {path: time_call(partial(post_payloads, path, payloads)) for path, payloads in encoded.items()}


def write_table(path: Path, rows: int, seed: int) -> Path:
    complete = synth.factors(rows, COLUMN_COUNT, seed=seed)
    gaps = (np.random.default_rng(seed).random(complete.shape) < BLANK_FRACTION) & (complete.columns != LABEL)
    complete.mask(gaps).to_csv(path, index=False)
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rows", type=parse_positive_int, nargs="+", default=[300, 20_000], help="the row count of each table"
    )
    parser.add_argument("--seed", type=int, default=7)
    add_effort_option(parser)


def run_command(options: argparse.Namespace) -> int:
    columns = {}
    for rows in options.rows:
        with TemporaryDirectory() as temp_directory:
            data_path = write_table(Path(temp_directory, "data.csv"), rows, options.seed)
            columns[f"{rows:,} rows: Python"] = time_python_api(data_path, options.effort)
            columns[f"{rows:,}: command"] = time_command_line(data_path, options.effort)
            columns[f"{rows:,}: service"] = time_service(data_path)
    print(format_markdown(pd.DataFrame(columns).rename_axis("seconds")))
    return 0
