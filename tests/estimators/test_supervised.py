import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import itp


def make_classifier(**options):
    return itp.Classifier(effort="quick", **options)


def make_regressor(**options):
    return itp.Regressor(effort="quick", **options)


@pytest.fixture(scope="module")
def height_labels(people):
    return pd.Series(np.where(people["height"] > 170, "tall", "short"), people.index, name="build")


@pytest.fixture(scope="module")
def fitted_classifier(people_with_gaps, height_labels):
    return itp.Classifier().fit(people_with_gaps[:220], height_labels[:220])


def test_string_labels_are_learned_from_mixed_frame_with_gaps(fitted_classifier, people_with_gaps, height_labels):
    assert fitted_classifier.classes_.tolist() == ["short", "tall"]
    assert fitted_classifier.score(people_with_gaps[220:], height_labels[220:]) > 0.9


def test_predict_proba_is_independent_of_batch(fitted_classifier, people_with_gaps):
    row_by_row = np.vstack([fitted_classifier.predict_proba(people_with_gaps[row : row + 1]) for row in range(20)])
    np.testing.assert_allclose(row_by_row, fitted_classifier.predict_proba(people_with_gaps)[:20], atol=1e-5)


def test_empty_unseen_and_blank_rows_are_predicted(fitted_classifier, people):
    assert fitted_classifier.predict_proba(people[:0]).shape == (0, 2)
    assert fitted_classifier.predict(people[:2].assign(city="Rome", height=[150, 190], weight=np.inf)).tolist() == [
        "short",
        "tall",
    ]
    assert fitted_classifier.predict_proba(people[:1].mask(np.ones((1, 8), bool))).min() > 0.01


def test_saved_classifier_reproduces_predictions(fitted_classifier, people_with_gaps, tmp_path):
    fitted_classifier.save(tmp_path / "build.itp")
    loaded = itp.Classifier.load(tmp_path / "build.itp")
    np.testing.assert_array_equal(
        loaded.predict_proba(people_with_gaps), fitted_classifier.predict_proba(people_with_gaps)
    )
    np.testing.assert_array_equal(loaded.predict(people_with_gaps), fitted_classifier.predict(people_with_gaps))
    assert loaded.feature_names_in_.tolist() == people_with_gaps.columns.tolist()
    assert b"secret remark" not in (tmp_path / "build.itp").read_bytes()


def test_load_in_new_process_identifies_classifier_file(fitted_classifier, tmp_path):
    fitted_classifier.save(tmp_path / "build.itp")
    command = [sys.executable, "-c", "import itp, sys; itp.load(sys.argv[1])", str(tmp_path / "build.itp")]
    assert "holds a classifier" in subprocess.run(command, capture_output=True, text=True, check=False).stderr


def test_frequent_missingness_is_used_as_feature():
    rng = np.random.default_rng(0)
    sick = rng.random(200) < 0.5
    frame = pd.DataFrame({"test": np.where(sick, rng.normal(size=200), np.nan), "noise": rng.normal(size=200)})
    assert make_classifier().fit(frame[:150], sick[:150]).score(frame[150:], sick[150:]) > 0.95


@pytest.mark.parametrize("name", ["x", "label", "y"])
def test_unique_integer_feature_is_used_regardless_of_name(name):
    frame = pd.DataFrame({name: np.random.default_rng(0).permutation(120)})
    high, triple = (frame[name] >= 60).rename(name), (3 * frame[name]).rename(name)
    assert make_classifier().fit(frame[:90], high[:90]).score(frame[90:], high[90:]) > 0.9
    assert make_regressor().fit(frame[:90], triple[:90]).score(frame[90:], triple[90:]) > 0.99


def test_id_column_is_excluded_from_features(people):
    first_half = people["customer_id"] < 5150
    model = make_classifier().fit(people, first_half)
    np.testing.assert_array_equal(model.predict_proba(people.assign(customer_id=0)), model.predict_proba(people))
    assert make_classifier(kinds={"customer_id": "number"}).fit(people, first_half).score(people, first_half) > 0.95


@pytest.mark.parametrize("row_count", [2, 5, 30])
def test_fit_with_one_row_per_class(row_count):
    table, labels = np.random.default_rng(0).normal(size=(row_count, 5)), np.arange(row_count)
    model = make_classifier().fit(table, labels)
    np.testing.assert_allclose(model.predict_proba(table).sum(1), 1)
    assert model.score(table, labels) > 0.7


def test_hundreds_of_classes_are_distinguished():
    rng = np.random.default_rng(0)
    centres, labels = rng.normal(size=(270, 12)), np.arange(270 * 5) % 270
    model = make_classifier().fit(centres[labels] + rng.normal(0, 0.1, (len(labels), 12)), labels)
    assert (model.predict(centres) == np.arange(270))[255:].mean() > 0.8


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["a", None] * 5, "blank"), (np.linspace(0, 1, 10), "Regressor"), (pd.Series(["a", 1] * 5), "mixes text")],
)
def test_invalid_class_labels_are_rejected(labels, message):
    with pytest.raises(itp.InputError, match=message):
        make_classifier().fit(np.eye(10), labels)


@pytest.mark.parametrize("dtype", ["category", "Int64", "boolean", "string"])
@pytest.mark.usefixtures("short_training")
def test_pandas_label_dtypes_are_supported(people, dtype):
    labels = (people["height"] > 170).astype(int).astype(dtype)
    model = make_classifier().fit(people[["height"]], labels)
    assert (model.predict(people[["height"]]) == labels).mean() > 0.95


@pytest.mark.usefixtures("short_training")
def test_polars_input_is_supported(people, people_with_gaps):
    frame = pl.from_pandas(people_with_gaps.drop(columns="weight"))
    assert make_regressor().fit(frame, pl.Series(people["weight"])).score(frame, people["weight"]) > 0.75
    assert make_classifier().fit(frame, pl.Series(people["city"])).score(frame, people["city"]) > 0.85


@pytest.mark.usefixtures("short_training")
def test_classifier_works_after_imputer_in_grid_search(people_with_gaps, height_labels):
    pipeline = make_pipeline(itp.Imputer(effort="quick"), make_classifier())
    search = GridSearchCV(pipeline, {"classifier__random_state": [1, 2]}, cv=2, refit=False, error_score="raise")
    assert search.fit(people_with_gaps, height_labels).best_score_ > 0.85
