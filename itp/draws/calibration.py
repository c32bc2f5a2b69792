"""A correction of a column's conditional distribution, fitted on the rows where the column is observed.

No joint model is exactly right for a real table. The correction is an exponential tilt under which redrawing the
observed cells would reproduce their cross-products with the most related columns, on which a regression depends.
The observed rows are weighted to resemble those with gaps.
"""

import numpy as np

from itp.engine.rules.blank_trends import fit_logistic_regression

MAX_PARTNERS, MAX_INDICATORS = 6, 4
MIN_PARTNER_Z = 3.0  # of the correlation with the column's values or with its gaps
ROWS_PER_PARAMETER = 15
MAX_ODDS = 8.0
DAMPING = 0.1  # the weight of the gaps' information, which limits the tilt where the observed rows have little


def select_partners(features: np.ndarray, own: np.ndarray, observed: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Return the indices of the `features`, (n_features, n_rows), most related to the `own` features or to the gaps."""

    def compute_z_scores(targets: np.ndarray, rows: np.ndarray) -> np.ndarray:
        left, right = (part.compress(rows, 1) for part in (features, targets))
        left -= left.mean(1, keepdims=True)
        right -= right.mean(1, keepdims=True)
        norms = np.sqrt(np.outer(np.einsum("fr,fr->f", left, left), np.einsum("fr,fr->f", right, right))) + 1e-12
        return (np.abs(left @ right.T) / norms).max(1) * rows.sum() ** 0.5

    scores = np.maximum(compute_z_scores(own, observed), compute_z_scores(missing[None] * 1.0, observed | missing))
    max_count = min(MAX_PARTNERS, observed.sum() // (ROWS_PER_PARAMETER * len(own)) - 1)
    return np.argsort(-scores)[: max(min(max_count, (scores > MIN_PARTNER_Z).sum()), 0)]


def _estimate_gap_odds(inputs: np.ndarray, observed: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Return (n_rows,) odds of a gap by logistic regression. As weights, they make observed rows resemble the gaps."""
    rows = np.flatnonzero(observed | missing)
    coefficients = fit_logistic_regression(inputs.take(rows, 1), missing[rows])
    return np.exp(np.minimum(coefficients @ inputs, np.log(MAX_ODDS)))


def fit_tilt(
    partners: np.ndarray, actual: np.ndarray, redrawn: list[np.ndarray], observed: np.ndarray, missing: np.ndarray
) -> np.ndarray:
    """Return (n_chains, n_rows, n_own): the coefficients to add to the log density, by one Newton step.

    `partners` is (n_chains, n_partners, n_rows). `actual` and the two `redrawn` arrays are the column's features,
    (n_chains, n_own, n_rows). The noise of a single redraw equals the tilt's posterior uncertainty.
    """

    def multiply_features(differences: np.ndarray) -> np.ndarray:
        return (differences[:, :, None] * partners[:, None]).reshape(len(partners), -1, partners.shape[2])

    odds = observed * _estimate_gap_odds(partners[0], observed, missing)
    weights = np.sqrt(odds + DAMPING * missing)
    information = np.eye(actual.shape[1] * partners.shape[1]) * 1e-9
    for first, second in ((actual, redrawn[0]), (actual, redrawn[1]), redrawn):
        products = multiply_features((first - second) * weights)
        information = information + products @ products.swapaxes(1, 2) / 6
    score = multiply_features((actual - redrawn[0]) * odds).sum(2, keepdims=True)
    coefficients = np.linalg.solve(information, score).reshape(len(partners), actual.shape[1], -1)
    return (coefficients @ partners).swapaxes(1, 2)
