"""The masked network as an expert: its architecture and its training loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from itp.engine.binning import Binning, NumericBinning
from itp.engine.experts.base import MAX_CHUNK_ROWS, ExpertOutput, FeatureBatch, predict_masked_groups
from itp.engine.experts.mixtures import MixtureExpert
from itp.engine.experts.network_inputs import NetworkInputEncoder, make_bar_encoder
from itp.engine.masking import MaskSampler
from itp.engine.monitor import TrainingMonitor
from itp.engine.networks import (
    BarRenderer,
    BarsCNN,
    BinSmoothing,
    CellEmbedding,
    CellHead,
    MaskedNetwork,
    MuonAdamW,
    NetworkInputs,
    make_body,
)
from itp.engine.runtime import select_training_dtype, use_torch_seed
from itp.images import BarDrawing, make_palette
from itp.stored import stored

NETWORK_EXPERT = "network"
SLOT_WIDTH = 8  # pixels per bar; saved weights depend on it
VALIDATION_CHECKS = 10  # over the whole schedule
MAX_VALIDATION_ROWS = 1024
MAX_ENCODED_FEATURES = 2**20  # of the training batches that are encoded at once
EARLY_STOPPING_MARGIN = 1.03


@stored("engine.architecture")
@dataclass
class Architecture:
    """All that is needed to rebuild a network before its weights are loaded."""

    body: str
    width: int
    depth: int
    input_encoder: NetworkInputEncoder
    log_priors: list[np.ndarray]
    empty_logits: np.ndarray
    # If set, the token size. An MLP or ResNet body then reads concatenated tokens; for "bars" it is the slot width.
    token_length: int | None = None
    binned: bool = True  # if False, a number is predicted by its mean alone
    skip_columns: list[int] = field(default_factory=list)  # the numbers that the skip path estimates

    @classmethod
    def from_binnings(
        cls, binnings: Sequence[Binning], input_encoder: NetworkInputEncoder, body: str, width: int, depth: int
    ) -> "Architecture":
        empty = np.clip([binning.empty_fraction for binning in binnings], 1e-4, 1 - 1e-4)
        input_encoder = make_bar_encoder(input_encoder, binnings) if body == "bars" else input_encoder
        return cls(
            body,
            width,
            depth,
            input_encoder,
            [np.log(binning.prior) for binning in binnings],
            np.log(empty / (1 - empty)),
        )

    def drop_numeric_bins(self, is_numeric: np.ndarray) -> "Architecture":
        """Return a copy with a much smaller head, which predicts only the mean of a column in `is_numeric`."""
        log_priors = [np.zeros(1) if drop else prior for prior, drop in zip(self.log_priors, is_numeric, strict=True)]
        return replace(self, log_priors=log_priors, binned=False)

    def build_network(self, seed: int) -> MaskedNetwork:
        columns, length = len(self.log_priors), self.token_length or self.width
        width = length if self.body == "transformer" else self.width
        concatenates_tokens = self.token_length and self.body in ("mlp", "resnet")
        with use_torch_seed(seed):
            if self.body == "bars":
                return MaskedNetwork(*self._build_bar_layers(self.token_length or SLOT_WIDTH), self._build_head(width))
            return MaskedNetwork(
                CellEmbedding(
                    widths=self.input_encoder.widths,
                    lookups=self.input_encoder.lookups,
                    size=length,
                    estimated_columns=self.skip_columns,
                ),
                make_body(self.body, width=width, depth=self.depth, columns=columns),
                self._build_head(width),
                torch.nn.Linear(columns * length, width) if concatenates_tokens else None,
            )

    def _build_head(self, width: int) -> CellHead:
        log_priors = [torch.tensor(prior, dtype=torch.float32) for prior in self.log_priors]
        empty_logits = torch.tensor(self.empty_logits, dtype=torch.float32)
        return CellHead(log_priors=log_priors, empty_logits=empty_logits, width=width)

    def _build_bar_layers(self, slot_width: int) -> tuple[BarRenderer, BarsCNN]:
        slots = sum(self.input_encoder.widths)
        drawing = BarDrawing(1, slots * slot_width, slots, 1, np.arange(slots), make_palette(slots))
        _, span, offset = (torch.tensor(part).view(slots, slot_width) for part in drawing.scanlines)
        ink = 1 - torch.tensor(drawing.colours) / 255
        renderer = BarRenderer(widths=self.input_encoder.widths, span=span, offset=offset, ink=ink)
        return renderer, BarsCNN(slots=slots, slot_width=slot_width, width=self.width, depth=self.depth)


def predict_skip_path(skip: MixtureExpert | None, batch: FeatureBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset and the scale of the network's mean, each (n_rows, n_columns) and standardized.

    They are the mean and the std, at most 1, that `skip` predicts for a masked number, and otherwise 0 and 1.
    """
    offset, scale = np.zeros(batch.target_mask.shape, np.float32), np.ones(batch.target_mask.shape, np.float32)
    if skip is not None:
        gaps = FeatureBatch(batch.cells, batch.binnings, batch.cells.masked & batch.is_numeric)
        for j, output in skip.predict_batch(gaps).items():
            binning, rows = batch.binnings[j], gaps.target_rows[j]
            assert isinstance(binning, NumericBinning)
            offset[rows, j], scale[rows, j] = output.mean, output.std
            offset[rows, j] = offset[rows, j].clip(binning.standardize(binning.low), binning.standardize(binning.high))
    return offset, np.minimum(scale, 1)


