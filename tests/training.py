"""Shorter network training, which takes a third to a half of the time of a fit on a small table."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

SHORT_TRAINING_STEPS = 4


@contextmanager
def shorten_training():
    """Train each network in this process for a few steps. As a decorator, it applies to a fixture of any scope.

    Do not use it to test the network's accuracy, calibration or overfitting.
    """
    from itp.engine import training_config

    presets = {effort: replace(preset, steps=0) for effort, preset in training_config.EFFORT_PRESETS.items()}
    with (
        patch.object(training_config, "MIN_STEPS", SHORT_TRAINING_STEPS),
        patch.dict(training_config.EFFORT_PRESETS, presets),
    ):
        yield
