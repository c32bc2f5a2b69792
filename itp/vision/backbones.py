"""timm backbones: loading and storing their weights, and extracting pooled features from images."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from itp.engine.runtime import run_parallel, use_deterministic_cudnn, use_torch_seed
from itp.errors import ErrorCode, InputError, needs_extra
from itp.stored import stored
from itp.vision.cache import FEATURES

EARLY_STRIDE = 8  # later stages cost more and localise the end of a bar less precisely
BATCH_PIXELS, MAX_BATCH_SIZE = 2**17, 32  # on a CPU, where a batch should fit in the cache
ACCELERATOR_BATCH_FACTOR = 16  # batch size multiplier on other devices


@stored("vision.backbone")
@dataclass
class Backbone:
    """A timm network without its classifier.

    It stores its weights, so a saved model needs no hub and is unaffected by changes to one.
    """

    architecture: str  # a name in timm's registry
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fixed_size: tuple[int, ...] | None  # images are resized to this, if the architecture requires it
    stage: int | None  # the last stage to run; None for the full network with global pooling
    weights: dict[str, np.ndarray]

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256(repr((self.architecture, self.mean, self.std, self.fixed_size, self.stage)).encode())
        for weight in self.weights.values():
            digest.update(weight.tobytes())
        return digest.digest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backbone) and self.digest == other.digest

    def build_module(self) -> nn.Module:
        """Return a new torch module with these weights, which the caller may modify."""
        if not _import_timm().is_model(self.architecture):  # also prevents a model file from triggering a download
            raise InputError(
                f"The installed timm has no backbone {self.architecture!r}. Upgrade timm.",
                code=ErrorCode.INVALID_MODEL_FILE,
            )
        with use_torch_seed(0):
            model = _import_timm().create_model(self.architecture, num_classes=0)
        if self.stage is not None:
            model.prune_intermediate_layers([self.stage])
        try:
            model.load_state_dict({name: torch.tensor(weight) for name, weight in self.weights.items()})
        except RuntimeError as error:
            raise InputError(
                f"The weights do not fit {self.architecture!r} as the installed timm builds it. "
                "Use the version of timm that made them, and a backbone with its standard arguments.",
                code=ErrorCode.INVALID_MODEL_FILE,
            ) from error
        return model


@dataclass(frozen=True)
class BackboneVariants:
    """The full and truncated versions of one backbone."""

    full: Backbone
    truncated: Backbone | None  # None if timm cannot truncate the architecture
    supports_scanline: bool  # whether it accepts an image of height 1


def load_pretrained(source: str | Path) -> BackboneVariants:
    """Load the backbone `source`, a timm model name or a directory. The result is cached per process."""
    directory = Path(source).expanduser()
    if not directory.is_dir():
        return _load_pretrained_cached(str(source), str(source), ())
    modification_times = tuple(
        sorted((file.name, file.stat().st_mtime_ns) for file in directory.iterdir() if file.is_file())
    )
    return _load_pretrained_cached(f"local-dir:{directory.resolve()}", str(source), modification_times)


@lru_cache(maxsize=4)
def _load_pretrained_cached(name: str, display_name: str, modification_times: tuple[Any, ...]) -> BackboneVariants:
    """`modification_times` is only part of the cache key, so that a modified directory is reloaded."""
    timm = _import_timm()
    if not (name.startswith(("hf-hub:", "local-dir:")) or timm.is_model(name)):
        raise InputError(
            f"The backbone {display_name!r} is neither a directory nor a timm model name. "
            "timm.list_models(pretrained=True) lists the names.",
            code=ErrorCode.INVALID_OPTION,
            option="backbone",
        )
    try:
        # The seed is a process-wide lock, so a stalled download under it would block every other fit.
        overlay = _download_weights(name)
        with use_torch_seed(0):
            # Load with the classifier; without it, timm silently leaves missing weights randomly initialised.
            model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay)
            model.reset_classifier(0)
    except Exception as error:  # timm, the hub client and the weight loaders share no narrower type
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".:")
        raise InputError(
            f"The pretrained weights of {display_name!r} could not be loaded ({reason}). Check the connection to "
            "the hub. To use local weights, pass --weights (in Python, backbone=) with a directory that holds "
            "config.json and model.safetensors. "
            "To start from random weights, pass --training scratch (training='scratch').",
            code=ErrorCode.UNREADABLE_FILE,
            option="backbone",
        ) from error
    return _make_variants(model)


def _download_weights(name: str) -> dict[str, Any] | None:
    """Return timm's `pretrained_cfg_overlay` with the weights of `name`, or None if timm must locate them itself."""
    models = _import_timm().models
    config = models.get_pretrained_cfg(name) if models.is_model(name) else None
    if config is None or not config.hf_hub_id or config.hf_hub_filename:
        return None
    return {"state_dict": models.load_state_dict_from_hf(config.hf_hub_id)}


