"""Measure the bias, the coverage and the CPU time of multiple imputation, beside R's mice."""

import argparse
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import itp
from experiments.cli import add_effort_option, add_seed_option, format_markdown, parse_fraction, parse_positive_int
from experiments.pooling_designs import DESIGNS, Design

TimedDraws = tuple[list[pd.DataFrame], float]
FULL_DATA = "full data"


def impute_with_mice(tables: list[pd.DataFrame], options: argparse.Namespace) -> list[TimedDraws]:
    with TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.csv") for index in range(len(tables))]
        for table, path in zip(tables, paths, strict=True):
            table.to_csv(path, index=False)
        subprocess.run([options.rscript, Path(__file__).with_suffix(".R"), str(options.draws), *paths], check=True)
        return [
            (
                [draw for _, draw in pd.read_csv(f"{path}.long").groupby(".imp")],
                float(Path(f"{path}.seconds").read_text()),
            )
            for path in paths
        ]


def impute_with_itp(table: pd.DataFrame, options: argparse.Namespace) -> list[pd.DataFrame]:
    return list(itp.impute_multiple(table, options.draws, effort=options.effort))


def impute_with_model(table: pd.DataFrame, options: argparse.Namespace) -> list[pd.DataFrame]:
    return itp.TableModel(effort=options.effort).fit(table).sample(table, blanks="fill", n=options.draws)


def add_timing(impute: Callable[..., list[pd.DataFrame]]) -> Callable[..., list[TimedDraws]]:
    def impute_table(table: pd.DataFrame, options: argparse.Namespace) -> TimedDraws:
        start = time.process_time()
        return impute(table, options), time.process_time() - start

    return lambda tables, options: [impute_table(table, options) for table in tables]


METHODS = {"itp": add_timing(impute_with_itp), "mice": impute_with_mice, "sample": add_timing(impute_with_model)}


def run_design(name: str, method: str, repeats: list[int], options: argparse.Namespace) -> pd.DataFrame:
    """Return one row for each repeat and reported term. A repeat's table is the same for every method."""
    design = DESIGNS[name]
    population = design.make_population(np.random.default_rng(0), options.tables / (design.table_file or ""))
    rngs = [np.random.default_rng([options.seed, repeat]) for repeat in repeats]
    tables = [population.sample(options.rows, random_state=rng, ignore_index=True) for rng in rngs]
    incomplete = [design.add_gaps(table, options.rate, rng) for table, rng in zip(tables, rngs, strict=True)]
    results = [([table] * 2, 0.0) for table in tables] if method == FULL_DATA else METHODS[method](incomplete, options)
    truth, frames = design.fit_analysis(population)[0], []
    for repeat, (draws, seconds) in zip(repeats, results, strict=True):
        frame = pool_analyses(design, draws)[["estimate", "low", "high"]].assign(term=list(design.terms), truth=truth)
        frames.append(frame.assign(design=name, method=method, repeat=repeat, seconds=seconds))
    return pd.concat(frames).query("term in @design.reported_terms")


def pool_analyses(design: Design, draws: list[pd.DataFrame]) -> pd.DataFrame:
    estimates, variances = zip(*map(design.fit_analysis, draws), strict=True)
    return itp.pool(estimates, variances, len(draws[0]) - len(design.terms) - 1)


def summarize_results(results: pd.DataFrame) -> pd.DataFrame:
    """Bias is measured against the same repeat's full data, which removes most of the Monte Carlo error."""
    keys = ["design", "term", "repeat"]
    full = results[results["method"] == FULL_DATA].set_index(keys)["estimate"].rename("full")
    results = results.join(full, on=keys)
    truth, low, high = results["truth"], results["low"], results["high"]
    results = results.assign(
        error=100 * (results["estimate"] - results["full"]) / truth,
        covered=100 * truth.between(low, high),
        width=100 * (high - low) / truth.abs(),
    )
    return results.groupby(["design", "term", "method"]).agg(
        **{
            "bias %": ("error", "mean"),
            "standard error": ("error", "sem"),
            "coverage %": ("covered", "mean"),
            "width %": ("width", "mean"),
            "seconds": ("seconds", "median"),
            "repeats": ("estimate", "count"),
        }
    )


def measure_large_table(options: argparse.Namespace) -> pd.DataFrame:
    """Time a table of 20 correlated columns with a curved outcome, in which half of the columns have gaps."""
    rng = np.random.default_rng(options.seed)
    values = rng.multivariate_normal(np.zeros(19), 0.7 * np.eye(19) + 0.3, options.large_rows)
    table = pd.DataFrame(values).add_prefix("x")
    table["y"] = table["x0"] + 0.5 * table["x1"] ** 2 + 0.5 * table["x2"] * table["x3"] + rng.normal(size=len(table))
    design = Design(lambda *_: table, tuple(table.columns[:10]), {}, ())
    incomplete = design.add_gaps(table.round(3), options.rate, rng)
    seconds = {method: METHODS[method]([incomplete], options)[0][1] for method in options.methods}
    return pd.Series(seconds, name="seconds").rename_axis("method").to_frame()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, help="default: all whose table is available")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["itp"], help="sample is TableModel.sample")
    parser.add_argument("--tables", type=Path, default=Path(), help="the directory with diamonds.csv and Wage.csv")
    parser.add_argument("--results", type=Path, help="a CSV file that keeps the repeats, so that a run can resume")
    parser.add_argument("--rscript", default="Rscript", help="the Rscript program that has mice")
    parser.add_argument("--repeats", type=parse_positive_int, default=100)
    parser.add_argument("--rows", type=parse_positive_int, default=400)
    parser.add_argument("--rate", type=parse_fraction, default=0.3)
    parser.add_argument("--draws", type=parse_positive_int, default=20)
    parser.add_argument(
        "--large-rows", type=parse_positive_int, help="only time one table of 20 columns and these rows"
    )
    add_effort_option(parser)
    add_seed_option(parser)


def run_command(options: argparse.Namespace) -> int:
    if options.large_rows:
        print(format_markdown(measure_large_table(options), 2))
        return 0
    names = options.designs or [name for name, x in DESIGNS.items() if (options.tables / (x.table_file or "")).exists()]
    frames = [pd.read_csv(options.results)] if options.results and options.results.exists() else []
    finished = {tuple(key) for frame in frames for key in frame[["design", "method", "repeat"]].to_numpy()}
    for name in names:
        for method in (FULL_DATA, *options.methods):
            if repeats := [repeat for repeat in range(options.repeats) if (name, method, repeat) not in finished]:
                frames.append(run_design(name, method, repeats, options))
                if options.results:
                    pd.concat(frames).to_csv(options.results, index=False)
    summary: Any = summarize_results(pd.concat(frames, ignore_index=True).query("design in @names"))
    print(format_markdown(summary.reset_index().set_index("design"), 2))
    nonlinear = summary[summary.index.get_level_values("design").map(lambda name: DESIGNS[name].is_nonlinear)]
    for method, bias in nonlinear["bias %"].abs().groupby("method").mean().drop(FULL_DATA, errors="ignore").items():
        print(f"Mean absolute bias of {method} on the non-linear designs: {bias:.2f}%")
    return 0
