"""The `network` section of a model card, for each architecture. Field names are part of the stored format."""

from typing import Literal

from pydantic import Field

from waferlens.core.settings import Precision, Record

HEATMAP_STRIDE = 8
PYRAMID_SCALE_FACTOR = 4
ANCHOR_STRIDES = (8, 16, 32)

StageCount = Literal[2, 3]
AnchorShapes = tuple[tuple[tuple[float, float], ...], ...]
Flip = Literal["horizontal", "vertical", "both"]
EnsembleMethod = Literal["fusion", "nms"]


class ContextConfig(Record):
    """A detector's second network, which sees a downscaled image and finds the large defects."""

    backbone: str
    patch_size: int  # side of a cell in the network's input
    cell_size: float  # side of a cell in working pixels
    tile_cells: int  # a longer image is cut into tiles of this many cells
    precision: Precision  # at which it was validated
    weights: list[float]  # for each class, its share of a fused score


class HeatmapConfig(Record):
    """All lengths are in working pixels."""

    backbone: str
    stages: StageCount  # the trunk ends at a stride of 8 or 16
    levels: int = Field(ge=1)  # image pyramid levels, for defects larger than the trunk's receptive field
    slim: bool = False  # the trunk has half its channels
    short: bool = False  # the trunk's first stage has only one block
    # Since format 6.
    both_ways: bool = False  # whether inference also runs on each tile rotated by 180 degrees
    pyramid: bool = True  # whether further training may add levels
    context: ContextConfig | None = None

    @property
    def side_multiple(self) -> int:
        """The input width and height must be multiples of this."""
        return int(2 ** (self.stages + 1))

    @property
    def max_edge_distance(self) -> int:
        """The maximum predicted distance from a cell to a box edge. Longer boxes are merged from several cells."""
        return 4 * self.side_multiple

    @property
    def max_short_side(self) -> float:
        """The maximum short side of a box that one pyramid level detects."""
        return 1.5 * self.max_edge_distance

    @property
    def crop(self) -> int:
        return {2: 80, 3: 128}[self.stages]


class AnchorConfig(Record):
    """All lengths are in working pixels."""

    coding: Literal["yolo", "retinanet"]
    backbone: str | None
    shapes: AnchorShapes  # for each level, the width and height of each anchor
    crop: int
    combine: Literal["nms", "fusion"]

    @property
    def side_multiple(self) -> int:
        return ANCHOR_STRIDES[-1]

    @property
    def levels(self) -> int:
        """The number of image pyramid levels: 1, because the network has a feature pyramid."""
        return 1

    @property
    def max_edge_distance(self) -> int:
        return self.crop // 2

    @property
    def max_short_side(self) -> float:
        return self.crop


class SegmenterConfig(Record):
    backbone: str | None
    width: int | None  # channel count of the plain U-Net's first level
    slim: bool = False  # since format 6: the trunk has half its channels, and one block in its first stage
    both_ways: bool = False  # whether inference also runs on each tile rotated by 180 degrees


class EnsembleConfig(Record):
    """Member n is stored in the directory `members/n`."""

    names: list[str]
    weights: list[float]
    flips: list[Flip]  # each member also runs on these flipped views
    method: EnsembleMethod
    iou: float


class ClassifierConfig(Record):
    backbone: str | None
    members: int  # the number of heads in the cross-validated ensemble


class MemoryBankConfig(Record):
    backbone: str
    cells: int


class AutoencoderConfig(Record):
    size: int
    latent_size: int


type NetworkConfig = (
    HeatmapConfig
    | AnchorConfig
    | SegmenterConfig
    | ClassifierConfig
    | MemoryBankConfig
    | AutoencoderConfig
    | EnsembleConfig
)
