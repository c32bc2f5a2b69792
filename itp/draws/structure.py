"""The structure of the joint model: an order of the columns, and each column's regression on those before it.

If y depends on x squared or on x times z, then y given x has additive errors and x given y does not. The order with
the highest penalized likelihood therefore puts y last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from itp.draws.basis import ColumnBasis, TermKind

MAX_PREDICTOR_COLUMNS = 30
MAX_PRODUCT_CANDIDATES = 40
MAX_ORDER_NEIGHBOURS = 10
MAX_ORDER_PASSES = 3
MAX_LEVEL_NODES, MIN_LEVEL_NODE_ROWS = 20, 10  # rarer levels are drawn by their frequencies
MAX_TERMS = 150
# A term that is omitted biases its coefficient in the analysis towards 0. So all terms of a kind are included,
# whatever their significance, while the total is within this number and this fraction of the rows.
INCLUSION_LIMITS = {TermKind.LINEAR: (60, 0.2), TermKind.SQUARE: (25, 0.1), TermKind.PRODUCT: (30, 0.1)}
MAX_INCLUSIVE_COLUMNS = 12  # in a wider table only the first nodes would qualify, so non-linear terms never do
NORMAL_SCORES, COLUMN_SCALE = 0, 1  # indices in `ColumnBasis.list_latent_scales`


class FeatureLayout:
    """The features of all columns side by side, after the constant feature 0."""

    def __init__(self, bases: Sequence[ColumnBasis]) -> None:
        self.bases = list(bases)
        widths = [len(basis.term_kinds) for basis in bases]
        starts = np.cumsum([1, *widths])
        self.slices = [slice(start, start + width) for start, width in zip(starts, widths, strict=False)]
        self.columns = np.repeat(np.arange(-1, len(bases)), [1, *widths])
        self.term_kinds = np.concatenate([[-1], *(basis.term_kinds for basis in bases)])
        self.interacts = np.concatenate([[False], *(basis.interacts for basis in bases)])

    def compute_features(self, values: np.ndarray, empty: np.ndarray) -> np.ndarray:
        """Return (n_chains, n_features, n_rows) for `values` and `empty` of shape (n_chains, n_rows, n_columns)."""
        features = np.ones((len(values), len(self.columns), values.shape[1]))
        for j, basis in enumerate(self.bases):
            features[:, self.slices[j]] = basis.compute_features(values[..., j], empty[..., j])
        return features


@dataclass(eq=False)
class Node:
    """One regression with a Gaussian latent response.

    An ordered column has one node. A category has a binary node for each frequent level, which decides between that
    level and the rarer ones.
    """

    column: int
    terms: np.ndarray  # (n_terms, 2) feature indices, whose product is the term; the second is 0 for a main effect
    edges: np.ndarray | None = None  # (n_segments + 1,) on the latent scale of an ordered column
    is_column_scale: bool = False  # the latent scale is linear in the column's first feature
    segment_outcomes: np.ndarray | None = None  # (n_segments,) of a category: 1 this level, -1 rarer, 0 more frequent


def build_design(features: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return (..., n_terms, n_rows) from `features` of shape (..., n_features, n_rows)."""
    design, is_product = features[..., terms[:, 0], :], terms[:, 1] > 0
    design[..., is_product, :] *= features[..., terms[is_product, 1], :]
    return design


