"""scikit-learn transformers that encode table rows as images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from itp.columns.frames import to_name_list
from itp.columns.redaction import export_column_settings
from itp.errors import ErrorCode, InputError, check_choice
from itp.estimators.base import TableEstimator
from itp.images import Drawing, ImageSize, check_count
from itp.images.layouts import fit_drawing
from itp.serialization import read_model, write_model
from itp.stored import stored
from itp.vision.preprocessor import Preprocessor

MAX_OUTPUT_BYTES = 2**32  # of the array that `transform` returns


@stored("vision.saved_encoder")
@dataclass
class SavedEncoder:
    """The contents of an encoder's model file."""

    name: str
    features: Preprocessor
    drawing: Drawing
    has_feature_names: bool
    settings: dict[str, Any]


@dataclass(kw_only=True, repr=False, eq=False)
class Encoder(TransformerMixin, TableEstimator):
    """Base class of the transformers that encode each row of a mixed-type table as an RGB image."""

    name: ClassVar[str]

    size: ImageSize | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the scaling, the imputation model and the layout. The rows are not stored.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            The training rows: numbers, categories and dates, which may have gaps.
        y : None
            Ignored. It is accepted for use in pipelines.

        Returns
        -------
        Self
            The fitted estimator.

        Raises
        ------
        InputError
            If a parameter is invalid or the data cannot be used.
        """
        settings, rows = self._make_settings(), self._validate_input(X, reset=True)
        features = Preprocessor.fit(self._detect_schema(rows).require_modelled(), rows, settings)
        self.drawing_ = self._fit_layout(features, features.transform(rows)[~rows.totals])
        self.features_ = features
        return self

    def _fit_layout(self, features: Preprocessor, matrix: np.ndarray, size: ImageSize | None = None) -> Drawing:
        """Fit a `Drawing` on the training `matrix`. `size` applies only if `self.size` is None."""
        options = {"size": size if self.size is None else self.size} | self._get_drawing_options(features)
        explicit_options = {name: value for name, value in options.items() if value is not None}
        seed = np.random.default_rng(self._make_settings().random_state).integers(2**31)
        return fit_drawing(self.name, matrix, seed=int(seed), **explicit_options)

    def _get_drawing_options(self, features: Preprocessor) -> dict[str, Any]:
        return self._get_subclass_params()

    def _get_subclass_params(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self)[len(fields(Encoder)) :]}

    def transform(self, X: Any) -> np.ndarray:
        """Encode each row as an RGB image.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            Rows with the columns given to `fit`, in the same order.

        Returns
        -------
        ndarray of shape (n_rows, height, width, 3)
            The images, with dtype uint8.

        Raises
        ------
        InputError
            If the images would exceed 4 GiB. Use `batches` instead.
        """
        matrix, drawing = self._encode_features(X), self.drawing_
        if (required_bytes := len(matrix) * drawing.height * drawing.width * 3) > MAX_OUTPUT_BYTES:
            raise InputError(
                f"The images of {len(matrix):,} rows would take {required_bytes / 2**30:.1f} GiB, and the limit is "
                f"{MAX_OUTPUT_BYTES // 2**30} GiB. Iterate over batches(X), or pass a smaller size.",
                code=ErrorCode.LIMIT_EXCEEDED,
                option="size",
            )
        return drawing.render_images(matrix)

    def batches(self, X: Any, batch_size: int = 64) -> Iterator[np.ndarray]:
        """Encode the rows in batches, to limit memory use.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            Rows with the columns given to `fit`, in the same order.
        batch_size : int, default=64
            The number of rows per batch.

        Returns
        -------
        iterator of ndarray
            Consecutive slices of the array that `transform` would return.

        Raises
        ------
        InputError
            If `batch_size` is not a positive integer.
        """
        matrix, rows_per_batch = self._encode_features(X), check_count("batch_size", batch_size, 1, 10**9)
        return (
            self.drawing_.render_images(matrix[start : start + rows_per_batch])
            for start in range(0, len(matrix), rows_per_batch)
        )

    def _encode_features(self, X: Any) -> np.ndarray:
        rows = self._validate_input(X, reset=False)
        return self.features_.transform(rows)

    def save(self, path: str | Path) -> None:
        """Write a model file. It contains no training rows, and loading it executes no code.

        Parameters
        ----------
        path : str or Path
            The model file.

        Raises
        ------
        NotFittedError
            If `fit` has not been called.
        InputError
            If the file cannot be written.
        """
        check_is_fitted(self)
        settings = {"size": self.size, "effort": self.effort, "random_state": self._make_settings().random_state}
        settings |= export_column_settings(self.features_.schema, self.kinds)
        has_feature_names = hasattr(self, "feature_names_in_")
        write_model(
            SavedEncoder(
                self.name, self.features_, self.drawing_, has_feature_names, settings | self._get_subclass_params()
            ),
            path,
        )

    @classmethod
    def load(cls, path: str | Path) -> "Encoder":
        """Load an encoder from a model file.

        Parameters
        ----------
        path : str or Path
            The model file.

        Returns
        -------
        Encoder
            A fitted instance of the class that saved the file.

        Raises
        ------
        InputError
            If the file is missing, damaged or holds another kind of model.
        """
        saved = read_model(path, SavedEncoder)
        encoder, columns = ENCODERS[saved.name](**saved.settings), saved.features.schema.columns
        encoder.features_, encoder.drawing_, encoder.n_features_in_ = saved.features, saved.drawing, len(columns)
        if saved.has_feature_names:
            encoder.feature_names_in_ = np.array([column.name for column in columns], object)
        return encoder


@dataclass(kw_only=True, repr=False, eq=False)
class BarEncoder(Encoder):
    """Encode each feature as a coloured bar whose width is proportional to its value (Tab2Visual).

    Parameters
    ----------
    size : int or (int, int), optional
        The side of a square, or (height, width). The default is 224.
    rows : int, optional
        The number of rows of bars. The default is the fewest that keep each slot at least four pixels wide.
    order : sequence, optional
        The names of the columns to draw first. The others follow in table order.
    effort, kinds, missing, device, random_state : optional
        As in `itp.Classifier`. They configure the model that imputes gaps.

    Attributes
    ----------
    features_ : Preprocessor
        The scaling and imputation. `features_.names` lists the features.
    drawing_ : Drawing
        The layout of the features in the image.

    Examples
    --------
    >>> from itp.vision import BarEncoder
    >>> BarEncoder().fit_transform([[1.5, 20, 3], [2.5, 10, 4], [4.0, 15, 9]] * 8).shape
    (24, 224, 224, 3)
    """

    name = "bars"
    rows: int | None = None
    order: Sequence[Any] | None = None

    def _get_subclass_params(self) -> dict[str, Any]:
        return {"rows": self.rows, "order": None if self.order is None else to_name_list(self.order)}

    def _get_drawing_options(self, features: Preprocessor) -> dict[str, Any]:
        options = self._get_subclass_params()
        leading_columns = [features.schema.get_column(name).name for name in options["order"] or ()]
        ranks = [
            leading_columns.index(name) if name in leading_columns else len(leading_columns)
            for name in features.columns
        ]
        return options | {"order": np.argsort(ranks, kind="stable")}


class BIE(Encoder):
    """Encode each feature as a line that shows the 32 bits of its scaled value (binary image encoding).

    Parameters
    ----------
    size : int or (int, int), optional
        The side of a square, or (height, width). The default is 64.
    effort, kinds, missing, device, random_state : optional
        As in `itp.Classifier`. They configure the model that imputes gaps.

    Attributes
    ----------
    features_ : Preprocessor
        The scaling and imputation. `features_.names` lists the features.
    drawing_ : Drawing
        The layout of the features in the image.

    Examples
    --------
    >>> from itp.vision import BIE
    >>> BIE().fit_transform([[1.5, 20, 3], [2.5, 10, 4], [4.0, 15, 9]] * 8).shape
    (24, 64, 64, 3)
    """

    name = "bie"


@dataclass(kw_only=True, repr=False, eq=False)
class DistanceMatrix(Encoder):
    """Encode a row as the pairwise differences between its features, with their values on the diagonal.

    Parameters
    ----------
    size : int or (int, int), optional
        The side of a square, or (height, width). The default is 64.
    reorder : bool, default=True
        Whether to make correlated features adjacent.
    effort, kinds, missing, device, random_state : optional
        As in `itp.Classifier`. They configure the model that imputes gaps.

    Attributes
    ----------
    features_ : Preprocessor
        The scaling and imputation. `features_.names` lists the features.
    drawing_ : Drawing
        The layout of the features in the image.

    Examples
    --------
    >>> from itp.vision import DistanceMatrix
    >>> DistanceMatrix().fit_transform([[1.5, 20, 3], [2.5, 10, 4], [4.0, 15, 9]] * 8).shape
    (24, 64, 64, 3)
    """

    name = "distance"
    reorder: bool = True


@dataclass(kw_only=True, repr=False, eq=False)
class DeepInsight(Encoder):
    """Encode each feature as one cell of a sparse grid, in which similar features are close.

    Parameters
    ----------
    size : int or (int, int), optional
        The side of a square, or (height, width). The default is 64.
    grid : int, optional
        The number of grid cells per side. The default is 16 to 64, depending on the number of features.
    placement : {"pca", "kernel_pca", "tsne"}, default="pca"
        The embedding that positions the features.
    effort, kinds, missing, device, random_state : optional
        As in `itp.Classifier`. They configure the model that imputes gaps.

    Attributes
    ----------
    features_ : Preprocessor
        The scaling and imputation. `features_.names` lists the features.
    drawing_ : Drawing
        The layout of the features in the image.

    Examples
    --------
    >>> from itp.vision import DeepInsight
    >>> DeepInsight().fit_transform([[1.5, 20, 3], [2.5, 10, 4], [4.0, 15, 9]] * 8).shape
    (24, 64, 64, 3)
    """

    name = "deepinsight"
    grid: int | None = None
    placement: str = "pca"


@dataclass(kw_only=True, repr=False, eq=False)
class Fotomics(Encoder):
    """Encode each feature as one grid cell, positioned by the mean Fourier transform of the rows.

    Parameters
    ----------
    size : int or (int, int), optional
        The side of a square, or (height, width). The default is 64.
    grid : int, optional
        The number of grid cells per side. The default is 16 to 64, depending on the number of features.
    effort, kinds, missing, device, random_state : optional
        As in `itp.Classifier`. They configure the model that imputes gaps.

    Attributes
    ----------
    features_ : Preprocessor
        The scaling and imputation. `features_.names` lists the features.
    drawing_ : Drawing
        The layout of the features in the image.

    Examples
    --------
    >>> from itp.vision import Fotomics
    >>> Fotomics().fit_transform([[1.5, 20, 3], [2.5, 10, 4], [4.0, 15, 9]] * 8).shape
    (24, 64, 64, 3)
    """

    name = "fotomics"
    grid: int | None = None


class IGTD(Encoder):
    """Encode each feature as one cell of a dense grid, arranged so that similar features are close.

    Parameters
    ----------
    size : int or (int, int), optional
        The side of a square, or (height, width). The default is 64.
    effort, kinds, missing, device, random_state : optional
        As in `itp.Classifier`. They configure the model that imputes gaps.

    Attributes
    ----------
    features_ : Preprocessor
        The scaling and imputation. `features_.names` lists the features.
    drawing_ : Drawing
        The layout of the features in the image.

    Examples
    --------
    >>> from itp.vision import IGTD
    >>> IGTD().fit_transform([[1.5, 20, 3], [2.5, 10, 4], [4.0, 15, 9]] * 8).shape
    (24, 64, 64, 3)
    """

    name = "igtd"


@dataclass(kw_only=True, repr=False, eq=False)
class TINTO(Encoder):
    """Encode each feature as a Gaussian spot, positioned so that similar features are close.

    Parameters
    ----------
    size : int or (int, int), optional
        The side of a square, or (height, width). The default is 64.
    grid : int, optional
        The number of grid cells per side. The default is 16 to 64, depending on the number of features.
    placement : {"pca", "kernel_pca", "tsne"}, default="pca"
        The embedding that positions the features.
    blur : float, default=1.0
        The standard deviation of a spot, in grid cells.
    effort, kinds, missing, device, random_state : optional
        As in `itp.Classifier`. They configure the model that imputes gaps.

    Attributes
    ----------
    features_ : Preprocessor
        The scaling and imputation. `features_.names` lists the features.
    drawing_ : Drawing
        The layout of the features in the image.

    Examples
    --------
    >>> from itp.vision import TINTO
    >>> TINTO().fit_transform([[1.5, 20, 3], [2.5, 10, 4], [4.0, 15, 9]] * 8).shape
    (24, 64, 64, 3)
    """

    name = "tinto"
    grid: int | None = None
    placement: str = "pca"
    blur: float = 1.0


ENCODERS = {
    encoder_class.name: encoder_class
    for encoder_class in (BarEncoder, BIE, DistanceMatrix, DeepInsight, Fotomics, IGTD, TINTO)
}


def resolve_encoder(encoder: str | Encoder) -> Encoder:
    if isinstance(encoder, Encoder):
        if encoder.kinds or encoder.missing:
            raise InputError(
                "Pass kinds and missing to the classifier, not to its encoders, which share one schema.",
                code=ErrorCode.INVALID_OPTION,
                option="encoders",
            )
        return encoder
    check_choice("encoder", encoder, tuple(ENCODERS))
    return ENCODERS[encoder]()
