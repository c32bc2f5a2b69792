"""The training and test rows of a masked-cell trial."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import itp
import synth
from experiments.datasets import is_number, select_supported_columns
from experiments.study.base import compute_digest
from experiments.study.trial import Trial
from synth.relations import find_relation

TEST_SEED = 0  # all trials on a table use the same test rows


@dataclass(frozen=True)
class Dataset:
    """A table of floats, in which categories are level codes and NaN means empty."""

    frame: pd.DataFrame
    categories: tuple[str, ...] = ()

    @property
    def kinds(self) -> dict[str, str]:
        return {name: "category" if name in self.categories else "number" for name in self.frame.columns}

    @property
    def digest(self) -> str:
        return compute_digest(self.frame.to_csv(lineterminator="\n"))


def load_dataset(path: Path) -> Dataset:
    """Load a CSV file, without the rows that contain `?`, whose true values are unknown."""
    table = itp.read_table(path)
    frame = select_supported_columns(table.frame[~table.mask.any(axis=1)]).rename(columns=str)
    codes = {name: pd.factorize(frame[name])[0] for name in frame.columns if not is_number(frame[name])}
    return Dataset(
        frame.assign(
            **{name: np.where(column_codes < 0, np.nan, column_codes) for name, column_codes in codes.items()}
        ),
        tuple(codes),
    )


def get_recipe(trial: Trial) -> synth.Recipe:
    return _make_recipe(trial.relation, trial.columns, trial.noise, trial.mechanism, trial.missing_rate, trial.sharp)


@cache
def _make_recipe(
    relation: str, columns: int, noise: float, mechanism: str, missing_rate: float, sharp: bool
) -> synth.Recipe:
    return synth.Recipe(find_relation(relation), columns, noise, mechanism, missing_rate, sharp)


@cache
def check_recipe(recipe: synth.Recipe) -> synth.Recipe:
    """Validate a user-defined relation by running it on a few rows."""
    if callable(recipe.relation):
        try:
            synth.best_answers(recipe, recipe.table(5))
        except Exception as error:  # user code may raise anything
            raise ValueError(f"relation fails on {recipe.width} columns: {error}") from error
    return recipe


def split_dataset(trial: Trial, dataset: Dataset | None) -> tuple[Dataset, pd.DataFrame]:
    """Return the training rows, which depend on the trial's seed, and the test rows, which do not."""
    if dataset is None:
        recipe = get_recipe(trial)
        return Dataset(recipe.table(trial.rows, TEST_SEED + 1 + trial.seed)), recipe.table(trial.test_rows, TEST_SEED)
    shuffled = dataset.frame.sample(frac=1, random_state=TEST_SEED)
    training = shuffled.iloc[trial.test_rows :].sample(trial.rows, random_state=trial.seed)
    return Dataset(training, dataset.categories), shuffled.iloc[: trial.test_rows]


@cache
def compute_best_scores(recipe: synth.Recipe, test_rows: int) -> synth.Scores:
    return synth.best_possible(recipe, recipe.table(test_rows, TEST_SEED))
