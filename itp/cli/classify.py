"""The `itp classify` command, and the options of each classification method."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from itp.cli.options import DataArgument, ReadOptions, TrainingOptions, make_option
from itp.cli.outputs import OutputPaths, format_copy_name, format_output_name
from itp.errors import ErrorCode, InputError
from itp.reporting.formatting import format_count
from itp.reporting.terminal import Reporter, print_json

if TYPE_CHECKING:
    from itp.estimators.supervised import TableClassifier

METHOD_TITLES = {
    "masked": "the masked-row classifier",
    "tab2visual": "a CNN on rows drawn as bars",
    "image": "a CNN on rows drawn as images",
    "hard-vote": "a hard vote",
    "soft-vote": "a soft vote",
    "stack": "a stack",
}
_ENSEMBLE_METHODS = ("hard-vote", "soft-vote", "stack")
_BAR_METHODS = ("tab2visual", *_ENSEMBLE_METHODS)
_CNN_OPTIONS = ("backbone", "weights", "mode", "epochs", "pooling", "size", "augment", "techniques", "search")
_METHODS_BY_OPTION: dict[str, tuple[str, ...]] = dict.fromkeys(
    _CNN_OPTIONS, ("tab2visual", "image", *_ENSEMBLE_METHODS)
)
if TYPE_CHECKING:
    import pandas as pd

    from itp.columns.frames import InputFrame
    from itp.estimators.model_selection import LabelledDataset
    from itp.estimators.supervised import TableClassifier
    from itp.files import Table

DEFAULT_FOLDS = 5

_METHODS_BY_OPTION |= {
    "bar_rows": _BAR_METHODS,
    "encoders": ("image",),
    "members": _ENSEMBLE_METHODS,
    "final": ("stack",),
}


def _make_method_option(names: str, metavar: str, help_text: str) -> Any:
    return make_option(names, metavar, help_text, "Method (all but masked need the extra 'vision')")


def _make_cnn_option(names: str, metavar: str, help_text: str, **kwargs: Any) -> Any:
    return make_option(names, metavar, help_text, "The CNN (alone, or as a member)", **kwargs)


@dataclass(kw_only=True)
class MethodOptions:
    """The classification method and its options. Omitted options are None, so the classifiers' defaults apply."""

    method: Annotated[
        Literal["masked", "tab2visual", "image", "hard-vote", "soft-vote", "stack"] | None,
        _make_method_option(
            "--method", "NAME", "masked (the default), tab2visual, image, hard-vote, soft-vote or stack."
        ),
    ] = None
    encoders: Annotated[
        list[str] | None,
        _make_method_option(
            "--encoders", "A,B", "For image: bars, bie, distance, deepinsight, fotomics, igtd or tinto."
        ),
    ] = None
    members: Annotated[
        list[str] | None,
        _make_method_option("--members", "A,B", "For votes and stack: cnn, masked and trees, by default all."),
    ] = None
    final: Annotated[
        Literal["weights", "logistic", "forest"] | None,
        _make_method_option(
            "--final", "NAME", "What combines a stack's members: weights (the default), logistic or forest."
        ),
    ] = None
    backbone: Annotated[
        str | None, _make_cnn_option("--backbone", "NAME", "A timm model; EfficientNetV2-B0 by default.")
    ] = None
    weights: Annotated[
        str | None,
        _make_cnn_option("--weights", "FOLDER", "A backbone's config.json and model.safetensors, instead of the hub."),
    ] = None
    mode: Annotated[
        Literal["frozen", "finetune", "scratch"] | None,
        _make_cnn_option("--training", "MODE", "The backbone is frozen (the default); or finetune, or scratch."),
    ] = None
    epochs: Annotated[
        int | None, _make_cnn_option("--epochs", "N", "Passes over the rows; not for a frozen one.", min=1)
    ] = None
    pooling: Annotated[
        Literal["grid", "global"] | None,
        _make_cnn_option("--pooling", "HOW", "grid: early features, by position. global: the last layer's mean."),
    ] = None
    size: Annotated[int | None, _make_cnn_option("--size", "PIXELS", "The side of a square image.", min=1)] = None
    bar_rows: Annotated[
        int | None, _make_cnn_option("--bar-rows", "N", "Rows of bars in an image; 1 by default.", min=1)
    ] = None
    augment: Annotated[
        str | None, _make_cnn_option("--augment", "K", "Distorted copies of each training image: A0 to A9.")
    ] = None
    techniques: Annotated[
        list[str] | None,
        _make_cnn_option("--techniques", "A,B", "Test-time views to average: techniques, or their families."),
    ] = None
    search: Annotated[
        int | None, _make_cnn_option("--search", "N", "Optuna trials for a frozen backbone's head.", min=0)
    ] = None

    @property
    def name(self) -> str:
        return self.method or "masked"

    def get_specified_options(self) -> dict[str, Any]:
        """Return the options that the user specified, keyed by flag name."""
        return {_to_flag_name(field): value for field, value in vars(self).items() if value is not None}

    def check_compatibility(self) -> None:
        """Raise `InputError` for an option that would have no effect."""
        for field, methods in _METHODS_BY_OPTION.items():
            if getattr(self, field) is None:
                continue
            if self.name not in methods:
                choices = " or ".join(filter(None, (", ".join(methods[:-1]), methods[-1])))
                raise InputError(
                    f"{_to_flag_name(field)} does not go with --method {self.name}. It is for {choices}.",
                    code=ErrorCode.INVALID_OPTION,
                )
            if self.members and "cnn" not in _split_names(self.members) and field not in ("members", "final"):
                raise InputError(
                    f"{_to_flag_name(field)} is for the member cnn, which --members leaves out.",
                    code=ErrorCode.INVALID_OPTION,
                )
        frozen = self.mode in (None, "frozen")
        if self.weights is not None and self.backbone is not None:
            raise InputError(
                "Give either --backbone or --weights: the folder's config.json names its backbone.",
                code=ErrorCode.INVALID_OPTION,
            )
        if self.weights is not None and self.mode == "scratch":
            raise InputError(
                "--weights does not go with --training scratch, which starts from random weights.",
                code=ErrorCode.INVALID_OPTION,
            )
        if self.search and not frozen:
            raise InputError(
                f"--search does not go with --training {self.mode}. It is for a frozen backbone.",
                code=ErrorCode.INVALID_OPTION,
            )
        if self.epochs and frozen and not self.search:
            raise InputError(
                "--epochs does not go with a frozen backbone. Add --training finetune or scratch.",
                code=ErrorCode.INVALID_OPTION,
            )

    def build_classifier(self, **settings: Any) -> "TableClassifier":
        """Create the unfitted classifier. `settings` are the parameters common to all classifiers."""
        from itp import vision
        from itp.estimators import Classifier

        if self.name == "masked":
            return Classifier(**settings)
        if self.name == "tab2visual":
            return vision.Tab2VisualClassifier(**self._get_cnn_params(), **settings)
        if self.name == "image":
            encoders: dict[str, Any] = {"encoders": _split_names(self.encoders)} if self.encoders else {}
            return vision.ImageClassifier(**encoders, **self._get_cnn_params(), **settings)
        stack = vision.StackedClassifier(combine=self.name.removesuffix("-vote"), **settings)
        cnn = vision.Tab2VisualClassifier(
            **self._get_cnn_params(), device=stack.device, random_state=stack.random_state
        )
        members = [(name, cnn) if name == "cnn" else name for name in _split_names(self.members or list(stack.members))]
        return stack.set_params(members=members, final_estimator=self.final or stack.final_estimator)

    def _get_cnn_params(self) -> dict[str, Any]:
        params = {name: getattr(self, name) for name in ("backbone", "epochs", "pooling", "size", "search")}
        params |= {"training": self.mode, "rows": self.bar_rows}
        params |= {"techniques": self.techniques and _split_names(self.techniques)}
        if self.augment is not None:
            params["augment"] = "A" + self.augment.upper().removeprefix("A")
        if self.weights is not None:
            weights_directory = Path(self.weights).expanduser()
            if not weights_directory.is_dir():
                raise InputError(
                    f"--weights names {self.weights!r}, which is no folder. For a name, use --backbone.",
                    code=ErrorCode.INVALID_OPTION,
                )
            params["backbone"] = str(weights_directory.absolute())
        return {name: value for name, value in params.items() if value is not None}