@dataclass
class _Candidates:
    """The candidate terms of one response, as centered mean cross-products."""

    terms: np.ndarray  # (n_terms, 2)
    kinds: np.ndarray  # (n_terms,) of `TermKind`
    gram: np.ndarray  # (n_terms, n_terms)
    covariances: np.ndarray  # (n_scales, n_terms), with the response on each latent scale
    variances: np.ndarray  # (n_scales,)
    scale_scores: np.ndarray  # (n_scales,) twice the log Jacobian, less a penalty
    row_count: float

    def select_terms(self, penalties: np.ndarray) -> tuple[float, int, list[int]]:
        """Return the best (twice the penalized log-likelihood, scale index, term indices) by forward selection."""
        scales = np.flatnonzero(np.isfinite(self.scale_scores)).tolist()
        results = [self._select_on_scale(scale, penalties) for scale in scales]
        return max(results, key=lambda result: result[0])

    def _select_on_scale(self, scale: int, penalties: np.ndarray) -> tuple[float, int, list[int]]:
        variances, covariances, error = (
            self.gram.diagonal().copy(),
            self.covariances[scale].copy(),
            self.variances[scale],
        )
        max_terms = int(min(MAX_TERMS, self.row_count / 3, len(penalties)))
        selected: list[int] = []
        factors, min_variances = np.zeros((max_terms, len(variances))), 1e-7 * variances + 1e-12
        while len(selected) < max_terms and error > 1e-9:
            explained = (variances > min_variances) * covariances**2 / np.maximum(variances, min_variances)
            gains = -self.row_count * np.log(np.maximum(1 - explained / error, 1e-9)) - penalties
            gains[variances <= min_variances] = 0
            if gains[k := int(gains.argmax())] <= 0:
                break
            factor = factors[len(selected)] = (self.gram[k] - factors[:, k] @ factors) / variances[k] ** 0.5
            covariances -= factor * (covariances[k] / variances[k] ** 0.5)
            variances -= factor**2
            error -= explained[k]
            selected.append(k)
        score = self.scale_scores[scale] - self.row_count * np.log(max(error, 1e-9))
        return score - penalties[selected].clip(0).sum(), scale, selected


