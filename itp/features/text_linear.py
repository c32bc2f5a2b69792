"""Linear models on text features: TF-IDF ridge regression, and a conditional logit that ranks candidates."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse
from scipy.special import log_softmax, softmax

from itp.features.text_hashing import (
    FeatureSets,
    HashedTexts,
    SparseMatrix,
    StorageLimits,
    build_csr,
    find_hashes,
    select_largest,
)
from itp.stored import stored

BLOCK_NORMS = (0.4, 1.0, 1.0)  # Euclidean norms of a text's KEY, TOKEN and NGRAM blocks
MAX_DUAL_ROWS = 5000  # the dual solver is cubic in the row count
MAX_PRIMAL_PRODUCTS = 2e8  # nonzero features x outputs in one iteration of the primal solver
MAX_PRIMAL_NONZEROS = 2e7
PRIMAL_ITERATIONS = 12
OUTPUT_CHUNK_SIZE = 64

_Solver = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
FOLD_COUNT = 4
MAX_VALIDATION_ROWS = 6000  # rows that fit a second-stage model
MASKED_ROW_SHARE = 0.25
CHUNK_ROWS = 2048
MAX_NEWTON_STEPS = 20


@stored("features.tfidf_encoder")
@dataclass
class TfidfEncoder:
    """TF-IDF weighting of one block of one source."""

    hashes: np.ndarray  # ascending
    idf: np.ndarray  # (len(hashes) + 1,) float16; the last entry applies to every other hash
    norm: float

    def compute_weights(self, features: FeatureSets) -> tuple[np.ndarray, np.ndarray]:
        """Return the column index (-1 if unknown) and the weight of each entry of `features.hashes`."""
        indices = find_hashes(self.hashes, features.hashes)
        weights = self.idf[indices].astype(np.float32)
        sizes = np.diff(features.indptr)
        starts, sizes = features.indptr[:-1][sizes > 0], sizes[sizes > 0]
        # Unknown features count in the norm, so that the scores of a mostly unknown text shrink to the intercept.
        return indices, weights * np.repeat(self.norm / np.sqrt(np.add.reduceat(weights**2, starts)), sizes)

    def transform(self, features: FeatureSets) -> sparse.csr_array:
        return build_csr(features.indptr, *self.compute_weights(features), len(self.hashes))


@stored("features.linear_model")
@dataclass
class LinearModel:
    encoders: list[list[TfidfEncoder]]  # by source, then by block
    weights: SparseMatrix  # (n_features, n_outputs)
    intercept: np.ndarray  # (n_outputs,)

    def predict(self, sources: Sequence[HashedTexts]) -> np.ndarray:
        """Return the scores, (n_rows, n_outputs)."""
        if len(sources[0]) != 1:
            return (_build_design(self.encoders, sources) @ self.weights.to_csr()).toarray() + self.intercept
        rows, weights, offset = [np.zeros(0, int)], [np.zeros(0, np.float32)], 0
        for encoders, source in zip(self.encoders, sources, strict=True):
            for block, encoder in enumerate(encoders):
                if source.codes.any():
                    indices, block_weights = encoder.compute_weights(source.get_features(block))
                    rows.append(np.where(indices < 0, -1, indices + offset))
                    weights.append(block_weights)
                offset += len(encoder.hashes)
        return self.weights.sum_weighted_rows(np.concatenate(rows), np.concatenate(weights)) + self.intercept


def fit_linear_models(
    sources: Sequence[HashedTexts],
    source_weights: np.ndarray,
    targets: sparse.csr_array,
    train_masks: np.ndarray,
    penalty: float,
    limits: StorageLimits,
) -> list[LinearModel]:
    """Fit one ridge model of `targets`, (n_rows, n_outputs), for each row of `train_masks`, (n_models, n_rows).

    `source_weights` are the sources' shares of the kernel. A long table is subsampled to bound the time.
    """
    row_count, output_count = targets.shape
    row_size = sum(np.diff(block.indptr)[source.codes].mean() for source in sources for block in source.blocks)
    max_rows = int(min(MAX_PRIMAL_PRODUCTS / output_count, MAX_PRIMAL_NONZEROS) / max(row_size, 1))
    rows = np.sort(np.random.default_rng(0).permutation(row_count)[: max(max_rows, MAX_DUAL_ROWS)])
    sources, targets = [source[rows] for source in sources], targets[rows]
    encoders = _fit_encoders(sources, source_weights / source_weights.sum(), limits)
    design = _build_design(encoders, sources)
    solve = (_build_dual_solver if len(rows) <= MAX_DUAL_ROWS else _build_primal_solver)(design, penalty)
    column_norms = np.sqrt(np.bincount(design.indices, design.data**2, design.shape[1])).astype(np.float32)
    models = []
    for train_mask in train_masks[:, rows]:
        support = np.bincount(design[train_mask].indices, minlength=design.shape[1])
        importance_scale = (column_norms * (support >= limits.min_support))[:, None]
        chunks, intercepts = [], []
        for start in range(0, output_count, OUTPUT_CHUNK_SIZE):
            weights, intercept = solve(targets[:, start : start + OUTPUT_CHUNK_SIZE].toarray(), train_mask)
            width = len(intercept)
            is_kept = select_largest(np.abs(weights) * importance_scale, limits.max_weights * width // output_count)
            kept = np.flatnonzero(is_kept)
            indptr = np.searchsorted(kept, np.arange(len(weights) + 1) * width)
            chunks.append(sparse.csr_array((weights.ravel()[kept], kept % width, indptr), shape=weights.shape))
            intercepts.append(intercept)
        matrix = SparseMatrix.from_csr(sparse.hstack(chunks, format="csr"))
        models.append(LinearModel(encoders, matrix, np.concatenate(intercepts).astype(np.float32)))
    return models


def _fit_encoders(
    sources: Sequence[HashedTexts], shares: np.ndarray, limits: StorageLimits
) -> list[list[TfidfEncoder]]:
    counted = [
        [np.unique(source.get_features(block).hashes, return_counts=True) for block in range(len(BLOCK_NORMS))]
        for source in sources
    ]
    all_counts = np.concatenate([counts for blocks in counted for _, counts in blocks])
    min_count = max(limits.min_support, all_counts[~select_largest(all_counts, limits.max_features)].max(initial=0) + 1)
    encoders: list[list[TfidfEncoder]] = [[] for _ in sources]
    for index, source in enumerate(sources):
        for (hashes, counts), norm in zip(counted[index], BLOCK_NORMS, strict=True):
            is_kept = counts >= min_count
            idf = 1 + np.log((1 + len(source)) / (1 + np.append(counts[is_kept], 1)))
            scaled_norm = float(norm * np.sqrt(shares[index]))
            encoders[index].append(TfidfEncoder(hashes[is_kept], idf.astype(np.float16), scaled_norm))
    return encoders


def _build_design(encoders: list[list[TfidfEncoder]], sources: Sequence[HashedTexts]) -> sparse.csr_array:
    matrices = []
    for source_encoders, source in zip(encoders, sources, strict=True):
        codes, inverse = np.unique(source.codes, return_inverse=True)
        for encoder, block in zip(source_encoders, source.blocks, strict=True):
            matrix = encoder.transform(block.take(codes))
            matrices.append(matrix[inverse])
    return sparse.hstack(matrices, format="csr")


def _build_dual_solver(design: sparse.csr_array, penalty: float) -> _Solver:
    """Factorize the kernel matrix once; the exact solution without any subset of rows follows from its inverse."""
    row_count = design.shape[0]
    columns = design.tocsc()
    is_dense = np.diff(columns.indptr) > row_count / 20  # BLAS beats the sparse product on frequent features
    frequent, rare = columns[:, is_dense].toarray(), columns[:, ~is_dense]
    kernel = frequent @ frequent.T
    kernel += (rare.tocsr() @ rare.T).toarray()
    kernel += 1  # the intercept
    kernel.flat[:: row_count + 1] += penalty
    factor, _ = linalg.cho_factor(kernel.T, overwrite_a=True, check_finite=False)
    inverse = np.triu(linalg.lapack.spotri(factor, overwrite_c=True)[0])  # LAPACK fills the upper triangle only
    inverse += np.triu(inverse, 1).T

    def solve(targets: np.ndarray, train_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        coefficients = inverse @ (targets * train_mask[:, None])
        if not train_mask.all():
            held_out = inverse[~train_mask]
            factor = linalg.cho_factor(held_out[:, ~train_mask], check_finite=False)
            coefficients -= held_out.T @ linalg.cho_solve(factor, coefficients[~train_mask], check_finite=False)
            coefficients[~train_mask] = 0
        return columns.T @ coefficients, coefficients.sum(0)

    return solve


def _build_primal_solver(design: sparse.csr_array, penalty: float) -> _Solver:
    """Conjugate gradients on the normal equations of the centered problem, for all outputs at once."""

    def sum_squares(matrix: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->j", matrix, matrix) + np.float32(1e-20)

    def solve(targets: np.ndarray, train_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        matrix, targets = design[train_mask], targets[train_mask]
        direction = matrix.T @ (targets - targets.mean(0))
        gradient, weights = direction.copy(), np.zeros_like(direction)
        gradient_norm = sum_squares(gradient)
        for _ in range(PRIMAL_ITERATIONS):
            image = matrix @ direction
            image -= image.mean(0)
            step = gradient_norm / (sum_squares(image) + penalty * sum_squares(direction))
            weights += step * direction
            gradient -= step * (matrix.T @ image + penalty * direction)
            previous_norm, gradient_norm = gradient_norm, sum_squares(gradient)
            direction *= gradient_norm / previous_norm
            direction += gradient
        return weights, targets.mean(0) - matrix.mean(0) @ weights

    return solve


def predict_choice(features: np.ndarray, is_valid: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Return the probabilities (n_rows, n_candidates) for `features`, (n_rows, n_candidates, n_features)."""
    return softmax(np.where(is_valid, features @ coefficients, -np.inf), axis=1)


