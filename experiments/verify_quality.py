"""Measure how well verify detects and repairs wrong cells, in pairs of dirty and clean files or synthetic tables."""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import itp
import synth
from experiments.cli import add_effort_option, add_seed_option, format_markdown, parse_fraction, parse_positive_int

CALIBRATION_BIN_EDGES = [0, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1]
RELATIONS = (("linear", "NoNaN"), ("exponential", "MCAR"), ("linear", "MAR"), ("exponential", "MNAR"))


def compute_f1(true_positives: int, predicted_count: int, actual_count: int) -> float:
    return 2 * true_positives / max(predicted_count + actual_count, 1)


def read_csv_as_text(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def score_pair(directory: Path, as_text: bool, settings: dict[str, Any]) -> dict[str, float]:
    """Score one pair. A cell is wrong if its texts differ. Every suggestion counts, whatever its probability."""
    dirty, clean = read_csv_as_text(directory / "dirty.csv"), read_csv_as_text(directory / "clean.csv")
    if dirty.shape != clean.shape:
        raise itp.InputError(
            f"dirty.csv and clean.csv in {directory} differ in shape: {dirty.shape} and {clean.shape}."
        )
    table, started = itp.read_table(directory / "dirty.csv"), time.perf_counter()
    report = itp.verify(dirty if as_text else table, **settings)
    seconds, findings = time.perf_counter() - started, report.findings
    clean_report = itp.verify(clean if as_text else itp.read_table(directory / "clean.csv"), **settings)
    is_error = dirty.to_numpy() != clean.to_numpy()
    cells = findings["position"].to_numpy(), report.scores.columns.get_indexer(pd.Index(findings["column"]))
    texts = [table.show(name, value) for name, value in zip(findings["column"], findings["suggestion"], strict=True)]
    has_repair, true_positives = findings["repair_probability"].to_numpy() > 0, int(is_error[cells].sum())
    repaired = int((has_repair & is_error[cells] & (np.array(texts, object) == clean.to_numpy()[cells])).sum())
    return {
        "wrong": int(is_error.sum()),
        "flagged": len(findings),
        "precision": true_positives / max(len(findings), 1),
        "recall": true_positives / max(is_error.sum(), 1),
        "detection F1": compute_f1(true_positives, len(findings), is_error.sum()),
        "repair F1": compute_f1(repaired, has_repair.sum(), is_error.sum()),
        "confident false repairs": int(((findings["repair_probability"].to_numpy() >= 0.9) & ~is_error[cells]).sum()),
        "% flagged in clean.csv": 100 * len(clean_report.findings) / clean.size,
        "seconds": seconds,
    }


def make_synthetic_tables(rows: int, seed: int) -> dict[str, pd.DataFrame]:
    tables = {
        f"{relation}, {mechanism}": synth.Recipe(relation, mechanism=mechanism).table(rows, seed=seed)
        for relation, mechanism in RELATIONS
    }
    return {"orders": synth.orders(rows, seed)} | tables


def verify_injected_errors(clean: pd.DataFrame, rate: float, seed: int, settings: dict[str, Any]) -> pd.DataFrame:
    """Return one row per cell: its error probability, the injected kind, and whether it was flagged and repaired."""
    dirty, errors = synth.plant_errors(clean, rate=rate, seed=seed)
    report = itp.verify(dirty, **settings)
    cells = report.scores.rename_axis(index="row").reset_index().melt("row", var_name="column", value_name="score")
    findings = report.findings[["row", "column", "suggestion", "repair_probability"]]
    cells = cells.merge(errors, how="left", on=["row", "column"]).merge(findings, how="left", on=["row", "column"])
    flagged, is_error = cells["repair_probability"].notna(), cells["kind"].notna()
    matches = [_are_equal(*pair) for pair in cells.loc[flagged & is_error, ["suggestion", "true_value"]].to_numpy()]
    repaired = pd.Series(matches, cells.index[flagged & is_error], bool).reindex(cells.index, fill_value=False)
    return cells.assign(flagged=flagged, wrong=is_error, repaired=repaired & (cells["repair_probability"] > 0))


def _are_equal(suggestion: Any, truth: Any) -> bool:
    if pd.isna(suggestion) or pd.isna(truth):
        return bool(pd.isna(suggestion) and pd.isna(truth))
    return bool(np.isclose(suggestion, truth, 1e-9, 0) if isinstance(suggestion, float) else suggestion == truth)


def summarise_cells(cells: pd.DataFrame) -> dict[str, float]:
    is_confident = cells["repair_probability"] >= 0.9
    return {
        "wrong": int(cells["wrong"].sum()),
        "precision": cells["wrong"][cells["flagged"]].mean(),
        "recall": cells["flagged"][cells["wrong"]].mean(),
        "repaired": cells["repaired"][cells["wrong"]].mean(),
        "confident repairs": int(is_confident.sum()),
        "confident repair precision": cells["repaired"][is_confident].mean(),
    }


def score_synthetic_tables(options: argparse.Namespace, settings: dict[str, Any]) -> list[pd.DataFrame]:
    cell_frames, false_positives = [], []
    for seed in range(options.seed, options.seed + options.repeats):
        for name, clean in make_synthetic_tables(options.rows, seed).items():
            false_positives.append(
                {"table": name, "cells": clean.size, "flagged": len(itp.verify(clean, **settings).findings)}
            )
            cell_frames.append(verify_injected_errors(clean, options.rate, seed, settings).assign(table=name))
    cells = pd.concat(cell_frames, ignore_index=True)
    groups = {**dict(iter(cells.groupby("table", sort=False))), "all": cells}
    by_table = pd.DataFrame(
        [summarise_cells(group) for group in groups.values()], pd.Index(list(groups), name="injected")
    )
    by_kind = cells.groupby("kind").agg(
        wrong=("wrong", "sum"), recall=("flagged", "mean"), repaired=("repaired", "mean")
    )
    bins = cells.groupby(
        pd.cut(cells["score"], CALIBRATION_BIN_EDGES, include_lowest=True).rename("probability"), observed=True
    )
    calibration = bins.agg(cells=("score", "size"), predicted=("score", "mean"), wrong=("wrong", "mean"))
    return [
        pd.DataFrame(false_positives).groupby("table", sort=False).sum().rename_axis("clean"),
        by_table,
        by_kind,
        calibration,
    ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pairs", nargs="*", type=Path, help="directories with dirty.csv and clean.csv (default: synthetic tables)"
    )
    parser.add_argument("--as-text", action="store_true", help="pass the cells as strings instead of using read_table")
    parser.add_argument("--rows", type=parse_positive_int, default=2000)
    parser.add_argument(
        "--rate", type=parse_fraction, default=0.01, help="the fraction of cells to corrupt (default: 0.01)"
    )
    parser.add_argument("--repeats", type=parse_positive_int, default=3)
    add_effort_option(parser)
    add_seed_option(parser)


def run_command(options: argparse.Namespace) -> int:
    settings = {"effort": options.effort, "random_state": options.seed}
    if options.pairs:
        scores = [score_pair(directory, options.as_text, settings) for directory in options.pairs]
        tables = [pd.DataFrame(scores, pd.Index([directory.name for directory in options.pairs], name="pair"))]
    else:
        tables = score_synthetic_tables(options, settings)
    print("\n\n".join(map(format_markdown, tables)))
    return 0