def describe_method(classifier: Any) -> tuple[str, dict[str, Any]]:
    """Return a loaded classifier's `--method` name, and its method-specific settings."""
    settings = classifier.get_params(deep=False)
    if "combine" in settings:
        members = {"members": classifier.weights_.to_dict()}
        if classifier.combine == "stack":
            return "stack", members | {"final": classifier.final_estimator}
        return f"{classifier.combine}-vote", members
    details = {name: settings[name] for name in ("backbone", "training") if name in settings}
    if "encoders" in settings:
        return "image", details | {"encoders": [encoder.name for encoder in classifier.encoders]}
    return "tab2visual" if details else "masked", details


def _to_flag_name(field: str) -> str:
    return "--training" if field == "mode" else f"--{field.replace('_', '-')}"


def _split_names(items: Sequence[str]) -> list[str]:
    return [name.strip().lower() for item in items for name in item.split(",")]


def classify(
    data: DataArgument,
    read_options: ReadOptions,
    training_options: TrainingOptions,
    method_options: MethodOptions,
    label: Annotated[str | None, make_option("--label", "COLUMN", "The column that holds each row's class.")] = None,
    group: Annotated[
        str | None,
        make_option("--group", "COLUMN", "Rows that share it, such as one patient's, are held out together."),
    ] = None,
    folds: Annotated[
        int | None,
        make_option("--folds", "N", f"Folds of the cross-validation; {DEFAULT_FOLDS} by default, 0 to skip it.", min=0),
    ] = None,
    leave_one_out: Annotated[
        bool, make_option("--leave-one-out", None, "Hold out each row, or group, in turn.")
    ] = False,
    report: Annotated[
        str | None, make_option("--report", "HTML", "Write a web page with the scores, curves and importances.")
    ] = None,
    output: Annotated[str | None, make_option("-o --output", "M", "Save the classifier, fitted on all rows.")] = None,
    predict: Annotated[str | None, make_option("--predict", "NEW", "Predict the class of this table's rows.")] = None,
    predict_table: Annotated[
        str | None, make_option("--predict-table", "NAME", "As --table, for NEW, which then defaults to DATA.")
    ] = None,
    model: Annotated[
        str | None, make_option("--model", "M", "Predict DATA's rows with a saved classifier, instead of learning.")
    ] = None,
    predictions: Annotated[
        str | None,
        make_option("--predictions", "OUT", "Default: beside the rows, as new.predicted.csv; - for standard output."),
    ] = None,
) -> None:
    """Cross-validate a label column, save the classifier, and predict new rows."""
    predict = predict or (predict_table and data)
    if model:
        other_options = {"--label": label, "--group": group, "--folds": folds, "--leave-one-out": leave_one_out or None}
        other_options |= {"--predict": predict, "-o": output} | {
            f"--{name}": value for name, value in vars(training_options).items()
        }
        other_options |= {"--report": report} | method_options.get_specified_options()
        if incompatible := [name for name, value in other_options.items() if value is not None]:
            raise InputError(
                f"{incompatible[0]} does not go with --model. Use: itp classify NEW --model M --predictions OUT",
                code=ErrorCode.INVALID_OPTION,
            )
    elif label is None:
        raise InputError(
            "Name the column to predict with --label COLUMN, or a saved classifier with --model M.",
            code=ErrorCode.INVALID_OPTION,
        )
    elif folds == 1 or (folds is not None and leave_one_out):
        raise InputError("Give either --folds with at least 2, or --leave-one-out.", code=ErrorCode.INVALID_OPTION)
    elif folds == 0 and report:
        raise InputError(
            "--report shows held-out rows, and --folds 0 holds none out. Leave one of them out.",
            code=ErrorCode.INVALID_OPTION,
        )
    elif folds == 0 and not (output or predict):
        raise InputError(
            "With --folds 0 there is nothing to do. Add -o M or --predict NEW.", code=ErrorCode.INVALID_OPTION
        )
    method_options.check_compatibility()
    source = data if model else predict
    if predictions and not source:
        raise InputError(
            "--predictions needs rows to predict. Name them with --predict NEW.", code=ErrorCode.INVALID_OPTION
        )
    source_options = read_options if model else read_options.replace_table(predict_table)
    predictions = source and (predictions or source_options.make_output_names(source, "predicted")[0])
    outputs, reporter = OutputPaths(data, predict, model), Reporter(output, predictions, report)
    outputs.register_file("--report", report)
    outputs.register_file("-o", output)
    outputs.register_table_copy("--predictions", predictions, source or data, may_replace=False)
    table = read_options.read_table(data, training_options)
    new_table = source_options.read_table(predict) if predict else table
    if predictions:
        outputs.check_output_format(new_table, predictions, highlight=False)
    from itp.cli.classify_diagnostics import FoldDiagnostics
    from itp.cli.classify_report import write_classify_report
    from itp.cli.classify_validation import print_cross_validation, run_cross_validation
    from itp.estimators import load_classifier
    from itp.estimators.model_selection import make_labelled_dataset, select_features
    from itp.files.output import stage_outputs

    rows: InputFrame | None
    cv_result = diagnostics = None
    if label is None:
        classifier = load_classifier(str(model))
        rows = select_features(classifier.schema_, new_table)
    else:
        examples = make_labelled_dataset(
            table, label, group, training_options.parse_kinds(), training_options.parse_missing_codes()
        )
        classifier = method_options.build_classifier(
            **training_options.to_kwargs() | {"kinds": examples.kinds, "missing": examples.missing}
        )
        rows = select_features(examples.schema, new_table) if predict else None  # fail before the slow fit
        _print_dataset_summary(reporter, examples, classifier.reads_text)
        if folds != 0:
            diagnostics = FoldDiagnostics(examples, training_options.seed or 0) if report else None
            on_fold = diagnostics.record_fold if diagnostics else None
            cv_result = run_cross_validation(
                classifier, examples, None if leave_one_out else folds or DEFAULT_FOLDS, on_fold
            )
        if output or predict:
            classifier.fit(examples.frame, examples.labels, examples.groups)
    # Write before printing, because a reader such as `head` may close the pipe.
    with stage_outputs():
        if report and diagnostics and cv_result is not None:
            write_classify_report(table, examples, METHOD_TITLES[method_options.name], cv_result, diagnostics, report)
        if output:
            classifier.save(output)
        if predictions and rows is not None:
            new_table.write(_append_predictions(new_table, classifier, rows), predictions, unanswered=new_table.mask)
    if cv_result is not None:
        print_cross_validation(reporter, examples, cv_result)
    if report:
        reporter.print_heading(f"Wrote the report to {format_output_name(report)}")
    if output:
        reporter.print_heading(f"Wrote {format_output_name(output)}")
    if predictions:
        reporter.print_heading(
            f"Predicted {format_count(int((~new_table.totals).sum()), 'row')}. "
            f"Wrote {format_copy_name(source or data, predictions)}"
        )


