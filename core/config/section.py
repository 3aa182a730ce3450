"""What the sections of a recipe are made of."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, get_args

from pydantic import ConfigDict, Field, PositiveInt, ValidationInfo, field_validator

from slimgate.core.base.record import Record

Share = Annotated[float, Field(ge=0, le=1)]
PartialShare = Annotated[float, Field(ge=0, lt=1)]
Auto = Literal["auto"]
Count = PositiveInt | Auto
Pairs = Annotated[int, Field(ge=3)] | Auto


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