def fit_choice(
    features: np.ndarray, is_valid: np.ndarray, choices: np.ndarray, penalty: float, initial: np.ndarray | None = None
) -> np.ndarray:
    """Fit the coefficients of `predict_choice` to the candidate indices `choices` by damped Newton steps."""
    rows, feature_count = np.arange(len(choices)), features.shape[2]
    flat = features.reshape(-1, feature_count)

    def evaluate_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = (flat @ coefficients.astype(np.float32)).reshape(is_valid.shape)
        log_probs = log_softmax(np.where(is_valid, logits, -np.inf), axis=1)
        loss = penalty / 2 * coefficients @ coefficients - log_probs[rows, choices].sum(dtype=float)
        return loss, np.exp(np.maximum(log_probs, -30))  # subnormal floats slow BLAS down

    coefficients = np.zeros(feature_count) if initial is None else initial.astype(float)
    loss, probs = evaluate_loss(coefficients)
    for _ in range(MAX_NEWTON_STEPS):
        expected = probs[:, None, :] @ features
        gradient = (expected[:, 0] - features[rows, choices]).sum(0, dtype=float) + penalty * coefficients
        centered = ((features - expected) * np.sqrt(probs)[:, :, None]).reshape(-1, feature_count)
        step = np.linalg.solve(centered.T @ centered + penalty * np.eye(feature_count), gradient)
        if step @ gradient < 0.1:
            break
        for _ in range(12):
            new_loss, probs = evaluate_loss(coefficients - step)
            if new_loss < loss:
                break
            step /= 2
        coefficients, loss = coefficients - step, new_loss
    return coefficients.astype(np.float32)


