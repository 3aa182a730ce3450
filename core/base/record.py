from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """An immutable value that is validated on creation and stored as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