def create_untrained(source: str | Path, seed: int) -> BackboneVariants:
    """Create the architecture of `source` with random weights."""
    if Path(source).expanduser().is_dir() or not _import_timm().is_model(str(source)):
        source = load_pretrained(source).full.architecture
    with use_torch_seed(seed):
        return _make_variants(_import_timm().create_model(str(source).partition(".")[0], num_classes=0))


def get_public_name(source: str | Path, backbone: Backbone) -> str:
    """Return a name for `source` that contains no local path, to store in a model file."""
    is_name = str(source).startswith("hf-hub:") or (
        len(Path(source).parts) == 1 and _import_timm().is_model(str(source))
    )
    return str(source) if is_name else f"{backbone.architecture} from a directory"


def _make_variants(model: Any) -> BackboneVariants:
    config, timm = model.pretrained_cfg, _import_timm()
    fixed_size = tuple(config["input_size"][1:]) if config.get("fixed_input_size") else None
    mean, std = tuple(config["mean"]), tuple(config["std"])
    full, truncated = Backbone(config["architecture"], mean, std, fixed_size, None, export_weights(model)), None
    if hasattr(model, "prune_intermediate_layers"):
        stage = max(sum(info["reduction"] <= EARLY_STRIDE for info in model.feature_info) - 1, 0)
        model.prune_intermediate_layers([stage])
        truncated = replace(full, stage=stage, weights=export_weights(model))
    has_reflection_padding = any(isinstance(layer, timm.layers.BlurPool2d) for layer in model.modules())
    return BackboneVariants(
        full, truncated, isinstance(model, timm.models.ResNet | timm.models.EfficientNet) and not has_reflection_padding
    )


def export_weights(module: nn.Module) -> dict[str, np.ndarray]:
    return {name: weight.cpu().numpy().copy() for name, weight in module.state_dict().items()}


def _import_timm() -> ModuleType:
    """Import timm lazily, because the import takes seconds."""
    with needs_extra("vision"):
        import timm
    return timm


