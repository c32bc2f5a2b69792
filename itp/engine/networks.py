"""The torch modules of the masked-column network (bodies, embedding and head), and its optimizer.

This module works on tensors only, and imports nothing from itp.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import rtdl_revisiting_models as rtdl
import torch
from torch import Tensor, nn

STRIPES = (0.75, 0.25)  # alternating intensities of a masked slot
CHANNELS, MAP_SIZE = (4, 32), 1024  # many slots get fewer channels, to keep the feature map near MAP_SIZE
PADDING_LOGIT = -1e4
SMOOTHING_BINS = 3  # the length scale of `BinSmoothing`
PADDED_BIN_COUNTS = (4, 16, 32, 64, 256)
# Two minimax quintics that map singular values in [0.03, 1] to [0.6, 1.4]. The published five steps are slower, and
# no more accurate on small networks.
NEWTON_SCHULZ_COEFFICIENTS = ((7.2995, -20.1713, 14.4543), (2.9251, -2.1883, 0.4762))


class MLP(nn.Module):
    def __init__(self, *, width: int, depth: int) -> None:
        super().__init__()
        self.layers = rtdl.MLP(d_in=width, d_out=None, n_blocks=depth + 1, d_block=width, dropout=0.0)

    def forward(self, x: Tensor) -> Tensor:
        """(rows, width) -> (rows, width)"""
        return nn.functional.layer_norm(self.layers(x), x.shape[-1:])


class GatedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(width, width, bias=bias) for bias in (True, True, False))

    def forward(self, x: Tensor) -> Tensor:
        """(rows, width) -> (rows, width)"""
        normed = nn.functional.layer_norm(x, x.shape[-1:])
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


class ResNet(nn.Module):
    """Gated residual blocks. They use LayerNorm, as rtdl's BatchNorm makes a row depend on its batch."""

    def __init__(self, *, width: int, depth: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(GatedBlock(width) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        """(rows, width) -> (rows, width)"""
        return nn.functional.layer_norm(self.blocks(x), x.shape[-1:])


class Transformer(nn.Module):
    """FT-Transformer that returns every column's token, unlike rtdl's."""

    def __init__(self, *, width: int, depth: int, columns: int) -> None:
        super().__init__()
        self.position = nn.Parameter(torch.randn(columns, width) * 0.2)
        heads = next(count for count in (4, 2, 1) if width % count == 0)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, heads, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True)
                for _ in range(depth)
            )
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        """(rows, columns, width) -> (rows, columns, width)"""
        return self.norm(self.layers(tokens + self.position))


def make_body(name: str, *, width: int, depth: int, columns: int) -> MLP | ResNet | Transformer:
    if name == "transformer":
        return Transformer(width=width, depth=depth, columns=columns)
    return MLP(width=width, depth=depth) if name == "mlp" else ResNet(width=width, depth=depth)


class BarRenderer(nn.Module):
    """Renders one pixel line, as all lines of a bar image are equal. Empty slots are black, masked ones striped.

    `span` and `offset` are (bars, slot pixels): a pixel's coverage is clip(value * span - offset, 0, 1). `ink` is
    (bars, 3), white minus the bar's colour. `widths[j]` is the bar count of column j.
    """

    column: Tensor
    strokes: Tensor
    ink: Tensor

    def __init__(self, *, widths: Sequence[int], span: Tensor, offset: Tensor, ink: Tensor) -> None:
        super().__init__()
        strokes = torch.stack([span, offset, torch.tensor(STRIPES)[offset.long() % 2]])
        self.register_buffer("column", torch.repeat_interleave(torch.tensor(widths)), persistent=False)
        self.register_buffer("strokes", strokes, persistent=False)
        self.register_buffer("ink", ink)  # saved, as the weights were learned on these colours

    def forward(self, features: Tensor, levels: Tensor, empty: Tensor, masked: Tensor) -> Tensor:
        """(rows, bars), unused, 2 x (rows, columns) -> (rows, pixels, 3): ink from 0 (white) to 1 (black)."""
        # Rows are the last axis here, as arithmetic along a short axis is several times slower.
        span, offset, stripes = self.strokes.to(features.dtype)[..., None]
        empty, masked = (state.T.to(features.dtype)[self.column, None] for state in (empty, masked))
        coverage = (features.T.contiguous()[:, None] * (1 - empty - masked) * span).sub_(offset).clamp_(0, 1)
        slots = coverage[:, :, None] * self.ink.to(features.dtype)[:, None, :, None]
        slots += (masked * stripes).add_(empty)[:, :, None]
        return slots.flatten(0, 2).T.contiguous().unflatten(1, (-1, 3))