def cross_fit_choice(
    features: np.ndarray, is_valid: np.ndarray, choices: np.ndarray, penalty: float, train_masks: np.ndarray
) -> list[np.ndarray]:
    """Return the result of `fit_choice` on the rows of each of `train_masks`, starting from that of all rows."""
    initial = fit_choice(features, is_valid, choices, penalty)
    return [
        initial if mask.all() else fit_choice(features[mask], is_valid[mask], choices[mask], penalty, initial)
        for mask in train_masks
    ]


def resolve_folds(row_count: int, validation_masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of a model that holds out each row, and the models' training masks, (n_models, n_rows).

    The first models hold out the `validation_masks`, (n_masks, n_rows), which may overlap. Further models hold out
    the other rows, and the last one has all rows.
    """
    masks = np.zeros((0, row_count), bool) if validation_masks is None else validation_masks
    others = np.random.default_rng(0).permutation(np.flatnonzero(~masks.any(0)))
    fold_count = -(-len(others) * FOLD_COUNT // row_count)
    other_masks = np.zeros((fold_count + 1, row_count), bool)
    other_masks[np.arange(len(others)) % max(fold_count, 1), others] = True
    masks = np.vstack([masks, other_masks])
    return masks.argmax(0), ~masks


def sample_validation_rows(sources: Sequence[HashedTexts]) -> tuple[np.ndarray, list[HashedTexts]]:
    """Return the row indices that fit a second stage, and those rows of `sources`.

    With several sources, some rows are repeated with random sources masked, since a query may lack any of them.
    """
    rng = np.random.default_rng(1)
    rows = rng.permutation(len(sources[0]))[:MAX_VALIDATION_ROWS]
    repeated = rows[: int(MASKED_ROW_SHARE * len(rows)) if len(sources) > 1 else 0]
    masks = rng.random((len(sources), len(repeated))) < 0.5
    masks[rng.integers(len(sources), size=len(repeated)), np.arange(len(repeated))] = False
    masks, rows = np.pad(masks, ((0, 0), (len(rows), 0))), np.concatenate([rows, repeated])
    return rows, [source[rows].apply_mask(mask) for source, mask in zip(sources, masks, strict=True)]


def find_masked_rows(sources: Sequence[HashedTexts]) -> np.ndarray:
    """Return the mask of the rows whose text is unknown in all of `sources`."""
    return ~np.any([source.codes for source in sources], axis=0)


def iterate_batches(
    sources: Sequence[HashedTexts], model_indices: np.ndarray
) -> Iterator[tuple[int, np.ndarray, list[HashedTexts]]]:
    """Yield (model index, row indices, those rows of `sources`) for chunks of rows that share a model index.

    Rows with the model index -1 are skipped.
    """
    for model_index in np.unique(model_indices[model_indices >= 0]):
        rows = np.flatnonzero(model_indices == model_index)
        for start in range(0, len(rows), CHUNK_ROWS):
            chunk = rows[start : start + CHUNK_ROWS]
            yield int(model_index), chunk, [source[chunk] for source in sources]
