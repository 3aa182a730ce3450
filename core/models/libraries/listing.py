from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slimgate.core.config.recipe import Task


@dataclass(frozen=True)
class Listing:
    """What a library says about one of its models."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)
    # For images, timm's input_size, crop_pct, crop_mode, interpolation, mean and std. For text, a Tokenization.
    preprocessing: dict[str, Any] = field(default_factory=dict)
    labels: list[str] | None = None
    weights: Path | None = None
    task: Task = "image-classification"
    headless: bool = False  # A text encoder that has not been taught any classes.
