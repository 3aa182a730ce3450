"""The method, with no ZenML and no MLflow. Only the names below are public."""

from typing import TYPE_CHECKING

from slimgate.core.errors import InputError, Withheld
from slimgate.core.lazy import lazy_exports

if TYPE_CHECKING:
    from slimgate.core.export.bundle import load
    from slimgate.core.families.sublayers import Sublayer
    from slimgate.core.in_process import compress

__all__ = ["InputError", "Sublayer", "Withheld", "compress", "load"]
__getattr__ = lazy_exports(
    __name__, {"Sublayer": "families.sublayers", "compress": "in_process", "load": "export.bundle"}
)
