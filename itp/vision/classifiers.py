"""Classifiers that render each row as an image and classify it with a timm backbone."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from itp.columns.frames import InputFrame, to_name_list
from itp.columns.redaction import export_column_settings
from itp.columns.series import Level
from itp.config import make_rng
from itp.engine.runtime import select_device
from itp.errors import ErrorCode, InputError
from itp.estimators.supervised import TableClassifier
from itp.images import ImageSize
from itp.images.views import resolve_techniques
from itp.serialization import read_model
from itp.stored import stored
from itp.vision.attributions import Attributions, check_output_size, compute_attributions
from itp.vision.backbones import BackboneVariants, create_untrained, get_public_name, load_pretrained
from itp.vision.encoders import ENCODERS, BarEncoder, Encoder, resolve_encoder
from itp.vision.pooling import choose_bar_image_size, make_extractor
from itp.vision.preprocessor import Preprocessor
from itp.vision.training import ImageDataset, ImageNetwork, ImageTrainingConfig, fit_network, search_head

UNSAVED_PARAMS = ("kinds", "missing", "device")  # the first two are exported by schema name; device is per machine


@stored("vision.saved_image_classifier")
@dataclass
class SavedImageClassifier:
    """The contents of an image classifier's model file."""

    name: str  # "tab2visual" or "image"
    features: Preprocessor
    networks: list[ImageNetwork]
    row_count: int  # training rows
    label: str
    classes: list[Level]
    dtype: str  # of `classes_`
    has_feature_names: bool
    settings: dict[str, Any]
    best_params: dict[str, Any] | None


