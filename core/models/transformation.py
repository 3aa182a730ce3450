"""What a stage did to a model, as its manifest tells it."""

from slimgate.core.base.record import Record


class State(Record):
    """Of a model between two stages. Quality is that on held-out data."""

    parameters: int
    size_bytes: int
    median_ms: float
    accuracy: float | None = None
    perplexity: float | None = None
    agreement: float = 1.0
    kl: float = 0.0


class Transformation(Record):
    name: str
    before: State
    after: State
