import json
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import brier_score_loss, f1_score, roc_auc_score

import experiments
from experiments.__main__ import main
from experiments.study.classification.analysis import compute_fixed_tables_margins
from experiments.study.classification.baselines import BASELINES
from experiments.study.classification.datasets import iterate_splits
from experiments.study.classification.evaluation import build_classifier, predict_outputs
from experiments.study.classification.metrics import compute_auc, compute_row_aucs, compute_scores
from experiments.study.loader import read_study
from itp.images.views import FAMILIES

CNN = 'backbone = "resnet18.a1_in1k"\nsize = 32\n'
DOMAIN_SHIFT_STUDY = 'table = "patients.csv:ill"\ndomain = "site"\ntrained_on = "Lyon + Paris"\n'
CROSS_VALIDATION_STUDY = """
table = ["patients.csv:ill", "noise.csv:label"]
folds = 3
seed = [0, 1]
method = ["logistic", "lightgbm"]
search = [0, 2]
inner_folds = 2
"""


def make_patients(count, seed=0):
    """Generate `count` patients. The effect of dose is reversed at the site Oslo."""
    rng = np.random.default_rng(seed)
    site, (dose, age, noise) = rng.choice(["Lyon", "Paris", "Oslo"], count), rng.normal(size=(3, count))
    ill = np.where(site == "Oslo", -dose, dose) + 0.3 * noise > 0.3
    columns = {"dose": dose, "age": age, "ward": rng.choice(list("abc"), count), "site": site}
    return pd.DataFrame(columns | {"ill": np.where(ill, "yes", "no")})


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    make_patients(240).to_csv(directory / "patients.csv", index=False)
    make_patients(120).query("site != 'Oslo'").drop(columns="site").to_csv(directory / "clinic.csv", index=False)
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(60, 4)), columns=list("abcd"))
    copies = pd.concat([noise.assign(label=np.arange(60) % 2)] * 4).sort_values("label")
    copies.assign(id=range(240)).to_csv(directory / "noise.csv", index=False)
    return directory


def write_study(directory, text):
    (directory / "study.toml").write_text(f'kind = "classify"\n{text}')
    return directory / "study.toml"


def run_study(directory, data_directory, text):
    common_options = ["--data", str(data_directory), "--out", str(directory / "out"), "--jobs", "1", "--device", "cpu"]
    return main(["run", str(write_study(directory, text)), *common_options])


def run_and_report(directory, data_directory, text):
    assert run_study(directory, data_directory, text) == 0
    assert main(["report", str(directory / "out")]) == 0
    return pd.read_csv(directory / "out" / "trials.csv"), (directory / "out" / "report.md").read_text()


@pytest.fixture(scope="module")
def cross_validation_run(tmp_path_factory, data_directory):
    directory = tmp_path_factory.mktemp("folds")
    return directory, *run_and_report(directory, data_directory, CROSS_VALIDATION_STUDY)


def test_models_learn_without_leakage_from_duplicates_or_row_number(cross_validation_run):
    _, trials, _ = cross_validation_run
    assert len(trials) == 16
    assert (trials.query("method == 'lightgbm' and table == 'patients.csv:ill'")["auc"] > 0.7).all()
    assert (trials.query("table == 'noise.csv:label'")["auc"] < 0.7).all()
    assert trials["auc"].nunique() > 12


def test_report_contains_spread_ranks_and_contrasts_over_tables(cross_validation_run):
    directory, trials, report = cross_validation_run
    aucs = trials.query("method == 'lightgbm' and search.isna() and table == 'patients.csv:ill'")["auc"]
    assert f"{aucs.mean():.3f} ± {aucs.std():.3f}" in report
    means = trials.fillna({"search": 0}).groupby(["table", "method", "search"])["auc"].mean()
    rank = means.groupby("table").rank(ascending=False)[:, "logistic", 2].mean()
    summary = next(line for line in report.splitlines() if line.startswith("| logistic, tuned in 2 trials |"))
    assert summary.split(" | ")[3] == f"{rank:.1f}"
    pairs = pd.read_csv(directory / "out" / "contrasts.csv").set_index(["first", "second"])
    assert pairs[["over", "pairs"]].to_numpy().tolist() == [["tables", 2]] * 6
    gain = (means[:, "logistic", 0] - means[:, "lightgbm", 0]).mean()
    assert pairs.loc[("lightgbm", "logistic"), "difference"] == pytest.approx(gain)


