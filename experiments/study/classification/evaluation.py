"""Builds a trial's classifier, evaluates it on every split and returns the trial's record."""

import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import itp
from experiments.results import Record
from experiments.study.classification.baselines import (
    BASELINES,
    TunedBaseline,
    add_preprocessing,
    build_baseline,
    import_factory,
)
from experiments.study.classification.datasets import Dataset, iterate_splits
from experiments.study.classification.metrics import compute_scores, find_positive_class
from experiments.study.classification.trial import CNN_KEYS, Trial
from itp import vision

FULL_MODEL = ""  # the `part` value for the classifier itself
NO_TECHNIQUE, ALL_TECHNIQUES = "none", "together"  # `technique` values: no view, and all views averaged
COPY_COUNTS = {f"A{count}": count for count in range(10)}
ITP_MEMBERS = ("trees", "masked")
COMBINATIONS = {
    "hard vote": {"combine": "hard"},
    "soft vote": {"combine": "soft"},
    "stacked by a forest": {"combine": "stack", "final_estimator": "forest"},
    "stacked by weights": {"combine": "stack", "final_estimator": "weights"},
}

Outputs = Iterator[tuple[str, str, np.ndarray]]  # (part, technique, probabilities of shape (n_rows, n_classes))


def build_classifier(trial: Trial, seed: int, device: str) -> Any:
    if trial.method in BASELINES:
        if trial.search and trial.inner_folds:
            return TunedBaseline(trial.method, trial.search, trial.inner_folds, seed)
        return build_baseline(trial.method, seed)
    common_params = _drop_none(effort=trial.effort, device=device, random_state=seed)
    if trial.method == "masked":
        return itp.Classifier(**common_params)
    cnn_params = common_params | _drop_none(
        **{key: getattr(trial, key) for key in CNN_KEYS} | {"size": _parse_image_size(trial.size)}
    )
    if trial.method == "tab2visual":
        return vision.Tab2VisualClassifier(**cnn_params | _drop_none(rows=trial.bars, search=trial.search))
    if trial.encoders:
        return vision.ImageClassifier(trial.encoders.split("+"), **cnn_params)
    if trial.members:
        members = [
            _build_member(name, cnn_params | _drop_none(rows=trial.bars), seed) for name in trial.members.split("+")
        ]
        return vision.StackedClassifier(members, folds=trial.inner_folds, **common_params)
    return add_preprocessing(import_factory(trial.method)())


def _build_member(name: str, cnn_params: dict[str, Any], seed: int) -> Any:
    if name in COPY_COUNTS:
        return name, vision.Tab2VisualClassifier(**cnn_params, augment=COPY_COUNTS[name])
    return name if name in ITP_MEMBERS else (name, build_baseline(name, seed))


def _drop_none(**settings: Any) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _parse_image_size(size: str | None) -> tuple[int, ...] | None:
    return tuple(map(int, size.split("x"))) if size else None


def predict_outputs(trial: Trial, model: Any, frame: pd.DataFrame) -> Outputs:
    """Yield the probabilities of each part of `model` under each technique, starting with the full classifier."""
    if trial.encoders or trial.techniques:
        encoders = (trial.encoders or FULL_MODEL).split("+")
        for technique, probabilities in _predict_by_technique(trial.techniques, model, frame):
            if len(encoders) > 1:
                yield "all encoders", technique, probabilities.mean(0)
            yield from (
                (encoder, technique, encoder_probabilities)
                for encoder, encoder_probabilities in zip(encoders, probabilities, strict=True)
            )
    elif trial.members:
        for name, settings in COMBINATIONS.items():
            yield name, NO_TECHNIQUE, model.recombined(**settings).predict_proba(frame)
        for name, probabilities in model.member_proba(frame).items():
            yield f"{name} alone", NO_TECHNIQUE, probabilities
    else:
        yield FULL_MODEL, NO_TECHNIQUE, model.predict_proba(frame)


def _predict_by_technique(techniques: str | None, model: Any, frame: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (n_encoders, n_rows, n_classes) probabilities for the original image, then averaged with each view."""
    original_probabilities, view_probabilities = model.set_params(techniques=()).encoder_proba(frame), []
    yield NO_TECHNIQUE, original_probabilities
    for name in techniques.split("+") if techniques else ():
        mean_probabilities = model.set_params(techniques=[name]).encoder_proba(frame)
        # Recover the view alone, to avoid another pass.
        view_probabilities.append(2 * mean_probabilities - original_probabilities)
        yield name, mean_probabilities
    if len(view_probabilities) > 1:
        yield ALL_TECHNIQUES, np.mean([original_probabilities, *view_probabilities], axis=0)


def run_trial(trial: Trial, dataset: Dataset, device: str) -> Record:
    """Run `trial` and return its record. Times are CPU time, so other load on the machine does not affect them."""
    started, fit_times, predict_times = time.process_time(), [], []
    fold_probabilities: dict[tuple[str, str, str], list[np.ndarray]] = defaultdict(list)
    test_rows: dict[str, list[np.ndarray]] = defaultdict(list)
    seeds = np.random.default_rng(trial.seed)
    with warnings.catch_warnings(action="ignore"):  # baselines warn at their defaults, as for a non-converged MLP
        for training, tests in iterate_splits(trial, dataset):
            # Each fold gets different augmentations.
            model = build_classifier(trial, int(seeds.integers(2**31)), device)
            seen_classes, codes = np.unique(dataset.codes[training], return_inverse=True)
            if cache := sys.modules.get("itp.vision.cache"):
                cache.FEATURES.clear()  # so that the fit time includes feature extraction
            start = time.process_time()
            model.fit(dataset.frame.iloc[training], codes)
            fit_times.append(time.process_time() - start)
            for test, rows in tests.items():
                test_rows[test].append(rows)
                start = time.process_time()
                for output_index, (part, technique, seen_probabilities) in enumerate(
                    predict_outputs(trial, model, dataset.frame.iloc[rows])
                ):
                    if output_index == 0:
                        predict_times.append((time.process_time() - start) / len(rows))
                    probabilities = np.zeros((len(rows), dataset.codes.max() + 1))
                    probabilities[:, seen_classes] = seen_probabilities
                    fold_probabilities[test, part, technique].append(probabilities)
    outputs = []
    for (test, part, technique), folds in fold_probabilities.items():
        rows, probabilities = np.concatenate(test_rows[test]), np.concatenate(folds)
        if not np.isfinite(probabilities).all():
            raise ArithmeticError("Some probabilities are not finite: the training diverged.")
        output_key = {"test": test, "part": part, "technique": technique}
        # The report computes ROC curves and paired margins from the stored probabilities.
        stored_probabilities = {"chances": probabilities.astype(float).round(9).tolist()} if trial.folds else {}
        outputs.append(
            output_key
            | compute_scores(dataset.codes[rows], probabilities, find_positive_class(dataset.codes))
            | stored_probabilities
        )
    record = {name: value for name, value in outputs[0].items() if isinstance(value, float)} | {
        "fit_seconds": float(np.median(fit_times)),
        "answer_ms": 1000 * float(np.median(predict_times)),
        "seconds": time.process_time() - started,
    }
    held_out = {"held_out": rows.tolist(), "codes": dataset.codes[rows].tolist()} if trial.folds else {}
    return record | held_out | {"answers": outputs}
