"""A table of any size whose columns are noisy functions of a few latent factors."""

import numpy as np
import pandas as pd

from synth.validation import check_minimum

FACTORS_PER_COLUMN = 3
NOISE_SCALE = 0.3


def factors(rows: int = 1000, columns: int = 20, levels: int = 0, seed: int = 0) -> pd.DataFrame:
    """Return columns that cycle through measurements, prices, counts and categories.

    If `levels` is positive, the last column has that many levels. A seed gives the same relations for any `rows`.
    """
    check_minimum(rows, 1, "rows")
    check_minimum(columns, 2, "columns")
    structure_rng, rng = np.random.default_rng(seed).spawn(2)
    factor_count = max(FACTORS_PER_COLUMN + 1, round(columns**0.5))
    latent = rng.standard_normal((factor_count, rows), np.float32)
    table = {}
    if levels:
        level_codes = rng.permutation(rows) % levels
        latent[0] = rng.standard_normal(levels)[level_codes]
    for j in range(columns - bool(levels)):
        first, second, third = latent[structure_rng.choice(factor_count, FACTORS_PER_COLUMN, replace=False)]
        signal = 0.8 * first + 0.4 * second + 0.5 * np.tanh(first * third) + NOISE_SCALE * rng.standard_normal(rows)
        kind = ("measure", "price", "measure", "count", "group")[j % 5]
        table[f"{kind}_{j + 1}"] = _convert_to_kind(kind, signal, structure_rng)
    if levels:
        table["code"] = pd.Series([f"C{number:05d}" for number in range(levels)]).take(level_codes).to_numpy()
    return pd.DataFrame(table)


def _convert_to_kind(kind: str, signal: np.ndarray, structure_rng: np.random.Generator) -> np.ndarray | pd.Series:
    if kind == "measure":
        return (structure_rng.uniform(20, 200) + structure_rng.uniform(1, 20) * signal).round(2)
    if kind == "price":
        return np.exp(structure_rng.uniform(2, 5) + 0.6 * signal).round(2)
    if kind == "count":
        return np.exp(1.5 + 0.5 * signal).astype(int)
    names = structure_rng.permutation(["amber", "blue", "coral", "green", "grey", "olive", "red"])[
        : structure_rng.integers(2, 8)
    ]
    return (
        pd.Series(names).take(np.digitize(signal, np.linspace(-1.5, 1.5, len(names) + 1)[1:-1])).reset_index(drop=True)
    )
