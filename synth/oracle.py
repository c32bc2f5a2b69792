"""Bayes-optimal predictions and scores for a recipe's table, with one masked cell per row."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd

from synth.relations import Recipe

INPUT_GRID = (np.arange(400) + 0.5) / 400
NOISE_GRID = np.array([NormalDist().inv_cdf((index + 0.5) / 32) for index in range(32)])
BLOCK_ROWS = 500


@dataclass(frozen=True)
class Scores:
    """Each score is the mean over columns, as if every column were masked equally often."""

    nrmse: float
    empty_accuracy: float


def score(truth: pd.DataFrame, values: pd.DataFrame, p_empty: pd.DataFrame) -> Scores:
    """Score a prediction for every cell. NRMSE covers the non-empty cells of `truth`; accuracy covers all cells."""
    errors = (values - truth).pow(2).mean().pow(0.5) / truth.std(ddof=0)
    return Scores(float(errors.mean()), float(((p_empty > 0.5) == truth.isna()).to_numpy().mean()))


def best_possible(recipe: Recipe, table: pd.DataFrame | None = None) -> Scores:
    """Return the scores of `best_answers`. Pass a model's test rows as `table`, so that sampling noise cancels."""
    table = recipe.table(10_000) if table is None else table
    return score(table, *best_answers(recipe, table))


def best_answers(recipe: Recipe, table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return each cell's conditional mean (if non-empty) and probability of being empty, given the rest of its row."""
    if list(table.columns) != recipe.columns:
        raise ValueError(f"table must have the recipe's columns: {', '.join(recipe.columns)}.")
    if callable(recipe.relation) and not recipe.noise_scale:
        raise ValueError("Optimal predictions for a custom relation require noise > 0.")
    cells = table.to_numpy(dtype=float)
    values, p_empty = np.empty_like(cells), np.zeros_like(cells)
    for start in range(0, len(cells), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        inputs, output = cells[block, :-1], cells[block, -1]
        outcomes, empty_probability = _enumerate_outcomes(recipe, inputs[:, 0], recipe.compute_signal(inputs))
        values[block, -1], p_empty[block, -1] = (
            _compute_weighted_mean(outcomes, 1 - empty_probability),
            empty_probability.mean(axis=-1),
        )
        for index in range(recipe.width - 1):
            values[block, index] = _compute_posterior_mean(recipe, inputs, output, index)
    return pd.DataFrame(values, table.index, table.columns), pd.DataFrame(p_empty, table.index, table.columns)


def _enumerate_outcomes(recipe: Recipe, first_input: np.ndarray, signal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return equally probable outputs along a new last axis, and the probability that each is emptied."""
    outcomes = signal[..., None] + recipe.noise_scale * NOISE_GRID
    return outcomes, recipe.compute_empty_probability(first_input[..., None], outcomes)


def _compute_posterior_mean(recipe: Recipe, inputs: np.ndarray, output: np.ndarray, index: int) -> np.ndarray:
    """Return the posterior mean of the input column `index`, given the other inputs and the (possibly empty) output."""
    candidates = np.repeat(inputs[:, None], len(INPUT_GRID), axis=1)
    candidates[..., index] = INPUT_GRID
    first_input = candidates[..., 0]
    signal = recipe.compute_signal(candidates.reshape(-1, inputs.shape[1])).reshape(first_input.shape)
    empty, observed = np.isnan(output), ~np.isnan(output)
    posterior_mean = inputs[:, index].copy()
    posterior_mean[empty] = _compute_weighted_mean(
        INPUT_GRID, _enumerate_outcomes(recipe, first_input[empty], signal[empty])[1].mean(axis=-1)
    )
    # The built-in relations are strictly increasing, so without noise an observed output determines the input.
    if recipe.noise_scale:
        observed_output = output[observed, None]
        negative_log_likelihood = ((observed_output - signal[observed]) / recipe.noise_scale) ** 2 / 2
        observed_probability = 1 - recipe.compute_empty_probability(first_input[observed], observed_output)
        posterior_mean[observed] = _compute_weighted_mean(
            INPUT_GRID,
            np.exp(negative_log_likelihood.min(axis=1, keepdims=True) - negative_log_likelihood) * observed_probability,
        )
    return posterior_mean


def _compute_weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    weights = weights + np.finfo(float).tiny  # all-zero weights give the unweighted mean
    return (values * (weights / weights.sum(axis=-1, keepdims=True))).sum(axis=-1)
