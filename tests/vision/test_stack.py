import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC
from sklearn.utils import estimator_checks

import itp
from itp.estimators import load_classifier
from itp.estimators.model_selection import split_inner_folds
from itp.vision import StackedClassifier, Tab2VisualClassifier
from itp.vision.meta_learners import META_LEARNERS

CNN = ("cnn", Tab2VisualClassifier(backbone="resnet18.a1_in1k"))


def make_patients(row_count, seed=0):
    rng = np.random.default_rng(seed)
    fever, ward = rng.normal(37.5, 1, row_count).round(1), rng.choice(["east", "west", "north"], row_count)
    outcome = np.where(fever + (ward == "east") + rng.normal(0, 0.3, row_count) > 37.8, "ill", "well")
    columns = {
        "patient_id": [f"P-{seed}{row:04}" for row in range(row_count)],
        "fever": fever,
        "ward": ward,
        "age": np.where(rng.random(row_count) < 0.1, np.nan, rng.integers(20, 90, row_count)),
        "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 400, row_count), "D"),
    }
    return pd.DataFrame(columns, index=rng.permutation(row_count)), pd.Series(outcome, name="outcome")


def make_quick_stack(*members, **settings):
    return StackedClassifier(members, effort="quick", **settings)


@pytest.fixture(scope="module")
def stack():
    return make_quick_stack(CNN, "masked", "trees", folds=3).fit(*make_patients(150))


@pytest.fixture(scope="module")
def held_out():
    return make_patients(80, seed=1)


