"""`TableModel`: the public facade over `itp.tasks`."""

import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pandas as pd

from itp.columns.display import render_notebook_html
from itp.columns.encoding import Column
from itp.columns.frames import InputFrame, to_name_list
from itp.columns.redaction import export_column_settings
from itp.columns.schema import Schema
from itp.config import ModelConfig
from itp.engine.experts.series import get_series_generator
from itp.engine.rules import Rule
from itp.engine.runtime import select_device
from itp.errors import ErrorCode, InputError, check_choice
from itp.serialization import read_model, write_model
from itp.tasks.completion import complete_table, make_request, recover_table, sample_completions
from itp.tasks.dask_frames import check_dask_options, fill_partitions, is_dask_frame
from itp.tasks.derive import Derivation, SequenceRule
from itp.tasks.explain import Explanation, explain_cell
from itp.tasks.fill import ESTIMATES
from itp.tasks.fitting import FittedState, fit_all_tasks
from itp.tasks.predict import predict_cells, tabulate_scores
from itp.tasks.request import BlankPolicy, Completion, check_min_confidence, withhold_uncertain_cells
from itp.tasks.suggest import Suggestion
from itp.tasks.uniqueness import UniqueIdRule
from itp.tasks.verify import BatchVerifier, Report


def _make_setting_property(name: str) -> Any:
    def set_value(model: "TableModel", value: Any) -> None:
        model.config = replace(model.config, **{name: value})

    return property(lambda model: getattr(model.config, name), set_value, doc=f"The parameter `{name}`.")


def _attach_column_names(rule: Rule, schema: Schema) -> Rule:
    """Return a copy of `rule` with its `column_names`. The engine and the model file identify columns by index."""
    named = replace(rule)
    if isinstance(rule, Derivation):
        named.column_names = (rule.target, *rule.sources)
    elif isinstance(rule, SequenceRule | UniqueIdRule):
        named.column_names = (rule.target,)
    else:
        named.column_names = tuple(schema.modelled[j].name for j in rule.columns)
    return named


