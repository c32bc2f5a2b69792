"""Student-t mixtures with a level distribution for each category, fitted by EM and conditioned in closed form.

They capture near-exact numeric relations better than a network, and need few rows.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from itp.engine.binning import Binning, NumericBinning
from itp.engine.experts.base import ExpertOutput, FeatureBatch, select_top_columns
from itp.engine.experts.conditioning import (
    Conditioner,
    Posterior,
    RowGroup,
    compute_moment_sums,
    compute_responsibility,
    gather_rows,
    split_row_groups,
    sum_by_index,
)
from itp.engine.monitor import TrainingMonitor
from itp.stored import stored

MAX_FLOAT32_DISTANCE = 3e4  # a larger term of a squared Mahalanobis distance needs float64, as such terms cancel
TYPICAL_SQUARE = 10.0  # a generous value for the square of a standardized number
MAX_BLOCK_NUMBERS = 60  # the cost is cubic in this
MAX_BLOCK_CATEGORIES = 40
MAX_MIXTURE_ROWS = 12_000
EM_SAMPLE_ROWS, EM_ROWS_PER_COMPONENT = 2000, 18  # lower limits of the sample for one iteration
MIN_COMPONENT_MASS = 2.5  # in rows; a smaller component would store a training row


@stored("engine.numeric_transform")
@dataclass
class NumericTransform:
    """Standardization, after a log transform for skewed columns, which makes ratios linear."""

    logged: np.ndarray  # (n_numbers,) bool
    shift: np.ndarray  # standardized; added before the log
    floor: np.ndarray  # lower limit of the log's argument
    center: np.ndarray
    scale: np.ndarray

    def forward(self, standardized: np.ndarray) -> np.ndarray:
        logs = np.log(np.maximum(standardized + self.shift, self.floor))
        return (np.where(self.logged, logs, standardized) - self.center) / self.scale

    def mix_moments(self, responsibility: Tensor, mean: Tensor, variance: Tensor, numbers: np.ndarray) -> np.ndarray:
        """Return the mixture's mean and std in standardized units, (2, *numbers.shape).

        `mean` and `variance` are the components' Gaussian moments, (*numbers.shape, n_components), and are overwritten.
        `numbers` holds each cell's number index; an index past the end is padding.
        """
        logged, shift, center, scale = (
            part.take(numbers, mode="clip") for part in (self.logged, self.shift, self.center, self.scale)
        )
        if logged.any():
            cells, means, variances = (
                torch.from_numpy(np.flatnonzero(logged)),
                mean.flatten(0, 1),
                variance.flatten(0, 1),
            )
            log_center, log_scale = (torch.from_numpy(part[logged, None]).to(mean.dtype) for part in (center, scale))
            half = variances.index_select(0, cells).mul_(log_scale**2 / 2).clamp_(max=1.0)
            level = means.index_select(0, cells).mul_(log_scale).add_(log_center).add_(half).clamp_(max=20.0).exp_()
            relative = half.tanh().mul_(half.mul_(2).exp_().add_(1))  # a faster expm1 of the variance
            variances.index_copy_(0, cells, relative.mul_(level).mul_(level))
            means.index_copy_(0, cells, level)
            center, scale = np.where(logged, -shift, center), np.where(logged, 1, scale)
        total = (responsibility * mean).sum(-1, keepdim=True)
        mean.sub_(total)
        std = variance.addcmul_(mean, mean).mul_(responsibility).sum(-1).sqrt_()
        return np.array([total.numpy()[..., 0] * scale + center, std.numpy() * scale])


@stored("engine.mixture_expert")
@dataclass
class MixtureExpert:
    """Mixture over one column block. Student-t components make it robust to outliers."""

    numbers: np.ndarray  # indices of the numeric columns
    categories: np.ndarray  # indices of the categorical columns
    targets: np.ndarray  # indices of the predicted columns
    bin_counts: np.ndarray  # of each categorical column
    transform: NumericTransform
    log_weight: np.ndarray  # (n_components,)
    mean: np.ndarray  # (n_components, n_numbers)
    precision: np.ndarray  # (n_components, n_numbers, n_numbers)
    levels: np.ndarray  # (n_components, sum(bin_counts)) probabilities

    @cached_property
    def _max_precisions(self) -> np.ndarray:
        """(n_numbers,) the largest diagonal entry of the components' precision matrices."""
        return self.precision.diagonal(0, 1, 2).max(0)

    @cached_property
    def _float64_conditioner(self) -> Conditioner:
        return Conditioner(self.log_weight, self.mean, self.precision, self.levels, torch.float64)

    @cached_property
    def conditioner(self) -> Conditioner:
        """In float32, unless that is too imprecise or, for a single component, no faster."""
        distances = self.precision.diagonal(0, 1, 2) * (TYPICAL_SQUARE + self.mean**2)
        if len(self.mean) == 1 or distances.max(initial=0) > MAX_FLOAT32_DISTANCE:
            return self._float64_conditioner
        return Conditioner(self.log_weight, self.mean, self.precision, self.levels, torch.float32)

    def encode_batch(self, batch: FeatureBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the transformed numbers, and each categorical cell's column index into `levels`."""
        bins = np.fmin(batch.cells.values[:, self.categories], self.bin_counts - 1).astype(np.intp)
        level_indices = bins + (self.bin_counts.cumsum() - self.bin_counts)
        return self.transform.forward(batch.standardized[:, self.numbers].clip(-1e4, 1e4)), np.where(
            batch.observed[:, self.categories], level_indices, self.bin_counts.sum()
        )

    @torch.inference_mode()
    def predict_batch(self, batch: FeatureBatch) -> dict[int, ExpertOutput]:
        numbers, level_indices = self.encode_batch(batch)
        log_joint, moments = self._allocate_results(len(batch))
        for group in split_row_groups(numbers, level_indices, len(self.mean)):
            posterior = self.conditioner.compute_posterior(group)
            log_joint[group.rows] = self._predict_missing(posterior, group.rows, moments)
        return self._collect_outputs(batch, self.targets, moments, log_joint, level_indices)

    def iterate_leave_one_out(
        self, batch: FeatureBatch, column_groups: Sequence[np.ndarray]
    ) -> Iterator[dict[int, ExpertOutput]]:
        """See `LeaveOneOutExpert`. Each cell is masked alone, which costs no more than masking its group."""
        numbers, level_indices = self.encode_batch(batch)
        log_joint, moments = self._allocate_results(len(batch))
        targets = np.flatnonzero(np.isin(self.numbers, self.targets))
        # Leaving out an outlier subtracts its large term from the distance.
        has_outlier = (numbers**2 * self._max_precisions > 10 * MAX_FLOAT32_DISTANCE).any(1)
        for conditioner, is_selected in ((self.conditioner, ~has_outlier), (self._float64_conditioner, has_outlier)):
            selected = is_selected.nonzero()[0]
            for group in split_row_groups(numbers[selected], level_indices[selected], len(self.mean)):
                rows, posterior = selected[group.rows], conditioner.compute_posterior(group)
                cell_log_joint, mean, variance, factor = conditioner.compute_leave_one_out(
                    posterior, torch.from_numpy(targets)
                )
                moments[:, rows[:, None], targets] = self.transform.mix_moments(
                    compute_responsibility(cell_log_joint),
                    mean,
                    self._scale_variance(variance, factor),
                    np.broadcast_to(targets, mean.shape[:2]),
                )
                log_joint[rows] = self._predict_missing(posterior, rows, moments)
        for columns in column_groups:
            yield self._collect_outputs(batch, np.intersect1d(self.targets, columns), moments, log_joint, level_indices)

    def _allocate_results(self, row_count: int) -> tuple[Tensor, np.ndarray]:
        """Return arrays for the log joint density, and for the numbers' means and stds with a column for padding."""
        log_joint = torch.empty(row_count, len(self.mean), dtype=torch.float32)
        return log_joint, np.empty((2, row_count, len(self.numbers) + 1))

    def _scale_variance(self, variance: Tensor, factor: Tensor) -> Tensor:
        """Apply the Student-t `factor` in place. A single component keeps a constant variance."""
        return variance.mul_(factor) if len(self.mean) > 1 else variance

    def _predict_missing(self, posterior: Posterior, rows: np.ndarray, moments: np.ndarray) -> Tensor:
        """Write the missing numbers into `rows` of `moments`. Return the log joint density, up to a constant."""
        numbers = posterior.group.missing_indices.numpy()
        variance = (
            posterior.covariance.diagonal().permute(2, 0, 1).contiguous().index_select(1, posterior.group.pattern)
        )
        moments[:, rows, numbers] = self.transform.mix_moments(
            compute_responsibility(posterior.log_joint),
            posterior.mean,
            self._scale_variance(variance, posterior.variance_factor),
            numbers,
        )
        return (posterior.log_joint - posterior.log_joint.amax(1, keepdim=True)).float()

    def _collect_outputs(
        self,
        batch: FeatureBatch,
        columns: np.ndarray,
        moments: np.ndarray,
        log_joint: Tensor,
        level_indices: np.ndarray,
    ) -> dict[int, ExpertOutput]:
        """Return the outputs for the target cells in `columns`."""
        rows = {j: batch.target_rows[j] for j in columns.tolist() if j in batch.target_rows}
        outputs = {
            j: ExpertOutput(None, *moments[:, rows[j], i]) for i, j in enumerate(self.numbers.tolist()) if j in rows
        }
        get_responsibility = cache(lambda: compute_responsibility(log_joint).numpy())
        for i, (j, end) in enumerate(zip(self.categories.tolist(), self.bin_counts.cumsum(), strict=True)):
            if j not in rows:
                continue
            if batch.observed[rows[j], j].any():  # an observed target must not count as evidence for itself
                own_term = gather_rows(self.conditioner.log_levels, torch.from_numpy(level_indices[rows[j], i]))
                responsibility = compute_responsibility(
                    gather_rows(log_joint, torch.from_numpy(rows[j])) - own_term
                ).numpy()
            else:
                responsibility = get_responsibility()[rows[j]]
            outputs[j] = ExpertOutput(responsibility @ self.levels[:, end - self.bin_counts[i] : end])
        return outputs


@dataclass(frozen=True)
class MixtureConfig:
    density: float  # components per square root of the row count; 0 for a single Gaussian
    log_transform: bool
    rounds: int = 10


@dataclass(frozen=True)
class ColumnBlock:
    """Column indices of one mixture: its inputs, and the `targets` that it predicts."""

    numbers: np.ndarray
    categories: np.ndarray
    targets: np.ndarray


def split_column_blocks(numeric: np.ndarray, association: np.ndarray) -> list[ColumnBlock]:
    """Return one block of all columns or, for a wide table, overlapping blocks of associated columns."""
    numbers, categories = numeric.nonzero()[0], (~numeric).nonzero()[0]
    column_blocks: list[ColumnBlock] = []
    remaining = numbers
    while len(remaining) or not column_blocks:
        core = remaining
        if len(numbers) > MAX_BLOCK_NUMBERS:
            core = select_top_columns(
                association[remaining[association[np.ix_(remaining, remaining)].sum(1).argmax()]],
                remaining,
                MAX_BLOCK_NUMBERS // 2,
            )
        relevance = association[core].max(0, initial=0) + np.isin(np.arange(len(numeric)), core)
        levels = select_top_columns(relevance, categories, MAX_BLOCK_CATEGORIES)
        block_numbers = select_top_columns(relevance, numbers, MAX_BLOCK_NUMBERS)
        column_blocks.append(
            ColumnBlock(block_numbers, levels, core if column_blocks else np.concatenate([core, levels]))
        )
        remaining = np.setdiff1d(remaining, core)
    return column_blocks


def fit_mixture(
    batch: FeatureBatch, block: ColumnBlock, config: MixtureConfig, monitor: TrainingMonitor, rng: np.random.Generator
) -> MixtureExpert:
    width = len(block.numbers)
    sizes = np.array([batch.binnings[j].bin_count for j in block.categories], dtype=np.int64)
    start = (
        np.zeros(1),
        np.zeros((1, width)),
        np.eye(width)[None],
        _concatenate_level_priors(batch.binnings, block.categories)[None],
    )
    transform = _fit_numeric_transform(batch, block.numbers, config.log_transform)
    mixture = MixtureExpert(block.numbers, block.categories, block.targets, sizes, transform, *start)
    batch = batch.sample_rows(MAX_MIXTURE_ROWS, rng)
    # High-dimensional components cost more and need more rows each.
    components = round(config.density * len(batch) ** 0.5 * min(1, (18 / max(width, 1)) ** 1.5))
    components = min(components, len(batch) // 6)
    numbers, level_indices = mixture.encode_batch(batch)
    sample_size = max(EM_SAMPLE_ROWS, EM_ROWS_PER_COMPONENT * components)

    def sample_rows() -> tuple[np.ndarray, np.ndarray]:
        rows = rng.choice(len(batch), sample_size, replace=False) if len(batch) > sample_size else slice(None)
        return numbers[rows], level_indices[rows]

    sample = sample_rows()
    groups = list(split_row_groups(*sample, 1))
    for _ in range(2 if components > 1 else config.rounds):
        mixture = _run_em_step(mixture, groups, batch.binnings)
    if components > 1:
        mixture = _initialize_components(mixture, *sample, components, rng)
        for step in range(config.rounds - 1):
            monitor.advance_progress(0)
            if monitor.get_elapsed_fraction() < 0.7:
                if not step or len(batch) > sample_size:
                    groups = list(split_row_groups(*sample_rows(), components))
                mixture = _run_em_step(mixture, groups, batch.binnings)
    return update_mixture(mixture, batch)


def update_mixture(mixture: MixtureExpert, batch: FeatureBatch) -> MixtureExpert:
    """Run a final EM step on all rows of `batch`."""
    groups = split_row_groups(*mixture.encode_batch(batch), len(mixture.mean))
    return _run_em_step(mixture, groups, batch.binnings, prune=True)


def _run_em_step(
    mixture: MixtureExpert, groups: Iterable[RowGroup], binnings: Sequence[Binning], *, prune: bool = False
) -> MixtureExpert:
    """Run one EM step, shrinking each covariance toward the average. `prune` drops small components."""
    (components, width), conditioner = mixture.mean.shape, mixture.conditioner
    sums = torch.zeros(width + 1, width + 1, components, dtype=torch.float64)
    responsibilities, level_indices = [], []
    for group in groups:
        posterior = conditioner.compute_posterior(group)
        responsibilities.append(compute_responsibility(posterior.log_joint))
        level_indices.append(group.level_indices)
        sums += compute_moment_sums(posterior, responsibilities[-1])
    responsibility = torch.cat(responsibilities)
    counts = sum_by_index(responsibility, torch.cat(level_indices), len(conditioner.log_levels))
    mass, robust_mass = responsibility.sum(0).double().numpy(), sums.numpy()[-1, -1]
    mean = sums.numpy()[-1, :-1].T / robust_mass[:, None]
    scatter = sums.numpy()[:-1, :-1].T - robust_mass[:, None, None] * mean[:, :, None] * mean[:, None]
    # The rounding error of the sums must not make the scatter indefinite.
    identity = np.eye(width)
    scatter += identity * sums.numpy()[:-1, :-1].T * 16 * torch.finfo(responsibility.dtype).eps
    # The floor matters when rows are about as few as columns. It decays fast, to preserve exact relations.
    floor = 0.1 * (width / len(responsibility)) ** 3 + 1e-8
    average = scatter.sum(0) / robust_mass.sum() + floor * identity
    # A ridge proportional to the residual variance shrinks weak correlations more than strong ones.
    residual_variance = 1 / np.linalg.inv(average).diagonal()
    strength = 0.7 * width**0.5
    shrunk = scatter + strength * average + identity * residual_variance * (2.0 if components > 1 else 3.0 * width)
    covariance = shrunk / (robust_mass[:, None, None] + strength)
    covariance += identity * (_compute_variance_floor(mixture, binnings) + floor)

    levels = counts[:-1].T.numpy() + 2.0 * _concatenate_level_priors(binnings, mixture.categories)
    if len(mixture.bin_counts):
        levels /= np.add.reduceat(levels, mixture.bin_counts.cumsum() - mixture.bin_counts, 1).repeat(
            mixture.bin_counts, 1
        )
    kept = (mass >= MIN_COMPONENT_MASS) | (mass == mass.max()) if prune else slice(None)
    return replace(
        mixture,
        log_weight=np.log(mass + 1e-3)[kept],
        mean=np.ascontiguousarray(mean[kept]),
        precision=np.linalg.inv(covariance[kept]),
        levels=levels[kept],
    )


def _initialize_components(
    single: MixtureExpert, numbers: np.ndarray, level_indices: np.ndarray, components: int, rng: np.random.Generator
) -> MixtureExpert:
    """Return components centered on random rows, each a narrower copy of `single`."""
    rows = rng.choice(len(numbers), components, replace=False)
    initial_means, level_indices = np.zeros_like(numbers[rows]), level_indices[rows]
    for group in split_row_groups(numbers[rows], level_indices, 1):
        completed = group.values.put(group.missing_cells, single.conditioner.compute_posterior(group).mean)
        initial_means[group.rows] = completed[:, :-1].numpy()
    levels = np.tile(np.append(single.levels, 0), (components, 1))
    levels[np.arange(components)[:, None], level_indices] += 1
    covariance = 0.3 * np.linalg.inv(single.precision) + 0.05 * np.eye(initial_means.shape[1])
    precision = np.linalg.inv(covariance).repeat(components, 0)
    return replace(
        single, log_weight=np.zeros(components), mean=initial_means, precision=precision, levels=levels[:, :-1] / 2
    )


def _concatenate_level_priors(binnings: Sequence[Binning], categories: np.ndarray) -> np.ndarray:
    return np.concatenate([[], *(binnings[j].prior for j in categories)])


def _get_numeric_binnings(binnings: Sequence[Binning], numbers: np.ndarray) -> list[NumericBinning]:
    return [binning for j in numbers if isinstance(binning := binnings[j], NumericBinning)]


def _compute_variance_floor(mixture: MixtureExpert, binnings: Sequence[Binning]) -> np.ndarray:
    """Return the variance added to columns with point masses, onto which a component would collapse."""
    has_point_masses = [
        binning.prior[~np.isnan(binning.point_masses)].sum() > 0.1
        for binning in _get_numeric_binnings(binnings, mixture.numbers)
    ]
    return np.array(has_point_masses) * (0.01 if len(mixture.mean) > 1 else 1e-6)


def _fit_numeric_transform(batch: FeatureBatch, numbers: np.ndarray, log_transform: bool) -> NumericTransform:
    binnings = _get_numeric_binnings(batch.binnings, numbers)
    low = np.array([binning.standardize(binning.low) for binning in binnings])
    zero = np.array([binning.standardize(0.0) for binning in binnings])
    skew = np.array(
        [binning.prior @ (binning.means**3 + 3 * binning.means * binning.variances) for binning in binnings]
    )
    # If the column contains zeros, a fraction of its mean is added before the log.
    shift = np.where(low > zero, -zero, -low * (1 + 0.3))
    logged = log_transform & (low + shift > 0) & (skew > np.where(low > zero, 0.5, 1.0))
    transform = NumericTransform(
        logged, shift, np.maximum(low + shift, 1e-12) / 4, np.zeros(len(binnings)), np.ones(len(binnings))
    )
    observed = batch.observed[:, numbers]
    transformed, count = np.nan_to_num(transform.forward(batch.clipped[:, numbers])), np.maximum(observed.sum(0), 1)
    center = transformed.sum(0) / count
    scale = np.sqrt((((transformed - center) * observed) ** 2).sum(0) / count)
    return replace(transform, center=center, scale=np.where(scale > 1e-9, scale, 1))
