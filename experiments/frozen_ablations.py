"""Compare frozen backbones, heads and augmentation levels over several seeds, processing each image only once."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from experiments.cli import add_max_rows_option, format_markdown, parse_positive_int
from experiments.study.classification.analysis import compute_contrast, compute_fixed_tables_margins, pair_aucs
from experiments.study.classification.datasets import Dataset, load_dataset
from experiments.study.classification.metrics import compute_auc
from experiments.study.classification.trial import get_table_name
from itp.engine.runtime import select_device
from itp.estimators.model_selection import split_stratified_folds

HIDDEN_SIZES_BY_HEAD = {"mlp": (128,), "ridge": ()}  # the paper's head, and itp's default


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tables", nargs="+", metavar="CSV:LABEL", help="a file and its label column")
    parser.add_argument("--backbones", nargs="+", default=["tf_efficientnetv2_b0.in1k"], metavar="NAME")
    parser.add_argument("--heads", nargs="+", choices=HIDDEN_SIZES_BY_HEAD, default=list(HIDDEN_SIZES_BY_HEAD))
    parser.add_argument(
        "--augment", nargs="+", type=int, choices=range(10), default=[0, 4], help="copies of each image (default: 0 4)"
    )
    parser.add_argument("--size", nargs=2, type=parse_positive_int, default=[32, 224], metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--folds", type=parse_positive_int, default=3, help="the number of folds (default: 3)")
    parser.add_argument("--seeds", type=parse_positive_int, default=5, help="repetitions of the folds (default: 5)")
    add_max_rows_option(parser)


def run_command(options: argparse.Namespace) -> int:
    datasets = {get_table_name(table): load_dataset(Path(), table, None) for table in options.tables}
    records = []
    for (name, dataset), backbone in product(datasets.items(), options.backbones):
        for record in _evaluate_backbone(dataset, backbone, options):
            records.append(record | {"data": name, "folds": options.folds})
            print(f"{name}, {record['model']}, seed {record['seed']}: {record['auc']:.4f}", file=sys.stderr)
    results = pd.DataFrame(records)
    aucs, fixed_margins = pair_aucs(results, "model"), compute_fixed_tables_margins(results)
    summary = results.pivot_table("auc", "model", "data", sort=False).assign(mean=aucs.mean())
    # Each model is compared with the first one that has the same head.
    for _, models in results.groupby("head")["model"]:
        baseline, *others = models.unique()
        for model in others:
            contrast = compute_contrast(aucs, baseline, model)
            summary.loc[model, "difference"] = contrast["difference"]
            summary.loc[model, "margin on these tables"] = fixed_margins[frozenset((baseline, model))]
            summary.loc[model, f"margin over {contrast['over']}"] = contrast["margin"]
    print(format_markdown(summary.rename_axis("AUC")))
    return 0


def _evaluate_backbone(dataset: Dataset, backbone: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the out-of-fold AUC of each head, augmentation level and seed. They share the scaling and the copies."""
    from itp.vision.classifiers import Tab2VisualClassifier
    from itp.vision.training import ImageDataset, ImageTrainingConfig, fit_head, predict_head_proba

    rng, device = np.random.default_rng(0), select_device("auto")
    sample = rng.permutation(len(dataset.codes))[: options.max_rows]
    frame, (classes, codes) = dataset.frame.iloc[sample], np.unique(dataset.codes[sample], return_inverse=True)
    classifier = Tab2VisualClassifier(backbone=backbone, size=tuple(options.size), pooling="global").fit(frame, codes)
    [network], matrix = classifier.networks_, classifier._encode_features(frame)[1]
    base_config = ImageTrainingConfig(
        **{option.name: getattr(classifier, option.name) for option in fields(ImageTrainingConfig)}
    )
    # Duplicate rows are held out together, so that memorising a row does not raise the score.
    duplicate_groups = np.unique(matrix, axis=0, return_inverse=True)[1]
    channel_count = network.extractor.count_channels(options.size[0], options.size[1], device)
    for copy_count in options.augment:
        images = ImageDataset(network.drawing, network.extractor, channel_count, matrix, None, copy_count, device, rng)
        for head_name, seed in product(options.heads, range(options.seeds)):
            config = replace(base_config, augment=copy_count, hidden=HIDDEN_SIZES_BY_HEAD[head_name])
            fold_rng, probabilities = np.random.default_rng(seed), np.zeros((len(codes), len(classes)))
            fold_of_row = split_stratified_folds(codes, duplicate_groups, options.folds, fold_rng)
            for fold in np.unique(fold_of_row):
                training, held_out = np.flatnonzero(fold_of_row != fold), np.flatnonzero(fold_of_row == fold)
                head = fit_head(images, training, codes, len(classes), config, fold_rng)
                probabilities[held_out] = predict_head_proba(head, images.get_features(held_out)[:, 0])
            record = {"model": f"{backbone}, {head_name}, A{copy_count}", "head": head_name, "seed": seed}
            scores = {"held_out": sample, "codes": codes, "chances": probabilities}
            yield record | scores | {"auc": compute_auc(codes, probabilities)}
