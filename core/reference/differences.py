"""The places in which a rebuilt teacher can differ from its library, and how near is near enough in each."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

Place = Literal["tokens", "pixels", "features", "outputs", "answers"]

# Two fp32 programs that add in another order agree to about 1e-5 of the largest output.
USUAL_TOLERANCE = 2e-3
# Pillow and torchvision round a resized pixel differently, by one or two of its 255 levels.
_PIXEL_LEVELS = 2.5
_PIXELS_WITHIN = 0.999  # At a sharp edge, they also clip a few pixels differently.


class Difference(Exception):
    """The message says what the two sides give."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(message)
        self.place = place


def compare_tokens(ours: Sequence[int] | np.ndarray, theirs: Sequence[int] | np.ndarray, what: str = "id") -> None:
    our_tokens, their_tokens = np.ravel(ours).tolist(), np.ravel(theirs).tolist()
    for position, (our_token, their_token) in enumerate(zip(our_tokens, their_tokens, strict=False)):
        if our_token != their_token:
            raise Difference(
                "tokens",
                f"token {position} of {len(our_tokens)} has the {what} {our_token}, "
                f"where the library's has {their_token}",
            )
    if len(our_tokens) != len(their_tokens):
        raise Difference("tokens", f"slimgate reads {len(our_tokens)} tokens, and the library {len(their_tokens)}")


def compare_pixels(ours: np.ndarray, theirs: np.ndarray, std: Sequence[float]) -> None:
    """Both are normalised, and shaped as (1, channel, row, column)."""
    if ours.shape != theirs.shape:
        raise Difference("pixels", f"slimgate's image has the shape {ours.shape}, and the library's {theirs.shape}")
    levels = 255 * np.abs(ours - theirs) * np.array(std)[:, None, None]
    if not np.quantile(levels, _PIXELS_WITHIN) <= _PIXEL_LEVELS:
        raise Difference("pixels", f"they differ by {levels.mean():.2g} of 255 levels, and by up to {levels.max():.3g}")


def compare_outputs(ours: np.ndarray, theirs: np.ndarray, tolerance: float, least_scale: float = 1.0) -> float:
    """Gives the error that was allowed. Two outputs that are as near to each other as that count as a tie."""
    if ours.size != theirs.size:
        raise Difference("outputs", f"slimgate gives {ours.size} numbers, and the library {theirs.size}")
    largest = float(np.abs(theirs).max())
    allowed = tolerance * max(largest, least_scale)
    error = float(np.abs(ours.ravel() - theirs.ravel()).max())
    if not error <= allowed:
        raise Difference("outputs", f"they differ by up to {error:.3g}, where the library's largest is {largest:.3g}")
    return allowed


def compare_vectors(ours: np.ndarray, theirs: np.ndarray, tolerance: float, place: Place) -> None:
    """Their lengths count too, since an index may be searched by dot product."""
    ours, theirs = ours.ravel(), theirs.ravel()
    if ours.size != theirs.size:
        raise Difference(place, f"slimgate's vector has {ours.size} numbers, and the library's {theirs.size}")
    our_length, their_length = np.linalg.norm(ours), np.linalg.norm(theirs)
    if not np.linalg.norm(ours - theirs) <= tolerance * their_length:
        cosine = ours @ theirs / max(our_length * their_length, np.finfo(np.float32).tiny)
        raise Difference(
            place,
            f"the vectors have a cosine of {cosine:.5f}, and slimgate's has the length {our_length:.4g}, "
            f"where the library's has {their_length:.4g}",
        )


def compare_answers(ours: object, theirs: object, what: str) -> None:
    if ours != theirs:
        raise Difference("answers", f"{what} is {ours!r:.80}, where the library's is {theirs!r:.80}")


def compare_values(ours: float, theirs: float, allowed: float, what: str) -> None:
    """Compares a number in an answer with the library's."""
    if not abs(ours - theirs) <= allowed:
        raise Difference("answers", f"{what} is {ours:.5g}, where the library's is {theirs:.5g}")
