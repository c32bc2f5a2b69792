"""`impute_multiple`, and its result."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack, overload

import numpy as np
import pandas as pd

from itp.columns.display import render_notebook_html
from itp.columns.frames import InputFrame, to_name_list
from itp.config import ModelConfig, ModelSettings
from itp.draws.options import DrawOptions, Formula
from itp.draws.sampler import Draws, fit_sampler
from itp.errors import ErrorCode, InputError
from itp.multiple_imputation import diagnostics, report
from itp.reporting import pages
from itp.reporting.formatting import format_count
from itp.tasks.fitting import encode_training_data
from itp.tasks.request import BlankPolicy, Outcome


class Imputations(Sequence[Any]):
    """The result of `impute_multiple`: a sequence of completed tables in the type of the input, with diagnostics.

    Parameters
    ----------
    draws : Draws
        The drawn cells.

    Attributes
    ----------
    outcomes : list of Outcome
        For each column with blank or masked cells: how many the first table filled, and why it left the others.
    patterns : DataFrame
        One row for each combination of gaps: True for the columns that are missing, and the number of `rows`.
    gap_predictors : DataFrame
        For each `column` with gaps and each other `predictor`: a chi-squared test of the gaps against its levels or
        quintiles, with Cramér's V as `strength`, the `lowest_rate` and `highest_rate` of gaps, and the `p_value`.
    comparison : DataFrame
        For each `column` with gaps: each `statistic` of its `observed` and its `imputed` values.
    methods : str
        A paragraph that describes the imputation, with the version and the settings.

    Examples
    --------
    >>> import itp, numpy as np, pandas as pd
    >>> rows = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["x", "y"])
    >>> rows.loc[:9, "x"] = None
    >>> imputations = itp.impute_multiple(rows, n=3)
    >>> imputations.patterns
           x  rows
    0  False    50
    1   True    10
    >>> imputations.to_long().shape
    (240, 4)
    """

    def __init__(self, draws: Draws) -> None:
        self._draws, self._tables = draws, [draws.build_completion(index) for index in range(len(draws.values))]
        self.outcomes: list[Outcome] = self._tables[0].outcomes

    def __len__(self) -> int:
        return len(self._tables)

    @overload
    def __getitem__(self, index: int) -> Any: ...

    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...

    def __getitem__(self, index: int | slice) -> Any:
        return [table.frame for table in self._tables[index]] if isinstance(index, slice) else self._tables[index].frame

    def __repr__(self) -> str:
        cells, rows = format_count(self._draws.values.shape[1], "cell"), format_count(len(self._draws.rows), "row")
        return f"<Imputations: {format_count(len(self), 'draw')} of {cells} in {rows}>"

    def _repr_html_(self) -> str:
        summary = self.comparison[~self.comparison["statistic"].isin(["25%", "50%", "75%"])]
        return render_notebook_html(self, summary.set_index(["column", "statistic"]))

    @cached_property
    def patterns(self) -> pd.DataFrame:
        """The combinations of gaps, most frequent first."""
        return diagnostics.tabulate_patterns(self._draws)

    @cached_property
    def gap_predictors(self) -> pd.DataFrame:
        """The association of each column's gaps with the other columns, strongest first."""
        return diagnostics.tabulate_gap_predictors(self._draws)

    @cached_property
    def comparison(self) -> pd.DataFrame:
        """Summary statistics of the observed and the imputed values."""
        return diagnostics.compare_values(self._draws)

    @cached_property
    def methods(self) -> str:
        """A paragraph for the methods section of a paper."""
        return report.describe_method(self._draws)

    def to_long(self, include_original: bool = True) -> pd.DataFrame:
        """Stack the tables in the long layout that `as.mids` in R's mice reads.

        Parameters
        ----------
        include_original : bool, default=True
            Whether to start with the incomplete table as imputation 0, which `as.mids` requires.

        Returns
        -------
        DataFrame
            The imputation number `.imp` and the row number `.id`, both from 1, followed by the table's columns.
        """
        aligned, target_mask = self._draws.request.aligned, self._draws.request.target_mask
        if reserved := [name for name in (".imp", ".id") if name in aligned.frame.columns]:
            message = f"The long layout adds the column {reserved[0]!r}, which the table has already. Rename it."
            raise InputError(message, code=ErrorCode.INVALID_INPUT, column=reserved[0])
        original = aligned.write_cells(np.full(target_mask.shape, np.nan), aligned.target_mask & target_mask)
        frames = [original] * include_original + [table.edits.apply_to(original) for table in self._tables]
        long = pd.concat(frames, ignore_index=True).infer_objects()
        long.insert(0, ".id", np.tile(np.arange(len(original)) + 1, len(frames)))
        long.insert(0, ".imp", np.arange(not include_original, len(self) + 1).repeat(len(original)))
        return long

    def save_report(self, path: str | Path) -> None:
        """Write the diagnostics and the methods paragraph as a web page with plots.

        Parameters
        ----------
        path : str or Path
            The HTML file. An existing file is replaced atomically.
        """
        lines = report.render_diagnostics(self._draws)
        pages.write_page("Multiple imputation", "impute_multiple", lines, str(path), "classify_report.css")


