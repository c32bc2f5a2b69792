"""The designs of the multiple-imputation benchmark: a population, the columns with gaps, and the analysis."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from synth.missingness import compute_logistic_probability

POPULATION_ROWS = 200_000
CLARITIES = ["I1", "SI2", "SI1", "VS2", "VS1", "VVS2", "VVS1", "IF"]
COLOURS = list("JIHGFED")


@dataclass(frozen=True)
class Design:
    """An analysis of the column y, from which the probability of every gap follows."""

    make_population: Callable[[np.random.Generator, Path], pd.DataFrame]
    gap_columns: tuple[str, ...]
    terms: dict[str, str]  # expressions for `DataFrame.eval`, by name
    reported_terms: tuple[str, ...]
    outcome: str = "y"
    is_logistic: bool = False
    is_nonlinear: bool = False
    table_file: str | None = None

    def add_gaps(self, table: pd.DataFrame, rate: float, rng: np.random.Generator) -> pd.DataFrame:
        ranks = table["y"].rank(pct=True).to_numpy()
        probability = compute_logistic_probability(ranks, rate, ranks)
        gaps = {name: rng.random(len(table)) < probability for name in self.gap_columns}
        if "smoker" in gaps:  # whoever skips the gate question skips its follow-up too
            gaps["cigarettes"] |= gaps["smoker"]
        return table.assign(**{name: table[name].mask(mask) for name, mask in gaps.items()})

    def fit_analysis(self, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients and their variances, which are robust to heteroscedasticity for a real table."""
        columns = {str(name): table[name].to_numpy() for name in table} | {"log": np.log, "where": np.where}
        outcome, *terms = (eval(expression, columns) for expression in (self.outcome, *self.terms.values()))
        inputs = np.column_stack([*terms, np.ones(len(table))]).astype(float)
        coefficients = np.zeros(inputs.shape[1])
        for _ in range(8 if self.is_logistic else 1):
            means = expit(inputs @ coefficients) if self.is_logistic else inputs @ coefficients
            weights = means * (1 - means) if self.is_logistic else 1
            covariance = np.linalg.inv(inputs.T * weights @ inputs)
            coefficients += covariance @ inputs.T @ (outcome - means)
        if not self.is_logistic:
            squares = (outcome - inputs @ coefficients) ** 2 * len(table) / (len(table) - len(coefficients))
            middle = inputs.T * (squares if self.table_file else squares.mean()) @ inputs
            covariance = covariance @ middle @ covariance
        return coefficients[:-1], covariance.diagonal()[:-1]


def _simulate(
    compute_mean: Callable[[pd.DataFrame], pd.Series], is_binary: bool = False
) -> Callable[..., pd.DataFrame]:
    def make_population(rng: np.random.Generator, _: Path) -> pd.DataFrame:
        predictors = rng.multivariate_normal(np.zeros(5), 0.7 * np.eye(5) + 0.3, POPULATION_ROWS)
        table = pd.DataFrame(predictors, columns=["x", "z", "w", "u", "v"]).round(3)
        if is_binary:
            return table.assign(y=(rng.random(len(table)) < expit(compute_mean(table))).astype(int))
        return table.assign(y=(compute_mean(table) + rng.normal(size=len(table))).round(3))

    return make_population


def _simulate_survey(rng: np.random.Generator, directory: Path) -> pd.DataFrame:
    table = _simulate(lambda table: 0.4 * table["z"])(rng, directory)
    is_smoker = rng.random(len(table)) < expit(0.6 * table["z"] - 0.3)
    cigarettes = np.ceil(rng.gamma(4, 3 * np.exp(0.2 * table["w"])))
    table["y"] = (table["y"] + is_smoker * (1 + 0.08 * (cigarettes - 12))).round(3)
    table["smoker"], table["cigarettes"] = np.where(is_smoker, "yes", "no"), np.where(is_smoker, cigarettes, np.nan)
    return table.drop(columns=["x", "v"])


def _read_diamonds(_: np.random.Generator, path: Path) -> pd.DataFrame:
    table = pd.read_csv(path).rename(columns={"price": "y", "y": "width"})
    table["clarity"], table["color"] = table["clarity"].map(CLARITIES.index), table["color"].map(COLOURS.index)
    return table[["y", "carat", "clarity", "color", "depth", "table"]]


def _read_wages(_: np.random.Generator, path: Path) -> pd.DataFrame:
    table = pd.read_csv(path).rename(columns={"wage": "y"})
    table["education"] = table["education"].str[0].astype(int)
    return table[["y", "age", "education", "year", "jobclass", "health"]]


_MAIN_EFFECTS = {"x": "x", "z": "z", "w": "w"}
DESIGNS = {
    "linear": Design(_simulate(lambda t: 0.6 * t.x + 0.4 * t.z + 0.3 * t.w), ("x", "z"), _MAIN_EFFECTS, ("x", "z")),
    "quadratic": Design(
        _simulate(lambda t: 0.6 * t.x + 0.5 * t.x**2 + 0.4 * t.z),
        ("x", "z"),
        {"x": "x", "x squared": "x**2", "z": "z"},
        ("x", "x squared"),
        is_nonlinear=True,
    ),
    "interaction": Design(
        _simulate(lambda t: 0.6 * t.x + 0.4 * t.z + 0.5 * t.x * t.z),
        ("x", "z"),
        {"x": "x", "z": "z", "x times z": "x * z"},
        ("x", "x times z"),
        is_nonlinear=True,
    ),
    "logistic": Design(
        _simulate(lambda t: t.x - 0.7 * t.z + 0.3 * t.w - 0.5, is_binary=True),
        ("x", "z"),
        _MAIN_EFFECTS,
        ("x", "z"),
        is_logistic=True,
    ),
    "skip": Design(
        _simulate_survey,
        ("smoker", "cigarettes"),
        {"smoker": "smoker == 'yes'", "cigarettes": "where(smoker == 'yes', cigarettes - 12, 0)", "z": "z"},
        ("smoker", "cigarettes"),
    ),
    "diamonds": Design(
        _read_diamonds,
        ("carat", "clarity"),
        {"log carat": "log(carat)", "clarity": "clarity", "color": "color"},
        ("log carat", "clarity"),
        outcome="log(y)",
        is_nonlinear=True,
        table_file="diamonds.csv",
    ),
    "wage": Design(
        _read_wages,
        ("age", "education"),
        {"age": "age", "age squared": "age**2", "education": "education"},
        ("age squared", "education"),
        is_nonlinear=True,
        table_file="Wage.csv",
    ),
}
