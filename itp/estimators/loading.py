"""Loading a model file whose type is not known in advance."""

from importlib import import_module
from pathlib import Path

from itp.estimators.supervised import Classifier, SavedClassifier, TableClassifier
from itp.model import TableModel, build_model
from itp.serialization import ModelFile, read_model_file
from itp.tasks.fitting import FittedState

# By type tag: the module, the classifier and its saved state. They are imported on demand, as they need an extra.
_VISION_CLASSES = {
    "vision.saved_image_classifier": ("itp.vision.classifiers", "VisualClassifier", "SavedImageClassifier"),
    "vision.saved_stack": ("itp.vision.stack", "StackedClassifier", "SavedStack"),
}


def load_classifier(path: str | Path) -> TableClassifier:
    """Load the model file of any itp classifier.

    Parameters
    ----------
    path : str or Path
        The model file.

    Returns
    -------
    Classifier, Tab2VisualClassifier, ImageClassifier or StackedClassifier
        A fitted instance of the class that saved the file.

    Raises
    ------
    InputError
        If the file is missing, damaged or holds no classifier, or needs the `vision` extra and that is not installed.

    Examples
    --------
    >>> import itp, tempfile
    >>> X = [[fever] for fever in (36.5, 36.8, 39.2, 39.6) * 8]
    >>> y = ["well", "well", "ill", "ill"] * 8
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     itp.Classifier(effort="quick").fit(X, y).save(f"{directory}/outcome.itp")
    ...     classifier = itp.load_classifier(f"{directory}/outcome.itp")
    >>> classifier.classes_.tolist()
    ['ill', 'well']
    """
    return decode_classifier(read_model_file(path))


def decode_classifier(model_file: ModelFile) -> TableClassifier:
    """Return the classifier that `model_file` holds."""
    if model_file.tag not in _VISION_CLASSES:
        return Classifier._from_saved(model_file.decode_as(SavedClassifier))
    module_name, *class_names = _VISION_CLASSES[model_file.tag]
    classifier_type, saved_type = (getattr(import_module(module_name), name) for name in class_names)
    return classifier_type._from_saved(model_file.decode_as(saved_type))


def load_any_model(path: str | Path) -> TableModel | TableClassifier:
    """Load a table model or a classifier, whichever the file at `path` holds."""
    model_file = read_model_file(path)
    if model_file.holds_classifier:
        return decode_classifier(model_file)
    return build_model(model_file.decode_as(FittedState))
