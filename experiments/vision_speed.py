"""Compare Tab2Visual's fit time with running its frozen backbone on every image in each of 20 epochs."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import itp
from experiments.cli import format_markdown, parse_positive_int

EPOCHS, BATCH_SIZE, REFERENCE_IMAGE_SIZE = 20, 32, 224
REPEAT_COUNT = 3  # the fit is short, so the median is used


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", type=Path)
    parser.add_argument("--label", help="the label column (default: the last)")
    parser.add_argument("--backbone", default="tf_efficientnetv2_b0.in1k")
    parser.add_argument(
        "--images",
        type=parse_positive_int,
        default=256,
        help="the number of images for timing the baseline (default: 256)",
    )
    parser.add_argument("--cpu", action="store_true", help="measure CPU time instead of wall time")


def run_command(options: argparse.Namespace) -> int:
    import torch

    from itp.columns.frames import InputFrame
    from itp.vision.backbones import FeatureExtractor, load_pretrained
    from itp.vision.cache import FEATURES
    from itp.vision.classifiers import Tab2VisualClassifier

    frame = itp.read_table(options.table).frame
    if (label := options.label or frame.columns[-1]) not in frame:
        raise itp.InputError(f"{options.table} has no column {label!r}.")
    labels, clock = frame.pop(label), time.process_time if options.cpu else time.perf_counter
    classifier = Tab2VisualClassifier(backbone=options.backbone, device="cpu")

    def time_call(function: Callable[[], Any]) -> float:
        FEATURES.clear()
        start = clock()
        function()
        return clock() - start

    first_fit_seconds, *later_fit_seconds = [
        time_call(partial(classifier.fit, frame, labels)) for _ in range(1 + REPEAT_COUNT)
    ]
    fit_seconds, [network] = float(np.median(later_fit_seconds)), classifier.networks_
    matrix = classifier.features_.transform(InputFrame.from_data(frame.head(options.images)))

    @torch.inference_mode()
    def time_epochs(extractor: FeatureExtractor, height: int, width: int) -> float:
        """Time the forward passes only. Omitting rendering and head training favours this baseline."""
        module = extractor.build_frozen_module(torch.device("cpu"))
        batches = torch.from_numpy(replace(network.drawing, height=height, width=width).render_images(matrix)).split(
            BATCH_SIZE
        )
        module(batches[0])
        return time_call(lambda: [module(batch) for batch in batches]) * EPOCHS * len(frame) / len(matrix)

    full_extractor = FeatureExtractor(load_pretrained(options.backbone).full, (1, 1), False)
    size = network.drawing.height, network.drawing.width
    size_text = "{} x {}".format(*size)
    times = {
        f"whole backbone, {REFERENCE_IMAGE_SIZE} x {REFERENCE_IMAGE_SIZE}": time_epochs(
            full_extractor, REFERENCE_IMAGE_SIZE, REFERENCE_IMAGE_SIZE
        ),
        f"whole backbone, {size_text}": time_epochs(full_extractor, *size),
        f"only the stages that fit uses, {size_text}": time_epochs(replace(network.extractor, scanline=False), *size),
    }
    table = pd.DataFrame({"seconds": times}).rename_axis(f"{EPOCHS} epochs of")
    print(f"Fit on {len(frame):,} rows, from an empty feature cache: {fit_seconds:.3f} s.")
    print(f"The first fit of a process, which imports timm and loads the weights: {first_fit_seconds:.1f} s.")
    print(f"The epochs are scaled from one pass over {len(matrix):,} images.\n")
    print(format_markdown(table.assign(**{"ratio to the fit time": table["seconds"] / fit_seconds}), decimals=1))
    return 0
