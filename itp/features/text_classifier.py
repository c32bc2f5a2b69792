"""Predict a categorical target from text columns.

The first stage scores every level from a ridge model, from the levels seen with the same text or the same words, and
from the level's name occurring in the text. The second stage, fitted on out-of-fold scores, turns the scores of each
row's top candidates into calibrated probabilities.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from itp.features.text_hashing import (
    KEY,
    NGRAM,
    SAVED_LIMITS,
    TOKEN,
    FeatureSets,
    FeatureTable,
    HashedTexts,
    StorageLimits,
    build_indicators,
    encode_one_hot,
    hash_texts,
    select_largest,
)
from itp.features.text_linear import (
    LinearModel,
    cross_fit_choice,
    find_masked_rows,
    fit_choice,
    fit_linear_models,
    iterate_batches,
    predict_choice,
    resolve_folds,
    sample_validation_rows,
)
from itp.stored import stored

CANDIDATE_COUNT = 12
MAX_LINEAR_LEVELS = 512  # the most frequent levels; the others rely on counts and names
RIDGE_PENALTY = 0.3
RANKER_PENALTY = 2.0
VOTE_EXPONENT = 4  # a p-norm over the tokens' votes, which approximates their maximum with one sparse product
MIN_VOTE = 0.05


@stored("features.level_names")
@dataclass
class LevelNames:
    """The features of the level names. In each table, the weights of one level sum to 1."""

    words: FeatureTable
    pairs: FeatureTable
    ngrams: FeatureTable
    lengths: np.ndarray  # (n_levels,) n-gram counts


@stored("features.source_counts")
@dataclass
class SourceCounts:
    """How the levels co-occur with the features of one source."""

    keys: FeatureTable  # rows per (whole text, level)
    tokens: FeatureTable  # smoothed P(level | token) ** VOTE_EXPONENT
    name_precision: np.ndarray  # (n_levels,) P(level | the text contains its name)
    name_recall: np.ndarray  # (n_levels,) P(the text contains its name | level)


@dataclass
class LevelProbabilities:
    """A distribution over all levels in compact form: candidates, and a remainder for the other levels."""

    levels: np.ndarray  # (n_rows, n_candidates)
    probabilities: np.ndarray  # (n_rows, n_candidates + 1); the last column is the remainder
    prior: np.ndarray  # (n_levels,)

    def to_dense(self) -> np.ndarray:
        """Return positive probabilities, (n_rows, n_levels), that sum to 1 in each row."""
        candidates = np.arange(len(self.levels))[:, None], self.levels
        dense = np.tile(self.prior, (len(self.levels), 1))
        dense[candidates] *= 0.01  # not 0: every level may be a candidate
        dense *= (self.probabilities[:, -1:] + 1e-5) / dense.sum(1, keepdims=True)
        dense[candidates] += self.probabilities[:, :-1]
        return dense / dense.sum(1, keepdims=True)


@stored("features.text_classifier")
@dataclass
class TextClassifier:
    """The fitted state for one categorical target. It holds hashes and numbers only."""

    level_counts: np.ndarray
    linear_levels: np.ndarray  # the level of each output of `linear`
    linear: LinearModel
    names: LevelNames
    counts: list[SourceCounts]
    coefficients: np.ndarray  # (2, n_features): for rows without and with a masked source

    def predict(self, sources: Sequence[HashedTexts]) -> LevelProbabilities:
        """Predict the rows of `sources`, which are the training columns in the training order.

        A row whose sources are all masked gets the prior.
        """
        prior = _compute_prior(self.level_counts)
        levels = np.zeros((len(sources[0]), min(CANDIDATE_COUNT, len(prior))), np.int32)
        probabilities = np.zeros((len(levels), levels.shape[1] + 1), np.float32)
        is_masked = find_masked_rows(sources)
        for _, rows, batch in iterate_batches(sources, -is_masked.astype(int)):
            levels[rows], features, is_valid = _build_candidates(self, batch)
            complete, masked = (predict_choice(features, is_valid, c) for c in self.coefficients)
            is_complete = np.all([source.codes for source in batch], axis=0)
            probabilities[rows] = np.where(is_complete[:, None], complete, masked)
        levels[is_masked] = np.arange(levels.shape[1])
        probabilities[is_masked] = np.append(prior[: levels.shape[1]], prior[levels.shape[1] :].sum())
        return LevelProbabilities(levels, probabilities, prior)


def fit_text_classifier(
    sources: Sequence[HashedTexts],
    labels: np.ndarray,
    names: LevelNames,
    source_weights: np.ndarray | None = None,
    validation_masks: np.ndarray | None = None,
    limits: StorageLimits = SAVED_LIMITS,
) -> list[TextClassifier]:
    """Fit a classifier of `labels` (indices of the levels in `names`, none missing) on the row-aligned `sources`.

    Returns one model for each training mask of `resolve_folds`, so the last one is that of all rows.
    `source_weights` are the positive relative weights of the sources in the ridge model, such as `screen_text` gains.
    """
    folds, train_masks = resolve_folds(len(labels), validation_masks)
    one_hot = encode_one_hot(labels, len(names.lengths))
    level_counts = train_masks.astype(np.float32) @ one_hot
    linear_levels = np.sort(np.argsort(-level_counts[-1], kind="stable")[:MAX_LINEAR_LEVELS])
    weights = np.ones(len(sources)) if source_weights is None else source_weights
    linear = fit_linear_models(sources, weights, one_hot[:, linear_levels], train_masks, RIDGE_PENALTY, limits)
    max_counts = limits.max_counts // len(sources)
    counts = [_count_levels(source, one_hot, names, train_masks, limits.min_support, max_counts) for source in sources]
    models = [
        TextClassifier(
            level_counts[index], linear_levels, linear[index], names, [c[index] for c in counts], np.zeros(0)
        )
        for index in range(len(train_masks))
    ]

    rows, validation = sample_validation_rows(sources)
    batches = []
    for fold, chunk, batch in iterate_batches(validation, folds[rows]):
        levels, features, is_valid = _build_candidates(models[fold], batch)
        is_label = np.column_stack([levels == labels[rows[chunk], None], np.ones(len(chunk), bool)]) & is_valid
        batches.append((features, is_valid, is_label.argmax(1), chunk))
    features, is_valid, choices, order = map(np.concatenate, zip(*batches, strict=True))
    original = np.unique(rows[order], return_index=True)[1]  # without the masked repeats, which follow in each fold
    original_masks = train_masks[:, rows[order[original]]]
    fitted = cross_fit_choice(features[original], is_valid[original], choices[original], RANKER_PENALTY, original_masks)
    masked_coefficients = fit_choice(features, is_valid, choices, RANKER_PENALTY, fitted[-1])
    for model, coefficients in zip(models, fitted, strict=True):
        model.coefficients = np.array([coefficients, masked_coefficients])
    return models


def index_level_names(level_names: Sequence[str]) -> LevelNames:
    """Hash `level_names`, weighting each feature by its inverse frequency among the names."""

    def build_table(features: FeatureSets) -> FeatureTable:
        hashes, counts = np.unique(features.hashes, return_counts=True)
        weights = build_indicators(features, hashes) @ sparse.diags_array(np.log1p(len(level_names) / counts))
        weights = sparse.diags_array(1 / np.maximum(weights.sum(1), 1e-9)) @ weights
        return FeatureTable.from_csr(hashes, weights.T.tocsr())

    hashed = hash_texts(level_names)
    tokens, ngrams = hashed.get_features(TOKEN), hashed.get_features(NGRAM)
    is_pair = (tokens.hashes & 1).astype(bool)
    words, pairs = build_table(tokens.select(~is_pair)), build_table(tokens.select(is_pair))
    return LevelNames(words, pairs, build_table(ngrams), np.diff(ngrams.indptr).astype(np.float32))


def match_level_names(names: LevelNames, source: HashedTexts) -> sparse.csr_array:
    """Return the indicators (n_rows, n_levels) of the levels whose words all occur in each row's text."""
    chunks = iterate_batches([source], np.zeros(len(source), int))
    matches = [names.words.sum_rows(batch.get_features(TOKEN)) > 0.999 for _, _, (batch,) in chunks]
    return sparse.vstack(list(map(sparse.csr_array, matches)), format="csr").astype(np.float32)


