import json
import re

import numpy as np
import pandas as pd
import pytest

import itp
from itp.cli import main
from itp.columns.frames import InputFrame
from itp.estimators.model_selection import make_labelled_dataset

QUICK = ("--effort", "quick")


def make_patients(row_count, seed=0):
    rng = np.random.default_rng(seed)
    fever = rng.normal(37.5, 1, row_count).round(1)
    outcome = np.where(fever + rng.normal(0, 0.3, row_count) > 37.5, "ill", "well")
    return pd.DataFrame({"fever": fever, "ward": rng.choice(["east", "west"], row_count), "outcome": outcome})


def parse_auc(result):
    assert result.status == 0, result.output_text
    return [float(number) for number in re.search(r"AUC (\S+) 0.500 (\S+) to (\S+)", result.output_text).groups()]


@pytest.fixture
def data_path(tmp_path):
    make_patients(120).to_csv(tmp_path / "data.csv", index=False)
    return "data.csv"


@pytest.fixture(scope="module")
def classifier_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    make_patients(120).to_csv(directory / "data.csv", index=False)
    arguments = [
        str(directory / "data.csv"),
        "--label",
        "outcome",
        "--folds",
        "0",
        "-o",
        str(directory / "m.itp"),
        *QUICK,
    ]
    assert main(["classify", *arguments]) == 0
    return directory / "m.itp"


@pytest.mark.usefixtures("short_training")
def test_cross_validation_reports_metrics_and_baseline(run_cli, data_path, tmp_path):
    result = run_cli("classify", data_path, "--label", "Outcome", "--folds", 3, *QUICK)
    auc, low, high = parse_auc(result)
    assert 0.85 < low < auc < high <= 1
    assert f"{make_patients(120)['outcome'].value_counts(normalize=True).max():.1%}" in result.output_text
    assert [path.name for path in tmp_path.iterdir()] == [data_path]


def test_group_folds_prevent_leakage_from_duplicate_rows(run_cli):
    rng = np.random.default_rng(0)
    people = pd.DataFrame(rng.normal(size=(40, 4)).round(3)).assign(person=range(40), coin=rng.integers(0, 2, 40))
    pd.concat([people] * 6).to_csv("data.csv", index=False)
    options = ("--label", "coin", "--folds", 3, *QUICK)
    assert parse_auc(run_cli("classify", "data.csv", *options))[0] > 0.9
    assert parse_auc(run_cli("classify", "data.csv", "--group", "person", *options))[0] < 0.7


def test_row_counter_does_not_leak_sorted_label(run_cli):
    make_patients(100).assign(outcome=np.repeat([0, 1], 50)).to_csv("data.csv", index_label="n")
    result = run_cli("classify", "data.csv", "--label", "outcome", "--folds", 2, *QUICK)
    assert parse_auc(result)[0] < 0.7
    assert "Not used: n (id)" in result.output_text


@pytest.mark.usefixtures("short_training")
def test_leave_one_out_with_singleton_class(run_cli):
    rows = make_patients(8).assign(site=[1, 2] * 4)
    rows.loc[0, "outcome"] = "rare"
    rows.to_csv("data.csv", index=False)
    output = run_cli("classify", "data.csv", "--label", "outcome", "--leave-one-out", *QUICK).output_text
    assert "leaving out each row" in output
    assert "All rows of the class rare lay in one fold" in output
    grouped = run_cli("classify", "data.csv", "--label", "outcome", "--leave-one-out", "--group", "site", *QUICK)
    assert "leaving out each group" in grouped.output_text


@pytest.mark.usefixtures("short_training")
def test_unlabelled_rows_are_excluded_from_training_but_predicted(run_cli, read_csv_text):
    truth = make_patients(120).assign(outcome=lambda rows: np.where(rows["outcome"] == "ill", "1", "0"))
    rows = truth.assign(outcome=["?", *[""] * 19, *truth["outcome"][20:]])
    rows.to_csv("data.csv", index=False)
    result = run_cli("classify", "data.csv", "--label", "outcome", "--folds", 0, "--predict", "data.csv", *QUICK)
    assert "2 classes, learned from 100 rows" in result.output_text
    predictions = read_csv_text("data.predicted.csv")
    assert list(predictions.columns[3:]) == ["predicted_outcome", "p_0", "p_1"]
    assert predictions["outcome"].tolist() == rows["outcome"].tolist()
    assert ((predictions["predicted_outcome"] == "1") == (truth["fever"] > 37.5))[:20].mean() > 0.75


