"""A study's results along one setting: means and deviations over seeds, and paired contrasts."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import combinations
from typing import Any

import pandas as pd

from experiments.study.significance import compare_paired, format_mean_and_std
from experiments.study.trial import MODEL_KEYS, NO_EXPERTS, TABLE_KEYS

SETTING_KEYS = (*TABLE_KEYS, *MODEL_KEYS)
METRIC_LABELS = {"nrmse": "NRMSE", "empty_accuracy": "Accuracy on empties", "level_accuracy": "Accuracy on categories"}
BEST_LABEL = "best possible"
CONTRAST_AXES = ("method", "effort", "body", "masks", "rows", "embedding", "mechanism", "missing_rate", "sharp")


def select_series(trials: pd.DataFrame, axis: str) -> pd.DataFrame:
    """Return the trials that differ from another only in `axis`, or all that set `axis` if there are none.

    The added columns `table` and `model` label each trial by its other varying settings.
    """
    trials = trials[trials[axis].notna()]
    other_keys = [key for key in SETTING_KEYS if key != axis]
    varied = trials.groupby(other_keys, dropna=False)[axis].transform("nunique") > 1
    trials = trials[varied] if varied.any() else trials
    table_keys, model_keys = ([key for key in keys if key != axis] for keys in (TABLE_KEYS, MODEL_KEYS))
    return trials.assign(table=_make_labels(trials, table_keys), model=_make_labels(trials, model_keys))


def _is_varying(trials: pd.DataFrame, key: str) -> bool:
    # Within a method, None (itp's default) counts as a distinct value.
    return trials[key].nunique() > 1 or trials.groupby("method")[key].nunique(dropna=False).max() > 1


def _make_labels(trials: pd.DataFrame, keys: Iterable[str]) -> list[str]:
    label_keys = [key for key in keys if key in ("csv", "relation", "method", "body") or _is_varying(trials, key)]

    def make_label(row: dict[Hashable, Any]) -> str:
        present = {key: value for key, value in row.items() if pd.notna(value) and value != NO_EXPERTS}
        return ", ".join(value if isinstance(value, str) else f"{key} {value}" for key, value in present.items())

    return [make_label(row) for row in trials[label_keys].astype(object).to_dict("records")]


def tabulate_series(trials: pd.DataFrame, axis: str, metric: str) -> pd.DataFrame:
    """Return mean ± deviation for one table's trials, with a row per model and a column per value of `axis`."""
    table = trials.groupby(["model", axis])[metric].agg(format_mean_and_std).unstack().reindex(trials["model"].unique())
    if (best := get_best_score(trials, metric)) is not None:
        table.loc[BEST_LABEL] = f"{best:.4f}"
    return table


def get_best_score(trials: pd.DataFrame, metric: str) -> float | None:
    """Return the best possible score on the test rows that `trials` share, or None for a CSV table."""
    best = trials.get(f"best_{metric}", pd.Series()).dropna()
    return float(best.iloc[0]) if len(best) else None


def tabulate_models(trials: pd.DataFrame) -> Iterator[tuple[Hashable, pd.DataFrame]]:
    """Yield each table's label, and its scores and seconds as mean ± deviation, with a row for each model."""
    trials = trials.assign(table=_make_labels(trials, TABLE_KEYS), model=_make_labels(trials, MODEL_KEYS))
    for title, table in trials.groupby("table", sort=False):
        scores = {
            label: table.groupby("model")[metric].agg(format_mean_and_std, 2 if metric == "seconds" else 4)
            for metric, label in (METRIC_LABELS | {"seconds": "Seconds"}).items()
            if metric in table and table[metric].notna().any()
        }
        yield title, pd.DataFrame(scores)


PAIR_COLUMNS = ["axis", "measure", "first", "second", "seeds", "difference", "margin", "better"]


def compute_contrasts(trials: pd.DataFrame) -> pd.DataFrame:
    """Return one row per pair of settings that differ in a single axis, with the second's score minus the first's.

    On the axis `method`, every two models of different methods on one table are a pair. The attainable error depends
    on the mechanism, so NRMSE is divided by the best possible where that is known.
    """
    error_metric = "times_best" if "times_best" in trials and trials["times_best"].notna().all() else "nrmse"
    metrics = [name for name in (error_metric, "empty_accuracy", "level_accuracy") if name in trials]
    trials = trials.assign(model=_make_labels(trials, MODEL_KEYS))
    methods, rows = dict(zip(trials["model"], trials["method"], strict=True)), []
    for axis in CONTRAST_AXES:
        other_keys = list(TABLE_KEYS) if axis == "method" else [key for key in SETTING_KEYS if key != axis]
        for setting, group in trials[trials[axis].notna()].groupby(other_keys, dropna=False):
            for metric in metrics:
                scores = group.pivot(index="seed", columns="model" if axis == "method" else axis, values=metric)
                for first, second in combinations(scores.columns, 2):
                    differences = (scores[second] - scores[first]).dropna().to_numpy(float)
                    if len(differences) > 1 and (axis != "method" or methods[first] != methods[second]):
                        pair: dict[str, object] = {"axis": axis, "measure": metric, "first": first, "second": second}
                        pair["seeds"] = len(differences)
                        rows.append(
                            dict(zip(other_keys, setting, strict=True))
                            | pair
                            | compare_paired(differences, metric == error_metric)
                        )
    varying_keys = [key for key in SETTING_KEYS if _is_varying(trials, key)]
    return pd.DataFrame(rows, columns=[*varying_keys, *PAIR_COLUMNS]).convert_dtypes()
