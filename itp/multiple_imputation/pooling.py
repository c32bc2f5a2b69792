"""`pool`: Rubin's rules."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from itp.errors import ErrorCode, InputError


def pool(
    results: Iterable[Any],
    variances: Iterable[Any] | None = None,
    df_complete: float | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """Combine the analyses of several imputations by Rubin's rules, with Barnard-Rubin degrees of freedom.

    Parameters
    ----------
    results : iterable
        For each imputation: a fitted model with `params` and `bse`, as statsmodels returns. With `variances`, it is
        instead the estimates: a number, an array, a dict or a Series.
    variances : iterable, optional
        For each imputation, the squared standard errors of its estimates, or their covariance matrix.
    df_complete : float, optional
        The degrees of freedom without gaps. The default is the models' smallest `df_resid`, or else infinite.
    level : float, default=0.95
        The confidence level of the intervals.

    Returns
    -------
    DataFrame
        One row per term: `estimate`, `std_error`, `statistic`, `df`, `p_value`, the interval from `low` to `high`,
        the variances `within` and `between` the imputations, the relative increase in variance `riv`, the share of the
        variance that the gaps cause, `lambda`, and the fraction of missing information, `fmi`.

    Raises
    ------
    InputError
        If there are fewer than two results, or their terms differ.

    Examples
    --------
    >>> import itp
    >>> pooled = itp.pool([1.0, 2.0, 3.0], variances=[4.0, 4.0, 4.0], df_complete=97)
    >>> pooled[["estimate", "std_error", "df", "fmi"]].round(2)
       estimate  std_error     df   fmi
    0       2.0       2.31  22.09  0.31
    """
    results = _split_rows(results)
    if variances is None:
        if not all(hasattr(result, "params") and hasattr(result, "bse") for result in results):
            message = "results must be fitted models with params and bse. For plain estimates, also pass variances."
            raise InputError(message, code=ErrorCode.INVALID_OPTION, option="results")
        if df_complete is None:
            df_complete = min((getattr(result, "df_resid", np.inf) for result in results), default=np.inf)
        variances = [np.square(_flatten_equations(result.bse)) for result in results]
        results = [_flatten_equations(result.params) for result in results]
    df_complete, count = np.inf if df_complete is None else df_complete, len(results)
    if count < 2:
        message = f"Pooling needs the results of at least 2 imputations, not {count}."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option="results")
    for option, value, limit in (("level", level, 1), ("df_complete", df_complete, np.nan)):
        if not isinstance(value, Real) or not value > 0 or value >= limit:
            expected = "between 0 and 1" if option == "level" else "positive"
            message = f"{option} must be {expected}, not {value!r}."
            raise InputError(message, code=ErrorCode.INVALID_OPTION, option=option)
    estimates = _stack_terms(results, None, "results")
    within = _stack_terms(_split_rows(variances), estimates.columns, "variances")
    if len(within) != count or (within < 0).any(axis=None):
        message = f"variances must hold non-negative numbers for each of the {count} results."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option="variances")
    mean, within_mean = estimates.mean(skipna=False), within.mean(skipna=False)
    between = estimates.var(skipna=False)
    added = (1 + 1 / count) * between
    share = (added / (within_mean + added)).mask(added == 0, 0)
    observed_df = np.inf if np.isinf(df_complete) else (df_complete + 1) / (df_complete + 3) * df_complete * (1 - share)
    df, std_error = 1 / (share**2 / (count - 1) + 1 / observed_df), np.sqrt(within_mean + added)
    margin = stats.t.ppf((1 + level) / 2, df) * std_error
    return pd.DataFrame(
        {
            "estimate": mean,
            "std_error": std_error,
            "statistic": mean / std_error,
            "df": df,
            "p_value": 2 * stats.t.sf(np.abs(mean / std_error), df),
            "low": mean - margin,
            "high": mean + margin,
            "within": within_mean,
            "between": between,
            "riv": share / (1 - share),
            "lambda": share,
            "fmi": share + (1 - share) * 2 / (df + 3),
        }
    )


def _flatten_equations(values: Any) -> Any:
    """Return the (n_terms, n_equations) values of a multinomial model as a Series by (equation, term)."""
    return pd.DataFrame(values).T.stack() if np.ndim(values) == 2 else values


def _split_rows(items: Iterable[Any]) -> list[Any]:
    return [row for _, row in items.iterrows()] if isinstance(items, pd.DataFrame) else list(items)


def _stack_terms(items: list[Any], terms: pd.Index | None, option: str) -> pd.DataFrame:
    """Return (n_imputations, n_terms). Named items are aligned with `terms`, by default those of the first."""
    rows = []
    for index, item in enumerate(items):
        if option == "variances" and np.ndim(item) == 2:
            item = pd.Series(np.diagonal(item), item.index) if isinstance(item, pd.DataFrame) else np.diagonal(item)
        is_named = isinstance(item, pd.Series | dict)
        try:
            row = pd.Series(item, dtype=float)
        except (TypeError, ValueError) as error:
            message = f"{option}[{index}] must be a number or a list of numbers: {error}."
            raise InputError(message, code=ErrorCode.INVALID_OPTION, option=option) from error
        terms = row.index if terms is None else terms
        if len(row) != len(terms) or (is_named and set(row.index) != set(terms)):
            message = f"{option}[{index}] has the terms {row.index.tolist()}, and results[0] has {terms.tolist()}."
            raise InputError(message, code=ErrorCode.INVALID_OPTION, option=option)
        rows.append((row[terms] if is_named and not row.index.equals(terms) else row).to_numpy())
    return pd.DataFrame(rows, columns=terms)