def test_fixed_tables_margin_matches_sampling_error_and_ignores_differences_between_tables():
    rng, codes = np.random.default_rng(0), np.arange(400) % 2

    def simulate_results():
        records = []
        for table, separation in (("easy", 2.0), ("hard", 0.0)):
            for model, scores in (("a", codes * 1.0), ("b", codes * separation)):
                chances = np.outer(scores + rng.normal(size=len(codes)), [-1, 1])
                record = {"data": table, "model": model, "auc": compute_auc(codes, chances), "chances": chances}
                records.append(record | {"seed": 0, "folds": "5", "held_out": range(len(codes)), "codes": codes})
        return pd.DataFrame(records)

    differences = [simulate_results()["auc"] @ [-0.5, 0.5, -0.5, 0.5] for _ in range(100)]
    [margin] = compute_fixed_tables_margins(simulate_results()).values()
    assert margin == pytest.approx(1.96 * np.std(differences), rel=0.2)


def test_deleted_trial_is_reproduced_exactly(cross_validation_run, data_directory, capsys):
    path = next(cross_validation_run[0].glob("out/trials/lightgbm.*"))
    before = json.loads(path.read_text())["answers"]
    path.unlink()
    assert run_study(cross_validation_run[0], data_directory, CROSS_VALIDATION_STUDY) == 0
    assert "16 trials, of which 1 are still to run" in capsys.readouterr().err
    assert json.loads(path.read_text())["answers"] == before


@pytest.mark.parametrize(
    "name", [*sorted(BASELINES.keys() - {"logistic", "lightgbm"}), "sklearn.naive_bayes:GaussianNB"]
)
def test_each_baseline_handles_categories_and_gaps(tmp_path, data_directory, name):
    if name in BASELINES and BASELINES[name].module and not find_spec(BASELINES[name].module):
        pytest.skip(f"{name} is not installed")
    frame = pd.read_csv(data_directory / "clinic.csv")
    frame.loc[:5, ["age", "ward"]] = np.nan
    frame.to_csv(tmp_path / "gaps.csv", index=False)
    assert run_study(tmp_path, tmp_path, f'table = "gaps.csv:ill"\nfolds = 2\nmethod = "{name}"\nsearch = 1') == 0
    assert json.loads(next(tmp_path.glob("out/trials/*")).read_text())["auc"] > 0.6


def test_failed_trial_is_recorded_and_reported(tmp_path, data_directory):
    # MultinomialNB raises on negative inputs.
    text = 'table = "clinic.csv:ill"\nmethod = ["logistic", "sklearn.naive_bayes:MultinomialNB"]'
    assert run_study(tmp_path, data_directory, text) == 1
    assert main(["report", str(tmp_path / "out")]) == 0
    assert "Negative values" in (tmp_path / "out" / "report.md").read_text()
    assert next(tmp_path.glob("out/*curves.png")).read_bytes().startswith(b"\x89PNG")
    next(tmp_path.glob("out/trials/logistic.*")).unlink()
    assert main(["report", str(tmp_path / "out")]) == 0


@pytest.mark.parametrize("folds", ["4", '"leave-one-out"'])
def test_each_sampled_row_is_tested_once_and_excluded_from_its_training_fold(tmp_path, data_directory, folds):
    text = f'table = "patients.csv:ill"\nmethod = "svm"\nrows = 50\nfolds = {folds}\nseed = [0, 1, 2]'
    study = read_study(write_study(tmp_path, text), data_directory)
    [dataset] = study.datasets.values()
    for trial in study.trials:
        fits = [(training, tests["held out"]) for training, tests in iterate_splits(trial, dataset)]
        tested = np.concatenate([test_indices for _, test_indices in fits])
        assert len(fits) == (4 if folds == "4" else 50)
        assert len(set(tested)) == len(tested) == 50
        assert all(set(training) == set(tested) - set(test_indices) for training, test_indices in fits)
        assert abs(dataset.codes[tested].mean() - dataset.codes.mean()) < 0.03


def test_domain_shift_splits_are_disjoint(tmp_path, data_directory):
    study = read_study(
        write_study(tmp_path, f'{DOMAIN_SHIFT_STUDY}method = "svm"\nseed = [0, 1, 2]\ntest_rows = 40'), data_directory
    )
    [dataset] = study.datasets.values()
    assert "site" not in dataset.frame
    for trial in study.trials:
        [(training, tests)] = iterate_splits(trial, dataset)
        assert set(dataset.domains[tests["shifted"]]) == {"Oslo"}
        assert sorted([*training, *tests["in domain"]]) == np.flatnonzero(dataset.domains != "Oslo").tolist()


