"""Decoded images, kept while they fit, in memory that a process shares with the workers that it forks."""

import math
import mmap
import multiprocessing

import numpy as np
import torch


class DecodedImages:
    """One block, which takes memory only as it fills. Apart, each image would pin eight times its size of heap."""

    def __init__(self, count: int, size: int) -> None:
        # Anonymous, so the size of /dev/shm does not limit it.
        self._room = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
        numbers = np.frombuffer(mmap.mmap(-1, 8 * (1 + 4 * count)), np.int64)
        # For each image its start, rows, columns and channels, which are zero until it is kept.
        self._used, self._places = numbers[:1], numbers[1:].reshape(count, 4)
        self._lock = multiprocessing.get_context("fork").Lock()

    def get(self, index: int) -> torch.Tensor | None:
        with self._lock:
            start, *shape = self._places[index].tolist()
        return self._view(start, shape) if shape[0] else None

    def offer(self, index: int, pixels: torch.Tensor) -> None:
        shape = [*pixels.shape[1:], len(pixels)]
        with self._lock:
            start = int(self._used[0])
            if not self._places[index, 1] and start + pixels.numel() <= len(self._room):
                self._view(start, shape).copy_(pixels)
                self._used[0], self._places[index] = start + pixels.numel(), (start, *shape)

    def _view(self, start: int, shape: list[int]) -> torch.Tensor:
        """Channels last in memory, as Pillow gives them."""
        return self._room[start : start + math.prod(shape)].view(shape).permute(2, 0, 1)
