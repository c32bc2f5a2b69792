"""Training budgets, derived from the table's size, the effort and the prediction scenarios."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from itp.columns.encoding import EncodedTable
from itp.config import ModelConfig
from itp.engine.combiner import LINEAR_EXPERT
from itp.engine.experts.base import Expert, FeatureBatch, FeatureGenerator
from itp.engine.experts.mixtures import MixtureConfig
from itp.engine.experts.network import NetworkSchedule
from itp.engine.masking import FEW_MASKED, MaskSampler

MAX_TRAINING_ROWS = 100_000  # a longer table is sampled
MAX_TRAINING_CELLS = 6_000_000  # limits the rows of a wide table further
TINY_TABLE_ROWS, SMALL_TABLE_ROWS = 700, 2500
LARGE_TABLE_CELLS, WIDE_TABLE_COLUMNS = 400_000, 30
MIN_STEPS = 40
PEAK_HALF_WIDTH, MIN_PEAK_FRACTION = 0.25, 0.6  # in standard deviations; a normal column has a fraction of 0.2
DISCRETE_MASK_RATE_RANGE = (0.0, 0.2)
MAX_MIXTURE_REFIT_ROWS = 5000  # beside the attention, which searches the validation rows too
MAX_ATTENTION_COLUMNS = 100  # the weights, and the time to train them, grow with the square of the columns
MAX_NUMERIC_TABLE_DISCRETE_FRACTION, NUMERIC_TABLE_BATCH_SIZE = 0.15, 256


@dataclass(frozen=True)
class EffortPreset:
    """Budgets of one effort level. Each triple is for a tiny table, a small one, and a larger one."""

    fold_counts: tuple[int, int, int]  # small tables use more folds, as their validation is noisy and training is cheap
    widths: tuple[int, int, int]
    batch_sizes: tuple[int, int, int]
    token_width: int  # of the transformer body
    depth: int
    steps: int  # at 8,000 rows
    mixtures: tuple[MixtureConfig, ...]
    tree_rounds: int
    attention_steps: int
    validation_size: int


EFFORT_PRESETS = {
    "quick": EffortPreset(
        fold_counts=(2, 1, 1),
        widths=(64, 96, 96),
        batch_sizes=(128, 256, 256),
        token_width=32,
        depth=2,
        steps=50,
        mixtures=(MixtureConfig(0.35, log_transform=True, rounds=6),),
        tree_rounds=0,
        attention_steps=0,
        validation_size=3000,
    ),
    "normal": EffortPreset(
        fold_counts=(3, 2, 1),
        widths=(64, 96, 96),
        batch_sizes=(128, 256, 512),
        token_width=48,
        depth=2,
        steps=130,
        mixtures=(MixtureConfig(0.5, log_transform=False), MixtureConfig(1.3, log_transform=True)),
        tree_rounds=60,
        attention_steps=36,
        validation_size=5000,
    ),
    "best": EffortPreset(
        fold_counts=(5, 4, 2),
        widths=(96, 192, 256),
        batch_sizes=(128, 256, 512),
        token_width=64,
        depth=3,
        steps=500,
        mixtures=tuple(MixtureConfig(density, logs, 20) for density in (0.25, 0.7, 1.5, 3) for logs in (False, True)),
        tree_rounds=250,
        attention_steps=120,
        validation_size=16_000,
    ),
}


@dataclass(frozen=True)
class TrainingConfig:
    scenarios: tuple[str, ...]
    mask_sampler: MaskSampler
    fold_count: int  # fold models, each with different validation rows; 0 fits only the binnings and rules
    validation_fraction: float
    validation_size: int  # masked validation rows for each scenario
    body: str
    width: int
    depth: int
    schedule: NetworkSchedule | None
    skip_path: bool  # whether the network starts from a Gaussian conditional, which would duplicate the mixtures
    mixtures: dict[str, MixtureConfig]
    tree_rounds: int
    neighbours: bool
    rules: bool
    fit_uncertainty: bool  # needed by `sample`
    device: str
    attention_steps: int = 0  # of the attention over the neighbours
    coarse_trees: bool = False
    refit_mixtures: bool = True  # whether the mixtures are updated with the validation rows
    discrete_mask_sampler: MaskSampler | None = None  # if set, the network trains for its targets, without numeric bins
    # Training functions of additional first-stage experts, by name, for a task with one known target column.
    extra_experts: dict[str, Callable[[FeatureBatch, np.random.Generator], Expert]] = field(default_factory=dict)
    generators: dict[str, FeatureGenerator] = field(default_factory=dict)  # the cells must carry their features


def get_max_training_rows(column_count: int) -> int:
    return min(MAX_TRAINING_ROWS, MAX_TRAINING_CELLS // max(column_count, 1))


def _get_size_class(row_count: int) -> int:
    """Return the index into the triples of `EffortPreset`."""
    return (row_count >= TINY_TABLE_ROWS) + (row_count >= SMALL_TABLE_ROWS)


def make_training_config(
    config: ModelConfig, shape: tuple[int, ...], mask_sampler: MaskSampler, scenarios: tuple[str, ...] = (FEW_MASKED,)
) -> TrainingConfig:
    """Derive the budgets for a table of `shape`, (n_rows, n_columns), from the user's `config`."""
    (row_count, column_count), body, without = shape, config.body, config.without
    preset, row_count = EFFORT_PRESETS[config.effort], min(row_count, get_max_training_rows(column_count))
    size_class = _get_size_class(row_count)
    width, batch_size, weight_decay = (
        preset.widths[size_class],
        preset.batch_sizes[size_class],
        (1.5, 0.3, 0.2)[size_class],
    )
    steps = preset.steps * np.clip((row_count / 8000) ** 0.4, 0.5, 3)
    if len(scenarios) > 1 and size_class:  # a network for arbitrary masks needs more capacity
        width, steps = width * 3 // 2, steps * 4
    elif len(scenarios) > 1:  # the rows limit the capacity, and a small step costs mostly overhead
        batch_size = batch_size * 3 // 2
    elif {"mixtures", "trees"} <= set(without):  # the network alone predicts numbers, and takes over their time
        steps *= 1.4
    if body == "transformer":
        # More decay would shrink the LayerNorm gains.
        width, batch_size, weight_decay = preset.token_width, min(batch_size, 256), 0.05
    steps = max(int(steps), MIN_STEPS)
    learning_rate = min(0.03, 0.1 * steps**-0.25)  # a longer schedule needs a lower peak
    schedule = NetworkSchedule(steps, batch_size, learning_rate, weight_decay, momentum=0.8)
    tree_rounds = preset.tree_rounds * (1 if size_class else 2 / 3) * min(1, (WIDE_TABLE_COLUMNS / column_count) ** 0.5)
    mixtures = {LINEAR_EXPERT: MixtureConfig(0, log_transform=False, rounds=6)}
    mixtures |= {f"mixture {number}": mixture_config for number, mixture_config in enumerate(preset.mixtures, 1)}
    return TrainingConfig(
        scenarios=scenarios,
        mask_sampler=mask_sampler,
        fold_count=preset.fold_counts[size_class],
        validation_fraction=(min(0.25, 1 / preset.fold_counts[0]), 0.15, min(0.1, 1500 / max(row_count, 1)))[
            size_class
        ],
        validation_size=preset.validation_size * len(scenarios),
        body=body,
        width=width,
        depth=preset.depth,
        schedule=None if "network" in without else schedule,
        skip_path="mixtures" in without and body != "bars",
        mixtures={} if "mixtures" in without else mixtures,
        tree_rounds=0 if "trees" in without else round(tree_rounds),
        neighbours="neighbours" not in without,
        rules="rules" not in without,
        fit_uncertainty=len(scenarios) > 1,
        device=config.device,
    )