@estimator_checks.parametrize_with_checks([make_quick_stack(GaussianNB(), folds=2)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_stack_exposes_member_probabilities_weights_and_importances(stack, held_out):
    member_probabilities = stack.member_proba(held_out[0])
    assert list(member_probabilities) == list(stack.weights_.index) == ["cnn", "masked", "trees"]
    assert all(
        (stack.classes_[probabilities.argmax(1)] == held_out[1]).mean() > 0.7
        for probabilities in member_probabilities.values()
    )
    assert (stack.weights_.min() >= 0, stack.weights_.sum()) == (True, pytest.approx(1))
    assert held_out[0].columns[stack.feature_importances_.argmax()] == "fever"


def test_soft_and_hard_votes_match_definitions(stack, held_out):
    member_probabilities = np.array(list(stack.member_proba(held_out[0]).values()))
    assert stack.recombined("soft").predict_proba(held_out[0]) == pytest.approx(member_probabilities.mean(0))
    majority = stack.classes_[(member_probabilities.argmax(2).sum(0) >= 2).astype(int)]
    assert (stack.recombined("hard").predict(held_out[0]) == majority).all()


def test_tied_vote_goes_to_more_confident_member():
    confident_member = DummyClassifier(strategy="constant", constant=1)
    vote = make_quick_stack(("unsure", DummyClassifier()), ("sure", confident_member), combine="hard").fit(
        np.eye(3), [0, 0, 1]
    )
    assert vote.predict(np.eye(3)).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "combiner", [("soft",), ("hard",), *(("stack", final) for final in META_LEARNERS)], ids="-".join
)
def test_every_combiner_is_accurate_and_round_trips_through_file(stack, held_out, combiner, tmp_path):
    fitted = stack.recombined(*combiner)
    fitted.save(tmp_path / "stack.itp")
    loaded = load_classifier(tmp_path / "stack.itp")
    assert loaded.score(*held_out) > 0.8
    assert loaded.predict_proba(held_out[0]) == pytest.approx(fitted.predict_proba(held_out[0]), abs=1e-5)
    assert loaded.predict_proba(held_out[0][:0]).shape == (0, 2)
    assert (loaded.label_, loaded.schema_, loaded.combine) == ("outcome", stack.schema_, combiner[0])
    pd.testing.assert_series_equal(loaded.weights_, fitted.weights_)


def test_stack_file_names_its_loader_and_stores_no_ids(stack, tmp_path):
    stack.save(tmp_path / "stack.itp")
    assert b"P-0" not in (tmp_path / "stack.itp").read_bytes()
    for load in (itp.load, itp.Classifier.load):
        with pytest.raises(itp.InputError, match=r"StackedClassifier\.load"):
            load(tmp_path / "stack.itp")


def test_external_members_fit_but_cannot_be_saved(held_out, tmp_path):
    by_name = make_pipeline(make_column_transformer((OneHotEncoder(), ["ward"])), LogisticRegression())
    fitted = make_quick_stack(LogisticRegression(), ("svm", LinearSVC()), ("wards", by_name)).fit(*make_patients(150))
    assert fitted.score(*held_out) > 0.8
    assert fitted.weights_["LogisticRegression"] > fitted.weights_["wards"]
    with pytest.raises(itp.InputError, match="the member 'LogisticRegression' is a third-party estimator"):
        fitted.save(tmp_path / "stack.itp")
    assert not list(tmp_path.iterdir())


def test_external_final_estimator_fits_but_cannot_be_saved(stack, held_out, tmp_path):
    fitted = stack.recombined(final_estimator=GaussianNB())
    assert fitted.score(*held_out) > 0.8
    with pytest.raises(itp.InputError, match="its final estimator"):
        fitted.save(tmp_path / "stack.itp")


def test_groups_reduce_weight_of_memorizing_member():
    rng = np.random.default_rng(0)
    person, points = np.arange(400) % 100, rng.normal(size=(100, 8))
    labels = points[:, 0] + rng.normal(size=100) > 0
    stack = make_quick_stack(("memory", KNeighborsClassifier(1)), ("line", LogisticRegression()))
    assert clone(stack).fit(points[person], labels[person]).weights_["memory"] > 0.5
    assert stack.fit(points[person], labels[person], groups=[f"p{item}" for item in person]).weights_["memory"] < 0.2


@pytest.mark.usefixtures("short_training")
def test_missing_codes_apply_to_every_member():
    rows, labels = make_patients(60)
    members = ("trees", ("own", itp.Classifier(effort="quick")), GaussianNB())
    fitted = make_quick_stack(*members, combine="soft", missing={"fever": 999}).fit(rows, labels)
    coded, marked = (fitted.member_proba(rows.assign(fever=fever)) for fever in (999.0, "?"))
    assert np.array(list(coded.values())) == pytest.approx(np.array(list(marked.values())))


class FitCountingClassifier(ClassifierMixin, BaseEstimator):
    fits = 0

    def fit(self, X, y):
        FitCountingClassifier.fits += 1
        return self

    def predict(self, X):
        return (X[:, 0] > 0).astype(int)


@pytest.mark.parametrize(("row_count", "combine", "fits"), [(100, "stack", 6), (100, "soft", 1), (12_000, "stack", 2)])
def test_member_fit_count_is_minimal(row_count, combine, fits, monkeypatch):
    monkeypatch.setattr(FitCountingClassifier, "fits", 0)
    points = np.random.default_rng(0).normal(size=(row_count, 1))
    make_quick_stack(FitCountingClassifier(), combine=combine).fit(points, points[:, 0] > 0).recombined("hard")
    assert FitCountingClassifier.fits == fits


@pytest.mark.parametrize("labels", ["ab", "aaa", "aaaaaaab", "ab" * 15 + "cdd"])
@pytest.mark.usefixtures("short_training")
def test_stack_handles_tiny_tables_and_rare_classes(labels):
    rows = make_patients(len(labels))[0]
    fitted = make_quick_stack(CNN, "masked", "trees", folds=2).fit(rows, list(labels))
    for final in META_LEARNERS:
        probabilities = fitted.recombined(final_estimator=final).predict_proba(rows)
        assert probabilities.shape == (len(labels), len(set(labels)))
        assert probabilities.sum(1) == pytest.approx(1)
        assert probabilities.max(0).min() > 0.01


@pytest.mark.parametrize("seed", range(40))
def test_folds_keep_groups_intact_and_every_class_in_training(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([3, 25, 60, 200, 3000]))
    codes = np.unique(rng.geometric(0.6, row_count), return_inverse=True)[1]
    groups = pd.factorize(rng.geometric(rng.choice([0.9, 0.3, 0.02]), row_count))[0] if seed % 2 else None
    folds = split_inner_folds(codes, groups, rng.choice([None, 2, 7]), rng)
    assert set(folds) - {-1} == set(range(folds.max() + 1))
    assert all(set(codes[folds != fold]) == set(codes) for fold in range(folds.max() + 1))
    if groups is not None:
        assert pd.Series(folds).groupby(groups).nunique().max() == 1
    elif row_count >= 60:
        assert (folds >= 0).sum() > 0.9 * min(row_count, 1000)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"members": []}, "must be a list"),
        ({"members": "trees"}, "must be a list"),
        ({"members": ["tree"]}, "'cnn', 'masked', 'trees'"),
        ({"members": ["trees", "trees"]}, "Two members"),
        ({"members": [GaussianNB]}, "must be a scikit-learn classifier"),
        ({"members": [LinearRegression()]}, "must be a scikit-learn classifier"),
        ({"combine": "vote"}, "combine must be"),
        ({"final_estimator": "rf"}, "final_estimator must be"),
        ({"folds": 1}, "folds must be"),
    ],
)
def test_invalid_parameters_are_rejected(settings, message):
    with pytest.raises(itp.InputError, match=message):
        StackedClassifier(**settings).fit(*make_patients(30))


def test_invalid_groups_and_recombination_are_rejected():
    with pytest.raises(itp.InputError, match="one value for each of the 30 rows"):
        make_quick_stack("trees").fit(*make_patients(30), groups=[1, 2])
    with pytest.raises(itp.InputError, match="needs out-of-fold probabilities"):
        make_quick_stack("trees", combine="soft").fit(*make_patients(30)).recombined("stack")


def test_nested_stack_round_trips_through_file(tmp_path):
    rows, labels = make_patients(40)
    fitted = make_quick_stack(make_quick_stack("trees", combine="soft"), combine="soft").fit(rows, labels)
    fitted.save(tmp_path / "stack.itp")
    assert load_classifier(tmp_path / "stack.itp").predict_proba(rows) == pytest.approx(fitted.predict_proba(rows))