def test_tableshift_directories_are_read_by_split(tmp_path):
    rows = make_patients(600)
    rows = pd.get_dummies(rows.assign(ill=rows["ill"] == "yes", site=rows["site"].factorize(sort=True)[0])).astype(
        float
    )
    in_domain = rows[rows["site"] != 1]
    parts = {
        "train": in_domain[100:],
        "validation": in_domain[:0],
        "id_test": in_domain[:100],
        "ood_test": rows.drop(in_domain.index),
    }
    for split, part in parts.items():
        for site, site_rows in part.groupby("site"):
            (directory := tmp_path / "task" / split / str(site)).mkdir(parents=True)
            for shard, start in enumerate(range(0, len(site_rows), 64)):
                site_rows[start : start + 64].to_csv(directory / f"{split}_{shard:05d}.csv", index=False)
    metadata = {
        "target": "ill",
        "domain_label_colname": "site",
        "feature_names": list(rows.columns.drop(["ill", "site"])),
    }
    (tmp_path / "task" / "info.json").write_text(json.dumps(metadata))
    trials, _ = run_and_report(tmp_path, tmp_path, 'table = "task"\nmethod = "logistic"')
    assert trials[["rows", "test_rows"]].to_numpy().tolist() == [[len(in_domain) - 100, 100]] * 2
    aucs = trials.set_index("test")["auc"]
    assert aucs["in domain"] > 0.9
    assert aucs["shifted"] < 0.1


def test_single_fit_scores_every_encoder_and_technique(tmp_path, data_directory):
    settings = 'method = ["image", "lightgbm"]\nencoders = "igtd+distance"\ntechniques = "mixup"\nseed = [0, 1]'
    trials, report = run_and_report(tmp_path, data_directory, f"{DOMAIN_SHIFT_STUDY}{CNN}{settings}\ntest_rows = 40")
    assert len(list(tmp_path.glob("out/trials/*"))) == 4
    images = trials.query("method == 'image'").set_index(["test", "part", "technique", "seed"]).sort_index()
    assert images.index.levshape == (2, 3, 2 + len(FAMILIES["mixup"]), 2)
    assert images["brier"].is_unique
    aucs = images["auc"]["in domain", "all encoders"]
    assert aucs["none"].min() > 0.8
    technique = FAMILIES["mixup"][0]
    assert f"{(aucs[technique] - aucs['none']).mean():+.3f} ± " in report
    assert len(list(tmp_path.glob("out/*techniques.png"))) == 2


def test_combined_techniques_match_classifier_prediction(tmp_path, data_directory):
    study = read_study(
        write_study(tmp_path, f'table = "clinic.csv:ill"\n{CNN}techniques = "flip+noise+blur"'), data_directory
    )
    [trial], [dataset] = study.trials, study.datasets.values()
    model, queries = build_classifier(trial, 0, "cpu").fit(dataset.frame, dataset.codes), dataset.frame[:10]
    actual = {technique: probabilities for _, technique, probabilities in predict_outputs(trial, model, queries)}
    expected = model.set_params(techniques=["flip", "noise", "blur"]).predict_proba(queries)
    np.testing.assert_allclose(actual["together"], expected, atol=1e-6)
    assert not np.allclose(actual["none"], expected, atol=1e-3)


def test_single_stack_fit_scores_members_and_all_combiners(tmp_path, data_directory):
    settings = 'method = ["stack", "tab2visual"]\nmembers = "A1+logistic"\naugment = [0, 1]\ninner_folds = 2'
    trials, report = run_and_report(tmp_path, data_directory, f'table = "clinic.csv:ill"\nfolds = 2\n{CNN}{settings}')
    stack = trials.query("method == 'stack'").set_index("part")
    assert {"hard vote", "soft vote", "stacked by a forest", "A1 alone", "logistic alone"} <= set(stack.index)
    assert stack["brier"].is_unique
    assert stack.loc["A1 alone", "brier"] == pytest.approx(trials.query("augment == 1")["brier"].item(), abs=1e-4)
    assert (trials["auc"] > 0.75).all()
    assert "| tab2visual, A1 |" in report
    assert "Margins are over rows." in report


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fold = 3", "Did you mean 'folds'?"),
        ("method = 'svm'", "Name a table"),
        ("table = 'absent.csv:ill'", "with --data"),
        ("table = 'patients.csv'", "patients.csv:LABEL"),
        ("table = 'patients.csv:il'", "Did you mean 'ill'?"),
        ("table = '.'", "info.json"),
        ("table = 'patients.csv:ill'\nfolds = 200", "too few for 200 folds"),
        ("table = 'patients.csv:ill'\ntest_rows = 50", "requires domain"),
        ("table = 'patients.csv:ill'\ndomain = 'site'", "must be set together"),
        ("table = 'patients.csv:ill'\nsearch = 2\ntraining = 'scratch'", "frozen"),
        (DOMAIN_SHIFT_STUDY + "folds = 3", "folds cannot be combined with"),
        (DOMAIN_SHIFT_STUDY.replace("Paris", "Pari"), "No row is in the domain 'Pari'"),
        (DOMAIN_SHIFT_STUDY.replace("Paris", "Paris+Oslo"), "0 in other domains"),
        ("method = 'catbost'", "Unknown method 'catbost'"),
        ("method = 'sklearn.svm:LinearSVC'", "no predict_proba"),
        ("method = 'absent:Model'", "Cannot instantiate the classifier"),
        ("method = 'catboost'", "pip install catboost"),
        ("members = 'A0+catboost'", "pip install catboost"),
        ("members = 'trees'", "two members"),
        ("backbone = 'resnet81'", "no backbone 'resnet81'"),
        ("encoders = 'igtd+tint'", "Unknown encoders 'tint'"),
        ("techniques = 'flop'", "'flop'"),
        ("size = '32 by 224'", "must be pixels"),
        ("augment = 10", "from 0 to 9"),
    ],
)
def test_invalid_config_is_rejected_before_any_trial(tmp_path, data_directory, capsys, monkeypatch, text, message):
    monkeypatch.setitem(sys.modules, "catboost", None)  # None in sys.modules makes the import fail
    assert run_study(tmp_path, data_directory, text) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("seed", range(5))
