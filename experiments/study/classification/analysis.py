"""Labelling and paired comparison of the results of a classifier study."""

from collections.abc import Hashable
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from experiments.results import Record
from experiments.study.classification.evaluation import NO_TECHNIQUE
from experiments.study.classification.metrics import compute_row_aucs
from experiments.study.classification.trial import INTEGER_KEYS, MODEL_KEYS, TABLE_KEYS, format_settings
from experiments.study.significance import compare_paired, compute_margin

SETTING_COLUMNS = ["section", *TABLE_KEYS, *MODEL_KEYS, "techniques", "seed"]
OUTPUT_COLUMNS = ["test", "part", "technique"]
METRIC_COLUMNS = ["auc", "precision", "recall", "f1", "macro_f1", "brier"]
TIME_COLUMNS = ["fit_seconds", "answer_ms", "seconds"]
PER_ROW_COLUMNS = ["held_out", "codes", "chances"]
FIXED_MARGIN = "fixed_tables_margin"
CONTRAST_COLUMNS = [
    "section",
    "test",
    "first",
    "second",
    "over",
    "pairs",
    "difference",
    "margin",
    "better",
    FIXED_MARGIN,
]


def tabulate_results(records: list[Record]) -> pd.DataFrame:
    """Return one row per output of each trial, and one per failed trial."""
    rows = [record | result for record in records for result in record.get("answers", [{}])]
    results = pd.DataFrame(rows).reindex(
        columns=[*SETTING_COLUMNS, *OUTPUT_COLUMNS, *METRIC_COLUMNS, *TIME_COLUMNS, "failure", *PER_ROW_COLUMNS]
    )
    results = results.astype(dict.fromkeys(INTEGER_KEYS, "Int64"))
    results["folds"] = [row["folds"] and str(row["folds"]) for row in rows]
    return results.sort_values(SETTING_COLUMNS, ignore_index=True, na_position="first", kind="stable")


def add_labels(section: pd.DataFrame) -> pd.DataFrame:
    """Add the columns `data` and `model`, which name each result by the settings that vary in `section`."""
    data, models = _make_labels(section, TABLE_KEYS, "table"), _make_labels(section, MODEL_KEYS, "method")
    models = [f"{model}: {part}" if part else model for model, part in zip(models, section["part"], strict=True)]
    return section.assign(data=data, model=models)


def _make_labels(section: pd.DataFrame, keys: tuple[str, ...], primary_key: str) -> list[str]:
    # A label omits the keys that are constant within its method or table.
    varies = section.groupby(primary_key)[list(keys[1:])].nunique(dropna=False) > 1
    if "inner_folds" in keys:  # set only for a search or a stack
        varies["inner_folds"] = section.groupby(primary_key)["inner_folds"].nunique() > 1

    def make_label(row: dict[Hashable, Any]) -> str:
        label_keys = (primary_key, *(key for key in keys[1:] if varies.loc[row[primary_key], key]))
        return format_settings({key: None if pd.isna(row[key]) else row[key] for key in keys}, label_keys)

    return [make_label(row) for row in section[list(keys)].astype(object).to_dict("records")]


def pair_aucs(results: pd.DataFrame, by: str) -> pd.DataFrame:
    """Return one test's AUCs, with a column per value of `by`. The index name gives the unit of pairing.

    Several tables are paired by table. One table is paired by row, or by seed under domain shift.
    """
    if results["data"].nunique() > 1:
        return results.pivot_table("auc", "data", by, sort=False).rename_axis("tables")
    if results["folds"].isna().all():
        return results.pivot_table("auc", "seed", by, sort=False).rename_axis("seeds")
    frames = [
        pd.DataFrame(
            {"rows": result["held_out"], by: result[by], "auc": compute_row_aucs(*get_codes_and_probabilities(result))}
        )
        for _, result in results.iterrows()
    ]
    return pd.concat(frames).pivot_table("auc", "rows", by, sort=False)


def get_codes_and_probabilities(result: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    return np.array(result["codes"]), np.array(result["chances"])


def compute_contrast(aucs: pd.DataFrame, first: Hashable, second: Hashable) -> dict[str, Any]:
    """Compare two columns of the output of `pair_aucs`. The difference is `second` minus `first`."""
    differences = (aucs[second] - aucs[first]).dropna()
    comparison = compare_paired(differences.to_numpy(), lower_is_better=False) if len(differences) else {}
    return {"first": first, "second": second, "over": aucs.index.name, "pairs": len(differences)} | comparison


def compute_fixed_tables_margins(results: pd.DataFrame) -> dict[frozenset[str], float]:
    """Return, by pair of models, the 95% margin of their mean difference on these tables, from rows and seeds.

    It excludes the variation between tables. The margins from each table's rows and from the seeds add in quadrature.
    """
    if results["folds"].isna().any():
        return {}
    row_aucs = [pair_aucs(table_results, "model") for _, table_results in results.groupby("data")]
    seed_aucs, margins = results.pivot_table("auc", ["seed", "data"], "model"), {}
    for first, second in combinations(seed_aucs.columns, 2):
        row_differences = [(aucs[second] - aucs[first]).dropna() for aucs in row_aucs if {first, second} <= set(aucs)]
        seed_differences = (seed_aucs[second] - seed_aucs[first]).dropna().groupby("seed").mean()
        parts = [compute_margin(differences.to_numpy()) / len(row_differences) for differences in row_differences]
        parts += [compute_margin(seed_differences.to_numpy())] if len(seed_differences) > 1 else []
        margins[frozenset((first, second))] = float(np.linalg.norm(parts)) if row_differences else np.nan
    return margins


def compute_contrasts(section: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the contrast of each pair of models, and of each technique against the same model without it."""
    rows = []
    for test, results in section.groupby("test"):
        plain_results = results[results["technique"] == NO_TECHNIQUE]
        aucs, margins = pair_aucs(plain_results, "model"), compute_fixed_tables_margins(plain_results)
        comparisons = [
            compute_contrast(aucs, *pair) | {FIXED_MARGIN: margins.get(frozenset(pair))}
            for pair in combinations(aucs.columns, 2)
        ]
        for model, model_results in results.groupby("model", sort=False):
            if model_results["technique"].nunique() > 1:
                aucs = pair_aucs(model_results, "technique")
                comparisons += [
                    compute_contrast(aucs, NO_TECHNIQUE, name) | {"first": model, "second": f"{model}, with {name}"}
                    for name in aucs.columns.drop(NO_TECHNIQUE)
                ]
        rows += [{"section": section["section"].iloc[0], "test": test} | row for row in comparisons]
    return rows
