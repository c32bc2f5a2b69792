"""The importances and attribution figures that `itp classify --report` collects in each fold."""

from base64 import b64encode
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from itp.estimators import Classifier
from itp.estimators.forest import TreeClassifier
from itp.estimators.model_selection import LabelledDataset
from itp.estimators.supervised import compute_permutation_losses
from itp.reporting.pages import escape_html, render_figure

if TYPE_CHECKING:
    from itp.vision.classifiers import VisualClassifier

MAX_PERMUTED_COLUMNS = 40  # those with the highest tree importance
PERMUTATION_ROWS, MAX_ATTRIBUTION_ROWS = 1500, 200  # totals over all folds
ATTRIBUTION_CELL_BUDGET, MIN_ATTRIBUTION_ROWS = 3000, 30  # the budget is rows x features
MAX_ATTRIBUTION_FIGURES = 3

MAX_MARKED_COLUMNS = 10
SVG_WIDTH, STRIP_HEIGHT, SQUARE_SIZE, IMAGE_SPACING = 1000, 56, 300, 10  # in SVG user units
CAPTION = (
    "The image, and again with each column's attributions summed: red speaks for the class and blue against it. "
    "Amounts are in log odds, against the mean row."
)


def render_attribution_figure(
    cnn: "VisualClassifier", row: pd.Series, attributions: pd.Series, image: np.ndarray, class_label: object
) -> list[str]:
    """Return the HTML lines of a figure that marks the columns with the largest absolute attributions.

    `image` is from the first encoder, and `attributions` is indexed by column name.
    """
    from itp.vision.attributions import render_overlay  # the rest of this module works without the extra "vision"

    drawing, feature_columns = cnn.networks_[0].drawing, np.array(cnn.features_.columns, object)
    is_strip = drawing.width > drawing.height
    width, height = (
        (SVG_WIDTH, STRIP_HEIGHT * getattr(drawing, "bar_row_count", 1)) if is_strip else (SQUARE_SIZE, SQUARE_SIZE)
    )
    left, top = (0, height + IMAGE_SPACING) if is_strip else (width + IMAGE_SPACING, 0)
    boxes = drawing.get_bounding_boxes() * np.tile([height / drawing.height, width / drawing.width], 2) + [
        top,
        left,
        top,
        left,
    ]
    parts = [
        f'<svg class="picture" viewBox="0 0 {SVG_WIDTH} {top + height}" role="img" aria-label="A row as an image">',
        _render_image(image, 0, 0, width, height),
        _render_image(render_overlay(image, np.zeros(image.shape[:2])), left, top, width, height),
    ]
    top_magnitudes, badges, legend_items = (
        attributions[pd.unique(feature_columns)].abs().nlargest(MAX_MARKED_COLUMNS),
        [],
        [],
    )
    for rank, name in enumerate(top_magnitudes.index, 1):
        column_boxes, css_class = boxes[feature_columns == name], "for" if attributions[name] > 0 else "against"
        outline = "".join(f"M{x:g} {y:g}H{right:g}V{bottom:g}H{x:g}z" for y, x, bottom, right in column_boxes)
        opacity = 0.7 * top_magnitudes[name] / (top_magnitudes.max() or 1)
        parts.append(f'<path class="{css_class}" fill-opacity="{opacity:.2f}" d="{outline}"/>')
        y, x = column_boxes[len(column_boxes) // 2].reshape(2, 2).mean(0)
        badges.append(f'<circle cx="{x:g}" cy="{y:g}" r="9"/><text x="{x:g}" y="{y + 4:g}">{rank}</text>')
        cell = f"{row[name]:.10g}" if isinstance(row[name], float) else row[name]
        value = "blank" if pd.isna(row[name]) else escape_html(cell, 30)
        attribution_html = f'<b class="{css_class}">{attributions[name]:+.2f}</b>'
        legend_items.append(f"<li><span>{rank}</span> {escape_html(name, 40)}: {value} {attribution_html}</li>")
    title = f"A held-out row, rightly given the class {escape_html(class_label, 60)}"
    return render_figure(title, CAPTION, [*parts, *badges, "</svg>", f'<ul class="keys">{"".join(legend_items)}</ul>'])


def _render_image(pixels: np.ndarray, x: int, y: int, width: int, height: int) -> str:
    import cv2

    png = b64encode(cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()).decode()
    geometry = f'x="{x}" y="{y}" width="{width}" height="{height}"'
    return f'<image {geometry} preserveAspectRatio="none" href="data:image/png;base64,{png}"/><rect {geometry}/>'


class FoldDiagnostics:
    """Accumulates the per-fold results that the HTML report needs in addition to the predictions."""

    def __init__(self, examples: LabelledDataset, seed: int) -> None:
        self.examples, self.seed, self.rng = examples, seed, np.random.default_rng(seed)
        self.member_probabilities: dict[str, np.ndarray] = {}  # (n_rows, n_classes), out of fold
        self.member_weights: list[pd.Series] = []  # one series per fold
        self.attribution_figures: dict[int, list[str]] = {}  # HTML lines by class code
        self._permutation_losses: list[pd.DataFrame] = []
        self._attributions: list[pd.DataFrame] = []

    @cached_property
    def tree_importances(self) -> pd.Series:
        """Impurity-based importance of each modelled column, from a forest fitted on all rows."""
        examples = self.examples
        forest = TreeClassifier(kinds=examples.kinds, missing=examples.missing, random_state=self.seed)
        importances = pd.Series(forest.fit(examples.frame, examples.codes).feature_importances_, examples.frame.columns)
        return importances[[column.name for column in examples.schema.modelled]]

    def record_fold(self, classifier: Any, test_mask: np.ndarray) -> None:
        """Record one fold. `classifier` was fitted on class codes, without the rows in `test_mask`."""
        if isinstance(classifier, Classifier):
            self._record_permutation_losses(classifier, test_mask)
        elif hasattr(classifier, "members_"):
            self.member_weights.append(classifier.weights_)
            for name, probabilities in classifier.member_proba(self.examples.frame[test_mask]).items():
                out_of_fold = self.member_probabilities.setdefault(
                    name, np.zeros((len(test_mask), len(self.examples.classes)))
                )
                out_of_fold[np.ix_(test_mask, classifier.classes_)] = probabilities
            if "cnn" in classifier.members_:
                self._record_attributions(classifier.members_["cnn"], classifier.classes_, test_mask)
        else:
            self._record_attributions(classifier, classifier.classes_, test_mask)

    def get_permutation_importances(self) -> pd.Series | None:
        """Return each column's mean increase in log loss when permuted, or None if not recorded."""
        return pd.concat(self._permutation_losses).mean() if self._permutation_losses else None

    def get_attribution_importances(self) -> pd.Series | None:
        """Return each column's fraction of the mean absolute attribution, or None if not recorded."""
        if not self._attributions:
            return None
        magnitudes = pd.concat(self._attributions).abs().mean().reindex(self.tree_importances.index).fillna(0)
        return magnitudes / (magnitudes.sum() or 1)

    def _record_permutation_losses(self, classifier: Classifier, test_mask: np.ndarray) -> None:
        frame, columns = self.examples.frame, self.tree_importances.nlargest(MAX_PERMUTED_COLUMNS).index.tolist()
        row_indices = np.resize(
            self.rng.permutation(test_mask.nonzero()[0]), int(np.ceil(PERMUTATION_ROWS * test_mask.mean()))
        )
        replacement_rows = frame.iloc[self.rng.integers(len(frame), size=len(row_indices))]
        losses = compute_permutation_losses(
            classifier, frame.iloc[row_indices], self.examples.codes[row_indices], replacement_rows, columns
        )
        self._permutation_losses.append(pd.DataFrame(losses, columns=columns))

    def _record_attributions(self, cnn: Any, classes: np.ndarray, test_mask: np.ndarray) -> None:
        row_count = np.clip(ATTRIBUTION_CELL_BUDGET / len(cnn.features_), MIN_ATTRIBUTION_ROWS, MAX_ATTRIBUTION_ROWS)
        row_indices = self.rng.permutation(test_mask.nonzero()[0])[: int(np.ceil(row_count * test_mask.mean()))]
        attributions = cnn.attributions(self.examples.frame.iloc[row_indices])
        self._attributions.append(attributions.columns)
        predicted_codes = classes[cnn.classes_.searchsorted(attributions.targets)]
        for index in np.flatnonzero(predicted_codes == self.examples.codes[row_indices]).tolist():
            if (
                predicted_codes[index] not in self.attribution_figures
                and len(self.attribution_figures) < MAX_ATTRIBUTION_FIGURES
            ):
                row, level = (
                    self.examples.frame.iloc[[row_indices[index]]].astype(object),
                    self.examples.classes[predicted_codes[index]],
                )
                self.attribution_figures[predicted_codes[index]] = render_attribution_figure(
                    cnn, row.iloc[0], attributions.columns.iloc[index], attributions.images[index, 0], level
                )
