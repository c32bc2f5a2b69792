from copy import copy

import numpy as np
import optuna
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.utils import estimator_checks as checks

import itp
from itp.vision import TINTO, ImageClassifier, Tab2VisualClassifier, training
from itp.vision.backbones import FeatureExtractor
from itp.vision.cache import FEATURES

SMALL_CLASSIFIERS = [
    Tab2VisualClassifier(backbone="resnet18.a1_in1k"),
    ImageClassifier(backbone="resnet18.a1_in1k", size=8),
]
VARIANTS = {
    "copies": Tab2VisualClassifier(augment="A2", size=(8, 96)),
    "two rows": Tab2VisualClassifier(rows=2, size=(16, 48), order=["ward"]),
    "last stage": Tab2VisualClassifier(pooling="global", size=(8, 64)),
    "layers": Tab2VisualClassifier(hidden=(32, 16), epochs=10),
    "finetune": Tab2VisualClassifier(training="finetune", pooling="grid", size=(4, 48), epochs=6, augment=1),
    "scratch": Tab2VisualClassifier(training="scratch", pooling="grid", size=(4, 48), epochs=8),
    "encoders": ImageClassifier(["igtd", TINTO(blur=0.5, size=32)], size=16),
}


def compute_test_auc(classifier, clinic):
    return roc_auc_score(clinic[1][160:], classifier.predict_proba(clinic[0][160:])[:, 1])


@checks.parametrize_with_checks(SMALL_CLASSIFIERS)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_column_names_consistency():
    checks.check_dataframe_column_names_consistency("Tab2VisualClassifier", SMALL_CLASSIFIERS[0])


def test_classifier_learns_mixed_table_with_low_log_loss(fitted, clinic):
    rows, outcome = clinic
    assert (list(fitted.classes_), fitted.label_, fitted.n_rows_) == (["ill", "well"], "outcome", 160)
    assert compute_test_auc(fitted, clinic) > 0.93
    assert log_loss(outcome[160:], fitted.predict_proba(rows[160:])) < 0.33
    assert fitted.predict_proba(rows[:0]).shape == (0, 2)


def test_random_labels_yield_no_confident_predictions(backbone):
    rng = np.random.default_rng(0)
    rows, labels = rng.random((400, 12)), rng.random(400) < 0.25
    probabilities = Tab2VisualClassifier(backbone=backbone).fit(rows[:200], labels[:200]).predict_proba(rows[200:])
    assert log_loss(labels[200:], probabilities) < log_loss(labels[200:], np.full(200, 0.25)) + 0.05


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.usefixtures("two_threads")
def test_each_variant_learns_and_round_trips_through_file(name, clinic, backbone, tmp_path):
    rows, outcome = clinic
    seed, threads = torch.random.get_rng_state(), torch.get_num_threads()
    classifier = clone(VARIANTS[name]).set_params(backbone=backbone).fit(rows[:160], outcome[:160])
    assert compute_test_auc(classifier, clinic) > 0.8
    probabilities = classifier.predict_proba(rows[160:170])
    classifier.save(tmp_path / "model.itp")
    FEATURES.clear()
    loaded = itp.estimators.load_classifier(tmp_path / "model.itp")
    assert type(loaded) is type(classifier)
    np.testing.assert_allclose(loaded.predict_proba(rows[160:170]), probabilities, atol=1e-12)
    assert torch.equal(torch.random.get_rng_state(), seed)
    assert torch.get_num_threads() == threads


def test_fine_tuning_is_seeded_and_leaves_shared_backbone_unchanged(fitted, clinic, backbone):
    rows, outcome = clinic[0][:44], clinic[1][:44]
    before = fitted.predict_proba(rows)
    tuned = Tab2VisualClassifier(backbone=backbone, training="finetune", pooling="grid", size=(4, 24), epochs=1)
    first, second = (clone(tuned).fit(rows, outcome) for _ in range(2))
    np.testing.assert_array_equal(first.predict_proba(rows), second.predict_proba(rows))
    assert first.networks_[0].extractor.backbone != fitted.networks_[0].extractor.backbone
    FEATURES.clear()
    np.testing.assert_allclose(fitted.predict_proba(rows), before, atol=1e-12)


def test_transformer_trains_from_scratch_at_fixed_input_size(clinic):
    rows, outcome = clinic[0][:6], clinic[1][:6]
    classifier = ImageClassifier("bars", backbone="efficientvit_m0", training="scratch", epochs=1).fit(rows, outcome)
    assert classifier.networks_[0].extractor.backbone.fixed_size == (224, 224)
    np.testing.assert_allclose(classifier.predict_proba(rows[:2]).sum(1), 1)


def test_gaps_are_imputed(clinic, backbone):
    rows, outcome = clinic
    incomplete = rows.assign(fever=rows["fever"].mask(np.arange(240) % 12 == 0))
    assert (
        compute_test_auc(
            Tab2VisualClassifier(backbone=backbone).fit(incomplete[:160], outcome[:160]), (incomplete, outcome)
        )
        > 0.88
    )


@pytest.mark.parametrize("techniques", [(), ["noise", "composite"]])
@pytest.mark.usefixtures("two_threads")
def test_prediction_is_independent_of_batch(fitted, clinic, techniques):
    classifier, rows = copy(fitted).set_params(techniques=techniques), clinic[0][160:200]
    batched = classifier.predict_proba(rows)
    for row_indices in ([7], [39, 3, 20]):
        FEATURES.clear()
        np.testing.assert_allclose(classifier.predict_proba(rows.iloc[row_indices]), batched[row_indices], atol=1e-9)