class TableModel:
    """A model of one table that predicts any cells of a row from the other cells. It holds no rows.

    Its methods take rows as a pandas or polars DataFrame, a NumPy array, a list of dicts or a `Table`, and return
    the same type (a pandas DataFrame for a `Table`). A `mask` is a boolean DataFrame or a list of column names.
    A "?", a `missing` code and a column that the rows lack are masked too. Each parameter is also an attribute.

    Parameters
    ----------
    effort : {"quick", "normal", "best"}, default="normal"
        The trade-off between training time and accuracy.
    body : {"mlp", "resnet", "transformer", "bars"}, default="resnet"
        The network architecture. The last two are several times slower.
    random_state : int or None, default=0
        The seed. One seed gives one result on one machine; None draws a new seed.
    kinds : dict, optional
        By column name: a kind such as "category", or the list of an ordinal's levels in order.
    missing : dict, optional
        By column name: the code or codes that mean unknown, as in ``{"insulin": 0}``.
    order : "auto", "rows", None, column name or list of column names, default="auto"
        What orders the rows in time, so that other rows inform a cell. "auto" detects it, "rows" is the row order,
        and None makes the rows independent. A list holds calendar parts, such as ``["year", "month"]``.
    entity : "auto", None or column name, default="auto"
        The column that identifies each series of a panel, such as a store or a patient. None means one series.
    without : collection of str, optional
        Experts to exclude: "network", "mixtures", "trees", "neighbours", "rules" or "text".
    device : str, default="auto"
        The torch device that trains the network. "auto" is the CPU; "cuda" and "mps" are untested.
    max_seconds : float, optional
        An approximate limit on the training time. With it, results vary between runs.
    progress : bool or callable, default=False
        True for a progress bar, or a function that receives the completed fraction.
    log_dir : str or Path, optional
        A directory for TensorBoard logs. It needs the extra "studies".

    Attributes
    ----------
    config : ModelConfig
        The parameters, as one immutable object.
    columns : list of Column
        The fitted columns.
    rules : list of Rule
        The exact relations found between columns and between rows.
    series_keys : dict or None
        The `order` and `entity` that the fit found or was given. None if the rows are independent.

    Raises
    ------
    InputError
        If a parameter is invalid. Methods raise it for invalid arguments, and before `fit`.

    Examples
    --------
    >>> import itp, pandas as pd, tempfile
    >>> rows = pd.DataFrame({"city": ["Lyon", "Rome"] * 20, "country": ["France", "Italy"] * 20})
    >>> rows["amount"] = [index % 7 for index in range(40)]
    >>> model = itp.TableModel(effort="quick").fit(rows)
    >>> new = pd.DataFrame({"city": ["Rome"], "amount": [3]})
    >>> model.fill(new)["country"].tolist()
    ['Italy']
    >>> model.predict(new)["value"].tolist()
    ['Italy']
    >>> model.suggest({"city": "Lyon"})["country"][0].value
    'France'
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     model.save(f"{directory}/cities.itp")
    ...     itp.load(f"{directory}/cities.itp").effort
    'quick'
    """

    effort = _make_setting_property("effort")
    body = _make_setting_property("body")
    random_state = _make_setting_property("random_state")
    kinds = _make_setting_property("kinds")
    missing = _make_setting_property("missing")
    order = _make_setting_property("order")
    entity = _make_setting_property("entity")
    without = _make_setting_property("without")
    device = _make_setting_property("device")
    max_seconds = _make_setting_property("max_seconds")
    progress = _make_setting_property("progress")
    log_dir = _make_setting_property("log_dir")

    def __init__(
        self,
        *,
        effort: str = ModelConfig.effort,
        body: str = ModelConfig.body,
        random_state: int | None = ModelConfig.random_state,
        kinds: Mapping[Any, Any] | None = None,
        missing: Mapping[Any, Any] | None = None,
        order: Any = ModelConfig.order,
        entity: Any = ModelConfig.entity,
        without: Collection[str] = (),
        device: str = ModelConfig.device,
        max_seconds: float | None = None,
        progress: bool | Callable[[float], None] = False,
        log_dir: str | Path | None = None,
    ) -> None:
        self.config = ModelConfig(
            effort=effort,
            body=body,
            random_state=random_state,
            kinds=kinds,
            missing=missing,
            order=order,
            entity=entity,
            without=without,
            device=device,
            max_seconds=max_seconds,
            progress=progress,
            log_dir=log_dir,
        )
        select_device(device)
        self._state: FittedState | None = None

    def __repr__(self) -> str:
        changed = {name: value for name, value in vars(self.config).items() if value != getattr(ModelConfig, name)}
        settings = ", ".join(f"{name}={reprlib.repr(value)}" for name, value in changed.items())
        return f"{type(self).__name__}({settings})"

    def _repr_html_(self) -> str:
        if self._state is None:
            return render_notebook_html(self)
        kinds = pd.Series({column.name: column.kind for column in self.columns}, name="kind")
        rules = pd.DataFrame({"rule": [str(rule) for rule in self.rules]})
        return render_notebook_html(self, kinds.to_frame().join(self.evaluate().drop(columns="kind")), rules)

    @property
    def state(self) -> FittedState:
        """The fitted components, for itp's own packages. They are not part of the public API."""
        if self._state is None:
            message = "This model is not fitted yet. Call fit first, or load a saved model with itp.load."
            raise InputError(message, code=ErrorCode.NOT_FITTED)
        return self._state

    @property
    def columns(self) -> list[Column]:
        """The fitted columns in table order, each with its `name` and `kind`."""
        return self.state.schema.columns

    @property
    def rules(self) -> list[Rule]:
        """The formulas, look-ups, constraints, rules across rows and string rules. Each can be printed."""
        schema, series = self.state.schema, get_series_generator(self.state.engine.generators)
        rules = (
            *self.state.engine.rules.list_reported_rules(),
            *(series.rules if series else ()),
            *schema.sequence_rules,
            *schema.string_rules,
            *(rule for rule in schema.unique_rules if not rule.is_implied),
        )
        return [_attach_column_names(rule, schema) for rule in rules]

    @property
    def series_keys(self) -> dict[str, Any] | None:
        """The `order` and `entity` of the series that the model uses. None if it has no series."""
        series = get_series_generator(self.state.engine.generators)
        return series.get_keys() if series else None

    def fit(self, rows: Any, mask: Any = None) -> Self:
        """Train the model on a table.

        Personal identifiers, free text and levels that only copies of one row support are not learned, unless their
        column is listed in `kinds`.

        Parameters
        ----------
        rows : table
            The training rows. An unmasked blank is learned as empty.
        mask : boolean DataFrame or list of column names, optional
            Unknown cells, which are neither inputs nor targets.

        Returns
        -------
        TableModel
            This model.
        """
        self._state = fit_all_tasks(InputFrame.from_data(rows), mask, self.config, redact=True)
        return self

    def fill(
        self,
        rows: Any,
        mask: Any = None,
        blanks: BlankPolicy = "auto",
        estimate: str = "likely",
        allow_empty: bool = True,
        reference: Any = None,
        only: Iterable[Any] | None = None,
        min_confidence: float = 0.0,
    ) -> Any:
        """Return a copy of `rows` with the masked cells and gaps filled, and no other cell changed.

        Parameters
        ----------
        rows : table or Dask DataFrame
            The rows to fill. A Dask DataFrame is filled lazily, and takes no `reference` or mask of cells.
        mask : boolean DataFrame or list of column names, optional
            Cells to predict.
        blanks : {"auto", "keep", "fill"} or dict, default="auto"
            Whether a blank stays empty or is filled, for the table or by column. "auto" decides for each cell.
        estimate : {"likely", "mean"}, default="likely"
            "likely" gives a jointly plausible row; "mean" minimises each cell's squared error.
        allow_empty : bool, default=True
            If False, a masked cell gets a value even where empty is more probable.
        reference : table, optional
            Similar rows, such as the training table. Additional experts are fitted on them for this call.
        only : list of column names, optional
            The columns to fill. The default is all.
        min_confidence : float, default=0
            A cell stays blank if the probability of its answer is lower. For a number or a date, that is the
            probability of the exact written value.

        Returns
        -------
        table
            The filled rows, including the columns that `rows` lack.
        """
        if is_dask_frame(rows):
            check_dask_options(mask, reference)
            check_choice("estimate", estimate, ESTIMATES)
            check_min_confidence(min_confidence)
            model = build_model(self.state, replace(self.config, progress=False))  # unaffected by a later fit
            options = (
                mask,
                blanks,
                estimate,
                allow_empty,
                None,
                None if only is None else to_name_list(only),
                min_confidence,
            )
            return fill_partitions(self.state, rows, mask, lambda partition: model.fill(partition, *options))
        return self.complete(rows, mask, blanks, estimate, allow_empty, reference, only, min_confidence).frame

    def complete(
        self,
        rows: Any,
        mask: Any = None,
        blanks: BlankPolicy = "auto",
        estimate: str = "likely",
        allow_empty: bool = True,
        reference: Any = None,
        only: Iterable[Any] | None = None,
        min_confidence: float = 0.0,
    ) -> Completion:
        """Fill `rows`, and report which cells were filled and why others were not.

        Parameters
        ----------
        rows, mask, blanks, estimate, allow_empty, reference, only, min_confidence
            As in `fill`.

        Returns
        -------
        Completion
            The filled rows in `frame`, the mask of filled cells in `changed`, and each column's `outcomes`.
        """
        check_min_confidence(min_confidence)
        rows = InputFrame.from_data(rows)
        result = complete_table(self.state, self.config, rows, mask, blanks, estimate, allow_empty, reference, only)
        return withhold_uncertain_cells(result, self.state.schema, min_confidence)

    def recover(
        self, rows: Any, estimate: str = "likely", reference: Any = None, lost: Iterable[Any] = ()
    ) -> Completion:
        """Restore the columns that are absent or entirely blank in `rows`, and change no other cell.

        Parameters
        ----------
        rows, estimate, reference
            As in `fill`.
        lost : list of column names, optional
            Columns that are known to be absent, where their absence would otherwise be reported as a rename.

        Returns
        -------
        Completion
            As in `complete`. An unpredictable column stays blank.
        """
        return recover_table(self.state, self.config, InputFrame.from_data(rows), estimate, reference, lost)

    def predict(self, rows: Any, mask: Any = None) -> pd.DataFrame:
        """Predict each masked cell separately, with its uncertainty. Blanks count as empty.

        Parameters
        ----------
        rows, mask
            As in `fill`.

        Returns
        -------
        DataFrame
            One row per masked cell: its `row` label and `column`, the predicted `value` and its `probability`,
            the 90% interval from `low` to `high`, and `p_empty`, the probability that the cell is empty.
        """
        request = make_request(self.state, InputFrame.from_data(rows), mask, "keep")
        return predict_cells(self.state.engine, self.state.schema.modelled, request)

    def sample(
        self, rows: Any, mask: Any = None, blanks: BlankPolicy = "auto", n: int = 5, random_state: int | None = 0
    ) -> list[Any]:
        """Draw random completions, jointly by row and with parameter uncertainty.

        The draws flatten curved relations and interactions. For multiple imputation, prefer `impute_multiple`.

        Parameters
        ----------
        rows, mask, blanks
            As in `fill`.
        n : int, default=5
            The number of completions.
        random_state : int or None, default=0
            The seed of the draws.

        Returns
        -------
        list of table
            `n` filled copies of `rows`.
        """
        return [draw.frame for draw in sample_completions(self.state, rows, mask, blanks, n, random_state)]

    def suggest(
        self,
        row: Mapping[Any, Any],
        k: int = 3,
        prefix: Mapping[Any, str] | None = None,
        passed: Mapping[Any, Any] | None = None,
        history: Any = None,
    ) -> dict[Any, list[Suggestion]]:
        """Return the most probable values of each column that a partly entered row lacks.

        Parameters
        ----------
        row : dict
            The entered values by column name. None means empty.
        k : int, default=3
            The maximum number of suggestions per column.
        prefix : dict, optional
            By column name: the text typed so far, with which a suggestion must start. Like a complete text, it
            also informs the other columns.
        passed : dict, optional
            By column name: suggestions that were shown and not accepted. They are ranked last.
        history : table, optional
            The rows above this one, oldest first, of which the last 2,000 are used. With them, id and text columns
            get suggestions too, and values are ranked by the probability that they are exactly right.

        Returns
        -------
        dict
            By column name: a list of `Suggestion`, best first.
        """
        index = None if history is None else self.state.history_cache.get_index(history)
        return self.state.suggester.suggest_values(row, k, prefix or {}, passed or {}, index)

    def verify(self, rows: Any, mask: Any = None) -> Report:
        """Find the wrong cells, rows and columns of `rows`. Training rows are also scored out of sample.

        Parameters
        ----------
        rows : table
            The rows to verify.
        mask : boolean DataFrame or list of column names, optional
            Cells that are neither verified nor used as evidence.

        Returns
        -------
        Report
            Each cell's error probability, and the findings with their reasons and suggested repairs.
        """
        return get_batch_verifier(self.state, mask).verify_table(InputFrame.from_data(rows))

    def explain(self, row: Mapping[Any, Any] | pd.Series, column: Any) -> Explanation:
        """Predict one cell from the rest of its row, and give the evidence.

        Parameters
        ----------
        row : dict or Series
            The values by column name. An absent key is masked, and None means empty.
        column : str or int
            The name of the column to predict.

        Returns
        -------
        Explanation
            The prediction and its evidence. ``print(explanation)`` describes both.
        """
        return explain_cell(self.state.engine, self.state.schema, row, column)

    def evaluate(self) -> pd.DataFrame:
        """Return each column's accuracy on the rows that `fit` held out.

        Returns
        -------
        DataFrame
            One row per modelled column: its `kind`, the number of `cells` scored, the `error` (RMSE or error rate),
            the `baseline` error of the mean or mode, `skill` (1 - error / baseline), the `coverage` of the 90%
            intervals, and whether it is `predictable`.
        """
        return tabulate_scores(self.state.schema.modelled, self.state.engine.scores)

    def save(self, path: str | Path) -> None:
        """Write the model to a file that `itp.load` reads.

        Parameters
        ----------
        path : str or Path
            The output file. An existing file is replaced atomically.
        """
        if self.state.verifier is None:
            raise InputError(
                "This model was fitted for one call and may hold rows or personal data, so it cannot be saved. "
                "Save the result of TableModel().fit(rows) instead.",
                code=ErrorCode.NOT_FITTED,
            )
        write_model(self.state, path)