def test_saved_classifier_matches_freshly_fitted(run_cli, data_path, classifier_path, tmp_path, read_csv_text):
    (tmp_path / "new.csv").write_text("WARD;p_ill;Fever\neast;007;39,50\nnorth;;36,00\n")
    run_cli("classify", data_path, "--label", "outcome", "--folds", 0, "--predict", "new.csv", *QUICK)
    saved = run_cli("classify", "new.csv", "--model", classifier_path, "--predictions", "-")
    assert saved.out == (tmp_path / "new.predicted.csv").read_text()
    assert saved.out.splitlines()[1].startswith("east;007;39,50;ill;")
    predictions = pd.read_csv("new.predicted.csv", sep=";", decimal=",")
    assert predictions["predicted_outcome"].tolist() == ["ill", "well"]
    assert (predictions["p_ill_"] + predictions["p_well"]).tolist() == pytest.approx([1, 1], abs=1e-3)


def test_inspect_describes_classifier(run_cli, classifier_path):
    assert "A classifier of outcome, learned from 120 rows" in run_cli("inspect", classifier_path).output_text
    assert json.loads(run_cli("inspect", classifier_path, "--json").out)["classes"] == ["ill", "well"]


def test_wrong_model_type_error_names_correct_command(run_cli, data_path, classifier_path, model_path):
    assert "itp classify" in run_cli("fill", data_path, "--model", classifier_path).err
    assert "itp fill" in run_cli("classify", data_path, "--model", model_path).err


def test_missing_feature_error_names_column(run_cli, classifier_path):
    make_patients(5).drop(columns="fever").to_csv("new.csv", index=False)
    result = run_cli("classify", "new.csv", "--model", classifier_path)
    assert (result.status, "'fever'" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--label"),
        ("--label outcom", "Did you mean 'outcome'"),
        ("--label fever", "too many for class labels"),
        ("--label outcome --missing outcome=ill", "one class"),
        ("--label outcome --group outcome", "same column"),
        ("--label outcome --group ward", "2 groups for 5 folds"),
        ("--label outcome --folds 1", "at least 2"),
        ("--label outcome --folds 3 --leave-one-out", "either"),
        ("--label outcome --folds 0", "nothing to do"),
        ("--label outcome --predictions out.csv", "--predict NEW"),
        ("--label outcome -o data.csv", "would replace"),
        ("--label outcome --model m.itp", "does not go with --model"),
        ("--model m.itp --method stack", "--method does not go with --model"),
        ("--model m.itp --report r.html", "--report does not go with --model"),
        ("--label outcome --folds 0 -o m.itp --report r.html", "holds none out"),
        ("--label outcome --report data.csv", "would replace"),
        ("--label outcome --augment 2", "--augment does not go with --method masked"),
        ("--label outcome --method tab2visual --encoders igtd", "--encoders does not go with --method tab2visual"),
        ("--label outcome --method image --bar-rows 2", "--bar-rows does not go with --method image"),
        ("--label outcome --method soft-vote --final forest", "It is for stack."),
        ("--label outcome --method stack --members masked,trees --search 3", "--search is for the member cnn"),
        ("--label outcome --method stack --members masked,tres", "not 'tres'"),
        ("--label outcome --method image --training scratch --search 3", "--search does not go with --training"),
        ("--label outcome --method image --training scratch --weights .", "--weights does not go with --training"),
        ("--label outcome --method image --epochs 3", "--epochs does not go with a frozen"),
        ("--label outcome --method image --backbone resnet18 --weights .", "either --backbone or --weights"),
        ("--label outcome --method image --weights nowhere", "no folder"),
        ("--label outcome --method image --encoders igdt", "igtd"),
        ("--label outcome --method tab2visual --augment 12", "augment"),
        ("--label outcome --method tab2visual --techniques flop", "flop"),
    ],
)
def test_invalid_options_are_rejected(run_cli, data_path, options, message):
    result = run_cli("classify", data_path, *options.split())
    assert result.status == 2
    assert message in result.err


def test_question_mark_is_masked_while_blank_is_informative(run_cli, tmp_path):
    built = np.random.default_rng(0).integers(1950, 2020, 150).astype(str)
    rows = pd.DataFrame({"garage": np.where(np.arange(150) % 2, built, ""), "sold": ["2024-01-31", "2024-02-29"] * 75})
    rows.to_csv("data.csv", index=False)
    (tmp_path / "new.csv").write_text("garage,note\n,a\n?,b\n1990,c\n")
    options = ("--label", "sold", "--folds", 0, "--predict", "new.csv", "--predictions", "out.csv", *QUICK)
    assert run_cli("classify", "data.csv", *options).status == 0
    empty, unknown, observed = pd.read_csv("out.csv")["p_2024-01-31"]
    assert empty > 0.9 > unknown > 0.1 > observed
    rows.replace("", "?").to_csv("data.csv", index=False)
    examples = make_labelled_dataset(itp.read_table("data.csv"), "sold", None, {}, {})
    assert examples.schema.align_rows(InputFrame.from_data(examples.frame)).target_mask.sum() == 75
