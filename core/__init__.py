"""The method, with no ZenML and no MLflow. Only the names below are public."""

from typing import TYPE_CHECKING

from slimgate.core.base.errors import InputError, Withheld
from slimgate.core.base.lazy import lazy_exports

if TYPE_CHECKING:
    from slimgate.core.models.bundle import load
    from slimgate.core.structure.families.sublayers import Sublayer
    from slimgate.core.run.in_process import compress

__all__ = ["InputError", "Sublayer", "Withheld", "compress", "load"]
__getattr__ = lazy_exports(
    __name__, {"Sublayer": "families.sublayers", "compress": "in_process", "load": "export.bundle"}
)
