"""Views of a batch of images that are harder than the images themselves."""

import numpy as np
import torch
from torch.nn import functional

_SMALLEST_SCALE = 0.55


def zoom_out(images: torch.Tensor, draws: np.ndarray) -> torch.Tensor:
    """Each image shrinks and moves off the centre, and its mirror images fill the frame.

    Photos from elsewhere often show smaller objects, which a student at a lower resolution loses first.
    `draws` has three numbers from 0 to 1 for each image. With a first one of 0, the image stays as it is.
    """
    span = 1 / (1 - (1 - _SMALLEST_SCALE) * draws[:, 0])  # The frame's side, in sides of the image.
    matrices = np.zeros((len(images), 2, 3), np.float32)
    matrices[:, 0, 0] = matrices[:, 1, 1] = span
    matrices[:, :, 2] = (span[:, None] - 1) * (2 * draws[:, 1:] - 1)
    on_device = torch.from_numpy(matrices).to(images.device, non_blocking=True)
    grid = functional.affine_grid(on_device, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def mixup(images: torch.Tensor, draws: np.ndarray) -> torch.Tensor:
    """Each image takes in some of its neighbour. It stays the larger part, and so keeps its label."""
    shares = torch.tensor(draws / 2, dtype=images.dtype).to(images.device, non_blocking=True)
    neighbours = (torch.arange(len(images), device=images.device) ^ 1).clamp_max(len(images) - 1)
    return images.lerp(images[neighbours], shares[:, None, None, None])
