"""Measure the latency of `suggest` while held-out rows are typed from left to right, without and with history."""

import argparse
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from experiments.cli import format_markdown
from experiments.datasets import add_typing_options, fit_for_typing

WARM_UP_CALLS = 20
PERCENTILES = {"median": 50, "90th": 90, "95th": 95, "99th": 99, "slowest": 100}


def iterate_row_prefixes(rows: pd.DataFrame) -> Iterator[dict[Any, Any]]:
    """Yield every proper prefix of each row's cells, including the empty one. A blank is None."""
    for row in rows.to_dict("records"):
        cells = [(name, None if pd.isna(value) else value) for name, value in row.items()]
        yield from (dict(cells[:length]) for length in range(len(cells)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_typing_options(parser, default_rows=200)


def run_command(options: argparse.Namespace) -> int:
    model, training, held_out = fit_for_typing(options)
    prefixes = list(iterate_row_prefixes(held_out))

    def time_suggest_ms(prefix: dict[Any, Any], history: pd.DataFrame | None = None) -> float:
        start = perf_counter()
        model.suggest(prefix, history=history)
        return 1000 * (perf_counter() - start)

    for prefix in prefixes[:WARM_UP_CALLS]:
        time_suggest_ms(prefix)
    times = np.array([time_suggest_ms(prefix) for prefix in prefixes])
    rows = pd.concat([training, held_out], ignore_index=True)
    time_suggest_ms({}, training)
    # Each typed row joins the history of the next one.
    histories = (rows[: len(training) + index // rows.shape[1]] for index in range(len(prefixes)))
    history_times = np.array(list(map(time_suggest_ms, prefixes, histories)))
    groups = {
        "any prefix": times,
        "at most one cell typed": times[[len(prefix) <= 1 for prefix in prefixes]],
        "with history": history_times,
        "with history, after a new row": history_times[:: rows.shape[1]],
    }
    percentiles = [np.percentile(group, list(PERCENTILES.values())) for group in groups.values()]
    table = pd.DataFrame(percentiles, pd.Index(groups, name="milliseconds"), list(PERCENTILES))
    print(format_markdown(table.assign(calls=[len(group) for group in groups.values()]), decimals=2))
    return 0
