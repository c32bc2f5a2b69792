"""The state of the form that classifies one case."""

import copy
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from itp.app.page.state.proposals import match_columns
from itp.app.page.state.recovered import list_recovered_names
from itp.app.page.state.sheet import Sheet
from itp.columns.encoding import MODELLED_KINDS
from itp.columns.frames import InputFrame
from itp.config import ModelConfig, make_rng
from itp.engine.binning import NumericBinning
from itp.errors import InputError
from itp.estimators import Classifier
from itp.estimators.model_selection import LabelledDataset, make_labelled_dataset, split_inner_folds
from itp.estimators.supervised import TableClassifier
from itp.files.cells import MASK_TEXT
from itp.images import make_palette
from itp.reporting.formatting import format_percent
from itp.vision.preprocessor import Preprocessor

METHOD_LABELS = {"table": "Table model", "cnn": "CNN on the bars"}
SCALING_SAMPLE_ROWS = 5000  # to scale the bars if the classifier has no preprocessor
MAX_RANGE_EXCESS = 0.5  # how far a value may lie outside the training range without a warning, in widths of that range


class HeldOutErrors(NamedTuple):
    classifier: float
    baseline: float  # of always predicting the most frequent class


class Bar(NamedTuple):
    feature: str
    value: float  # in [0, 1]
    colour: str


class ColumnContribution(NamedTuple):
    column: str
    text: str
    contribution: float  # positive favours the predicted class


@dataclass
class CasePrediction:
    probabilities: list[tuple[str, float]]  # most probable first
    contributions: list[ColumnContribution]  # largest magnitude first
    is_image_attribution: bool  # log-odds attributions, instead of the probability lost by masking the cell
    bars: list[Bar]


def get_available_methods() -> dict[str, str]:
    return METHOD_LABELS if find_spec("timm") and find_spec("cv2") else {"table": METHOD_LABELS["table"]}