def impute_multiple(
    rows: Any,
    n: int = 20,
    *,
    mask: Any = None,
    blanks: BlankPolicy = "auto",
    only: Iterable[Any] | None = None,
    bounds: Mapping[Any, tuple[Any, Any]] | None = None,
    derived: Mapping[Any, Formula] | None = None,
    exclude: Mapping[Any, Any] | None = None,
    delta: Mapping[Any, float] | None = None,
    **settings: Unpack[ModelSettings],
) -> Imputations:
    """Return `n` copies of a table, each with its gaps drawn from their posterior distribution.

    Analyse each copy, and combine the results with `pool`. Include the outcome of the analysis in `rows`.

    Parameters
    ----------
    rows : DataFrame, ndarray, list of dict or Table
        The table with gaps. It is not modified.
    n : int, default=20
        The number of imputations.
    mask : boolean DataFrame or list of column names, optional
        Further cells to draw. A "?" and a `missing` code are masked too.
    blanks : {"auto", "keep", "fill"} or dict, default="auto"
        As in `fill`. The blanks of a skip pattern stay empty unless the dict names the follow-up column with "fill".
    only : list of column names, optional
        The columns to fill. The default is all.
    bounds : dict, optional
        By column name: (low, high), the limits of the draws. None keeps the default of that end, which is the observed
        extreme, or a little beyond it if the tail is sparse.
    derived : dict, optional
        By column name: the formula that recomputes the column, as text for `DataFrame.eval`, such as "bmi >= 30", or
        as a function of a pandas DataFrame that works row by row.
    exclude : dict, optional
        By column name: the columns that must not inform its draws.
    delta : dict, optional
        By column name: a number to add to its draws, for a sensitivity analysis.
    **settings
        The parameters of `TableModel`, such as `random_state`, `kinds`, `missing` and `order`. `effort` sets the length
        of the chains.

    Returns
    -------
    Imputations
        A sequence of `n` tables of the same type as `rows`, with diagnostics.

    Raises
    ------
    InputError
        If an argument is invalid, or no column can be modelled.

    Warns
    -----
    UserWarning
        If blanks="auto" leaves blanks that may be gaps, such as those of a mostly blank column.

    Examples
    --------
    >>> import itp, numpy as np, pandas as pd
    >>> rows = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["x", "y"])
    >>> rows.loc[:9, "x"] = None
    >>> imputations = itp.impute_multiple(rows, n=5)
    >>> imputations
    <Imputations: 5 draws of 10 cells in 60 rows>
    >>> itp.pool([table["x"].mean() for table in imputations], [table["x"].sem() ** 2 for table in imputations]).shape
    (1, 12)
    """
    options = DrawOptions(bounds=bounds, derived=derived, exclude=exclude, delta=delta)
    config, rows = ModelConfig(**settings), InputFrame.from_data(rows)
    only = None if only is None else to_name_list(only)
    schema, aligned = encode_training_data(rows, mask, config)
    imputations = Imputations(fit_sampler(rows, schema, aligned, config, n, blanks, only, options))
    if undecided := [x.column for x in imputations.outcomes if x.mostly_blank or x.short_table or x.ambiguous]:
        warnings.warn(
            f"Blanks in {undecided} were left empty, as they may be intended; see the result's outcomes. "
            'To impute them, pass blanks="fill", which still keeps skip patterns.',
            stacklevel=2,
        )
    return imputations