def _print_dataset_summary(reporter: Reporter, examples: "LabelledDataset", reads_text: bool) -> None:
    schema = examples.schema
    used = [column for column in schema.columns if column in schema.modelled or (reads_text and column.kind == "text")]
    rows, features = format_count(len(examples.frame), "row"), format_count(len(used), "column")
    reporter.print_text(
        f"{examples.labels.name}: {len(examples.classes):,} classes, learned from {rows} and {features}.", "bold"
    )
    if examples.unlabelled_count:
        reporter.print_text(
            f"Not learned from: {format_count(examples.unlabelled_count, 'row')} without a label.", indent=2
        )
    if unused := [f"{column.name} ({column.kind})" for column in schema.columns if column not in used]:
        reporter.print_list([f"Not used: {unused[0]}", *unused[1:]], indent=2)


def _append_predictions(table: "Table", classifier: "TableClassifier", rows: "InputFrame") -> "pd.DataFrame":
    """Return the table's frame, plus the predicted class and one probability column per class.

    A new column name that is already in use gets trailing underscores.
    """
    import pandas as pd

    probabilities = classifier.predict_proba(rows)
    new_columns = [
        pd.Series(classifier.classes_[probabilities.argmax(1)], dtype=object),
        *map(pd.Series, probabilities.round(4).T),
    ]
    used_names, names = {str(name).casefold() for name in table.frame.columns}, []
    for name in (f"predicted_{classifier.label_}", *(f"p_{level}" for level in classifier.classes_)):
        while name.casefold() in used_names:
            name += "_"
        used_names.add(name.casefold())
        names.append(name)
    predictions = pd.concat(new_columns, axis=1, keys=names)[~table.totals].reindex(range(len(table)))
    return pd.concat([table.frame, predictions.set_axis(table.frame.index)], axis=1)