def test_metrics_match_sklearn(seed):
    rng = np.random.default_rng(seed)
    classes = 2 + seed % 3
    codes, probabilities = np.arange(90) % classes, rng.multinomial(6, np.ones(classes) / classes, 90) / 6
    if classes > 2:
        assert compute_auc(codes, probabilities) == pytest.approx(
            roc_auc_score(codes, probabilities, multi_class="ovr")
        )
        return
    actual = compute_scores(codes, probabilities, positive=1)
    assert actual["auc"] == pytest.approx(roc_auc_score(codes, probabilities[:, 1]))
    assert actual["brier"] == pytest.approx(brier_score_loss(codes, probabilities[:, 1]))
    assert actual["f1"] == pytest.approx(f1_score(codes, probabilities.argmax(1)))


def test_per_row_standard_error_matches_auc_sampling_error():
    rng, codes = np.random.default_rng(0), (np.arange(100) < 25).astype(int)
    samples = [compute_row_aucs(codes, np.outer(codes + rng.normal(size=100), [-1, 1])) for _ in range(400)]
    estimated_error = np.mean([parts.std(ddof=1) / 10 for parts in samples])
    assert estimated_error == pytest.approx(np.std([parts.mean() for parts in samples]), rel=0.1)


def test_threshold_label_and_domain_ranges_select_expected_rows(tmp_path, data_directory):
    text = 'table = "patients.csv:dose > -0.5"\ndomain = "age"\ntrained_on = "..-1 + 0..1"\nmethod = "svm"'
    study = read_study(write_study(tmp_path, text), data_directory)
    [trial], [dataset], patients = study.trials, study.datasets.values(), make_patients(240)
    [(_, tests)] = iterate_splits(trial, dataset)
    assert list(dataset.frame) == ["ward", "site", "ill"]
    assert dataset.codes.tolist() == (patients["dose"] > -0.5).tolist()
    assert set(tests["shifted"]) <= set(patients.query("-1 < age < 0 or age > 1").index)
    assert set(tests["in domain"]) <= set(patients.query("age <= -1 or 0 <= age <= 1").index)


def test_heloc_study_trains_on_risk_estimates_up_to_63(tmp_path, monkeypatch):
    monkeypatch.setattr("experiments.study.classification.config.find_spec", lambda name: True)  # for CatBoost
    table = make_patients(200).rename(columns={"ill": "RiskPerformance"})
    table["ExternalRiskEstimate"] = np.resize([-9, 50, 63, 64, 90], 200)
    table.to_csv(tmp_path / "heloc_dataset_v1.csv", index=False)
    study = read_study(Path(experiments.__file__).parent / "studies" / "heloc.toml", tmp_path)
    [dataset] = study.datasets.values()
    [(training, tests)] = iterate_splits(study.trials[0], dataset)
    assert "ExternalRiskEstimate" not in dataset.frame
    assert set(dataset.domains[training]) == {"-9", "50", "63"}
    assert set(dataset.domains[tests["shifted"]]) == {"64", "90"}


def test_frozen_ablations_compare_each_head_with_its_first_level(data_directory, capsys):
    options = "--backbones resnet18.a1_in1k --size 8 32 --augment 0 1 --folds 2 --seeds 2 --heads ridge"
    assert main(["ablations", f"{data_directory / 'clinic.csv'}:ill", *options.split()]) == 0
    plain, augmented = (line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:])
    assert augmented[0].endswith("ridge, A1")
    assert float(plain[2]) > 0.75
    assert float(augmented[3]) == pytest.approx(float(augmented[2]) - float(plain[2]), abs=0.002)
