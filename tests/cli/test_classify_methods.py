"""The non-default methods of `itp classify`, and its HTML report."""

import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm

from itp.cli.classify_report import compute_calibration_curve
from itp.estimators import load_classifier

pytestmark = pytest.mark.usefixtures("short_training")

RESNET = "--backbone resnet18.a1_in1k"
MARKUP_COLUMN = "<script>x</script>"


@pytest.fixture
def base_arguments(tmp_path):
    rng = np.random.default_rng(0)
    fever = rng.normal(37.5, 1, 90).round(1)
    outcome = np.where(fever + rng.normal(0, 0.3, 90) > 37.5, '<img src="ill">', "well")
    columns = {
        "fever": fever,
        MARKUP_COLUMN: rng.choice(["<b>", "&"], 90),
        "age": rng.integers(20, 90, 90),
        "outcome": outcome,
    }
    pd.DataFrame(columns).assign(person=np.arange(90) // 2).to_csv(tmp_path / "data.csv", index=False)
    return ["classify", "data.csv", "--label", "outcome", "--group", "person", "--effort", "quick"]


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.words = set(), [], []
        self.feed(Path(path).read_text())
        self.text = " ".join(" ".join(self.words).split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, base_arguments):
        self.words.append(base_arguments)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        (
            f"tab2visual {RESNET} --augment a1 --techniques blur,noise --bar-rows 2 --size 32",
            {"rows": 2, "size": 32, "techniques": ["blur", "noise"]},
        ),
        (f"image {RESNET} --encoders IGTD,bars --size 32", {"size": 32}),
        ("hard-vote --members trees", {"combine": "hard"}),
        ("soft-vote --members trees --members masked", {"combine": "soft"}),
        (f"stack {RESNET} --members cnn,trees --final forest", {"combine": "stack", "final_estimator": "forest"}),
    ],
    ids=lambda case: case.split()[0] if isinstance(case, str) else "",
)
def test_each_method_saves_inspects_and_predicts(run_cli, base_arguments, options, settings, tmp_path):
    method, *method_options = options.split()
    fitted = run_cli(
        *base_arguments, "--method", method, *method_options, "--folds", 0, "-o", "m.itp", "--predict", "data.csv"
    )
    assert fitted.status == 0, fitted.output_text
    predictions = pd.read_csv("data.predicted.csv")
    assert (predictions["predicted_outcome"] == predictions["outcome"]).mean() > 0.8
    reloaded = run_cli("classify", "data.csv", "--model", "m.itp", "--predictions", "-")
    assert reloaded.out == (tmp_path / "data.predicted.csv").read_text()
    parameters = load_classifier("m.itp").get_params()
    assert {name: parameters[name] for name in settings} == settings
    summary = json.loads(run_cli("inspect", "m.itp", "--json").out)
    assert (summary["method"], summary["label"], summary["rows"]) == (method, "outcome", 90)
    assert f"Its method is {method}" in run_cli("inspect", "m.itp").output_text
    assert "itp classify" in run_cli("fill", "data.csv", "--model", "m.itp").err


def test_weights_load_from_local_directory(run_cli, base_arguments, tmp_path):
    timm.models.save_for_hf(timm.create_model("resnet18.a1_in1k", pretrained=True), tmp_path / "own")
    options = ("--method", "tab2visual", "--folds", 2)
    from_directory = run_cli(*base_arguments, *options, "--weights", "own")
    assert (from_directory.status, from_directory.out) == (0, run_cli(*base_arguments, *options, *RESNET.split()).out)


def test_stack_report_lists_members_and_attributions(run_cli, base_arguments):
    result = run_cli(*base_arguments, "--method", "stack", *RESNET.split(), "--folds", 2, "--report", "r.html")
    page, auc = ReportParser("r.html"), re.search(r"AUC (\S+)", result.output_text)[1]
    assert f"AUC {auc} baseline 0.500" in page.text
    assert re.search(rf"cnn \d+% .* masked \d+% .* trees \d+% .* together 100% {auc}", page.text)
    assert "The CNN's attributions fever" in page.text
    assert "Tree importances fever" in page.text
    assert MARKUP_COLUMN in page.text
    assert not page.tags & {"script", "img", "link"}
    assert page.links
    assert all(link.startswith("data:image/png;base64,") for link in page.links)


def test_default_method_works_without_vision_extra(base_arguments, tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["cv2", "timm", "optuna", "matplotlib", "torchvision", "PIL"]))
from itp.cli import main
assert main({base_arguments} + "--folds 2 --report r.html -o m.itp".split()) == 0
assert main("classify data.csv --model m.itp".split()) == 0
assert main({base_arguments} + ["--method", "stack"]) == 2
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "needs the extra 'vision'" in result.stderr
    page = ReportParser(tmp_path / "r.html")
    assert "Shuffling a column fever" in page.text
    confusion_counts = re.search(
        r'Predicted → .* <img src="ill"> (\d+) (\d+) well (\d+) (\d+) Counts', page.text
    ).groups()
    correct_count, total = int(confusion_counts[0]) + int(confusion_counts[3]), sum(map(int, confusion_counts))
    assert (total, f"Accuracy {correct_count / total:.1%}" in page.text) == (90, True)
    assert not page.links


@pytest.mark.parametrize("row_count", [2, 30, 5000])
def test_calibration_curve_of_calibrated_probabilities_is_diagonal(row_count):
    rng = np.random.default_rng(row_count)
    probabilities = rng.beta(0.5, 1, row_count)
    predicted_rate, observed_rate = compute_calibration_curve(rng.random(row_count) < probabilities, probabilities)
    assert (np.diff(predicted_rate) > 0).all()
    assert np.abs(predicted_rate - observed_rate).max() < 7 / row_count**0.5