def print_classifier_summary(path: str, classifier: Any, as_json: bool) -> None:
    """Print a saved classifier's label, classes, method and columns, for `itp inspect`."""
    columns, classes, rows = classifier.schema_.columns, classifier.classes_.tolist(), classifier.n_rows_
    method, details = describe_method(classifier)
    if as_json:
        kinds = [{"name": column.name, "kind": column.kind} for column in columns]
        method_info = {"method": method} | details
        print_json({"rows": rows, "columns": kinds, "label": classifier.label_, "classes": classes} | method_info)
        return
    reporter = Reporter()
    reporter.print_text(
        f"A classifier of {classifier.label_}, learned from {format_count(rows, 'row')}. Its classes:", "bold"
    )
    reporter.print_list([str(level) for level in classes], indent=2)
    reporter.print_text(f"Its method is {method}: {METHOD_TITLES[method]}.")
    for name, detail in details.items():
        reporter.print_text(f"{name}: {_format_detail(detail)}", indent=2)
    reporter.print_text()
    reporter.print_table(("column", "kind"), [(column.name, column.kind) for column in columns])
    reporter.print_text()
    reporter.print_text(f"To predict new rows: itp classify NEW --model {path}", "dim")


def _format_detail(detail: Any) -> str:
    if isinstance(detail, dict):
        return ", ".join(f"{name} {fraction:.0%}" for name, fraction in detail.items())
    return ", ".join(detail) if isinstance(detail, list) else str(detail)
