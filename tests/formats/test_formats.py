"""A model file saved by any release loads whole, and reproduces the predictions that it gave then.

Each directory here holds the files of one format, and never changes once released. For a new format, raise
`itp.serialization.FORMAT_VERSION`, add a step to `itp.migrations`, and run this file as a script.
"""

import json
import shutil
from contextlib import chdir
from dataclasses import dataclass, fields
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest

import itp
from itp import serialization, vision
from itp.migrations import migrate_structure
from itp.serialization import FORMAT_VERSION, write_model
from itp.stored import CLASS_BY_TAG, TAG_BY_CLASS

ROOT = Path(__file__).resolve().parent
FEATURES = ["product", "price", "weight"]
DIRECTORIES = sorted(path.parent for path in ROOT.glob("*/answers.json"))


def get_stored_fields():
    for module in ("model", "estimators", "vision.classifiers", "vision.stack"):  # they register every stored class
        import_module(f"itp.{module}")
    return {tag: [field.name for field in fields(cls)] for tag, cls in sorted(CLASS_BY_TAG.items())}


def read_rows(directory):
    return pd.read_csv(directory / "rows.csv", parse_dates=["day"])


def compute_predictions(directory):
    model, rows = itp.load(directory / "model.itp"), read_rows(directory)[:12]
    probabilities = itp.Classifier.load(directory / "classifier.itp").predict_proba(rows[["price", "weight"]])
    visual = {}
    if (directory / "stack.itp").exists():
        stack, features = itp.load_classifier(directory / "stack.itp"), rows[FEATURES]
        visual = {f"member {name}": probs[:, 0].tolist() for name, probs in stack.member_proba(features).items()}
        visual["stack"] = stack.predict_proba(features)[:, 0].tolist()
        visual["bars body"] = (
            itp.load(directory / "bars.itp").fill(features, ["weight"], estimate="mean")["weight"].tolist()
        )
        visual["images"] = vision.TINTO.load(directory / "encoder.itp").transform(features).mean((1, 2, 3)).tolist()
    return visual | {
        "weight": model.fill(rows, ["weight"], estimate="mean")["weight"].tolist(),
        "total": model.fill(rows.drop(columns="total"))["total"].tolist(),
        "typed": [model.suggest(row)["weight"][0].high for row in rows.loc[:, :"total"].to_dict("records")],
        "p_empty": model.predict(rows, ["reason", "returned"])["p_empty"].tolist(),
        "wrong": model.verify(rows.assign(total=rows["total"] * 10)).scores["total"].tolist(),
        "classes": probabilities[:, 0].tolist(),
    }


@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda directory: directory.name)
def test_released_file_gives_its_recorded_predictions(directory):
    actual = compute_predictions(directory)
    for task, expected in json.loads((directory / "answers.json").read_text()).items():
        np.testing.assert_allclose(actual[task], expected, rtol=0.01, atol=0.01, err_msg=task)


def test_stored_classes_change_only_with_the_format():
    released, current = json.loads((ROOT / str(FORMAT_VERSION) / "fields.json").read_text()), get_stored_fields()
    assert {name: current.get(name) for name in released} == released


@pytest.mark.parametrize("version", [1, 2])
def test_every_released_class_and_field_migrates_to_a_current_one(version):
    current = get_stored_fields()
    for name, field_names in json.loads((ROOT / str(version) / "fields.json").read_text()).items():
        [(tag, content)] = migrate_structure({name: dict.fromkeys(field_names)}, version).items()
        assert len(content) == len(field_names)
        assert set(content) <= set(current[tag])


def test_unknown_stored_type_is_named_in_the_error(tmp_path, monkeypatch):
    @dataclass
    class FutureRule:
        strength: int

    state = itp.load(ROOT / "2" / "model.itp").state
    state.engine.rules.rules.append(FutureRule(1))
    monkeypatch.setitem(TAG_BY_CLASS, FutureRule, "engine.future_rule")
    write_model(state, tmp_path / "model.itp")
    with pytest.raises(itp.InputError, match=r"type 'engine\.future_rule'.*Upgrade itp"):
        itp.load(tmp_path / "model.itp")


def test_classifier_file_is_opened_once(monkeypatch):
    paths, safe_open = [], serialization.safe_open
    monkeypatch.setattr(serialization, "safe_open", lambda path, kind: paths.append(path) or safe_open(path, kind))
    assert isinstance(itp.load_classifier(ROOT / "2" / "classifier.itp"), itp.Classifier)
    assert len(paths) == 1


def write_vision_models(directory, features, labels):
    import timm

    itp.TableModel(body="bars", effort="quick").fit(features).save(directory / "bars.itp")
    vision.TINTO().fit(features).save(directory / "encoder.itp")
    with TemporaryDirectory() as scratch, chdir(scratch):
        # A tiny network with random weights keeps the files small.
        timm.models._hub.save_for_hf(timm.create_model("test_resnet"), "tiny", safe_serialization=True)
        images = vision.ImageClassifier(["bie", "distance", "igtd"], backbone="tiny", hidden=(8,), techniques="mixup")
        members = [("bars", vision.Tab2VisualClassifier(backbone="tiny")), ("images", images), "masked", "trees"]
        vision.StackedClassifier(members, effort="quick").fit(features, labels).save(directory / "stack.itp")


def write_format_directory():
    directory, rng, count = ROOT / str(FORMAT_VERSION), np.random.default_rng(0), 150
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    product, quantity, returned = rng.integers(0, 4, count), rng.integers(1, 9, count), rng.random(count) < 0.3
    price = np.array([2.5, 4.0, 19.9, 7.25])[product]
    table = {
        "id": [f"SO-{number:04}" for number in range(count)],
        "day": pd.Timestamp("2025-01-01") + pd.to_timedelta(rng.integers(0, 400, count), "D"),
        "product": np.array(["pen", "pad", "lamp", "mug"])[product],
        "price": price,
        "quantity": quantity,
        "total": (price * quantity).round(2),
        "weight": (quantity * (product + 1) * rng.lognormal(0, 0.1, count)).round(2),
        "returned": returned,
        "reason": np.where(returned, rng.choice(["late", "broken"], count), None),
    }
    pd.DataFrame(table).to_csv(directory / "rows.csv", index=False)
    rows = read_rows(directory)
    itp.TableModel().fit(rows).save(directory / "model.itp")
    itp.Classifier(effort="quick").fit(rows[["price", "weight"]], rows["quantity"] > 4).save(
        directory / "classifier.itp"
    )
    write_vision_models(directory, rows[FEATURES], rows["quantity"] > 4)
    (directory / "answers.json").write_text(json.dumps(compute_predictions(directory)) + "\n")
    (directory / "fields.json").write_text(json.dumps(get_stored_fields()) + "\n")


if __name__ == "__main__":
    write_format_directory()