class Convolution(nn.Linear):
    """1-D convolution as one matrix product, which Muon can train and which, unlike cuDNN's, is deterministic."""

    def __init__(self, channels: int, out: int, *, window: int, stride: int) -> None:
        super().__init__(channels * window, out)
        self.window, self.stride = window, stride

    def forward(self, x: Tensor) -> Tensor:
        """(rows, length, channels) -> (rows, length / stride, out)"""
        if self.window == self.stride:
            return super().forward(x.reshape(len(x), x.shape[1] // self.stride, self.in_features))
        padded = nn.functional.pad(x, (0, 0, self.window // 2, self.window // 2))
        shifts = [padded[:, start : start + x.shape[1] : self.stride] for start in range(self.window)]
        return super().forward(torch.cat(shifts, 2))


class BarsCNN(nn.Module):
    """One convolution reads each slot and another its neighbours. Dense layers then relate distant slots."""

    def __init__(self, *, slots: int, slot_width: int, width: int, depth: int) -> None:
        super().__init__()
        channels = min(max(MAP_SIZE // slots, CHANNELS[0]), CHANNELS[1])
        self.stem = Convolution(3, channels, window=slot_width, stride=slot_width)
        self.around = Convolution(channels, channels, window=3, stride=1)
        self.dense, self.blocks = nn.Linear(slots * channels, width), ResNet(width=width, depth=depth - 1)

    def forward(self, image: Tensor) -> Tensor:
        """(rows, pixels, 3) -> (rows, width)"""
        x = self.stem(image - 0.4)  # centers the intensities
        x = x + self.around(nn.functional.silu(x))
        return self.blocks(self.dense(x.flatten(1)))


class CellEmbedding(nn.Module):
    """Embeds a cell as a linear map of its features, or as a learned vector for empty or masked.

    `widths[j]` is the feature count of column j. `lookups[j]` is the size of its level embedding table. A masked
    cell in `estimated_columns` has the features of an estimate, which are added to its masked vector.
    """

    owners: Tensor
    is_estimated: Tensor
    looked_up: Tensor
    offsets: Tensor

    def __init__(
        self, *, widths: Sequence[int], lookups: dict[int, int], size: int, estimated_columns: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.widths = list(widths)
        bound = (3 / (len(widths) * 4)) ** 0.5
        self.value = nn.Parameter(torch.empty(sum(widths), size).uniform_(-bound, bound) * 0.5)
        self.state = nn.Parameter(torch.empty(2 * len(widths), size).uniform_(-bound, bound) * 0.5)
        self.level = nn.Parameter(torch.zeros(sum(lookups.values()), size)) if lookups else None
        sizes = torch.tensor([0, *lookups.values()])
        self.register_buffer("owners", torch.repeat_interleave(torch.tensor(self.widths)), persistent=False)
        is_estimated = torch.tensor([j in estimated_columns for j in range(len(widths))])
        self.register_buffer("is_estimated", is_estimated, persistent=False)
        self.register_buffer("looked_up", torch.tensor(list(lookups), dtype=torch.long), persistent=False)
        self.register_buffer("offsets", sizes.cumsum(0)[:-1], persistent=False)

    def _split_inputs(
        self, features: Tensor, levels: Tensor, empty: Tensor, masked: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        observed = (~(empty | (masked & ~self.is_estimated))).to(features.dtype)
        values = features * observed.T.contiguous().index_select(0, self.owners).T  # as `features` is column-major
        states = torch.cat([empty, masked], 1).to(features.dtype)
        if self.level is None:
            return values, states, values[:, :0, None]
        level_vectors = nn.functional.embedding(levels + self.offsets, self.level)
        return values, states, level_vectors * observed[:, self.looked_up, None]

    def forward(self, features: Tensor, levels: Tensor, empty: Tensor, masked: Tensor) -> Tensor:
        """(rows, features), (rows, lookups), 2 x (rows, columns) -> (rows, columns, size): a token for each cell."""
        values, states, level_vectors = self._split_inputs(features, levels, empty, masked)
        pairs = zip(values.split(self.widths, 1), self.value.split(self.widths), strict=True)
        tokens = torch.stack([part @ weight for part, weight in pairs], 1)
        tokens = tokens + (states[:, :, None] * self.state).unflatten(1, (2, -1)).sum(1)
        return tokens if self.level is None else tokens.index_add(1, self.looked_up, level_vectors)

    def embed_and_sum(self, features: Tensor, levels: Tensor, empty: Tensor, masked: Tensor) -> Tensor:
        """Return the sum of the tokens of `forward`, (rows, size), in one matrix product.

        This is equivalent to a linear layer on the concatenated tokens, and much cheaper.
        """
        values, states, level_vectors = self._split_inputs(features, levels, empty, masked)
        total = torch.addmm(states @ self.state, values, self.value)
        return total if self.level is None else total + level_vectors.sum(1)

    def iterate_masked_sums(self, inputs: "NetworkInputs", column_groups: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield `embed_and_sum` with each group of column indices masked, by replacing only that group's tokens."""
        values, states, level_vectors = self._split_inputs(*inputs)
        total, column_count = self.embed_and_sum(*inputs), len(self.widths)
        for columns in column_groups:
            features, state_indices = torch.isin(self.owners, columns), torch.cat([columns, columns + column_count])
            masked_sum = total + self.state[columns + column_count].sum(0)
            masked_sum.addmm_(values[:, features], self.value[features], alpha=-1)
            masked_sum.addmm_(states[:, state_indices], self.state[state_indices], alpha=-1)
            is_looked_up = torch.isin(self.looked_up, columns)
            yield masked_sum - level_vectors[:, is_looked_up].sum(1) if is_looked_up.any() else masked_sum


class NetworkOutput(NamedTuple):
    logits: list[Tensor]  # for each of the head's groups: (rows, columns in the group, padded bins)
    empty: Tensor  # (rows, columns)
    mean: Tensor  # (rows, columns)


class CellHead(nn.Module):
    """Output layer. Columns with similar bin counts are padded into groups that share one softmax call."""

    base: Tensor

    def __init__(self, *, log_priors: Sequence[Tensor], empty_logits: Tensor, width: int) -> None:
        super().__init__()
        padded = [next((size for size in PADDED_BIN_COUNTS if size >= len(prior)), len(prior)) for prior in log_priors]
        self.groups = {
            size: [j for j, padded_size in enumerate(padded) if padded_size == size] for size in sorted(set(padded))
        }
        self.order = [j for group_columns in self.groups.values() for j in group_columns]
        self.padded = [padded[j] for j in self.order]
        pad = nn.functional.pad
        base = [pad(log_priors[j], (0, padded[j] - len(log_priors[j])), value=PADDING_LOGIT) for j in self.order]
        # The output starts at the marginal distribution, and weight decay pulls it back there.
        self.register_buffer("base", torch.cat([*base, empty_logits, torch.zeros(len(padded))]), persistent=False)
        self.weight = nn.Parameter(torch.zeros(len(self.base), width))
        self.bias = nn.Parameter(torch.zeros(len(self.base)))

    def forward(self, x: Tensor) -> NetworkOutput:
        """(rows, width), or (rows, columns, width) from a body with a token for each column -> Output"""
        columns = len(self.order)
        if x.dim() == 2:
            flat = nn.functional.linear(x, self.weight, self.bias + self.base)
        else:
            *bin_weights, scalar_weights = self.weight.split([*self.padded, 2 * columns])
            tokens = x.unbind(1)
            parts = [tokens[j] @ weight.T for j, weight in zip(self.order, bin_weights, strict=True)]
            scalars = (x[:, None] * scalar_weights.unflatten(0, (2, columns))).sum(-1).flatten(1)
            flat = torch.cat([*parts, scalars], 1) + (self.bias + self.base)
        *groups, empty, mean = flat.split([*(size * len(js) for size, js in self.groups.items()), columns, columns], 1)
        logits = [group.unflatten(1, (-1, size)) for group, size in zip(groups, self.groups, strict=True)]
        return NetworkOutput(logits, empty.float(), mean.float())

    def compute_column(self, x: Tensor, j: int) -> tuple[Tensor, Tensor, Tensor]:
        """(rows, width) -> the logits, the logit of empty and the mean of column `j` alone"""
        index, columns = self.order.index(j), len(self.order)
        start, empty = sum(self.padded[:index]), len(self.base) - 2 * columns + j
        outputs = torch.tensor([*range(start, start + self.padded[index]), empty, empty + columns])
        flat = nn.functional.linear(x, self.weight[outputs], self.bias[outputs] + self.base[outputs])
        return flat[:, :-2], flat[:, -2], flat[:, -1]


class BinSmoothing(nn.Module):
    """Parametrizes `head.weight` so that a number's adjacent bins share weights, and so learn from each other's cells.

    `bin_counts[j]` is the bin count of column j, or 0 for a category.
    """

    def __init__(self, head: CellHead, bin_counts: Sequence[int]) -> None:
        super().__init__()
        self.kernels: list[Tensor | None] = []
        for size, columns in head.groups.items():
            counts = [bin_counts[j] for j in columns]
            kernels = torch.stack([_make_smoothing_kernel(count, size) for count in counts]) if any(counts) else None
            self.kernels.append(kernels)
        self.sizes = [*(size * len(columns) for size, columns in head.groups.items()), 2 * len(head.order)]

    def forward(self, weight: Tensor) -> Tensor:
        parts = zip(weight.split(self.sizes), [*self.kernels, None], strict=True)
        return torch.cat(
            [
                part if kernels is None else (kernels.to(part) @ part.unflatten(0, kernels.shape[:2])).flatten(0, 1)
                for part, kernels in parts
            ]
        )


def _make_smoothing_kernel(bin_count: int, size: int) -> Tensor:
    """Return a (size, size) identity, except for a centered exponential kernel on the first `bin_count` bins."""
    kernel, bins = torch.eye(size, dtype=torch.float32), torch.arange(bin_count, dtype=torch.float32)
    block = (-(bins[:, None] - bins).abs() / SMOOTHING_BINS).exp()
    kernel[:bin_count, :bin_count] = nn.functional.normalize(block - block.mean(0))
    return kernel


class NetworkInputs(NamedTuple):
    features: Tensor  # (rows, features)
    levels: Tensor  # (rows, large categories)
    empty: Tensor  # (rows, columns) bool
    masked: Tensor  # (rows, columns) bool


class MaskedNetwork(nn.Module):
    """Embedding, body and head. An MLP or ResNet body reads the tokens' sum, or their projection by `first`."""

    def __init__(
        self,
        embedding: CellEmbedding | BarRenderer,
        body: MLP | ResNet | Transformer | BarsCNN,
        head: CellHead,
        first: nn.Linear | None = None,
    ) -> None:
        super().__init__()
        self.embedding, self.body, self.head, self.first = embedding, body, head, first

    @property
    def summed_embedding(self) -> CellEmbedding | None:
        """The embedding, if the body reads the sum of its tokens."""
        is_summed = self.first is None and not isinstance(self.body, Transformer)
        return self.embedding if is_summed and isinstance(self.embedding, CellEmbedding) else None

    def forward(self, inputs: NetworkInputs) -> NetworkOutput:
        if self.first is not None:
            return self.head(self.body(self.first(self.embedding(*inputs).flatten(1))))
        if embedding := self.summed_embedding:
            return self.head(self.body(embedding.embed_and_sum(*inputs)))
        return self.head(self.body(self.embedding(*inputs)))


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices`, (count, a, b), toward 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    for linear, cubic, quintic in NEWTON_SCHULZ_COEFFICIENTS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class MuonAdamW:
    """Muon for the hidden matrices and AdamW for the rest, on flat buffers.

    The master weights are float32, and the network computes with a copy in `dtype`. torch.optim would add a second
    of imports to every command, and loops over tensors.
    """

    def __init__(self, matrices: Sequence[Tensor], others: Sequence[Tensor], dtype: torch.dtype, beta: float) -> None:
        """`beta` is the decay of the momentum."""
        shapes = sorted({tuple(matrix.shape) for matrix in matrices})
        stacks = [[matrix for matrix in matrices if matrix.shape == shape] for shape in shapes]
        self.parameters = [*(matrix for stack in stacks for matrix in stack), *others]
        self.stack_shapes = [(len(stack), *shape) for stack, shape in zip(stacks, shapes, strict=True)]
        self.sizes = [*(len(stack) * stack[0].numel() for stack in stacks), sum(other.numel() for other in others)]
        self.weights = torch.cat([parameter.detach().flatten() for parameter in self.parameters])
        self.compute_weights = self.weights.to(dtype)
        self.momentum = torch.zeros_like(self.compute_weights)
        self.variance = self.weights.new_zeros(self.sizes[-1])
        self.steps, self.beta = 0, beta
        self.bind_parameters(self.compute_weights)

    def bind_parameters(self, flat: Tensor) -> None:
        """Make the network's parameters views of the buffer `flat`."""
        for parameter, part in zip(self.parameters, flat.split([p.numel() for p in self.parameters]), strict=True):
            parameter.data = part.view(parameter.shape)

    def step(self, loss: Tensor, *, learning_rate: float, weight_decay: float) -> None:
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, self.parameters)])
        self.steps += 1
        self.momentum.lerp_(gradient, 1 - self.beta)
        self.weights.mul_(1 - learning_rate * weight_decay)
        *stacks, rest = zip(*(flat.split(self.sizes) for flat in (self.weights, self.momentum, gradient)), strict=True)
        for (weights, momentum, current_gradient), shape in zip(stacks, self.stack_shapes, strict=True):
            update = orthogonalize_matrices(momentum.lerp(current_gradient, 1 - self.beta).view(shape))
            # As large as an Adam step.
            weights.add_(update.flatten(), alpha=-learning_rate * 0.2 * max(shape[1:]) ** 0.5)
        weights, momentum, current_gradient = rest
        self.variance.lerp_(current_gradient.float().square_(), 0.02)
        bias_correction = (1 - 0.98**self.steps) ** 0.5 / (1 - self.beta**self.steps)
        weights.addcdiv_(momentum.float(), self.variance.add(1e-16).sqrt_(), value=-learning_rate * bias_correction)
        self.compute_weights.copy_(self.weights)
