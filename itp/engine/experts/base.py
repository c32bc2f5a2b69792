"""The experts' input and output: a `FeatureBatch` in, an `ExpertOutput` for each target column out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np

from itp.columns.encoding import EncodedTable, RowFeatures
from itp.columns.schema import AlignedTable
from itp.engine.binning import Binning, NumericBinning

MAX_CHUNK_ROWS, MAX_CHUNK_CELLS = 4096, 2**18  # keeps an expert's working arrays in the CPU cache
ASSOCIATION_SAMPLE_ROWS = 2000
ASSOCIATION_LEVELS = 4  # a category is represented by its most frequent levels


@dataclass
class ExpertOutput:
    """One expert's prediction for the target cells of one column. Parts that it does not predict are None."""

    probs: np.ndarray | None = None  # (n_cells, n_bins), given that the cell is not empty
    mean: np.ndarray | None = None  # (n_cells,) standardized
    std: np.ndarray | None = None  # (n_cells,) standardized
    p_empty: np.ndarray | None = None  # (n_cells,)
    # (n_cells, n_rare_levels): relative probabilities of the levels that share the last bin
    rare_level_probs: np.ndarray | None = None
    abstains: np.ndarray | None = None  # (n_cells,) true where a context expert's features are masked
    has_unseen_input: np.ndarray | None = None  # (n_cells,) true where it reads a level that other experts cannot

    def __getitem__(self, cells: np.ndarray) -> "ExpertOutput":
        return ExpertOutput(*(None if part is None else part[cells] for part in vars(self).values()))

    @staticmethod
    def merge_outputs(
        outputs: Sequence["ExpertOutput"], combine: Callable[[list[np.ndarray]], np.ndarray]
    ) -> "ExpertOutput":
        """Apply `combine` to each part of `outputs`."""
        if len(outputs) == 1:
            return outputs[0]
        parts = zip(*(vars(output).values() for output in outputs), strict=True)
        return ExpertOutput(*(None if part[0] is None else combine(list(part)) for part in parts))