class LocalTableModel(TableModel):
    """A `TableModel` that also learns personal data, for use with its own table. `save` fits a redacted one."""

    def fit(self, rows: Any, mask: Any = None) -> Self:
        self._rows, self._mask = InputFrame.from_data(rows), mask
        self._state = fit_all_tasks(self._rows, mask, self.config, redact=False)
        return self

    def save(self, path: str | Path) -> None:
        config = replace(self.state.config, device=self.config.device)
        write_model(fit_all_tasks(self._rows, self._mask, config, redact=True), path)


def build_local_model(state: FittedState, rows: InputFrame) -> LocalTableModel:
    """Wrap the unredacted `state` in a model whose `save` fits a redacted one on `rows`."""
    model = LocalTableModel(**vars(state.config))
    model._state, model._rows, model._mask = state, rows, None
    return model


def get_batch_verifier(state: FittedState, mask: Any) -> BatchVerifier:
    if state.verifier is None:
        message = "This model was fitted for one task, and cannot verify. Fit a TableModel, or use itp.verify."
        raise InputError(message, code=ErrorCode.NOT_FITTED)
    return BatchVerifier(state.verifier, state.schema, mask)


def build_model(state: FittedState, config: ModelConfig | None = None) -> TableModel:
    """Wrap `state` in a model. `config` applies to its later fits, and defaults to that of `state`."""
    config = config or state.config
    # Older model files have the `missing` codes only in the schema.
    missing = config.missing or export_column_settings(state.schema, None).get("missing")
    model = TableModel(**vars(replace(config, missing=missing)))
    model._state = state
    return model


def load(path: str | Path) -> TableModel:
    """Read a model that `TableModel.save` or ``itp fit`` wrote. No code from the file is executed.

    Parameters
    ----------
    path : str or Path
        The model file.

    Returns
    -------
    TableModel
        The fitted model.

    Raises
    ------
    InputError
        If the file is absent, damaged, of a newer format, or holds a classifier.

    Examples
    --------
    >>> import itp, tempfile
    >>> rows = [{"city": "Oslo", "country": "Norway"}, {"city": "Lima", "country": "Peru"}] * 20
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     itp.TableModel(effort="quick").fit(rows).save(f"{directory}/cities.itp")
    ...     model = itp.load(f"{directory}/cities.itp")
    >>> [column.name for column in model.columns]
    ['city', 'country']
    """
    return build_model(read_model(path, FittedState))
