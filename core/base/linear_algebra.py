"""Solve many systems of linear equations."""

import torch

_LARGEST_IN_A_BATCH = 128


def solve_each(matrices: torch.Tensor, right_sides: torch.Tensor) -> torch.Tensor:
    """Gives what `torch.linalg.solve` does for a batch.

    Once PyTorch's thread count has been set, its CPU build fails or hangs on a batch of larger matrices.
    """
    if matrices.shape[-1] <= _LARGEST_IN_A_BATCH or matrices.device.type != "cpu":
        return torch.linalg.solve(matrices, right_sides)
    return torch.stack([torch.linalg.solve(matrix, right) for matrix, right in zip(matrices, right_sides, strict=True)])