@stored("engine.network_expert")
@dataclass
class NetworkExpert:
    """A trained network. It predicts on the CPU in float32, so that a row's result is independent of its batch."""

    architecture: Architecture
    weights: dict[str, np.ndarray]
    skip: MixtureExpert | None = None  # if set, the network reads its estimates, and predicts their residuals

    @cached_property
    def net(self) -> MaskedNetwork:
        net = self.architecture.build_network(0)
        net.load_state_dict({name: torch.tensor(weight) for name, weight in self.weights.items()})
        return net.eval().requires_grad_(False)

    def predict_batch(self, batch: FeatureBatch) -> dict[int, ExpertOutput]:
        with torch.inference_mode():
            offset, scale = predict_skip_path(self.skip, batch)
            network_output = self.net(self.architecture.input_encoder.encode_batch(batch, offset))
            means, p_empty = offset + scale * network_output.mean.numpy(), network_output.empty.sigmoid().numpy()
            outputs = {}
            for group_columns, logits in zip(self.net.head.groups.values(), network_output.logits, strict=True):
                indices, rows = batch.target_mask[:, group_columns].T.nonzero()
                probs = torch.from_numpy(logits.numpy()[rows, indices]).softmax(1).numpy()
                ends = indices.searchsorted(np.arange(len(group_columns) + 1))
                for j, start, end in zip(group_columns, ends[:-1], ends[1:], strict=True):
                    if end > start:
                        cells = batch.target_rows[j], j
                        parts = (probs[start:end], p_empty[cells], means[cells])
                        skip_std = np.where(scale[cells] < 1, scale[cells], np.inf) if self.skip else np.inf
                        outputs[j] = self._make_output(batch.binnings[j], *parts, skip_std=skip_std)
        return outputs

    @torch.inference_mode()
    def iterate_leave_one_out(
        self, batch: FeatureBatch, column_groups: Sequence[np.ndarray]
    ) -> Iterator[dict[int, ExpertOutput]]:
        """See `LeaveOneOutExpert`. The embedding is computed once, and the head only for the masked columns."""
        if self.skip or not (embedding := self.net.summed_embedding):
            yield from predict_masked_groups(self, batch, column_groups)
            return
        inputs = self.architecture.input_encoder.encode_batch(batch)
        sums = embedding.iterate_masked_sums(inputs, [torch.from_numpy(columns) for columns in column_groups])
        for columns, masked_sum in zip(column_groups, sums, strict=True):
            hidden, outputs = self.net.body(masked_sum), {}
            for j in batch.target_rows.keys() & columns.tolist():
                logits, empty, mean = self.net.head.compute_column(hidden, j)
                parts = (part.numpy()[batch.target_rows[j]] for part in (logits.softmax(1), empty.sigmoid(), mean))
                outputs[j] = self._make_output(batch.binnings[j], *parts)
            yield outputs

    def _make_output(
        self,
        binning: Binning,
        probs: np.ndarray,
        p_empty: np.ndarray,
        mean: np.ndarray,
        *,
        skip_std: np.ndarray | float = np.inf,
    ) -> ExpertOutput:
        """Convert the head's outputs for one column. `probs` includes the padding bins."""
        probs = probs[:, : binning.bin_count]
        output = ExpertOutput(probs, p_empty=p_empty if binning.empty_fraction else None)
        if isinstance(binning, NumericBinning) and not self.architecture.binned:
            output.probs, output.mean = None, mean
        elif isinstance(binning, NumericBinning):
            binned_mean, std = binning.compute_moments(probs)
            # The two means are averaged, as their errors differ, unless the skip path is more precise than the bins.
            ratio = np.minimum(skip_std / std, 1)
            output.mean, output.std = mean + (binned_mean - mean) * ratio**4 / 2, std * np.sqrt(ratio)
        return output


