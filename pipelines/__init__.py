"""The ZenML pipeline and its recipes. Only the names below are public."""

from typing import TYPE_CHECKING

from slimgate.core.base.forwarding import lazy_exports

if TYPE_CHECKING:
    from slimgate.pipelines.compression import compression_pipeline
    from slimgate.pipelines.recipes import load_recipe

__all__ = ["compression_pipeline", "load_recipe"]
__getattr__ = lazy_exports(__name__, {"compression_pipeline": "compression", "load_recipe": "recipes"})
