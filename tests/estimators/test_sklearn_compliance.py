"""scikit-learn's estimator checks, including those that `parametrize_with_checks` omits."""

from dataclasses import replace
from unittest.mock import patch

import pytest
from sklearn.utils import estimator_checks as checks

import itp
from itp.engine.training_config import EFFORT_PRESETS

ESTIMATORS = [itp.Imputer(effort="quick"), itp.Classifier(effort="quick"), itp.Regressor(effort="quick")]
OUTPUT_CHECKS = [
    checks.check_get_feature_names_out_error,
    checks.check_transformer_get_feature_names_out,
    checks.check_transformer_get_feature_names_out_pandas,
    checks.check_set_output_transform,
    checks.check_set_output_transform_pandas,
    checks.check_global_output_transform_pandas,
    checks.check_set_output_transform_polars,
    checks.check_global_set_output_transform_polars,
]


@pytest.fixture(autouse=True)
def minimal_training(short_training):
    """Fit one fold model on small batches. The checks fit hundreds of times, and test the interface."""
    preset = replace(EFFORT_PRESETS["quick"], fold_counts=(1, 1, 1), batch_sizes=(32, 32, 32), validation_size=200)
    with patch.dict(EFFORT_PRESETS, quick=preset):
        yield


@checks.parametrize_with_checks(ESTIMATORS)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_column_names_consistency(estimator):
    checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


# These checks fit on frames and transform arrays, and the reverse, which makes scikit-learn warn.
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("check", OUTPUT_CHECKS, ids=lambda check: check.__name__)
def test_output_checks(check):
    check("Imputer", itp.Imputer(effort="quick", add_indicator=True))
