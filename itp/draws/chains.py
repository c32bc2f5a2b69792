"""Gibbs sampling of the joint model, vectorized over several chains.

A gap is drawn from the product of its column's regression and the likelihoods of the later columns that depend on
it. That product is a Gaussian on each segment of the column, so the draw is exact, however curved or narrow it is.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import log_ndtr

from itp.draws import calibration
from itp.draws.basis import TermKind
from itp.draws.regression import (
    UNBOUNDED,
    Parameters,
    compute_log_mass,
    sample_censored_regression,
    sample_gaussian_regression,
    sample_truncated_normal,
)
from itp.draws.structure import FeatureLayout, Node, build_design

FORBIDDEN = -1e12  # the log weight of a value that contradicts a rule; finite, in case all values do
MAX_REDRAWS = 8  # of a cell that violates a rule, in one sweep


@dataclass
class Problem:
    """The rows to complete, and the constraints on their draws. The arrays are (n_rows, n_columns)."""

    values: np.ndarray  # NaN where empty or missing
    empty: np.ndarray
    follow_ups: Mapping[int, list[int]] = field(default_factory=dict)  # by gate: the columns that it can close
    conditional: np.ndarray | None = None  # the missing cells that are empty if a gate closes them
    # (values, row indices) -> where a gate closes a cell, both (n, n_columns)
    find_closed: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    allowed_levels: Mapping[int, np.ndarray] = field(default_factory=dict)  # by column: (n_rows, n_levels) bool
    checked_columns: Sequence[int] = ()
    # (values, row indices, column index) -> (n,) the number of violated constraints on that column
    count_violations: Callable[[np.ndarray, np.ndarray, int], np.ndarray] | None = None

    @property
    def missing(self) -> np.ndarray:
        return np.isnan(self.values) & ~self.empty


class _Segments(NamedTuple):
    """The segments of one column. On each, a feature is `offsets + slopes * latent`, and likewise the value."""

    lows: np.ndarray  # (n_segments,)
    highs: np.ndarray
    offsets: np.ndarray  # (n_segments, n_features + 1); the last is the scaled value
    slopes: np.ndarray


class _Effects(NamedTuple):
    """How the means of some nodes depend on one column's features."""

    additive: np.ndarray  # (n_chains, n_nodes, n_features)
    varying: dict[int, np.ndarray]  # by position among the nodes: (n_chains, n_features, n_rows), from product terms

    def compute_change(self, features: np.ndarray) -> np.ndarray:
        """Return (n_chains, n_nodes, n_rows): the contribution of `features`, (n_chains, n_features, n_rows)."""
        change = self.additive @ features
        for position, slopes in self.varying.items():
            change[:, position] += np.einsum("cfr,cfr->cr", slopes, features)
        return change


