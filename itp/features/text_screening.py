"""A cheap test of which text columns carry information about which targets."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.stats import rankdata

from itp.features.text_classifier import LevelNames, match_level_names
from itp.features.text_hashing import HashedTexts, build_indicators, encode_one_hot
from itp.features.text_regressor import compute_copy_share

MAX_SCREEN_ROWS = 3000
MIN_SCREEN_ROWS = 10
LEVEL_CODE_SIZE = 16
MIN_Z_SCORE = 3.0
MIN_GAIN = 0.005


def screen_text(source: HashedTexts, targets: np.ndarray, level_names: Sequence[LevelNames | None]) -> np.ndarray:
    """Estimate the share of each target's variance that `source` explains; 0 where it is not significant.

    `targets` is (n_rows, n_targets) with NaN for a missing value. Column `j` holds levels of `level_names[j]`, or
    numbers if that is None. The estimate is the squared correlation with a leave-one-out vote of the rows that share
    features, or the excess share of rows whose text contains the target itself if that is greater.
    """
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(source.codes))[:MAX_SCREEN_ROWS]
    source, targets = source[rows], targets[rows]
    gains = np.zeros(len(level_names))
    if len(rows) < MIN_SCREEN_ROWS:
        return gains
    blocks = []
    for block in range(len(source.blocks)):
        features = source.get_features(block)
        hashes, counts = np.unique(features.hashes, return_counts=True)
        blocks.append(build_indicators(features, hashes[counts > 1]))
    indicators = sparse.hstack(blocks, format="csr")

    for index, names in enumerate(level_names):
        is_observed = np.isfinite(targets[:, index])
        values = targets[is_observed, index]
        if len(values) >= MIN_SCREEN_ROWS:
            if names is None:
                encoded = rankdata(values)[:, None] / len(values)
            elif len(names.lengths) <= LEVEL_CODE_SIZE:
                encoded = np.eye(len(names.lengths))[values.astype(int)]
            else:  # a random projection of the one-hot encoding preserves its inner products in expectation
                encoded = rng.choice([-1.0, 1.0], (len(names.lengths), LEVEL_CODE_SIZE))[values.astype(int)]
            vote_gain = _compute_vote_gain(indicators[is_observed], (encoded - encoded.mean(0)).astype(np.float32))
            gains[index] = max(vote_gain, _compute_match_gain(source[is_observed], values, names))
    return np.where(gains >= MIN_GAIN, gains, 0)


def _compute_vote_gain(indicators: sparse.csr_array, centered: np.ndarray) -> float:
    feature_weights = (1 / (indicators.sum(0) + 2)).astype(np.float32)
    own_weights = (indicators @ feature_weights)[:, None]
    votes = indicators @ (feature_weights[:, None] * (indicators.T @ centered)) - own_weights * centered
    votes /= np.diff(indicators.indptr)[:, None] + 1
    products = (votes * centered).sum(1, dtype=float)
    # Each pair of rows occurs in two products, which doubles the variance of their sum under independence.
    if products.sum() <= MIN_Z_SCORE * np.sqrt(2 * products @ products) + 1e-4:
        return 0.0
    return float(products.sum() ** 2 / ((votes**2).sum() * (centered**2).sum()))


def _compute_match_gain(source: HashedTexts, values: np.ndarray, level_names: LevelNames | None) -> float:
    """Return the share of rows whose text contains the target, less that share for another row's target."""
    if level_names is None:
        actual, chance = (compute_copy_share([source], v) for v in (values, np.roll(values, 1)))
    else:
        matches = match_level_names(level_names, source)
        one_hot = encode_one_hot(values.astype(int), len(level_names.lengths))
        actual, chance = matches.multiply(one_hot).sum() / len(values), matches.mean(0) @ one_hot.mean(0)
    return float(actual - chance) if actual - chance > MIN_Z_SCORE * np.sqrt((actual + chance) / len(values)) else 0.0
