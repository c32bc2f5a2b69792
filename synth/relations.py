"""Tables in which the last column is a known function of the others."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module

import numpy as np
import pandas as pd

from synth.missingness import MECHANISMS, compute_logistic_probability
from synth.validation import check_fraction, check_minimum, match_choice

Relation = Callable[[np.ndarray], np.ndarray]
POPULATION_BLOCKS, BLOCK_ROWS = 20, 10_000


def _compute_weighted_sum(inputs: np.ndarray) -> np.ndarray:
    # 2 x1 + 3 x2 for two inputs. Other widths keep that variance, or the exponential would be too heavy-tailed.
    weights = np.resize([2.0, 3.0], inputs.shape[1])
    return inputs @ (weights * np.hypot(2, 3) / np.linalg.norm(weights))


def compute_linear(inputs: np.ndarray) -> np.ndarray:
    return _compute_weighted_sum(inputs) + 1


def compute_exponential(inputs: np.ndarray) -> np.ndarray:
    return np.exp(_compute_weighted_sum(inputs))


RELATIONS: dict[str, Relation] = {"linear": compute_linear, "exponential": compute_exponential}


def find_relation(text: str) -> str | Relation:
    """Return the canonical name of a built-in relation, or import the function given as MODULE:FUNCTION."""
    module, colon, function = text.partition(":")
    if not colon:
        return match_choice(text, RELATIONS, "relation")
    try:
        return getattr(import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot load the relation {text!r}: {error}.") from error


@dataclass(frozen=True)
class Recipe:
    """Uniform inputs on [0, 1] and an output, `relation` plus Gaussian noise, of which `share` is empty.

    `relation` is a name, or a function from an array (n_rows, width - 1) to an array (n_rows,). `noise` is
    relative to the relation's standard deviation. Emptiness depends on x1 under MAR and on the output under
    MNAR: the top `share` is empty if `sharp`, and otherwise the probability is logistic in the rank.
    """

    relation: str | Relation = "linear"
    width: int = 3
    noise: float = 0.05
    mechanism: str = "NoNaN"
    share: float = 0.2
    sharp: bool = True

    def __post_init__(self) -> None:
        if not callable(self.relation):
            object.__setattr__(self, "relation", match_choice(self.relation, RELATIONS, "relation"))
        object.__setattr__(self, "mechanism", match_choice(self.mechanism, MECHANISMS, "mechanism"))
        check_minimum(self.width, 2, "width")
        check_minimum(self.noise, 0, "noise")
        check_fraction(self.share, "share")

    @property
    def columns(self) -> list[str]:
        return [f"x{index + 1}" for index in range(self.width)]

    def table(self, rows: int, seed: int = 0) -> pd.DataFrame:
        """Generate `rows` rows. A seed gives the same inputs and noise under every mechanism."""
        check_minimum(rows, 1, "rows")
        rng = np.random.default_rng(seed)
        inputs = rng.random((rows, self.width - 1))
        output = self.compute_signal(inputs) + rng.normal(0, self.noise_scale, rows)
        output[rng.random(rows) < self.compute_empty_probability(inputs[:, 0], output)] = np.nan
        return pd.DataFrame(np.column_stack([inputs, output]), columns=self.columns)

    def compute_signal(self, inputs: np.ndarray) -> np.ndarray:
        """Return the output without noise, (n_rows,)."""
        function = self.relation if callable(self.relation) else RELATIONS[self.relation]
        values = np.asarray(function(inputs), dtype=float)
        if values.shape != inputs.shape[:1] or not np.isfinite(values).all():
            raise ValueError("The relation must return one finite number for each row of its input array.")
        return values

    def compute_empty_probability(self, first_input: np.ndarray, output: np.ndarray) -> np.ndarray:
        first_input, output = np.broadcast_arrays(first_input, output)
        if self.mechanism in ("NoNaN", "MCAR"):
            return np.full(output.shape, self.share if self.mechanism == "MCAR" else 0.0)
        rank = first_input if self.mechanism == "MAR" else np.interp(output, *self._output_ranks)
        return (rank > 1 - self.share).astype(float) if self.sharp else compute_logistic_probability(rank, self.share)

    @cached_property
    def noise_scale(self) -> float:
        return self.noise * float(self._population.std())

    @cached_property
    def _population(self) -> np.ndarray:
        # A fixed sample, so that training and test rows share the same noise scale and threshold.
        rng = np.random.default_rng(0)
        return np.concatenate(
            [self.compute_signal(rng.random((BLOCK_ROWS, self.width - 1))) for _ in range(POPULATION_BLOCKS)]
        )

    @cached_property
    def _output_ranks(self) -> tuple[np.ndarray, np.ndarray]:
        ranks = np.linspace(0, 1, 201)
        return np.quantile(np.random.default_rng(1).normal(self._population, self.noise_scale), ranks), ranks