@dataclass(kw_only=True, repr=False, eq=False)
class VisualClassifier(TableClassifier):
    """Base class of the image classifiers. `Tab2VisualClassifier` documents the parameters."""

    name: ClassVar[str]

    backbone: str | Path = "tf_efficientnetv2_b0.in1k"
    training: str = "frozen"
    pooling: str = "auto"
    augment: int | str = 0
    hidden: Sequence[int] = ()
    dropout: float = 0.3
    weight_decay: float | None = None
    learning_rate: float = 1e-3
    epochs: int = 20
    batch_size: int = 32
    search: int = 0
    techniques: str | Sequence[str] | None = ()
    effort: str = "quick"

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        self.fit_in_folds(X, y, None, groups)
        return self

    def fit_in_folds(self, X: Any, y: Any, fold_of_row: np.ndarray | None, groups: Any = None) -> np.ndarray:
        """Fit the classifier, and return out-of-fold probabilities.

        The folds share the scaling and the layout, so a frozen backbone processes each image only once.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            The training rows: numbers, categories and dates, which may have gaps.
        y : array-like of shape (n_rows,)
            The class labels: strings, booleans, integers or dates. None may be blank.
        fold_of_row : ndarray of shape (n_rows,)
            The fold of each row, numbered from 0, or -1 for a row that is never held out.
        groups : array-like of shape (n_rows,), optional
            A group label per row, such as a patient id. Internal validation splits keep each group together.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            Each row's probabilities from a model that was not trained on its fold. Rows of fold -1 get zeros.

        Raises
        ------
        InputError
            If a parameter is invalid or the data cannot be used.
        """
        config = ImageTrainingConfig(
            **{option.name: getattr(self, option.name) for option in fields(ImageTrainingConfig)}
        )
        settings, encoders, device = self._make_settings(), self._make_encoders(), select_device(self.device)
        resolve_techniques(self.techniques)
        rows, schema, codes = self._validate_classification_data(X, y)
        groups = self._validate_groups(groups, rows)
        groups = None if groups is None else groups[~rows.totals]
        rng, source = make_rng(settings.random_state), config.backbone
        variants = (
            create_untrained(source, int(rng.integers(2**31)))
            if config.training == "scratch"
            else load_pretrained(source)
        )
        features = Preprocessor.fit(schema, rows, settings)
        matrix, codes, datasets = features.transform(rows)[~rows.totals], codes[~rows.totals], []
        for encoder in encoders:
            size, is_default_size = self._choose_image_size(len(features), variants, config)
            drawing = encoder._fit_layout(features, matrix, size)
            extractor = make_extractor(drawing, variants, config, is_default_size)
            channel_count = extractor.count_channels(drawing.height, drawing.width, device)
            datasets.append(
                ImageDataset(drawing, extractor, channel_count, matrix, groups, config.augment, device, rng)
            )
        self.networks_, best_params = self._fit_networks(datasets, np.arange(len(matrix)), codes, config, rng)
        self.features_, self.n_rows_, self._best_params = features, len(matrix), best_params
        probs = np.zeros((len(rows), len(self.classes_)))
        folds = np.full(len(matrix), -1) if fold_of_row is None else np.asarray(fold_of_row)[~rows.totals]
        for fold in np.unique(folds[folds >= 0]):
            networks, _ = self._fit_networks(datasets, np.flatnonzero(folds != fold), codes, config, rng)
            probs[np.flatnonzero(~rows.totals)[folds == fold]] = self._predict_networks(
                networks, matrix[folds == fold]
            ).mean(0)
        return probs

    @property
    def best_params_(self) -> dict[str, Any]:
        """The head parameters that the search selected."""
        if self._best_params is None:
            raise AttributeError("best_params_ is set only by a fit with search > 0.")
        return self._best_params

    def predict_proba(self, X: Any) -> np.ndarray:
        return self.encoder_proba(X).mean(0)

    def encoder_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each class with each encoder's network.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            Rows with the columns given to `fit`, in the same order.

        Returns
        -------
        ndarray of shape (n_encoders, n_rows, n_classes)
            The probabilities, averaged over the test-time views, in the order of `classes_`.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or the columns differ from those given to `fit`.
        """
        matrix = self._encode_features(X)[1]
        return self._predict_networks(self.networks_, matrix)

    def attributions(self, X: Any, target: Any = None) -> Attributions:
        """Attribute a class's log odds to each row's pixels and columns, by integrated gradients.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            Rows with the columns given to `fit`, in the same order.
        target : label, optional
            The class to explain. The default is each row's predicted class.

        Returns
        -------
        Attributions
            The images, the attribution maps and their sums by column.

        Raises
        ------
        InputError
            If `target` is not in `classes_`, or the images and maps would exceed 2 GiB.
        """
        rows, matrix = self._encode_features(X)
        check_output_size(self.networks_, len(rows))
        classes = pd.Index(self.classes_).tolist()
        if target is None:
            codes = self._predict_networks(self.networks_, matrix).mean(0).argmax(1)
        elif np.ndim(target) or target not in classes:
            raise InputError(
                f"target must be one of the classes, such as {classes[0]!r}, not {target!r}.",
                code=ErrorCode.INVALID_OPTION,
                option="target",
            )
        else:
            codes = np.full(len(rows), classes.index(target))
        images, maps, sums = compute_attributions(
            self.networks_, self.features_, matrix, codes, select_device(self.device)
        )
        names = [column.name for column in self.schema_.columns]
        column_attributions = np.zeros((len(rows), len(names)))
        column_attributions[:, [names.index(column.name) for column in self.schema_.modelled]] = sums
        return Attributions(
            images, maps, pd.DataFrame(column_attributions, rows.frame.index, names), self.classes_[codes]
        )

    def _to_saved(self) -> SavedImageClassifier:
        backbone = get_public_name(self.backbone, self.networks_[0].extractor.backbone)
        settings = _get_storable_params(self) | {
            "backbone": backbone,
            "techniques": resolve_techniques(self.techniques),
        }
        settings |= export_column_settings(self.schema_, self.kinds)
        if "encoders" in settings:
            settings["encoders"] = [(encoder.name, _get_storable_params(encoder)) for encoder in self._make_encoders()]
        return SavedImageClassifier(
            self.name,
            self.features_,
            self.networks_,
            self.n_rows_,
            *self._export_metadata(),
            settings,
            self._best_params,
        )

    @classmethod
    def _from_saved(cls, saved: SavedImageClassifier) -> "VisualClassifier":
        settings = dict(saved.settings)
        if "encoders" in settings:
            settings["encoders"] = [ENCODERS[name](**options) for name, options in settings["encoders"]]
        classifier = {subclass.name: subclass for subclass in VisualClassifier.__subclasses__()}[saved.name](**settings)
        classifier.features_, classifier.networks_ = saved.features, saved.networks
        classifier.n_rows_, classifier._best_params = saved.row_count, saved.best_params
        classifier._restore_metadata(
            saved.features.schema, saved.label, saved.classes, saved.dtype, saved.has_feature_names
        )
        return classifier

    @classmethod
    def load(cls, path: str | Path) -> "VisualClassifier":
        """Load an image classifier, without network access, from a model file.

        Parameters
        ----------
        path : str or Path
            The model file.

        Returns
        -------
        Tab2VisualClassifier or ImageClassifier
            A fitted instance of the class that saved the file.

        Raises
        ------
        InputError
            If the file is missing, damaged or holds another kind of model.
        """
        return cls._from_saved(read_model(path, SavedImageClassifier))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "networks_")

    def _make_encoders(self) -> list[Encoder]:
        raise NotImplementedError

    def _choose_image_size(
        self, feature_count: int, variants: BackboneVariants, config: ImageTrainingConfig
    ) -> tuple[ImageSize, bool]:
        """Return the image size for `feature_count` features, and whether it is the default bar image size."""
        raise NotImplementedError

    def _fit_networks(
        self,
        datasets: list[ImageDataset],
        row_indices: np.ndarray,
        codes: np.ndarray,
        config: ImageTrainingConfig,
        rng: np.random.Generator,
    ) -> tuple[list[ImageNetwork], dict[str, Any] | None]:
        class_count, best_params = len(self.classes_), None
        if config.search:
            best_params = search_head(datasets, row_indices, codes, class_count, config, rng)
            config = replace(config, **best_params)
        return [fit_network(dataset, row_indices, codes, class_count, config, rng) for dataset in datasets], best_params

    def _encode_features(self, X: Any) -> tuple[InputFrame, np.ndarray]:
        rows = self._validate_input(X, reset=False)
        return rows, self.features_.transform(rows)

    def _predict_networks(self, networks: list[ImageNetwork], matrix: np.ndarray) -> np.ndarray:
        techniques, device = resolve_techniques(self.techniques), select_device(self.device)
        if not len(matrix):
            return np.zeros((len(networks), 0, len(self.classes_)))
        return np.stack([network.predict_proba(matrix, techniques, device) for network in networks])


def _get_storable_params(estimator: VisualClassifier | Encoder) -> dict[str, Any]:
    options = {name: value for name, value in estimator.get_params(deep=False).items() if name not in UNSAVED_PARAMS}
    if options.get("order") is not None:
        options["order"] = to_name_list(options["order"])
    return options | {"random_state": estimator._make_settings().random_state}


@dataclass(kw_only=True, repr=False, eq=False)
class Tab2VisualClassifier(VisualClassifier):
    """A scikit-learn classifier that draws each row as coloured bars and classifies the image (Tab2Visual).

    The scaling and layout are fitted on the training rows, which are not stored.

    Parameters
    ----------
    rows : int, optional
        The number of rows of bars. The default is 1 for up to 512 features.
    size : int or (int, int), optional
        The side of a square, or (height, width). The default is a strip that widens with the number of features.
    order : sequence, optional
        The names of the columns to draw first. The others follow in table order.
    backbone : str or Path, default="tf_efficientnetv2_b0.in1k"
        The name of a timm model, or a directory with its config.json and model.safetensors.
    training : {"frozen", "finetune", "scratch"}, default="frozen"
        Train only the head, also the pretrained backbone, or both from random weights.
    pooling : {"auto", "grid", "global"}, default="auto"
        "grid" pools an early stage's features per grid cell; "global" averages the last stage's. "auto" is "grid"
        for a frozen backbone that timm can truncate.
    augment : int or str, default=0
        The number of distorted copies of each training image: 0 to 9, or "A0" to "A9".
    hidden : sequence of int, default=()
        The widths of the head's 0 to 3 hidden layers. With none, a frozen backbone gets a Gaussian process.
    dropout : float, default=0.3
        The dropout probability of a head that is trained by gradient descent.
    weight_decay : float, optional
        AdamW's weight decay. The default is 1 with a frozen backbone, and otherwise 0.
    learning_rate : float, default=0.001
        AdamW's learning rate.
    epochs : int, default=20
        The number of epochs of gradient descent.
    batch_size : int, default=32
        The number of images per gradient step.
    search : int, default=0
        The number of Optuna trials for a frozen backbone's head, on inner folds of the training rows.
    techniques : str or sequence of str, default=()
        The test-time augmentations to average over, by name or family, or "all". It may be changed after `fit`.
    effort : {"quick", "normal", "best"}, default="quick"
        The effort of the model that imputes gaps.
    kinds, missing, device, random_state : optional
        As in `itp.Classifier`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    label_ : str
        The name of `y`, or "label" if it had none.
    n_rows_ : int
        The number of training rows.
    schema_ : Schema
        The columns and their kinds.
    n_features_in_ : int
        The number of columns given to `fit`.
    feature_names_in_ : ndarray of shape (n_columns,)
        The column names, if all are strings.

    Examples
    --------
    >>> from itp.vision import Tab2VisualClassifier
    >>> X = [[fever] for fever in (36.5, 36.8, 39.2, 39.6) * 8]
    >>> y = ["well", "well", "ill", "ill"] * 8
    >>> classifier = Tab2VisualClassifier(backbone="resnet18.a1_in1k").fit(X, y)
    >>> classifier.predict([[36.5], [39.6]]).tolist()
    ['well', 'ill']
    """

    name = "tab2visual"
    rows: int | None = None
    size: ImageSize | None = None
    order: Sequence[Any] | None = None

    def _make_encoders(self) -> list[Encoder]:
        return [BarEncoder(rows=self.rows, order=self.order)]

    def _choose_image_size(
        self, feature_count: int, variants: BackboneVariants, config: ImageTrainingConfig
    ) -> tuple[ImageSize, bool]:
        return (
            (choose_bar_image_size(feature_count, self.rows, variants, config), True)
            if self.size is None
            else (self.size, False)
        )


@dataclass(kw_only=True, repr=False, eq=False)
class ImageClassifier(VisualClassifier):
    """A scikit-learn classifier that fits one image network per encoder and averages their probabilities.

    Parameters
    ----------
    encoders : str, encoder or a list of them, default="igtd"
        Encoder objects, or the names "bars", "bie", "distance", "deepinsight", "fotomics", "igtd" and "tinto".
    size : int or (int, int), default=64
        The side of a square, or (height, width), for encoders that do not set their own.
    backbone, training, pooling, augment, hidden, search, techniques : optional
        As in `Tab2VisualClassifier`.
    dropout, weight_decay, learning_rate, epochs, batch_size : optional
        As in `Tab2VisualClassifier`.
    effort, kinds, missing, device, random_state : optional
        As in `Tab2VisualClassifier`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    label_ : str
        The name of `y`, or "label" if it had none.
    n_rows_ : int
        The number of training rows.
    schema_ : Schema
        The columns and their kinds.
    n_features_in_ : int
        The number of columns given to `fit`.
    feature_names_in_ : ndarray of shape (n_columns,)
        The column names, if all are strings.

    Examples
    --------
    >>> from itp.vision import ImageClassifier
    >>> X = [[fever] for fever in (36.5, 36.8, 39.2, 39.6) * 8]
    >>> y = ["well", "well", "ill", "ill"] * 8
    >>> classifier = ImageClassifier(["igtd", "bars"], size=32, backbone="resnet18.a1_in1k").fit(X, y)
    >>> classifier.encoder_proba([[39.6]]).shape
    (2, 1, 2)
    """

    name = "image"
    encoders: str | Encoder | Sequence[str | Encoder] = field(default="igtd", kw_only=False)
    size: ImageSize = 64

    def _make_encoders(self) -> list[Encoder]:
        encoders: Any = self.encoders if isinstance(self.encoders, list | tuple) else [self.encoders]
        if not encoders:
            raise InputError(
                f"encoders is empty. Name at least one of {', '.join(map(repr, ENCODERS))}.",
                code=ErrorCode.INVALID_OPTION,
                option="encoders",
            )
        return [resolve_encoder(encoder) for encoder in encoders]

    def _choose_image_size(
        self, feature_count: int, variants: BackboneVariants, config: ImageTrainingConfig
    ) -> tuple[ImageSize, bool]:
        return self.size, False
