"""`JointModel`: fit a sequence of Bayesian regressions to rows with gaps, and draw the gaps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from itp.draws.basis import fit_basis
from itp.draws.chains import Chains, Problem
from itp.draws.gaussian import GaussianBlock, fit_gaussian_blocks, sample_gaussian_blocks
from itp.draws.regression import Parameters
from itp.draws.structure import FeatureLayout, Node, StructureSearch
from itp.engine.monitor import TrainingMonitor
from itp.engine.runtime import run_parallel

PILOT_ROWS, MAX_PILOT_CHAINS = 2000, 5  # the pilot chains together have about this many rows
PILOT_SWEEPS = (4, 6)  # after each search for the structure
MAX_SEARCH_ROWS = 10_000
BATCH_CELLS = 400_000  # of the chains that are sampled as one array
SWEEPS_BY_EFFORT = {"quick": 4, "normal": 7, "best": 25}
FIXED_SWEEPS = 4  # with fixed parameters, only the gaps of one row need to mix
MAX_GAUSSIAN_INDICATORS = 4


@dataclass
class JointModel:
    """The fitted structure, and one posterior draw of its parameters for each imputation."""

    layout: FeatureLayout
    scaling: np.ndarray  # (2, n_gaussian_columns): the centers and spreads of `_to_gaussian_inputs`
    blocks: list[GaussianBlock]
    nodes: list[Node]
    parameters: list[Parameters]  # for each node

    def sample_rows(self, problem: Problem, draw_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Complete other rows with the parameters of `draw_indices`. Returns (n_draws, n_rows, n_columns)."""
        return self.run_chains(problem, draw_indices, [False] * FIXED_SWEEPS, TrainingMonitor(), rng)[0]

    def run_chains(
        self,
        problem: Problem,
        draw_indices: np.ndarray,
        schedule: list[bool],
        monitor: TrainingMonitor,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, list[Parameters]]:
        """Return the final rows, with NaN for empty, and parameters. `schedule` says which sweeps update the latter."""
        values = self.sample_start(problem, len(draw_indices), rng)

        def run_batch(batch: slice, batch_rng: np.random.Generator) -> list[Parameters | None]:
            parameters = [each[draw_indices[batch]] for each in self.parameters]
            chains = Chains(self.layout, self.nodes, problem, values[batch], parameters, batch_rng)
            for index, update_parameters in enumerate(schedule, 1):
                chains.run_sweep(update_parameters, calibrate=update_parameters and index == len(schedule))
                monitor.advance_progress(len(chains.values))
            for j in chains.segments:
                chains.values[..., j] = self.layout.bases[j].restore_exact_values(chains.values[..., j])
            chains.values[chains.empty] = np.nan
            return chains.parameters

        size = max(BATCH_CELLS // problem.values.size, 1)
        batches = [slice(start, start + size) for start in range(0, len(values), size)]
        tasks = [partial(run_batch, *task) for task in zip(batches, rng.spawn(len(batches)), strict=True)]
        by_node = zip(*run_parallel(tasks), strict=True)
        return values, [
            Parameters(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))
            for parts in by_node
        ]

    def sample_start(self, problem: Problem, chain_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return (n_chains, n_rows, n_columns) starting values."""
        centers, spreads = self.scaling
        inputs = (_to_gaussian_inputs(self.layout, problem.values) - centers) / spreads
        draws = sample_gaussian_blocks(self.blocks, inputs, chain_count, rng)
        values, missing = np.tile(problem.values, (chain_count, 1, 1)), problem.missing
        for j in np.flatnonzero(missing.any(0)).tolist():
            basis, rows = self.layout.bases[j], missing[:, j]
            if basis.is_nominal:
                scaled = rng.choice(basis.ends[0], (chain_count, rows.sum()), p=basis.frequencies)
            else:
                scaled = (draws[:, rows, j] * spreads[j] + centers[j]).clip(basis.ends.min(), basis.ends.max())
                segments = basis.locate_values(basis.from_scale(scaled))[0]
                scaled = scaled.clip(*basis.ends[:, segments])
            values[:, rows, j] = basis.from_scale(scaled)
        return values


def _to_gaussian_inputs(layout: FeatureLayout, values: np.ndarray) -> np.ndarray:
    """Return the scaled columns, with a category as one indicator, followed by the categories' further indicators."""
    inputs, extra_inputs = [], []
    for column, basis in zip(values.T, layout.bases, strict=True):
        if basis.is_nominal:
            levels = basis.ends[0][np.argsort(-basis.frequencies)[:-1][:MAX_GAUSSIAN_INDICATORS]]
            indicators = [np.where(np.isnan(column), np.nan, column == level) for level in levels] or [column]
            extra_inputs += indicators[1:]
        inputs.append(indicators[0] if basis.is_nominal else basis.to_scale(column))
    return np.column_stack(inputs + extra_inputs)


def fit_joint_model(
    problem: Problem,
    level_counts: Sequence[int],
    *,
    has_gaps: np.ndarray,
    stages: np.ndarray,
    allowed: np.ndarray,
    draw_count: int,
    effort: str,
    monitor: TrainingMonitor,
    rng: np.random.Generator,
) -> tuple[JointModel, np.ndarray]:
    """Return the model, and the (draw_count, n_rows, n_columns) completed rows of `problem`.

    `level_counts` is 0 except for unordered categories. The boolean `has_gaps` selects the columns that the model must
    be able to draw, and a column follows those of lower `stages`. `allowed[j, k]` lets column k predict column j.
    """
    observed = ~np.isnan(problem.values)
    may_be_empty = np.asarray(problem.empty.any(0) | (problem.conditional is not None and problem.conditional.any(0)))
    layout = FeatureLayout(
        [
            fit_basis(problem.values[observed[:, j], j], level_count, bool(may_be_empty[j]))
            for j, level_count in enumerate(level_counts)
        ]
    )
    inputs = np.ma.masked_invalid(_to_gaussian_inputs(layout, problem.values))
    spreads = inputs.std(0).filled(0)
    scaling = np.stack([inputs.mean(0).filled(0), np.where(spreads > 0, spreads, 1)])
    model = JointModel(layout, scaling, fit_gaussian_blocks((inputs.data - scaling[0]) / scaling[1], rng), [], [])

    # Categories come first, as a category predicts a number with fewer parameters than the reverse takes.
    is_nominal, level_ranks = np.array([(basis.is_nominal, -len(basis.is_point)) for basis in layout.bases]).T
    keys = np.column_stack([stages, 1 - is_nominal, is_nominal * has_gaps, is_nominal * level_ranks])
    ranks = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
    pilot_count = int(np.clip(PILOT_ROWS // len(observed), 1, MAX_PILOT_CHAINS))
    values, empty = model.sample_start(problem, pilot_count, rng), np.tile(problem.empty, (pilot_count, 1, 1))
    rows = rng.permutation(len(observed))[:MAX_SEARCH_ROWS]
    monitor.add_work(pilot_count * sum(PILOT_SWEEPS) + draw_count * SWEEPS_BY_EFFORT[effort])
    for stage, sweep_count in enumerate(PILOT_SWEEPS):
        # The starting values ignore curvature, which skews the errors. Normal scores would adapt to that artefact.
        search = StructureSearch(layout, values[:, rows], empty[:, rows], observed[rows], allowed, stage > 0)
        model.nodes = search.find_nodes(ranks, has_gaps)
        pilot = Chains(layout, model.nodes, problem, values, [None] * len(model.nodes), rng)
        for _ in range(sweep_count):
            pilot.run_sweep(update_parameters=True)
            monitor.advance_progress(pilot_count)
        empty = pilot.empty
    model.parameters = [parameters for parameters in pilot.parameters if parameters is not None]
    schedule = [False] + [True] * (SWEEPS_BY_EFFORT[effort] - 1)
    draws, model.parameters = model.run_chains(problem, np.arange(draw_count) % pilot_count, schedule, monitor, rng)
    return model, draws
