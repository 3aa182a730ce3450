"""What the sections of a recipe are made of."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt, ValidationInfo, field_validator

from slimgate.core.base.record import Record

Share = Annotated[float, Field(ge=0, le=1)]
PartialShare = Annotated[float, Field(ge=0, lt=1)]
Auto = Literal["auto"]
Count = PositiveInt | Auto
Pairs = Annotated[int, Field(ge=3)] | Auto
_SECONDS_IN = {"s": 1, "m": 60, "min": 60, "h": 3600}


def _in_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (found := re.fullmatch(r"(\d*\.?\d+) ?(s|m|min|h)?", value.strip().lower())):
        raise ValueError(f"give a time such as 90s, 20m or 1.5h, not {value!r}")
    return float(found[1]) * _SECONDS_IN[found[2] or "s"]


Duration = Annotated[float, Field(gt=0), BeforeValidator(_in_seconds)]


class Section(Record):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _mend_yaml_habits(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        if value is None and isinstance(kind, type) and issubclass(kind, Section):
            return {}
        # YAML reads `off` and `yes` as booleans, which pydantic would take for the numbers 0 and 1.
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            if not value and "off" in get_args(kind):
                return "off"
            raise ValueError(f"{str(value).lower()} is not a valid value")
        return value

    def changed(self) -> list[str]:
        """The keys that differ from their defaults."""
        return [name for name, field in type(self).model_fields.items() if getattr(self, name) != field.default]

    def refuse_idle(self, keys: Iterable[str], why: str) -> None:
        if idle := [key for key in keys if key in self.changed()]:
            raise ValueError(f"{idle[0]} has no effect {why}")
