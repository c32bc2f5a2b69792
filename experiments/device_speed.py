"""Time the masked network and the image backbone on each device, with the accuracy that each reaches."""

import argparse
from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np
import pandas as pd
import torch

import itp
import synth
from experiments.cli import format_markdown
from itp.config import EXPERTS

TEST_ROW_COUNT = 300
# (rows, columns, effort, body)
NETWORK_CASES = (
    (300, 20, "normal", "resnet"),
    (20_000, 20, "normal", "mlp"),
    (20_000, 20, "normal", "resnet"),
    (20_000, 20, "normal", "bars"),
    (5000, 200, "normal", "resnet"),
    (300, 20, "best", "resnet"),
    (20_000, 20, "best", "resnet"),
    (300, 20, "normal", "transformer"),
    (5000, 20, "normal", "transformer"),
)
# (rows, name, the classifier's parameters)
IMAGE_CASES: tuple[tuple[int, str, dict[str, object]], ...] = (
    (800, "default", {}),
    (20_000, "default", {}),
    (800, "frozen, 224 x 224", {"size": 224, "pooling": "global"}),
    (800, "fine-tuned, 64 x 64, 3 epochs", {"size": 64, "training": "finetune", "epochs": 3}),
)


def fit_network(row_count: int, column_count: int, effort: str, body: str, device: str) -> float:
    """Fill a tenth of the cells with the network alone, and return the relative error in the first column."""
    table = synth.factors(row_count, column_count)
    mask = np.random.default_rng(0).random(table.shape) < 0.1
    without = [name for name in EXPERTS if name != "network"]
    filled = itp.fill(table.mask(mask), estimate="mean", effort=effort, body=body, without=without, device=device)
    return float((filled.iloc[:, 0] - table.iloc[:, 0])[mask[:, 0]].std() / table.iloc[:, 0].std())


def fit_images(row_count: int, parameters: dict[str, object], backbone: str, device: str) -> float:
    """Fit a classifier of bar images, and return its error rate on held-out rows."""
    from itp.vision import Tab2VisualClassifier
    from itp.vision.cache import FEATURES

    FEATURES.clear()
    table = synth.factors(row_count + TEST_ROW_COUNT, 10)
    target = table.pop("measure_1")
    labels = target > target.median()
    classifier = Tab2VisualClassifier(backbone=backbone, device=device).set_params(**parameters)
    classifier.fit(table[TEST_ROW_COUNT:], labels[TEST_ROW_COUNT:])
    return 1 - float(classifier.score(table[:TEST_ROW_COUNT], labels[:TEST_ROW_COUNT]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", nargs="+", default=["cpu", "cuda"])
    parser.add_argument("--backbone", default="tf_efficientnetv2_b0.in1k", help="a timm model name or a directory")


def run_command(options: argparse.Namespace) -> int:
    cases: dict[str, Callable[[str], float]] = {
        "{:,} x {}, {}, {}".format(*case): partial(fit_network, *case) for case in NETWORK_CASES
    }
    cases |= {
        f"{row_count:,} images, {name}": partial(fit_images, row_count, parameters, options.backbone)
        for row_count, name, parameters in IMAGE_CASES
    }
    results: dict[str, dict[str, float]] = {name: {} for name in cases}
    for device in options.devices:
        start = perf_counter()
        fit_network(*NETWORK_CASES[0], device)
        print(f"The first fit on {device} took {perf_counter() - start:.1f} s, with {torch.get_num_threads()} threads.")
        fit_images(TEST_ROW_COUNT, {}, options.backbone, device)
        for name, fit in cases.items():
            start = perf_counter()
            error = fit(device)
            results[name] |= {f"{device}, s": perf_counter() - start, f"{device}, error": error}
    print(format_markdown(pd.DataFrame(results).T.rename_axis("case")))
    return 0