def add_attention(training: TrainingConfig, effort: str, shape: tuple[int, ...]) -> TrainingConfig:
    """Return budgets in which the neighbours of a table of `shape` also get learned weights."""
    if not training.neighbours or shape[1] > MAX_ATTENTION_COLUMNS:
        return training
    # The fold models of a small table average their weights, so each needs fewer steps.
    steps = EFFORT_PRESETS[effort].attention_steps * (1 / 3, 2 / 3, 1)[_get_size_class(shape[0])]
    return replace(training, attention_steps=round(steps))


def rebalance_for_numbers(training: TrainingConfig, cells: EncodedTable, is_category: np.ndarray) -> TrainingConfig:
    """Return budgets for one fill of `cells`, with time moved from the network to the largest mixture.

    The network adds little on numbers, so its schedule follows the share of the target columns that can be empty or
    are in `is_category`, boolean (n_columns,).
    """
    if not (training.schedule and training.mixtures and training.tree_rounds):
        return training
    sampler, schedule = training.mask_sampler, training.schedule
    shape, is_discrete = cells.values.shape, is_category | cells.empty.any(0)
    targets = np.ones(len(is_discrete), bool) if sampler.targets is None else sampler.targets
    discrete_fraction = (is_discrete & targets).sum() / max(targets.sum(), 1)
    steps = max(round(schedule.steps * min(0.35 + 1.3 * discrete_fraction, 1)), MIN_STEPS)
    mixtures, (name, largest) = dict(training.mixtures), list(training.mixtures.items())[-1]
    # In a larger table prediction dominates the time, and in a wider one more components do not help.
    if np.prod(shape) <= LARGE_TABLE_CELLS and shape[1] <= WIDE_TABLE_COLUMNS:
        mixtures[name] = replace(largest, density=1.7 * largest.density, rounds=largest.rounds - 1)
    training = replace(training, schedule=replace(schedule, steps=steps), mixtures=mixtures)
    # Imputed inputs limit how closely trees can fit, whereas the remaining columns of a recovery are observed.
    if sampler.targets_absent:
        return training
    tree_rounds = round(training.tree_rounds * (0.8 if shape[0] >= TINY_TABLE_ROWS else 1))
    training = replace(training, tree_rounds=tree_rounds)
    is_numeric_table = discrete_fraction < MAX_NUMERIC_TABLE_DISCRETE_FRACTION
    batch_size = min(schedule.batch_size, NUMERIC_TABLE_BATCH_SIZE) if is_numeric_table else schedule.batch_size
    training = replace(training, schedule=replace(schedule, steps=steps, batch_size=batch_size))
    if not training.attention_steps:
        return training
    has_peaked_target = any(_is_peaked(cells.values[:, j]) for j in np.flatnonzero(targets & ~is_category))
    return _reduce_for_attention(training, shape[0], is_discrete & targets, is_numeric_table, has_peaked_target)