def _compute_prior(level_counts: np.ndarray) -> np.ndarray:
    return (level_counts + 0.5) / (level_counts + 0.5).sum()


def _count_levels(
    source: HashedTexts,
    one_hot: sparse.csr_array,
    names: LevelNames,
    train_masks: np.ndarray,
    min_support: int,
    max_counts: int,
) -> list[SourceCounts]:
    """Return the co-occurrence counts of `source` and the labels `one_hot` for each of `train_masks`."""
    tables: dict[int, list[FeatureTable]] = {KEY: [], TOKEN: []}
    for block, block_tables in tables.items():
        features = source.get_features(block)
        hashes, frequencies = np.unique(features.hashes, return_counts=True)
        hashes = hashes[select_largest(frequencies * (frequencies >= min_support), max_counts)]
        indicators = build_indicators(features, hashes)
        total = (one_hot.T.tocsr() @ indicators).T.tocsr()
        for train_mask in train_masks:
            counts = total - (one_hot[~train_mask].T.tocsr() @ indicators[~train_mask]).T.tocsr()
            support = np.repeat(counts.sum(1), np.diff(counts.indptr))
            votes = counts.data / (support + 1)
            is_eligible = (support >= min_support) & ((votes >= MIN_VOTE) | (block == KEY))
            is_kept = select_largest(counts.data * votes * is_eligible, max_counts)
            counts.data = (counts.data if block == KEY else votes**VOTE_EXPONENT) * is_kept
            block_tables.append(FeatureTable.from_csr(hashes, counts))

    matches, masks = match_level_names(names, source), train_masks.astype(np.float32)
    hits = masks @ matches.multiply(one_hot)

    def smooth_rate(totals: np.ndarray) -> np.ndarray:
        # The prior is the mean over levels, so that one frequent level does not set it for the rare ones.
        mean = ((hits / np.maximum(totals, 1)).sum(1, keepdims=True) + 0.5) / ((totals > 0).sum(1, keepdims=True) + 1)
        return ((hits + mean) / (totals + 1)).astype(np.float32)

    precision, recall = smooth_rate(masks @ matches), smooth_rate(masks @ one_hot)
    return list(map(SourceCounts, tables[KEY], tables[TOKEN], precision, recall))


