"""Handling of unusual labels, total rows and groups, across all classifiers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import log_loss

import itp
from itp.vision import BarEncoder, ImageClassifier, StackedClassifier, Tab2VisualClassifier, heads

CNN = Tab2VisualClassifier(backbone="resnet18.a1_in1k")
CLASSIFIERS = {
    "masked": itp.Classifier(effort="quick"),
    "cnn": CNN,
    "cnn in blocks": CNN,
    "layers": clone(CNN).set_params(hidden=(32,), epochs=8),
    "search": clone(CNN).set_params(search=1),
    "vote": StackedClassifier([CNN], combine="soft"),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_duplicates_within_group_cause_no_overconfidence(name, monkeypatch):
    monkeypatch.setattr(heads, "MAX_BLOCK_ROWS", 150 if name == "cnn in blocks" else 4000)
    rng = np.random.default_rng(0)
    people, labels, person = rng.normal(size=(260, 4)), rng.integers(2, size=260), np.arange(240) % 60
    classifier = clone(CLASSIFIERS[name]).fit(people[person], labels[person], groups=person)
    assert log_loss(labels[60:], classifier.predict_proba(people[60:])) < 0.8  # chance level is 0.69


@pytest.mark.parametrize("name", ["masked", "cnn", "vote"])
@pytest.mark.parametrize("total_row_label", ["Total", None])
def test_total_row_is_excluded_from_classes(name, total_row_label, tmp_path):
    (tmp_path / "rows.csv").write_text("shop,sold\n" + "a,1\nb,9\n" * 4 + "Total,40\n")
    classifier = clone(CLASSIFIERS[name]).fit(
        itp.read_table(tmp_path / "rows.csv"), ["low", "high"] * 4 + [total_row_label]
    )
    assert (classifier.classes_.tolist(), classifier.n_rows_) == (["high", "low"], 8)


@pytest.mark.parametrize(
    ("classes", "loaded"),
    [
        (np.array([b"no", b"yes"]), ["no", "yes"]),
        (np.array([1, 2], "timedelta64[D]"), ["1 days", "2 days"]),
        (np.array(["2024-01-01", "2024-02-01"], "datetime64[ns]"), pd.to_datetime(["2024-01-01", "2024-02-01"])),
    ],
    ids=["bytes", "durations", "dates"],
)
def test_unusual_class_dtypes_load_from_file(classes, loaded, tmp_path):
    rows = np.array([[0.0], [1.0]] * 5)
    clone(CNN).fit(rows, np.tile(classes, 5)).save(tmp_path / "model.itp")
    classifier = itp.load_classifier(tmp_path / "model.itp")
    assert list(classifier.predict(rows[:2])) == list(loaded)
    assert classifier.attributions(rows[:1], loaded[1]).targets[0] == loaded[1]


@pytest.mark.parametrize("blank", ["", " ", "?"])
def test_blank_label_is_rejected(blank):
    with pytest.raises(itp.InputError, match=r"blank .* at position 2"):
        itp.Classifier().fit(np.eye(3), ["a", "b", blank])


def test_schema_options_on_nested_encoder_are_rejected():
    with pytest.raises(itp.InputError, match="to the classifier"):
        ImageClassifier(BarEncoder(missing={0: 999})).fit(np.eye(2), [0, 1])
