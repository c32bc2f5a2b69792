"""Synthetic tables with known ground truth: relations, series, empty cells, gaps and injected errors."""

from synth.error_injection import ERROR_KINDS, plant_errors
from synth.latent import factors
from synth.missingness import MECHANISMS, gaps
from synth.oracle import Scores, best_answers, best_possible, score
from synth.order_table import generate_demo_csv, orders
from synth.relations import RELATIONS, Recipe
from synth.series import GAP_PATTERNS, LAYOUTS, SeriesRecipe, compute_rmse

__all__ = [
    "ERROR_KINDS",
    "GAP_PATTERNS",
    "LAYOUTS",
    "MECHANISMS",
    "RELATIONS",
    "Recipe",
    "Scores",
    "SeriesRecipe",
    "best_answers",
    "best_possible",
    "compute_rmse",
    "factors",
    "gaps",
    "generate_demo_csv",
    "orders",
    "plant_errors",
    "score",
]