class StructureSearch:
    """Chooses the nodes from completed rows, which are stacked over the pilot chains."""

    def __init__(
        self,
        layout: FeatureLayout,
        values: np.ndarray,
        empty: np.ndarray,
        observed: np.ndarray,
        allowed: np.ndarray,
        use_normal_scores: bool,
    ) -> None:
        """`values` and `empty` are (n_chains, n_rows, n_columns). `allowed[j, k]` lets column k predict column j."""
        self.layout, self.allowed, self.observed_counts = layout, allowed, observed.sum(0)
        self.use_normal_scores = use_normal_scores
        self.observed = np.tile(observed, (len(values), 1))
        self.values, self.empty = values.reshape(-1, values.shape[2]), empty.reshape(-1, values.shape[2])
        self.features = layout.compute_features(self.values[None], self.empty[None])[0]
        self.associations = self._compute_associations()
        self.scales = [
            basis.list_latent_scales(self.values[~self.empty[:, j], j]) for j, basis in enumerate(layout.bases)
        ]

    def find_nodes(self, ranks: np.ndarray, has_gaps: np.ndarray) -> list[Node]:
        """Return the nodes that the gaps depend on, in order. A column never follows one of higher `ranks`."""
        nodes, earlier = [], np.zeros(len(ranks), bool)
        for j in self._find_order(ranks, has_gaps):
            predictors = earlier & self.allowed[j]
            if has_gaps[j] or (predictors & has_gaps).any():
                nodes += self._build_nodes(j, predictors)
            earlier[j] = True
        return [node for node in nodes if np.append(has_gaps, False)[[node.column, *self.get_columns(node)]].any()]

    def get_columns(self, node: Node) -> np.ndarray:
        return self.layout.columns[node.terms].ravel()

    def _compute_associations(self) -> np.ndarray:
        """Return (n_columns, n_columns): the largest absolute correlation between two columns' features."""
        is_used = np.isin(self.layout.term_kinds, (TermKind.LINEAR, TermKind.SQUARE))
        features, columns = self.features[is_used, :3000], self.layout.columns[is_used]
        features = features - features.mean(1, keepdims=True)
        features /= np.linalg.norm(features, axis=1, keepdims=True) + 1e-12
        associations, (present, starts) = np.zeros(self.allowed.shape), np.unique(columns, return_index=True)
        if len(present):
            by_row = np.maximum.reduceat(np.abs(features @ features.T), starts)
            associations[np.ix_(present, present)] = np.maximum.reduceat(by_row, starts, axis=1)
        return associations

    def _find_order(self, ranks: np.ndarray, has_gaps: np.ndarray) -> list[int]:
        """Move each ordered column to its best position among the related columns of its rank, until none moves."""
        order = np.lexsort((~has_gaps, ranks)).tolist()
        movable = [j for j in order if not self.layout.bases[j].is_nominal]
        candidates = {j: self._build_column_candidates(j, self.allowed[j]) for j in movable}
        term_columns = {j: self.layout.columns[candidates[j].terms] for j in movable}
        penalties = {j: np.log(candidates[j].row_count + 3) + 1.0 * (candidates[j].kinds > 0) for j in movable}
        neighbours: list[set[int]] = [set() for _ in order]
        for j in movable:
            selected = candidates[j].select_terms(penalties[j] / 2)[2]
            for k in [*dict.fromkeys(term_columns[j][selected].ravel().tolist())][: MAX_ORDER_NEIGHBOURS + 1]:
                if k >= 0:
                    neighbours[j].add(k)
                    neighbours[k].add(j)

        @cache
        def compute_score(j: int, predictors: frozenset[int]) -> float:
            is_usable = np.zeros(len(ranks) + 1, bool)  # the last entry is for the constant feature
            is_usable[[-1, *predictors]] = True
            return candidates[j].select_terms(np.where(is_usable[term_columns[j]].all(1), penalties[j], np.inf))[0]

        for _ in range(MAX_ORDER_PASSES):
            previous_order = list(order)
            for j in movable:
                index = order.index(j)
                order.remove(j)
                positions = {k: position for position, k in enumerate(order)}
                peers = sorted((k for k in neighbours[j] if ranks[k] == ranks[j] and k in candidates), key=order.index)
                before = frozenset(k for k in neighbours[j] if ranks[k] < ranks[j])
                scores, peer_gain = [compute_score(j, before)], 0.0
                for k in peers:  # move j past k
                    others = frozenset(other for other in neighbours[k] - {j} if positions[other] < positions[k])
                    peer_gain += compute_score(k, others) - compute_score(k, others | {j})
                    before |= {k}
                    scores.append(compute_score(j, before) + peer_gain)
                current, best = sum(positions[k] < index for k in peers), int(np.argmax(scores))
                if scores[best] > scores[current] + 1:
                    index = positions[peers[best - 1]] + 1 if best > current else positions[peers[best]]
                order.insert(index, j)
            if order == previous_order:
                break
        return order

    def _build_nodes(self, j: int, predictors: np.ndarray) -> list[Node]:
        basis = self.layout.bases[j]
        if not basis.is_nominal:
            scale, terms = self._select_final_terms(self._build_column_candidates(j, predictors))
            return [Node(j, terms, self.scales[j][scale], scale == COLUMN_SCALE)]
        segments = basis.locate_values(self.values[:, j])[0]
        counts = np.bincount(segments[self.observed[:, j]], minlength=len(basis.is_point))
        level_ranks, nodes = np.argsort(np.argsort(-counts, kind="stable")), []
        min_count = MIN_LEVEL_NODE_ROWS * counts.sum() / max(self.observed_counts[j], 1)
        for rank in range(max(min(MAX_LEVEL_NODES, len(counts) - 1, (counts >= min_count).sum()), 1)):
            outcomes = np.sign(rank - level_ranks + 0.5).astype(int) * (level_ranks >= rank)
            rows = ~self.empty[:, j] & (outcomes[segments] != 0)
            candidates = self._build_candidates(j, predictors, rows, outcomes[segments[rows]][None] * 1.0, np.zeros(1))
            nodes.append(Node(j, self._select_final_terms(candidates)[1], segment_outcomes=outcomes))
        return nodes

    def _select_final_terms(self, candidates: _Candidates) -> tuple[int, np.ndarray]:
        """Return the latent scale's index, and the terms with the intercept first."""
        penalties, included_count = np.zeros(len(candidates.kinds)), 0
        # A non-linear term is estimated only from the rows in which its columns are observed.
        support = np.append(self.observed_counts, np.inf)[self.layout.columns[candidates.terms]].min(1)
        support = support.clip(max=candidates.row_count)
        for kind in TermKind:
            is_kind, (max_count, max_fraction) = candidates.kinds == kind, INCLUSION_LIMITS.get(kind, (0, 0))
            included_count += is_kind.sum()
            penalties[is_kind] = (1.0, 2.0, 4.0, np.log(candidates.row_count + 3))[kind]
            penalties[is_kind] += (kind > TermKind.LINEAR) * np.log1p(candidates.row_count / 100)
            is_included = is_kind & (included_count <= np.minimum(max_count, max_fraction * support))
            is_included &= kind == TermKind.LINEAR or len(self.layout.bases) <= MAX_INCLUSIVE_COLUMNS
            penalties[is_included] = -1e9 * (len(TermKind) - kind)
        _, scale, selected = candidates.select_terms(penalties)
        return scale, np.vstack([[0, 0], candidates.terms[selected]])

    def _build_column_candidates(self, j: int, predictors: np.ndarray) -> _Candidates:
        basis, rows = self.layout.bases[j], ~self.empty[:, j]
        segments, fractions = basis.locate_values(self.values[rows, j])
        edges = np.array(self.scales[j])
        widths = np.diff(edges)[:, segments]
        responses = edges[:, segments] + widths * np.where(basis.is_point[segments], 0.5, fractions)
        scale_scores = 2 * self.observed_counts[j] * np.log(widths).sum(1) / max(len(segments), 1)
        scale_scores[NORMAL_SCORES] -= 2 * edges.shape[1] if self.use_normal_scores or len(edges) == 1 else np.inf
        return self._build_candidates(j, predictors, rows, responses, scale_scores)

    def _build_candidates(
        self, j: int, predictors: np.ndarray, rows: np.ndarray, responses: np.ndarray, scale_scores: np.ndarray
    ) -> _Candidates:
        """`responses` is (n_scales, n_selected_rows), for the boolean mask `rows`."""
        layout, columns = self.layout, np.flatnonzero(predictors)
        columns = columns[np.argsort(-self.associations[j, columns], kind="stable")[:MAX_PREDICTOR_COLUMNS]]
        indices, observed = np.flatnonzero(np.isin(layout.columns, columns)), self.observed[rows, j]
        if observed.sum() < 2:
            indices, responses = indices[:0], np.zeros((len(responses), 1))
        features = self.features[indices][:, rows] if len(indices) and not rows.all() else self.features[indices]
        if len(indices):  # a feature that is constant where the response is observed has no estimable coefficient
            is_varying = ((features != features[:, observed.argmax(), None]) & observed).any(1)
            indices, features = indices[is_varying], features[is_varying]
        responses = responses - responses.mean(1, keepdims=True)
        terms, design = np.zeros((0, 2), int), np.zeros((0, responses.shape[1]))
        if len(indices):
            pairs = self._screen_products(indices, features, responses[-1])
            terms = np.vstack([np.column_stack([indices, 0 * indices]), indices[pairs]])
            design = np.vstack([features, features[pairs[:, 0]] * features[pairs[:, 1]]])
            design -= design.mean(1, keepdims=True)
        return _Candidates(
            terms,
            np.where(terms[:, 1] > 0, TermKind.PRODUCT, layout.term_kinds[terms[:, 0]]),
            design @ design.T / design.shape[1],
            responses @ design.T / design.shape[1],
            np.square(responses).mean(1),
            scale_scores,
            self.observed_counts[j] * observed.sum() / max(self.observed[:, j].sum(), 1),
        )

    def _screen_products(self, indices: np.ndarray, features: np.ndarray, response: np.ndarray) -> np.ndarray:
        """Return (n_pairs, 2) positions in `indices`: the products most related to the linear model's residuals."""
        factors, columns = np.flatnonzero(self.layout.interacts[indices]), self.layout.columns[indices]
        first, second = np.nonzero(columns[factors, None] < columns[factors])
        if len(first) > MAX_PRODUCT_CANDIDATES:
            linear = features[self.layout.term_kinds[indices] == TermKind.LINEAR]
            linear = linear - linear.mean(1, keepdims=True)
            gram = linear @ linear.T + 1e-6 * len(response) * np.eye(len(linear))
            weighted = features[factors] * (response - np.linalg.solve(gram, linear @ response) @ linear)
            variances = np.square(weighted) @ np.square(features[factors]).T + 1e-12
            statistics = (np.square(weighted @ features[factors].T) / variances)[first, second]
            top = np.argsort(-statistics, kind="stable")[:MAX_PRODUCT_CANDIDATES]
            first, second = first[top], second[top]
        return np.column_stack([factors[first], factors[second]])
