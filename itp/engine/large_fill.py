"""Savings for a large fill, where prediction takes most of the time. The validation cells decide which ones apply."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from itp.engine.binning import NumericBinning
from itp.engine.combiner import LINEAR_EXPERT
from itp.engine.experts.attention import ATTENTION_EXPERT
from itp.engine.experts.mixtures import MixtureExpert
from itp.engine.fold_model import FoldModel, fit_completion_combiners
from itp.engine.masking import FEW_MASKED
from itp.engine.predictor import Engine

# An expert is dropped if the mean error then grows by less than its factor, and no column's by `MAX_COLUMN_LOSS`.
MIN_SECOND_STAGE_GAINS, MIN_MIXTURE_GAIN = {"neighbours": 1.005, ATTENTION_EXPERT: 1.005, "trees": 1.002}, 1.003
MAX_COLUMN_LOSS = 1.05
ERROR_FLOOR = 0.02  # relative to the baseline; differences between smaller errors hardly count
MAX_INDEPENDENT_CORRELATION = 0.5  # for the upper confidence bound of the correlation between two columns' errors


def prune_experts(
    fold_models: list[FoldModel], fit_combiners: Callable[[list[FoldModel]], Engine]
) -> tuple[list[FoldModel], Engine]:
    """Drop the second-stage experts and the smallest of several mixtures, each if it adds too little.

    Also return `fit_combiners` of the remaining experts.
    """
    engine, second_names = fit_combiners(fold_models), list(fold_models[0].second_stage[FEW_MASKED])
    mixture_names = [
        name
        for name, experts in fold_models[0].first_stage.items()  # the slowest is first
        if isinstance(experts[0], MixtureExpert) and name != LINEAR_EXPERT
    ]
    for expert_name in second_names + mixture_names[1:][-1:] if engine.scores else ():
        reduced_models = [fold_model.copy_without_expert(expert_name) for fold_model in fold_models]
        reduced_engine = fit_combiners(reduced_models)
        ratios = _get_relative_errors(reduced_engine) / _get_relative_errors(engine)
        if ratios.mean() < MIN_SECOND_STAGE_GAINS.get(expert_name, MIN_MIXTURE_GAIN) and ratios.max() < MAX_COLUMN_LOSS:
            fold_models, engine = reduced_models, reduced_engine
            if expert_name in mixture_names:
                first_stages = [reduce(FoldModel.copy_without_expert, second_names, each) for each in fold_models]
                engine.completion_combiners = fit_completion_combiners(first_stages, FEW_MASKED)
    return fold_models, engine


def _get_relative_errors(engine: Engine) -> np.ndarray:
    return np.array([1 - score.skill for score in engine.scores.values()]) + ERROR_FLOOR


def find_dependent_columns(engine: Engine, fold_model: FoldModel) -> np.ndarray:
    """Return (n_columns, n_columns) bool, false where two gaps of a row may be filled without knowing each other.

    That needs uncorrelated errors, in sign and in size, in the validation rows in which both columns are masked.
    """
    validation_set, column_count = fold_model.validation_sets[FEW_MASKED], len(engine.binnings)
    errors = np.zeros((2, column_count, len(validation_set.targets)), np.float32)
    is_measured = np.zeros(errors.shape[1:], np.float32)
    for j, outputs in validation_set.outputs.items():
        binning, rows = engine.binnings[j], validation_set.unresolved_mask[:, j].nonzero()[0]
        has_rule = engine.rules.involves_column(j) or engine.rules.get_constraints(j)
        if has_rule or binning.empty_fraction or binning.outcome_count > binning.bin_count:
            continue
        distribution = engine.combiners[FEW_MASKED][j](outputs, binning, len(rows))
        targets = validation_set.targets.values[rows, j]
        signed = distribution.compute_mid_cdf(targets) - 0.5
        if isinstance(binning, NumericBinning):
            size = np.abs(signed)
        else:
            size = (distribution.estimate_likely() != targets) - distribution.compute_expected_error()
        errors[:, j, rows], is_measured[j, rows] = (signed - signed.mean(), size - size.mean()), 1
    squares = errors**2 @ is_measured.T + 1e-9  # (2, n_columns, n_columns), over the rows that have both columns
    correlations = np.abs(errors[:, None] @ errors.mT) / np.sqrt(squares[:, None] * squares.mT)
    standard_errors = 1 / np.sqrt(is_measured @ is_measured.T + 1)
    is_dependent = correlations.max((0, 1)) + 2 * standard_errors > MAX_INDEPENDENT_CORRELATION
    np.fill_diagonal(is_dependent, False)
    return is_dependent