class ClassifyForm:
    """A classifier and the one case, `texts`, to classify. As in a file, "" is a blank and "?" is unknown."""

    def __init__(self, classifier: TableClassifier, sheet: Sheet, errors: HeldOutErrors | None = None) -> None:
        self.classifier, self.sheet, self._errors = classifier, sheet, errors or _get_stored_errors(classifier)
        self.method = "cnn" if hasattr(classifier, "attributions") else "table"
        columns = match_columns(classifier.schema_.columns, sheet.names)
        self.columns = {name: column for name, column in columns.items() if column.kind in MODELLED_KINDS}
        self.texts = dict.fromkeys(self.columns, "")
        self.preprocessor: Preprocessor | None = getattr(classifier, "features_", None)
        if sheet.row_count and all(name in sheet.names for name in self.columns):
            self.load_row(self._find_labelled_row())
            rows = sheet.build_model_input(
                np.random.default_rng(0).permutation(sheet.get_active_rows())[:SCALING_SAMPLE_ROWS], list(self.columns)
            )
            self.preprocessor = self.preprocessor or Preprocessor.fit(
                classifier.schema_, rows, ModelConfig(effort="quick")
            )

    @classmethod
    def fit(cls, sheet: Sheet, label: str, method: str, config: ModelConfig) -> Self:
        dataset = _build_dataset(sheet, label, config)
        settings: dict[str, Any] = {"kinds": dataset.kinds, "missing": dataset.missing, "effort": config.effort}
        settings |= {"device": config.device, "random_state": config.random_state}
        if method != "cnn":
            return cls(Classifier(**settings).fit(dataset.frame, dataset.labels), sheet)
        from itp.vision import Tab2VisualClassifier

        classifier, codes = Tab2VisualClassifier(**settings), dataset.codes
        fold_of_row = split_inner_folds(codes, None, None, make_rng(config.random_state))
        predicted = classifier.fit_in_folds(dataset.frame, dataset.labels, fold_of_row).argmax(1)
        if not (is_held_out := fold_of_row >= 0).any():
            return cls(classifier, sheet)
        rates = (float((guess != codes)[is_held_out].mean()) for guess in (predicted, np.bincount(codes).argmax()))
        return cls(classifier, sheet, HeldOutErrors(*rates))

    @property
    def method_label(self) -> str:
        """The method's name. A saved classifier may be of a type that the page cannot fit."""
        name = type(self.classifier).__name__
        return METHOD_LABELS[self.method] if name in ("Classifier", "Tab2VisualClassifier") else name

    @property
    def quality_text(self) -> str:
        if self._errors is None:
            return f"{self.method_label}: no error on held-out rows is known."
        error, baseline = map(format_percent, self._errors)
        text = (
            f"{self.method_label}: on held-out rows {error} of its answers are wrong, "
            f"against {baseline} for always answering the commonest class."
        )
        is_recovered = self.classifier.label_ in list_recovered_names(self.sheet)
        return text + " The labels are recovered values, and have errors of their own." * is_recovered

    def copy_case(self, other: "ClassifyForm") -> None:
        """Take over the case that is typed in `other`. A field that it lacks is unknown."""
        self.texts = {name: other.texts.get(name, MASK_TEXT) for name in self.columns}

    def load_row(self, row: int) -> None:
        self.texts = {name: self.sheet.get_text(row, name) if name in self.sheet.names else "" for name in self.columns}

    def get_field_error(self, name: str) -> str | None:
        """Return the reason why the field `name` is treated as unknown, or None."""
        try:
            value, column = self.sheet.get_converter(name).parse_text(self.texts[name]), self.columns[name]
        except InputError as error:
            return str(error)
        if value in (None, MASK_TEXT) or not np.isnan(column.encode_one(value)):
            return None
        return "Never seen, so taken as unknown." if column.level_count else "Taken as unknown."

    def get_range_warning(self, name: str) -> str | None:
        """Return a warning if the field `name` holds a number or a date far outside the training range."""
        fitted = self.classifier.model_ if isinstance(self.classifier, Classifier) else self.preprocessor
        column, converter = self.columns[name], self.sheet.get_converter(name)
        if fitted is None or column.level_count or self.get_field_error(name):
            return None
        binning = fitted.engine.binnings[fitted.schema.modelled.index(column)]
        assert isinstance(binning, NumericBinning)
        value, margin = (
            column.encode_one(converter.parse_text(self.texts[name])),
            MAX_RANGE_EXCESS * (binning.high - binning.low),
        )
        if not (value < binning.low - margin or value > binning.high + margin):  # NaN is a blank or unknown
            return None
        low, high = (converter.format_value(column.decode_one(bound)) for bound in (binning.low, binning.high))
        return f"Far outside the learned range, {low} to {high}."

    def predict_case(self) -> CasePrediction:
        texts, classifier = dict(self.texts), self.classifier
        case = dict.fromkeys(column.name for column in classifier.schema_.columns)
        for name, column in self.columns.items():
            value = MASK_TEXT if self.get_field_error(name) else self.sheet.get_converter(name).parse_text(texts[name])
            if column.level_count and value not in (None, MASK_TEXT):  # match the level whatever its case
                value = column.decode_one(column.encode_one(value))
            case[column.name] = value
        frame = pd.DataFrame([case], dtype=object)
        probabilities = classifier.predict_proba(frame)[0]
        best_index, names = int(probabilities.argmax()), [column.name for column in self.columns.values()]
        if attributions := getattr(classifier, "attributions", None):
            effects = attributions(frame).columns[names].iloc[0].to_numpy()
        else:
            masked_cases = pd.DataFrame([case | {name: MASK_TEXT} for name in names], dtype=object)
            effects = probabilities[best_index] - classifier.predict_proba(masked_cases)[:, best_index]
        contributions = [
            ColumnContribution(name, texts[name], float(effect))
            for name, effect in zip(self.columns, effects, strict=True)
        ]
        return CasePrediction(
            [
                (str(classifier.classes_[index]), float(probabilities[index]))
                for index in np.argsort(-probabilities, kind="stable")
            ],
            sorted(contributions, key=lambda contribution: -abs(contribution.contribution)),
            attributions is not None,
            self._make_bars(frame),
        )

    def _find_labelled_row(self) -> int:
        labels = self.sheet.frame.get(self.classifier.label_)
        return 0 if labels is None else int(labels.notna().argmax())

    def _make_bars(self, frame: pd.DataFrame) -> list[Bar]:
        if self.preprocessor is None:
            return []
        values, colours = (
            self.preprocessor.transform(InputFrame.from_data(frame))[0].tolist(),
            make_palette(len(self.preprocessor)),
        )
        return [
            Bar(name, value, f"#{colour.tobytes().hex()}")
            for name, value, colour in zip(self.preprocessor.names, values, colours, strict=True)
        ]


def _get_stored_errors(classifier: TableClassifier) -> HeldOutErrors | None:
    """Return the errors that `fit` measured. Only `Classifier` stores them."""
    if not isinstance(classifier, Classifier):
        return None
    engine = classifier.model_.engine
    score = engine.scores.get(len(engine.binnings) - 1)
    return HeldOutErrors(score.error, score.baseline) if score else None


def _build_dataset(sheet: Sheet, label: str, config: ModelConfig) -> LabelledDataset:
    """Return the sheet's rows with their edits. Accepted proposals are masked, except in a recovered column."""
    assert sheet.table is not None
    with sheet.lock:
        recovered_names, row_indices = list_recovered_names(sheet), sheet.get_active_rows()
        names = [name for name in sheet.names if name in sheet.frame or name in recovered_names]
        rows, accepted = sheet.mask_predictions(row_indices, names), sheet.build_model_input(row_indices, names)
    marked, table = np.where(np.isin(names, recovered_names), accepted.marked, rows.marked), copy.copy(sheet.table)
    table.frame, table.totals = rows.frame.mask(marked).infer_objects(), rows.totals
    table.mask, table.void = (pd.DataFrame(flags, rows.frame.index, names) for flags in (marked, rows.void))
    return make_labelled_dataset(table, label, None, dict(config.kinds or {}), dict(config.missing or {}))