@stored("vision.feature_extractor")
@dataclass(frozen=True)
class FeatureExtractor:
    """A backbone and the pooling of its output.

    With `scanline`, images are averaged over their height and each kernel is summed over its rows. For one
    row of bars this equals the output for an infinitely tall image, at the cost of one row of pixels.
    """

    backbone: Backbone
    pool_grid: tuple[int, int]  # features are average-pooled to this grid
    scanline: bool

    def get_batch_size(self, height: int, width: int, device: torch.device) -> int:
        pixels = np.prod(self.backbone.fixed_size or (1 if self.scanline else height, width))
        return int(np.clip(BATCH_PIXELS // pixels, 1, MAX_BATCH_SIZE)) * (
            1 if device.type == "cpu" else ACCELERATOR_BATCH_FACTOR
        )

    def build_frozen_module(self, device: torch.device) -> "ExtractorModule":
        return ExtractorModule(self, _build_frozen_backbone(self.backbone, self.scanline, device)).to(device)

    def extract_features(self, images: np.ndarray, device: torch.device) -> np.ndarray:
        """Map uint8 (n_images, height, width, 3) to float32 (n_images, n_cells, n_channels).

        Batches are padded to a fixed size, so that floating-point rounding does not depend on the other images.
        """
        module, batch_size = (
            self.build_frozen_module(device),
            self.get_batch_size(images.shape[1], images.shape[2], device),
        )

        def process_batch(start: int) -> np.ndarray:
            batch = torch.from_numpy(images.take(range(start, start + batch_size), axis=0, mode="clip"))
            with torch.no_grad():
                return module(batch.to(device))[: len(images) - start].cpu().numpy()

        tasks = [partial(process_batch, start) for start in range(0, len(images), batch_size)]
        if device.type == "cpu":
            return np.concatenate(run_parallel(tasks))
        with use_deterministic_cudnn(device):
            return np.concatenate([task() for task in tasks])

    def extract_features_cached(self, images: np.ndarray, device: torch.device) -> np.ndarray:
        """Like `extract_features`, but reuses the features of recently seen images."""
        key_prefix = (
            self.backbone.digest + repr((self.pool_grid, self.scanline, images.shape[1:], device.type)).encode()
        )
        keys = [key_prefix + hashlib.sha256(image.data).digest() for image in np.ascontiguousarray(images)]
        cached = FEATURES.get_many(keys)
        if miss_indices := {key: index for index, key in enumerate(keys) if key not in cached}:
            extracted = dict(
                zip(miss_indices, self.extract_features(images[list(miss_indices.values())], device), strict=True)
            )
            FEATURES.put_many(extracted)
            cached |= extracted
        return np.stack([cached[key] for key in keys])

    def count_channels(self, height: int, width: int, device: torch.device) -> int:
        """Return the number of output channels. Raise `InputError` if the backbone rejects the image size."""
        module = self.build_frozen_module(device)
        try:
            with torch.no_grad():
                return module(torch.zeros(1, height, width, 3, device=device, dtype=torch.float32)).shape[2]
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"The backbone {self.backbone.architecture!r} cannot read images of {height} x {width} pixels. "
                "Pass a larger size, such as 224.",
                code=ErrorCode.INVALID_OPTION,
                option="size",
            ) from error


class ExtractorModule(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, extractor: FeatureExtractor, model: Any) -> None:
        super().__init__()
        self.extractor, self.model = extractor, model
        self.register_buffer("mean", 255 * torch.tensor(extractor.backbone.mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(extractor.backbone.std, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Map (n_images, height, width, 3) in [0, 255] to (n_images, n_cells, n_channels)."""
        backbone, pixels = self.extractor.backbone, images.float()
        if self.extractor.scanline:
            pixels = pixels.mean(1, keepdim=True)
        pixels = (pixels.permute(0, 3, 1, 2) - self.mean) / self.std
        if backbone.fixed_size and pixels.shape[2:] != backbone.fixed_size:
            pixels = functional.interpolate(pixels, backbone.fixed_size, mode="bilinear")
        if backbone.stage is None:
            return self.model(pixels)[:, None]
        [feature_maps] = self.model.forward_intermediates(
            pixels, indices=[backbone.stage], stop_early=True, intermediates_only=True
        )
        row_pooling, column_pooling = (
            _make_pooling_matrix(*pair).to(feature_maps)
            for pair in zip(feature_maps.shape[2:], self.extractor.pool_grid, strict=True)
        )
        return torch.einsum("nchw,hy,wx->nyxc", feature_maps, row_pooling, column_pooling).flatten(1, 2)


def _make_pooling_matrix(input_size: int, output_size: int) -> Tensor:
    """Return adaptive average pooling as an (input_size, output_size) matrix.

    torch's adaptive pooling is non-deterministic on CUDA and requires divisible sizes on MPS.
    """
    return functional.adaptive_avg_pool1d(torch.eye(input_size, dtype=torch.float32), output_size)


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # the module is cached, and attributions need gradients through it
def _build_frozen_backbone(backbone: Backbone, scanline: bool, device: torch.device) -> nn.Module:
    model: Any = backbone.build_module().eval().requires_grad_(False)
    for layer in model.modules():
        if scanline and isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.sum(2, keepdim=True)
            layer.kernel_size, layer.padding = (1, layer.kernel_size[1]), (0, int(layer.padding[1]))
    return model.to(device, memory_format=torch.channels_last)
