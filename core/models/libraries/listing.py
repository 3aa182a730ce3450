from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

USUAL_TASK = "image-classification"  # Of the libraries whose models do not say.


@dataclass(frozen=True)
class Listing:
    """What a library says about one of its models."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)
    # For images, timm's input_size, crop_pct, crop_mode, interpolation, mean and std. For text, a Tokenization.
    preprocessing: dict[str, Any] = field(default_factory=dict)
    labels: list[str] | None = None
    weights: Path | None = None
    task: str = USUAL_TASK
    headless: bool = False  # A text encoder that has not been taught any classes.