def _to_dense(matrix: sparse.csr_array | np.ndarray) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _build_candidates(
    model: TextClassifier, sources: Sequence[HashedTexts]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the candidate levels (n_rows, C), their features (n_rows, C + 1, n_features) and their validity.

    The last candidate is the remainder: the label is none of the others.
    """
    prior = _compute_prior(model.level_counts)
    row_count, level_count = len(sources[0]), len(prior)
    linear = np.zeros((row_count, level_count), np.float32)
    linear[:, model.linear_levels] = model.linear.predict(sources)

    retrieval = linear + prior / 10
    scores = []
    for source, counts in zip(sources, model.counts, strict=True):
        tokens = source.get_features(TOKEN)
        keys, votes = counts.keys.sum_rows(source.get_features(KEY)), counts.tokens.sum_rows(tokens)
        words = model.names.words.sum_rows(tokens)
        key_totals = keys.sum(1)[:, None]
        retrieval += (_to_dense(keys) / (key_totals + 1) + np.sqrt(np.sqrt(_to_dense(votes)))) / (2 * len(sources))
        retrieval += _to_dense(words) ** 2 * counts.name_precision / 2
        scores.append((tokens, keys, key_totals, votes, words))
    retrieval[:, model.level_counts == 0] = -np.inf
    candidate_count = min(CANDIDATE_COUNT, level_count)
    levels = np.argpartition(-retrieval, candidate_count - 1, axis=1)[:, :candidate_count]

    candidates = np.arange(row_count)[:, None], levels

    def gather(matrix: sparse.csr_array | np.ndarray) -> np.ndarray:
        return _to_dense(matrix)[candidates]

    score, level_prior = gather(linear), prior[levels]
    columns = [
        4 * score,
        np.log(np.maximum(score, 0) + 0.03),
        np.log(level_prior),
        1 / (1 + model.level_counts[levels]),
    ]
    columns.append(~np.isin(levels, model.linear_levels))
    for source, counts, (tokens, keys, key_totals, votes, words) in zip(sources, model.counts, scores, strict=True):
        key_counts, vote, word_share = gather(keys), gather(votes) ** (1 / VOTE_EXPONENT), gather(words)
        is_match = word_share > 0.999
        match_length = is_match * model.names.lengths[levels]
        columns += [
            key_counts / np.maximum(key_totals, 1),
            np.log((key_counts / level_prior + 2) / (key_totals + 2)) / 2,
            (source.codes == 0)[:, None] * np.log(level_prior),
            vote,
            np.log(vote + 0.1) / 2,
            word_share,
            gather(model.names.pairs.sum_rows(tokens)),
            gather(model.names.ngrams.sum_rows(source.get_features(NGRAM))) ** 2 * 2,
            is_match * counts.name_precision[levels] * 2,
            is_match & (match_length == match_length.max(1, keepdims=True)),
            (~is_match & (source.codes > 0)[:, None]) * np.log(1.01 - counts.name_recall[levels]),
        ]

    best_score = np.clip(score.max(1), 0, 1)
    masked_share = np.mean([source.codes == 0 for source in sources], axis=0)
    remainder = [np.ones(row_count), best_score, masked_share, np.log(np.maximum(1 - level_prior.sum(1), 0) + 0.01) / 2]
    features = np.zeros((row_count, candidate_count + 1, len(columns) + len(remainder)), np.float32)
    stacked = np.array(columns, np.float32).transpose(1, 2, 0)
    # Centered within the row, so that the remainder competes with the average candidate.
    features[:, :-1, : len(columns)] = stacked - stacked.mean(1, keepdims=True)
    features[:, -1, len(columns) :] = 3 * np.column_stack(remainder)
    return levels, features, np.column_stack([model.level_counts[levels] > 0, np.ones(row_count, bool)])
