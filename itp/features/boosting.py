"""Saving and loading of LightGBM models.

Every LightGBM call in itp uses one thread. On macOS, LightGBM and torch each load an OpenMP runtime, and the process
can crash if both start threads.
"""

import re
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

# These lines are half of a model's text, and prediction does not read them. tree_sizes has their byte counts.
_STATISTICS_PATTERN = re.compile(r"\n(?:tree_sizes|split_gain|leaf_(?:weight|count)|internal_\w+)=.*")


@cache
def _get_openmp_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def dump_booster(booster: Any) -> str:
    """Return the text of `booster` for `load_booster`, without its training statistics."""
    return _STATISTICS_PATTERN.sub("", booster.model_to_string())


def load_booster(model_text: str) -> Any:
    """Parse `model_text` on the calling thread. `Booster` has no parameter for the thread count of that step."""
    import lightgbm  # slow to import, and the controller finds only the libraries that are loaded

    with _get_openmp_controller().limit(limits=1):
        return lightgbm.Booster(model_str=model_text)