def test_techniques_average_over_views_and_encoders_without_refit(clinic, backbone, tmp_path):
    rows = clinic[0][:40]
    classifier = ImageClassifier(["igtd", "distance"], size=16, backbone=backbone).fit(rows, clinic[1][:40])
    untransformed, flip, blur, both = (
        classifier.set_params(techniques=names).encoder_proba(rows)
        for names in (None, "flip", "blur", ["flip", "blur"])
    )
    assert np.abs(flip - untransformed).max() > 0.01
    np.testing.assert_allclose(3 * both, 2 * flip + 2 * blur - untransformed, atol=1e-9)
    classifier.save(tmp_path / "model.itp")
    np.testing.assert_allclose(ImageClassifier.load(tmp_path / "model.itp").predict_proba(rows), both.mean(0))


def test_out_of_fold_predictions_ignore_own_labels_and_extract_features_once(clinic, backbone, monkeypatch):
    rows, outcome, folds = clinic[0][:90], clinic[1][:90], np.arange(90) % 4 - 1
    read, counts = FeatureExtractor.extract_features, []
    monkeypatch.setattr(
        FeatureExtractor,
        "extract_features",
        lambda self, images, device: counts.append(len(images)) or read(self, images, device),
    )
    FEATURES.clear()
    probabilities = Tab2VisualClassifier(backbone=backbone).fit_in_folds(rows, outcome, folds)
    swapped = outcome.where(folds != 0, outcome.map({"ill": "well", "well": "ill"}))
    swapped_probabilities = Tab2VisualClassifier(backbone=backbone).fit_in_folds(rows, swapped, folds)
    np.testing.assert_array_equal(swapped_probabilities[folds == 0], probabilities[folds == 0])
    assert np.abs(swapped_probabilities - probabilities)[folds == 1].max() > 0.1
    np.testing.assert_allclose(probabilities.sum(1), folds >= 0)
    assert sum(counts) == 90


def test_streamed_fit_matches_in_memory_fit(fitted, clinic, monkeypatch):
    monkeypatch.setattr(training, "MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(training, "CHUNK_BYTES", 400_000)
    rows, outcome = clinic
    streamed = clone(fitted).fit(rows[:160], outcome[:160])
    np.testing.assert_allclose(streamed.predict_proba(rows), fitted.predict_proba(rows), atol=1e-6)


def test_search_replaces_ineffective_head_parameters(fitted, clinic, tmp_path, capfd):
    level = optuna.logging.get_verbosity()
    classifier = clone(fitted).set_params(search=4, hidden=(8,), learning_rate=1e-9, epochs=4)
    classifier.fit(clinic[0][:160], clinic[1][:160]).save(tmp_path / "model.itp")
    assert classifier.best_params_["hidden"] != (8,)
    assert compute_test_auc(classifier, clinic) > 0.8
    assert Tab2VisualClassifier.load(tmp_path / "model.itp").best_params_ == classifier.best_params_
    assert not hasattr(fitted, "best_params_")
    assert (optuna.logging.get_verbosity(), capfd.readouterr().err) == (level, "")


def test_wide_table_uses_multiple_bar_rows(backbone):
    rows = pd.DataFrame(np.random.default_rng(0).random((6, 520)))
    [network] = Tab2VisualClassifier(backbone=backbone).fit(rows, [0, 1] * 3).networks_
    assert (network.drawing.bar_row_count, network.extractor.scanline) == (2, False)
    assert network.head.signs.nbytes <= 2**23


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"training": "tuned"}, "training must be one of"),
        ({"pooling": None}, "pooling must be one of"),
        ({"augment": "A10"}, "augment must be an integer from 0 to 9"),
        ({"hidden": (8, 8, 8, 8)}, "0 to 3 layers"),
        ({"dropout": 1}, "dropout must be"),
        ({"learning_rate": 0}, "learning_rate must be"),
        ({"batch_size": 1}, "batch_size must be"),
        ({"search": 5, "training": "finetune"}, "search tunes the head of a frozen backbone"),
        ({"techniques": "spin"}, "techniques must be one of"),
        ({"rows": 0}, "rows must be"),
        ({"size": 5000}, "size must be"),
        ({"order": ["feverr"]}, "fever"),
        ({"backbone": "no_such_net"}, "neither a directory nor a timm model name"),
    ],
    ids=str,
)
def test_invalid_option_error_names_option(fitted, clinic, options, message):
    with pytest.raises(itp.InputError, match=message):
        clone(fitted).set_params(**options).fit(clinic[0][:12], clinic[1][:12])


@pytest.mark.parametrize("encoders", [[], "photo", [3]], ids=str)
def test_invalid_encoder_error_lists_valid_names(clinic, encoders):
    with pytest.raises(itp.InputError, match="'igtd'"):
        ImageClassifier(encoders).fit(*clinic)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_classifier_trained_on_cuda_predicts_the_same_on_cpu(clinic, backbone, tmp_path):
    rows, labels = clinic
    classifier = clone(VARIANTS["scratch"]).set_params(backbone=backbone, device="cuda").fit(rows[:160], labels[:160])
    probabilities = classifier.predict_proba(rows[160:])
    assert roc_auc_score(labels[160:], probabilities[:, 1]) > 0.8
    assert classifier.attributions(rows[:8]).importances.idxmax() == "fever"
    classifier.save(tmp_path / "cuda.itp")
    loaded = Tab2VisualClassifier.load(tmp_path / "cuda.itp").set_params(device="cpu")
    np.testing.assert_allclose(loaded.predict_proba(rows[160:]), probabilities, atol=5e-3)
