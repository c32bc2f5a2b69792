"""Labelled datasets and their training and test splits."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import itp
from experiments.datasets import select_supported_columns
from experiments.study.base import compute_digest
from experiments.study.classification.trial import LEAVE_ONE_OUT, Trial
from itp.columns.frames import ColumnLookup
from itp.columns.series import to_level
from itp.estimators.model_selection import make_labelled_dataset, split_stratified_folds

HELD_OUT, IN_DOMAIN, SHIFTED = "held out", "in domain", "shifted"
TABLESHIFT_SPLITS = ("train", "id_test", "ood_test")
NUMBER_PATTERN = r"-?\d+(?:\.\d+)?"


@dataclass(frozen=True)
class Dataset:
    frame: pd.DataFrame  # floats and categories
    codes: np.ndarray  # each row's class
    domains: np.ndarray | None = None  # each row's domain as text, or its split in TableShift

    @property
    def digest(self) -> str:
        columns = [self.frame, pd.Series(self.codes), pd.Series(self.domains)]
        return compute_digest(pd.concat(columns, axis=1).to_csv(lineterminator="\n"))


def load_dataset(directory: Path, table: str, domain: str | None) -> Dataset:
    """Load `table`, which is FILE:LABEL, FILE:COLUMN>NUMBER or a directory exported by TableShift."""
    name, _, label = table.partition(":")
    path = directory / name
    if not path.exists():
        raise itp.InputError(f"There is no {name} in {directory}. Name the directory of the tables with --data.")
    if path.is_dir():
        if label or domain:
            raise itp.InputError(
                f"{name} is a directory, whose info.json names the label and the domain. Give neither."
            )
        return _read_tableshift(path)
    if not label:
        raise itp.InputError(f'Name the column to predict, as in table = "{name}:LABEL".')
    source = itp.read_table(path)
    if match := re.fullmatch(f"(.+?) *> *({NUMBER_PATTERN})", label):
        label = match[1]
        _binarize_column(source.frame, label, float(match[2]))
    labelled = make_labelled_dataset(source, label, None, {}, {})
    frame = labelled.frame.reset_index(drop=True)
    if domain is None:
        return Dataset(_select_features(frame), labelled.codes)
    cells = frame.pop(frame.columns[ColumnLookup(list(frame.columns)).get_index(domain, "domain")])
    has_domain = cells.notna().to_numpy()
    domains = np.array([str(to_level(cell)) for cell in cells[has_domain]])
    return Dataset(_select_features(frame)[has_domain].reset_index(drop=True), labelled.codes[has_domain], domains)


def _binarize_column(frame: pd.DataFrame, name: str, threshold: float) -> None:
    """Replace the numbers of the column `name` by whether they exceed `threshold`. Other cells become blank."""
    column = frame.columns[ColumnLookup(list(frame.columns)).get_index(name, "table")]
    values = pd.to_numeric(frame[column], errors="coerce").astype(float)
    frame[column] = (values > threshold).astype(float).where(values.notna())


def _select_features(frame: pd.DataFrame) -> pd.DataFrame:
    return select_supported_columns(frame).rename(columns=str)


def _read_tableshift(directory: Path) -> Dataset:
    """Read the output of `to_sharded`: info.json and one directory of CSV files per split."""
    try:
        metadata = json.loads((directory / "info.json").read_text(encoding="utf-8"))
        label, features = metadata["target"], set(metadata["feature_names"])
    except (FileNotFoundError, KeyError) as error:
        raise itp.InputError(f"{directory} needs the info.json that TableShift's to_sharded writes.") from error
    splits = {}
    for split in TABLESHIFT_SPLITS:
        if not (shards := sorted((directory / split).rglob("*.csv"))):
            raise itp.InputError(f"There is no CSV file under {directory / split}. Export a task that has a shift.")
        splits[split] = pd.concat(map(pd.read_csv, shards))
    rows = pd.concat(splits)
    if absent := sorted({label, *features} - set(rows.columns)):
        raise itp.InputError(f"The files in {directory} lack the column {absent[0]!r}. Export the task again.")
    frame = _select_features(rows[[name for name in rows.columns if name in features]].reset_index(drop=True))
    return Dataset(frame, np.unique(rows[label], return_inverse=True)[1], rows.index.get_level_values(0).to_numpy())


def split_by_domain(dataset: Dataset, trained_on: str | None) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Return the indices of the training rows, the in-domain test rows (or None) and the shifted rows."""
    assert dataset.domains is not None
    if trained_on is None:
        training, in_domain, shifted = (np.flatnonzero(dataset.domains == split) for split in TABLESHIFT_SPLITS)
        return training, in_domain, shifted
    is_training_domain = np.any([_match_domain(dataset.domains, name.strip()) for name in trained_on.split("+")], 0)
    return np.flatnonzero(is_training_domain), None, np.flatnonzero(~is_training_domain)


def _match_domain(domains: np.ndarray, name: str) -> np.ndarray:
    """Return a mask of the rows in `name`: a domain, or an inclusive range LOW..HIGH with optional ends."""
    matches = domains == name
    if bounds := re.fullmatch(rf"({NUMBER_PATTERN})?\.\.({NUMBER_PATTERN})?", name):
        values = pd.to_numeric(domains, errors="coerce")
        matches = (values >= float(bounds[1] or "-inf")) & (values <= float(bounds[2] or "inf"))
    if not matches.any():
        examples = ", ".join(np.unique(domains)[:20])
        raise itp.InputError(f"No row is in the domain {name!r}. The domains include {examples}.")
    return matches


def iterate_splits(trial: Trial, dataset: Dataset) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Yield each fit's training indices and its test indices by name. One seed gives all models the same splits."""
    rng = np.random.default_rng(trial.seed)

    def sample_rows(rows: np.ndarray, count: int | None) -> np.ndarray:
        return _shuffle_stratified(rows, dataset.codes[rows], rng)[:count]

    if trial.folds is None:
        training, in_domain, shifted = split_by_domain(dataset, trial.trained_on)
        in_domain = sample_rows(training if in_domain is None else in_domain, trial.test_rows)
        tests = {IN_DOMAIN: in_domain, SHIFTED: sample_rows(shifted, trial.test_rows)}
        yield sample_rows(np.setdiff1d(training, in_domain), trial.rows), tests
        return
    rows = sample_rows(np.arange(len(dataset.codes)), trial.rows)
    # Duplicate rows are held out together, so that memorising a row does not raise the score.
    duplicate_groups = pd.factorize(pd.util.hash_pandas_object(dataset.frame.iloc[rows], index=False))[0]
    if trial.folds == LEAVE_ONE_OUT:
        fold_of_row = duplicate_groups
    else:
        fold_of_row = split_stratified_folds(dataset.codes[rows], duplicate_groups, int(trial.folds), rng)
    for fold in np.unique(fold_of_row):
        yield rows[fold_of_row != fold], {HELD_OUT: rows[fold_of_row == fold]}


def _shuffle_stratified(rows: np.ndarray, codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shuffle `rows` so that every prefix has approximately the overall class proportions."""
    by_class = pd.Series(rng.random(len(rows))).groupby(codes)
    return rows[((by_class.rank() - 1) / by_class.transform("size")).to_numpy().argsort(kind="stable")]
