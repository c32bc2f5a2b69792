"""The scikit-learn estimators."""

from itp.estimators.imputer import Imputer
from itp.estimators.loading import load_classifier
from itp.estimators.supervised import Classifier, Regressor

__all__ = ["Classifier", "Imputer", "Regressor", "load_classifier"]
