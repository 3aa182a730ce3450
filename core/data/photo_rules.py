"""How a detector or a segmenter takes a whole photo, and how its answer is read. See docs/outputs.md."""

from typing import ClassVar, Literal

import torch

from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Resize
from slimgate.core.data.batch import IMAGES, Inputs
from slimgate.core.serving.placement import Placement, place

_TRACED_SIDE = 128


class ObjectRules(Record):
    """Says how a detector's candidates become its objects."""

    one_class_each: bool  # Whether a candidate stands only for its best class.
    nms_iou: float | None = None  # Without it, the detector has learnt to name each object once.
    clipping: Literal["never", "before_nms", "after_nms"] = "never"
    most: int
    threshold: float  # It holds for a request that names none.


class PhotoRules(Record):
    size_key: ClassVar = "image_size"
    files: ClassVar[dict[str, str]] = {}

    resize: Resize
    image_size: int  # The short side that a photo gets, or that of the frame.
    # The frame. Where photos keep their own shape, this is the typical one, which is timed and trained on.
    height: int
    width: int
    longest_side: int = 0  # A photo that would be longer gets a smaller short side.
    rounding: Literal["transformers", "torchvision"] = "transformers"
    multiple: int = 1  # The model takes only sides that are a multiple of this.
    padding: float | None = None  # The normalised value around a photo. Without it, the photo shrinks to a multiple.
    interpolation: str = "bilinear"
    antialias: bool = True
    mean: list[float]
    std: list[float]
    channel_order: Literal["rgb", "bgr"] = "rgb"
    bit_depth: int = 16
    objects: ObjectRules | None = None
    first_value: int = 0  # In a mask that names no classes, the value of the first one. Lower ones are ignored.

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.mean), self.height, self.width

    @property
    def size_varies(self) -> bool:
        return self.resize == "short-side"

    def place(self, photo: tuple[int, int]) -> Placement:
        return place(photo, dict(self))

    def example(self, batch_size: int, ragged: bool = False) -> Inputs:
        """Random pixels in the frame or, if `ragged`, in another size that the file must take.

        One side is just under a power of two, and one just over. So however a model rounds when it halves them, its
        code for uneven sizes runs, and is traced.
        """
        side = max(_TRACED_SIDE, 2 * self.multiple)
        size = (side + self.multiple, side - self.multiple) if ragged and self.size_varies else self.shape[1:]
        generator = torch.Generator().manual_seed(0)
        return Inputs({IMAGES: torch.randn(batch_size, len(self.mean), *size, generator=generator)})