def _reduce_for_attention(
    training: TrainingConfig, row_count: int, discrete_targets: np.ndarray, is_numeric_table: bool, needs_bins: bool
) -> TrainingConfig:
    """Return budgets without the work of the other experts that the attention replaces.

    With `needs_bins`, the network still predicts the bins of numbers.
    """
    training = replace(training, coarse_trees=True, refit_mixtures=row_count < MAX_MIXTURE_REFIT_ROWS)
    schedule, sampler = training.schedule, training.mask_sampler
    assert schedule
    if training.body != ModelConfig.body:  # the user asked for that network
        return training
    if not is_numeric_table:
        schedule = replace(schedule, steps=round(0.8 * schedule.steps))
    if needs_bins:
        return replace(training, schedule=schedule)
    if not discrete_targets.any():
        return replace(training, schedule=None)
    if is_numeric_table:
        schedule = replace(schedule, steps=round(0.6 * schedule.steps))
        sampler = replace(sampler, light_rate_range=DISCRETE_MASK_RATE_RANGE, targets=discrete_targets)
    return replace(training, schedule=schedule, discrete_mask_sampler=sampler)


def _is_peaked(values: np.ndarray) -> bool:
    """Return whether most `values` lie close to their median, as with a heavy tail or with many zeros."""
    values = values[~np.isnan(values)]
    if not len(values):
        return False
    deviations = values - np.median(values)
    deviations /= np.abs(deviations).max() or 1  # so that the variance cannot overflow
    return bool((np.abs(deviations) < PEAK_HALF_WIDTH * deviations.std()).mean() > MIN_PEAK_FRACTION)


def reduce_for_series(training: TrainingConfig) -> TrainingConfig:
    """Return budgets for a fill that adjacent rows dominate, where the row-wise experts only cover isolated cells."""
    if LINEAR_EXPERT not in training.mixtures:
        return training
    mixtures = {LINEAR_EXPERT: training.mixtures[LINEAR_EXPERT]}
    return replace(training, fold_count=1, schedule=None, mixtures=mixtures, tree_rounds=0, neighbours=False)


def reduce_for_text(training: TrainingConfig) -> TrainingConfig:
    """Return budgets for a fill whose targets all have a text expert. The network would take half of the time."""
    return replace(training, schedule=None) if training.mixtures else training