class FeatureBatch:
    """Encoded rows with their target cells, and cached representations for the experts, each (n_rows, n_columns)."""

    def __init__(
        self,
        cells: EncodedTable,
        binnings: Sequence[Binning],
        target_mask: np.ndarray | None = None,
        imputed: np.ndarray | None = None,
    ) -> None:
        self.cells, self.binnings = cells, binnings
        self.target_mask = cells.masked if target_mask is None else target_mask
        self.imputed = np.zeros_like(cells.empty) if imputed is None else imputed  # by the first stage
        self.search_results: dict[Any, Any] = {}  # by neighbour index, for the experts that share it

    def __getitem__(self, rows: np.ndarray | slice) -> "FeatureBatch":
        return FeatureBatch(self.cells[rows], self.binnings, self.target_mask[rows], self.imputed[rows])

    def sample_rows(self, max_count: int, rng: np.random.Generator) -> "FeatureBatch":
        return self if len(self) <= max_count else self[rng.choice(len(self), max_count, replace=False)]

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def chunks(self) -> list["FeatureBatch"]:
        step = max(min(MAX_CHUNK_ROWS, MAX_CHUNK_CELLS // len(self.binnings)), 1)
        return [self[start : start + step] for start in range(0, len(self), step)]

    @cached_property
    def target_rows(self) -> dict[int, np.ndarray]:
        """Row indices of the target cells, by column index."""
        return {int(j): self.target_mask[:, j].nonzero()[0] for j in np.flatnonzero(self.target_mask.any(0))}

    @cached_property
    def observed(self) -> np.ndarray:
        return ~np.isnan(self.cells.values)

    @cached_property
    def is_numeric(self) -> np.ndarray:
        return np.array([isinstance(binning, NumericBinning) for binning in self.binnings])

    @cached_property
    def standardized(self) -> np.ndarray:
        """Standardized numbers and unchanged level indices; NaN for empty and masked cells."""
        units = np.array([(g.center, g.scale) if isinstance(g, NumericBinning) else (0, 1) for g in self.binnings])
        with np.errstate(over="ignore"):
            return ((self.cells.values - units[:, 0]) / units[:, 1]).clip(-1e12, 1e12)  # experts work in float32

    @cached_property
    def clipped(self) -> np.ndarray:
        """`standardized`, clipped to the training range."""
        limits = [
            g.standardize(np.array([g.low, g.high])) if isinstance(g, NumericBinning) else (0, np.inf)
            for g in self.binnings
        ]
        return np.clip(self.standardized, *np.array(limits).T)

    @cached_property
    def bin_indices(self) -> np.ndarray:
        return np.stack(
            [binning.find_bins(values) for binning, values in zip(self.binnings, self.cells.values.T, strict=True)], 1
        )


class Expert(Protocol):
    def predict_batch(self, batch: FeatureBatch) -> dict[int, ExpertOutput]:
        """Return an output for each column of `batch.target_rows` that the expert predicts."""
        ...


@runtime_checkable
class LeaveOneOutExpert(Protocol):
    """An expert that shares work between the masks of a row."""

    def iterate_leave_one_out(
        self, batch: FeatureBatch, column_groups: Sequence[np.ndarray]
    ) -> Iterator[dict[int, ExpertOutput]]:
        """For each array of column indices in `column_groups`, yield the outputs for its target cells.

        The target cells may be observed in `batch`. No output depends on the cell that it predicts.
        """
        ...


def predict_masked_groups(
    expert: Expert, batch: FeatureBatch, column_groups: Sequence[np.ndarray]
) -> Iterator[dict[int, ExpertOutput]]:
    """Implement `LeaveOneOutExpert` for any `expert`, with one prediction for each group."""
    for columns in column_groups:
        mask = select_columns(batch.target_mask, columns)
        yield expert.predict_batch(FeatureBatch(batch.cells.apply_mask(mask), batch.binnings, mask))


def select_columns(mask: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return `mask`, (n_rows, n_columns), cleared outside the column indices `columns`."""
    return mask & np.isin(np.arange(mask.shape[1]), columns)


@dataclass
class ContextFit:
    """A trained expert that reads generated features, with a copy for each fold that was not trained on that fold."""

    expert: Expert
    fold_experts: list[Expert]


class FeatureGenerator(Protocol):
    """Computes input-only features from a row's text or from other rows, and trains the experts that read them.

    A feature never carries the value of a cell that is predicted from it. A generator is stored with its engine, so it
    holds no rows and no text.
    """

    def transform_table(self, aligned: AlignedTable, cells: EncodedTable, *, training: bool) -> RowFeatures | None:
        """Return the features of `cells`, which is `aligned.cells` with its gaps masked, or None if unavailable."""
        ...

    def make_training_tasks(
        self, table: FeatureBatch, validation_masks: list[np.ndarray], rng: np.random.Generator
    ) -> list[Callable[[], ContextFit]]:
        """Return independent tasks that each train the expert of some columns. Each mask is boolean, (n_rows,)."""
        ...


def add_features(
    generators: Mapping[str, FeatureGenerator], aligned: AlignedTable, cells: EncodedTable, *, training: bool = False
) -> EncodedTable:
    """Return `cells` with the features of each generator that can compute them for these rows."""
    computed = {name: each.transform_table(aligned, cells, training=training) for name, each in generators.items()}
    return replace(cells, features={name: features for name, features in computed.items() if features is not None})


def compute_associations(batch: FeatureBatch) -> np.ndarray:
    """Return (n_columns, n_columns): the largest absolute correlation between ranks or level indicators."""
    rows = slice(None, None, -(-len(batch) // ASSOCIATION_SAMPLE_ROWS))
    parts = []
    for j, binning in enumerate(batch.binnings):
        bins = batch.bin_indices[rows, j]
        if isinstance(binning, NumericBinning):
            part = binning.mid_ranks[bins, None] - 0.5
        else:
            part = (bins[:, None] == np.arange(min(binning.bin_count, ASSOCIATION_LEVELS))) - binning.prior[
                :ASSOCIATION_LEVELS
            ]
        parts.append(part * batch.observed[rows, j, None])
    features = np.hstack(parts, dtype=np.float32)
    features /= np.linalg.norm(features, axis=0) + 1e-9
    starts = np.cumsum([0, *(part.shape[1] for part in parts[:-1])])
    return np.maximum.reduceat(np.maximum.reduceat(np.abs(features.T @ features), starts, 0), starts, 1)


def select_top_columns(association: np.ndarray, candidates: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` indices in `candidates` with the highest `association`, sorted by index."""
    return np.sort(candidates[np.argsort(-association[candidates], kind="stable")[:count]])
