from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Listing:
    """What a library says about one of its models."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)
    # Under timm's names: input_size, crop_pct, crop_mode, interpolation, mean and std.
    preprocessing: dict[str, Any] = field(default_factory=dict)
    labels: list[str] | None = None
    weights: Path | None = None