@dataclass(frozen=True)
class NetworkSchedule:
    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    muon: bool = True  # use Muon for the body's matrices; if False, AdamW trains all weights
    momentum: float = 0.9
    patience: int = 2  # consecutive checks that exceed the best loss by the margin


class MaskedBatch(NamedTuple):
    """Masked rows with their targets, on the training device. Each tensor after `inputs` is (n_rows, n_columns)."""

    inputs: NetworkInputs
    bins: Tensor
    residuals: Tensor  # standardized, after the offset of the skip path
    scale: Tensor  # of the skip path
    empty: Tensor
    weight: Tensor  # of each cell's loss; 0 unless the cell is known, and masked in `inputs`


@dataclass
class TrainingTask:
    """Samples rows, masks cells, and scores a network on the masked ones."""

    architecture: Architecture
    skip: MixtureExpert | None
    mask_sampler: MaskSampler
    is_numeric: Tensor  # (n_columns,), on the training device
    rng: np.random.Generator

    def iterate_batches(self, table: FeatureBatch, batch_size: int, batch_count: int) -> Iterator[MaskedBatch]:
        """Yield `batch_count` random batches of `table`. Several are encoded at once, which shares the overhead."""
        device, encoder = self.is_numeric.device, self.architecture.input_encoder
        block_size = max(min(MAX_CHUNK_ROWS, MAX_ENCODED_FEATURES // len(encoder.source)) // batch_size, 1)
        targets, is_known = np.nan_to_num(table.clipped * table.is_numeric).astype(np.float32), ~table.cells.masked
        table_cells = replace(table.cells, features={})
        for start in range(0, batch_count, block_size):
            rows = self.rng.integers(len(table), size=batch_size * min(block_size, batch_count - start))
            input_mask, weight = self.mask_sampler.sample_masks(len(rows), len(table.binnings), self.rng)
            cells = table_cells[rows]
            block = FeatureBatch(cells.apply_mask(input_mask), table.binnings)
            offset, scale = predict_skip_path(self.skip, block)
            features, *states = encoder.encode_batch(block, offset)
            arrays = (table.bin_indices[rows], targets[rows] - offset, scale, cells.empty, weight * is_known[rows])
            tensors = (features.to(select_training_dtype(device)), *states, *map(torch.from_numpy, arrays))
            for parts in zip(*(tensor.to(device).split(batch_size) for tensor in tensors), strict=True):
                yield MaskedBatch(NetworkInputs(*parts[:4]), *parts[4:])

    def compute_loss(self, net: MaskedNetwork, batch: MaskedBatch) -> Tensor:
        inputs, bins, residuals, scale, empty, observed_weight = batch
        output, binned = net(inputs), self.architecture.binned
        value_weight = observed_weight * ~empty
        total = nn.functional.binary_cross_entropy_with_logits(
            output.empty, empty.float(), observed_weight, reduction="sum"
        )
        if binned or not self.is_numeric.all():
            # A number is also scored on its mean.
            bin_weights = torch.where(self.is_numeric, 0.7 * binned * value_weight, value_weight)
            for group_columns, logits in zip(net.head.groups.values(), output.logits, strict=True):
                group_weights = bin_weights[:, group_columns].flatten()
                scored = group_weights.nonzero()[:, 0]
                chosen = logits.flatten(0, 1).index_select(0, scored).float()
                losses = nn.functional.cross_entropy(chosen, bins[:, group_columns].flatten()[scored], reduction="none")
                total = total + losses @ group_weights[scored]
        value_weight = value_weight * self.is_numeric
        squares = (value_weight * (scale * output.mean - residuals).square()).sum(0)
        if binned:
            # The RMSE of each column keeps its gradient large even when the column is predicted well.
            counts = value_weight.sum(0)
            total = total + 2 * (counts * (squares / (counts + 1e-3) + 1e-3).sqrt()).sum()
        else:
            total = total + squares.sum()
        return total / (observed_weight.sum() + 1)


def train_network(
    architecture: Architecture,
    batch: FeatureBatch,
    validation: FeatureBatch,
    *,
    mask_sampler: MaskSampler,
    schedule: NetworkSchedule,
    device: torch.device,
    monitor: TrainingMonitor,
    name: str,
    rng: np.random.Generator,
    skip: MixtureExpert | None = None,
) -> NetworkExpert:
    """Train a network on `batch`, with early stopping on `validation`, within the monitor's time limit."""
    architecture = replace(architecture, skip_columns=skip.numbers.tolist() if skip else [])
    net = architecture.build_network(int(rng.integers(2**31))).to(device)
    bin_counts = (batch.is_numeric * architecture.binned * [binning.bin_count for binning in batch.binnings]).tolist()
    parametrize.register_parametrization(net.head, "weight", BinSmoothing(net.head, bin_counts))
    net.head.base = net.head.base.to(select_training_dtype(device))
    body = net.body.named_parameters(prefix="body")
    muon_names = {key for key, weight in body if schedule.muon and weight.dim() == 2 and "weight" in key}
    matrices, others = (
        [w for key, w in net.named_parameters() if (key in muon_names) == muon] for muon in (True, False)
    )
    optimizer = MuonAdamW(matrices, others, select_training_dtype(device), schedule.momentum)
    task = TrainingTask(architecture, skip, mask_sampler, torch.tensor(batch.is_numeric, device=device), rng)
    validation_batch = next(task.iterate_batches(validation, min(MAX_VALIDATION_ROWS, 4 * len(validation)), 1))
    best_loss, best_weights, worse_count, check_count = np.inf, optimizer.weights, 0, 0
    for step, masked_batch in enumerate(task.iterate_batches(batch, schedule.batch_size, schedule.steps), 1):
        monitor.advance_progress(1 / schedule.steps)
        progress = min(max(step / schedule.steps, monitor.get_elapsed_fraction() / 0.7), 1)
        loss = task.compute_loss(net, masked_batch)
        optimizer.step(
            loss,
            learning_rate=schedule.learning_rate * min(progress / 0.05, 1.02 - progress),
            weight_decay=schedule.weight_decay,
        )
        if progress * VALIDATION_CHECKS >= check_count + 1:
            check_count = int(progress * VALIDATION_CHECKS)
            with torch.no_grad():
                validation_loss = task.compute_loss(net, validation_batch).item()
            monitor.log_scalar(f"{name}/training loss", loss.item(), step)
            monitor.log_scalar(f"{name}/held-out loss", validation_loss, step)
            if validation_loss < best_loss:
                best_loss, best_weights = validation_loss, optimizer.weights.clone()
            worse_count = worse_count + 1 if validation_loss > EARLY_STOPPING_MARGIN * best_loss else 0
            if worse_count == schedule.patience or progress == 1:
                break
    monitor.advance_progress(1 - step / schedule.steps)
    optimizer.bind_parameters(best_weights if worse_count else optimizer.weights)
    parametrize.remove_parametrizations(net.head, "weight")
    weights = {key: weight.cpu().numpy().copy() for key, weight in net.state_dict().items()}
    return NetworkExpert(architecture, weights, skip)