class Chains:
    """The state of some chains: their completed rows, and the parameters and latent responses of each node."""

    def __init__(
        self,
        layout: FeatureLayout,
        nodes: list[Node],
        problem: Problem,
        values: np.ndarray,
        parameters: Sequence[Parameters | None],
        rng: np.random.Generator,
    ) -> None:
        """`values`, (n_chains, n_rows, n_columns), holds the starting values, and is updated in place."""
        self.layout, self.nodes, self.problem, self.values, self.rng = layout, nodes, problem, values, rng
        self.parameters, self.missing = list(parameters), problem.missing
        self.empty = np.tile(problem.empty, (len(values), 1, 1))
        if problem.follow_ups:
            self.empty = self._find_empty(values, np.arange(values.shape[1]))[0]
        self.features = layout.compute_features(values, self.empty)
        self.latents, self.residuals, self.weights = np.zeros((3, len(values), len(nodes), values.shape[1]))
        self.blank_rates: dict[int, Parameters] = {}  # by gate
        self.own_nodes: dict[int, list[int]] = {}
        self.children: list[list[int]] = [[] for _ in layout.bases]
        for index, node in enumerate(nodes):
            self.own_nodes.setdefault(node.column, []).append(index)
            for j in np.unique(layout.columns[node.terms[1:]]).tolist():
                if j >= 0:
                    self.children[j].append(index)
        self.segments = {j: self._build_segments(j) for j in self.own_nodes if self.missing[:, j].any()}

    def run_sweep(self, update_parameters: bool, calibrate: bool = False) -> None:
        """Redraw the parameters if `update_parameters` is set, then every gap. Only the last sweep may `calibrate`."""
        for index in range(len(self.nodes)):
            self._update_node(index, update_parameters)
        # In the nodes' order, no later draw of this sweep reads the latent response of a redrawn cell.
        for j in self.segments:
            rows = np.flatnonzero(self.missing[:, j])
            if j in self.problem.follow_ups:
                self._update_gate(j, rows)
            else:
                self._update_column(j, rows, calibrate)

    def _get_parameters(self, index: int) -> Parameters:
        parameters = self.parameters[index]
        assert parameters is not None
        return parameters

    def _find_used_rows(self, j: int) -> np.ndarray:
        """Return (n_rows,) bool. The gaps of a column that nothing depends on are integrated out, to mix faster."""
        return ~self.problem.empty[:, j] & (~self.missing[:, j] | bool(self.children[j]))

    def _update_node(self, index: int, update_parameters: bool) -> None:
        node, previous = self.nodes[index], self.parameters[index]
        j, basis, design = node.column, self.layout.bases[node.column], build_design(self.features, node.terms)
        values = np.ascontiguousarray(self.values[..., j])
        active, is_censored = np.broadcast_to(self._find_used_rows(j), values.shape), basis.is_point.any()
        if node.edges is None:
            assert node.segment_outcomes is not None
            outcomes = node.segment_outcomes[basis.locate_values(values)[0]]
            active, lows, highs = active & (outcomes != 0), -UNBOUNDED * (outcomes < 1), UNBOUNDED * (outcomes == 1)
        elif node.is_column_scale:
            slope = (node.edges[-1] - node.edges[0]) / np.ptp(basis.ends)
            offsets = basis.to_scale(values) - basis.ends[0, 0]
            lows = highs = node.edges[0] + slope * np.where(np.isnan(offsets), 0, offsets)
        else:
            segments, fractions = basis.locate_values(values)
            lows = highs = node.edges[segments] + fractions * np.diff(node.edges)[segments]
            if is_censored:
                edges = np.concatenate([[-UNBOUNDED], node.edges[1:-1], [UNBOUNDED]])
                is_point = basis.is_point[segments]
                lows, highs = np.where(is_point, edges[segments], lows), np.where(is_point, edges[segments + 1], highs)
        if update_parameters and is_censored:
            is_binary = node.edges is None or bool(basis.is_point.all() and len(basis.is_point) <= 2)
            self.parameters[index] = sample_censored_regression(
                design, lows, highs, active, is_binary, previous, self.rng
            )
        elif update_parameters:
            self.parameters[index] = sample_gaussian_regression(design, lows, active, previous, self.rng)
        parameters = self._get_parameters(index)
        means, std = (parameters.coefficients[:, None] @ design)[:, 0], parameters.error_std[:, None]
        residuals = lows - means
        if is_censored:
            residuals = std * sample_truncated_normal(residuals / std, (highs - means) / std, self.rng)
        self.latents[:, index], self.residuals[:, index] = means + residuals, residuals
        self.weights[:, index] = active / std**2

    def _build_segments(self, j: int) -> _Segments:
        basis, node = self.layout.bases[j], self.nodes[self.own_nodes[j][0]]
        starts, stops = np.concatenate([basis.feature_ends, basis.ends[..., None]], axis=2)
        edges = np.arange(len(starts) + 1.0) if node.edges is None else node.edges
        slopes = (stops - starts) / np.diff(edges)[:, None]
        offsets, inner_edges = starts - slopes * edges[:-1, None], edges[1:-1]
        used = np.concatenate([np.zeros(0, int), *(self.nodes[k].terms.ravel() for k in self.children[j])])
        is_linear = (used[self.layout.columns[used] == j] == self.layout.slices[j].start).all()
        if node.is_column_scale and is_linear and j not in self.problem.follow_ups:
            offsets, slopes, inner_edges = offsets[:1], slopes[:1], inner_edges[:0]
        return _Segments(np.append(-np.inf, inner_edges), np.append(inner_edges, np.inf), offsets, slopes)

    def _update_column(self, j: int, rows: np.ndarray, calibrate: bool) -> None:
        effects, residuals, likelihood = self._compute_likelihood(j, rows)
        if calibrate:
            likelihood[:2] += self._compute_tilt(j, rows)
        self._draw_cells(j, rows, likelihood)
        features = self.layout.bases[j].compute_features(self.values[:, rows, j], self.empty[:, rows, j])
        _put_cells(self.features, self.layout.slices[j], rows, features)
        _put_cells(self.residuals, self.children[j], rows, residuals - effects.compute_change(features))

    def _update_gate(self, j: int, rows: np.ndarray) -> None:
        affected = sorted({k for column in (j, *self.problem.follow_ups[j]) for k in self.children[column]})
        self._draw_cells(j, rows, self._compute_gate_likelihood(j, rows, affected))
        self.empty[:, rows] = self._find_empty(self.values[:, rows], rows)[0]
        self.features[:, :, rows] = self.layout.compute_features(self.values[:, rows], self.empty[:, rows])
        cells = (slice(None), np.array(affected, int)[:, None], rows)
        self.residuals[cells] = self.latents[cells] - self._compute_means(affected, self.features[:, :, rows])

    def _compute_likelihood(self, j: int, rows: np.ndarray) -> tuple[_Effects, np.ndarray, np.ndarray]:
        """Return column `j`'s effects on its children, their residuals without it, and `_expand_likelihood`."""
        children, features = self.children[j], self.features[:, self.layout.slices[j]].take(rows, 2)
        effects = self._compute_effects(j, children, lambda indices: self.features[:, indices].take(rows, 2))
        residuals = self.residuals[:, children].take(rows, 2) + effects.compute_change(features)
        weights = self.weights[:, children].take(rows, 2) * ~self.empty[:, None, :, j].take(rows, 2)
        return effects, residuals, _expand_likelihood(effects, residuals, weights, self.segments[j])

    def _compute_tilt(self, j: int, rows: np.ndarray) -> np.ndarray | float:
        """Return the calibration's addition to the first two parts of `_expand_likelihood`."""
        layout, basis, segments, missing = self.layout, self.layout.bases[j], self.segments[j], self.missing[:, j]
        observed, all_rows = ~np.isnan(self.problem.values[:, j]), np.arange(len(missing))
        own = np.arange(len(basis.term_kinds) - basis.has_empty)[
            : calibration.MAX_INDICATORS if basis.is_nominal else 1
        ]
        if not 0 < len(own) * calibration.ROWS_PER_PARAMETER <= observed.sum():
            return 0.0
        related = [self.nodes[k].column for k in self.children[j]]
        related += [k for index in self.own_nodes[j] for k in layout.columns[self.nodes[index].terms].ravel()]
        candidates = np.flatnonzero(np.isin(layout.columns, related) & (layout.term_kinds == TermKind.LINEAR))
        actual = self.features[:, layout.slices[j].start + own]
        candidates = candidates[calibration.select_partners(self.features[0, candidates], actual[0], observed, missing)]
        partners = self.features[:, [0, *candidates]]
        for position, k in enumerate(layout.columns[candidates], 1):
            partners[:, position] *= self._find_used_rows(k)
        draw_values = self._build_posterior(j, all_rows, *self._compute_likelihood(j, all_rows)[2])
        redrawn = [basis.compute_features(draw_values(), self.empty[..., j])[:, own] for _ in range(2)]
        tilt = calibration.fit_tilt(partners, actual, redrawn, observed, missing)[:, rows]
        return np.stack([tilt @ segments.offsets[:, own].T, tilt @ segments.slopes[:, own].T])

    def _draw_cells(self, j: int, rows: np.ndarray, likelihood: np.ndarray) -> None:
        draw_values = self._build_posterior(j, rows, *likelihood)
        if j in self.problem.checked_columns:
            self._accept_valid_values(j, rows, draw_values)
        else:
            self.values[:, rows, j] = draw_values()

    def _build_posterior(
        self, j: int, rows: np.ndarray, log_weights: np.ndarray, linear: np.ndarray, precision: np.ndarray
    ) -> Callable[[], np.ndarray]:
        """Multiply the likelihood by column `j`'s own regression. Return a function that draws (n_chains, n_rows)."""
        basis, segments, own = self.layout.bases[j], self.segments[j], self.own_nodes[j]
        if j in self.problem.allowed_levels:
            log_weights = log_weights + FORBIDDEN * ~self.problem.allowed_levels[j][rows][:, basis.ends[0].astype(int)]
        prior_means = [(self.latents[:, k, rows] - self.residuals[:, k, rows])[..., None] for k in own]
        if basis.is_nominal:
            is_rare = np.ones(len(basis.is_point), bool)
            for k, mean in zip(own, prior_means, strict=True):
                outcomes = np.asarray(self.nodes[k].segment_outcomes)
                log_weights = log_weights + log_ndtr(mean) * (outcomes > 0) + log_ndtr(-mean) * (outcomes < 0)
                is_rare = outcomes < 0
            frequencies = basis.frequencies[is_rare]
            log_weights[..., is_rare] += np.log(frequencies / frequencies.sum())
            return lambda: basis.ends[0][_sample_indices(log_weights, self.rng)]
        prior_precision = self._get_parameters(own[0]).error_std[:, None, None] ** -2
        linear, precision = linear + prior_means[0] * prior_precision, precision + prior_precision
        means, stds = linear / precision, precision**-0.5
        if len(segments.lows) == 1:
            scaled_means = segments.offsets[0, -1] + segments.slopes[0, -1] * means[..., 0]
            return lambda: basis.from_scale(self.rng.normal(scaled_means, segments.slopes[0, -1] * stds[..., 0]))
        lows, highs = (segments.lows - means) / stds, (segments.highs - means) / stds
        log_weights = log_weights + linear * means / 2 + np.log(stds) + compute_log_mass(lows, highs)

        def draw_values() -> np.ndarray:
            indices = _sample_indices(log_weights, self.rng)
            chosen = (*np.indices(indices.shape, sparse=True), indices)
            latents = means[chosen] + stds[chosen] * sample_truncated_normal(lows[chosen], highs[chosen], self.rng)
            return basis.from_scale(segments.offsets[indices, -1] + segments.slopes[indices, -1] * latents)

        return draw_values

    def _accept_valid_values(self, j: int, rows: np.ndarray, draw_values: Callable[[], np.ndarray]) -> None:
        """Draw by rejection. A draw never replaces a value that violates fewer constraints."""
        assert self.problem.count_violations is not None
        trial = np.where(self.empty[:, rows], np.nan, self.values[:, rows]).reshape(-1, self.values.shape[2])
        stacked_rows, accepted = np.tile(rows, len(self.values)), self.values[:, rows, j].ravel()
        counts, pending = self.problem.count_violations(trial, stacked_rows, j), np.arange(len(trial))
        for _ in range(MAX_REDRAWS):
            trial[pending, j] = draw_values().ravel()[pending]
            new_counts = self.problem.count_violations(trial[pending], stacked_rows[pending], j)
            improved = pending[new_counts <= counts[pending]]
            accepted[improved], counts[pending] = trial[improved, j], np.minimum(new_counts, counts[pending])
            if not len(pending := pending[new_counts > 0]):
                break
        self.values[:, rows, j] = accepted.reshape(len(self.values), -1)

    def _compute_effects(self, j: int, nodes: list[int], get_features: Callable[[np.ndarray], np.ndarray]) -> _Effects:
        """`get_features(indices)` returns those features of the rows, (n_chains, len(indices), n_rows)."""
        block = self.layout.slices[j]
        width = block.stop - block.start
        effects = _Effects(np.zeros((len(self.values), len(nodes), width)), {})
        for position, index in enumerate(nodes):
            terms, coefficients = self.nodes[index].terms, self._get_parameters(index).coefficients
            term_indices, sides = np.nonzero(self.layout.columns[terms] == j)
            own, partners = terms[term_indices, sides] - block.start, terms[term_indices, 1 - sides]
            is_product = partners > 0
            effects.additive[:, position, own[~is_product]] = coefficients[:, term_indices[~is_product]]
            if is_product.any():
                loadings = coefficients[:, term_indices[is_product], None] * np.eye(width)[own[is_product]]
                effects.varying[position] = loadings.swapaxes(1, 2) @ get_features(partners[is_product])
        return effects

    def _compute_means(self, nodes: list[int], features: np.ndarray) -> np.ndarray:
        means = np.zeros((len(features), len(nodes), features.shape[2]))
        for position, index in enumerate(nodes):
            design = build_design(features, self.nodes[index].terms)
            means[:, position] = (self._get_parameters(index).coefficients[:, None] @ design)[:, 0]
        return means

    def _find_empty(self, values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the empty cells and the closed cells of `values`, all (n_chains, len(rows), n_columns)."""
        assert self.problem.find_closed is not None
        assert self.problem.conditional is not None
        stacked = values.reshape(-1, values.shape[2])
        closed = self.problem.find_closed(stacked, np.tile(rows, len(values))).reshape(values.shape)
        return self.problem.empty[rows] | (closed & self.problem.conditional[rows]), closed

    def _sample_log_blank_rate(self, j: int) -> np.ndarray:
        """Return (n_chains, n_rows): the log probability that the follow-ups of gate `j` are blank although open.

        They are certainly blank if closed, so this decides how much a blank says about the gate. It is a probit in
        the complete columns, and in whether the gate is missing too.
        """
        follow_ups, layout, has_value = self.problem.follow_ups[j], self.layout, ~np.isnan(self.problem.values)
        is_blank = ~has_value[:, follow_ups].any(1)
        is_open = ~np.asarray(self._find_empty(self.values, np.arange(len(is_blank)))[1][..., follow_ups].all(2))
        inputs = self.features[0, (layout.term_kinds == TermKind.LINEAR) & has_value.all(0)[layout.columns]]
        selected = calibration.select_partners(inputs, self.missing[None, :, j] * 1.0, np.ones_like(is_blank), is_blank)
        design = np.vstack([np.ones(len(is_blank)), self.missing[:, j], inputs[selected]])
        design = np.broadcast_to(design, (len(is_open), *design.shape))
        lows, highs = (UNBOUNDED * np.broadcast_to(is_blank - shift, is_open.shape) for shift in (1.0, 0.0))
        previous = self.blank_rates.get(j)
        self.blank_rates[j] = sample_censored_regression(design, lows, highs, is_open, True, previous, self.rng)
        return log_ndtr(self.blank_rates[j].coefficients @ design[0])

    def _compute_gate_likelihood(self, j: int, rows: np.ndarray, children: list[int]) -> np.ndarray:
        """Return `_expand_likelihood` for a column whose value also switches the features of its follow-ups."""
        basis, segments, follow_ups = self.layout.bases[j], self.segments[j], self.problem.follow_ups[j]
        values, features = self.values[:, rows], self.features[:, :, rows]
        cells = (slice(None), np.array(children, int)[:, None], rows)
        latents, weights = self.latents[cells], self.weights[cells] * ~self.empty[:, None, rows, j]
        has_value = ~np.isnan(self.problem.values[rows][:, follow_ups])
        log_blank_rate = self._sample_log_blank_rate(j)[:, rows]
        features[:, self.layout.slices[j]] = 0
        trials = np.repeat(values[None], len(segments.lows), 0)
        trials[..., j] = basis.from_scale(basis.ends.mean(0))[:, None, None]
        empty, closed = (part.reshape(trials.shape) for part in self._find_empty(np.concatenate(trials), rows))
        closed, result = closed[..., follow_ups], np.empty((3, *values.shape[:2], len(trials)))
        groups = pd.factorize(np.array([part.tobytes() for part in closed], object))[0]
        for group in range(groups.max() + 1):  # the segments that close the same cells
            indices = np.flatnonzero(groups == group)
            for k in follow_ups:
                column_features = self.layout.bases[k].compute_features(values[..., k], empty[indices[0], ..., k])
                features[:, self.layout.slices[k]] = column_features
            effects = self._compute_effects(j, children, lambda partners: features[:, partners])
            residuals, is_closed = latents - self._compute_means(children, features), closed[indices[0]]
            result[..., indices] = _expand_likelihood(
                effects, residuals, weights, _Segments(*(x[indices] for x in segments))
            )
            constant = FORBIDDEN * (is_closed & has_value).any(2) - (weights * residuals**2).sum(1) / 2
            constant += log_blank_rate * (~is_closed.all(2) & ~has_value.any(1))
            result[0][..., indices] += constant[..., None]
        return result


def _put_cells(array: np.ndarray, indices: slice | list[int], rows: np.ndarray, cells: np.ndarray) -> None:
    """Set `array[:, indices][:, :, rows]` of a contiguous `array`. One flat index is faster than two that broadcast."""
    offsets = np.arange(0, array.size, array.shape[2]).reshape(array.shape[:2])[:, indices, None]
    array.ravel()[offsets + rows] = cells


def _expand_likelihood(
    effects: _Effects, residuals: np.ndarray, weights: np.ndarray, segments: _Segments
) -> np.ndarray:
    """Return (3, n_chains, n_rows, n_segments): a, b and c of the log-likelihood a + b z - c z^2 / 2 in the latent z.

    `residuals`, without the column's contribution, and their precisions `weights` are (n_chains, n_nodes, n_rows).
    """
    feature_offsets, feature_slopes = segments.offsets[:, :-1], segments.slopes[:, :-1]
    additive = effects.additive.swapaxes(1, 2).copy()
    additive[..., list(effects.varying)] = 0
    offsets, slopes, scores = feature_offsets @ additive, feature_slopes @ additive, weights * residuals
    # Rows are the last axis in memory, because numpy's loops over a few segments are slow.
    result = np.empty((3, len(scores), len(segments.lows), scores.shape[2]))
    np.subtract(offsets @ scores, offsets**2 / 2 @ weights, out=result[0])
    np.subtract(slopes @ scores, offsets * slopes @ weights, out=result[1])
    np.matmul(slopes**2, weights, out=result[2])
    for position, varying in effects.varying.items():
        root_weights = np.sqrt(weights[:, position, None])
        coefficients = root_weights * (varying + effects.additive[:, position, :, None])
        residual = root_weights * residuals[:, position, None]
        errors, row_slopes = residual - feature_offsets @ coefficients, feature_slopes @ coefficients
        result[0] += (residual**2 - errors**2) / 2
        result[1] += errors * row_slopes
        result[2] += row_slopes**2
    return result.swapaxes(2, 3)


def _sample_indices(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw an index along the last axis, with probability proportional to exp(`log_weights`)."""
    cumulative = np.exp(log_weights - log_weights.max(-1, keepdims=True)).cumsum(-1)
    return (cumulative < rng.random((*cumulative.shape[:-1], 1)) * cumulative[..., -1:]).sum(-1)
