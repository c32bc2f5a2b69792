"""The choice of pooling for a backbone, and of the default image size that suits it."""

from itp.errors import ErrorCode, InputError
from itp.images import MAX_IMAGE_SIZE, MIN_SLOT_WIDTH, BarDrawing, Drawing, check_count
from itp.vision.backbones import BackboneVariants, FeatureExtractor
from itp.vision.training import ImageTrainingConfig

SLOT_WIDTH = 16  # pixels, which is two positions of the truncated backbone's feature map
STRIP_HEIGHT, REFERENCE_IMAGE_SIZE = 32, 224
DEFAULT_POOL_GRID = (8, 8)  # for drawings other than bars
MAX_POOL_CELLS = 256


def uses_grid_pooling(variants: BackboneVariants, config: ImageTrainingConfig) -> bool:
    """Return whether features come from an early stage and are pooled per grid cell instead of globally."""
    if config.pooling == "grid" and not variants.truncated:
        raise InputError(
            f"timm gives no early features of {str(config.backbone)!r}. Pass pooling='global'.",
            code=ErrorCode.INVALID_OPTION,
            option="pooling",
        )
    return config.pooling == "grid" or (
        config.pooling == "auto" and config.is_frozen and variants.truncated is not None
    )


def choose_bar_image_size(
    feature_count: int, bar_row_count: int | None, variants: BackboneVariants, config: ImageTrainingConfig
) -> tuple[int, int]:
    """Return the default (height, width) of a bar image with `feature_count` features.

    One row of bars is constant along the height, so a thin strip carries the same information as a square.
    """
    bar_row_count = (
        -(-feature_count // (MAX_IMAGE_SIZE // MIN_SLOT_WIDTH))
        if bar_row_count is None
        else check_count("rows", bar_row_count, 1, MAX_IMAGE_SIZE)
    )
    grid_column_count = -(-feature_count // bar_row_count)
    if fixed_size := variants.full.fixed_size:
        return fixed_size[0], fixed_size[1]
    if uses_grid_pooling(variants, config):
        height, width = max(SLOT_WIDTH * bar_row_count, STRIP_HEIGHT), SLOT_WIDTH * grid_column_count
    else:
        height, width = (
            STRIP_HEIGHT if bar_row_count == 1 else max(REFERENCE_IMAGE_SIZE, bar_row_count),
            max(REFERENCE_IMAGE_SIZE, MIN_SLOT_WIDTH * grid_column_count),
        )
    return min(height, MAX_IMAGE_SIZE), min(width, MAX_IMAGE_SIZE)


def make_extractor(
    drawing: Drawing, variants: BackboneVariants, config: ImageTrainingConfig, is_default_size: bool
) -> FeatureExtractor:
    """Build the extractor for `drawing`. `is_default_size` means that `choose_bar_image_size` set its size."""
    if not (uses_grid_pooling(variants, config) and variants.truncated):
        return FeatureExtractor(variants.full, (1, 1), False)
    grid_row_count, grid_column_count = drawing.grid if isinstance(drawing, BarDrawing) else DEFAULT_POOL_GRID
    scanline = (
        is_default_size
        and grid_row_count == 1
        and variants.supports_scanline
        and config.pooling == "auto"
        and not config.augment
    )
    grid_row_count = min(grid_row_count, MAX_POOL_CELLS)
    return FeatureExtractor(
        variants.truncated, (grid_row_count, min(grid_column_count, MAX_POOL_CELLS // grid_row_count)), scanline
    )
