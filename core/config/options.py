"""The recipe's sections for the stages that run only when asked for. docs/recipe.md says when they pay."""

from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from slimgate.core.config.section import Auto, Section

CODEBOOK_PATCHES = 20_000  # Those that k-means is given.


class Option(Section):
    """Its other keys are refused while it is off."""

    @property
    def enabled(self) -> bool:
        raise NotImplementedError

    def _check(self) -> None:
        """Checks the settings of an option that is on."""

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        if self.enabled:
            self._check()
        else:
            self.refuse_idle(self.changed(), f"without {next(iter(type(self).model_fields))}")
        return self


class PlainConfig(Option):
    ratio: float | None = Field(default=None, gt=0, lt=1)
    norm: Literal["l1", "l2"] = "l2"
    scores: str | None = None

    @property
    def enabled(self) -> bool:
        return self.ratio is not None

    def _check(self) -> None:
        self.refuse_idle(["norm"] if self.scores else [], "beside scores")


class SparsityConfig(Option):
    zeros: Literal["2:4"] | float | None = None
    scores: str | None = None

    @property
    def enabled(self) -> bool:
        return self.zeros is not None

    def _check(self) -> None:
        if isinstance(self.zeros, float) and not 0 < self.zeros < 1:
            raise ValueError('zeros is a share between 0 and 1, or "2:4"')

    @field_validator("zeros", mode="before")
    @classmethod
    def _mend_base_60(cls, value: Any) -> Any:
        """YAML reads 2:4 as 2 × 60 + 4."""
        return "2:4" if value == 124 else value


class MaskedConfig(Option):
    mode: Literal["off", "before", "beside"] = "off"
    steps: PositiveInt = 200
    ratio: float = Field(default=0.4, gt=0, lt=1)
    block_size: PositiveInt = 1
    target: Literal["tokens", "pixels"] = "tokens"
    weight: PositiveFloat = 1.0
    denormalise: bool = False
    normalise: Literal["none", "channel", "patch", "layer_norm"] = "patch"
    vocabulary: int = Field(default=256, ge=2)
    tokenizer: str | None = Field(default=None, pattern=r"^[\w.]+:\w+$")
    token_ids: str | None = None
    latent_weight: NonNegativeFloat = 1.0
    latent_loss: Literal["mse", "kl"] = "mse"

    @property
    def enabled(self) -> bool:
        return self.mode != "off"

    def _check(self) -> None:
        of_pixels, of_tokens = ["denormalise", "normalise"], ["vocabulary", "tokenizer", "token_ids"]
        self.refuse_idle(of_pixels if self.target == "tokens" else of_tokens, f"on the target {self.target}")
        self.refuse_idle(["steps"] if self.mode == "beside" else [], "beside the fine-tune, whose steps count")
        if self.vocabulary > CODEBOOK_PATCHES // 4 and not (self.tokenizer or self.token_ids):
            raise ValueError(f"a codebook has a vocabulary of {CODEBOOK_PATCHES // 4} at most")
        self.refuse_idle(["tokenizer"] if self.token_ids else [], "beside token_ids")
        self.refuse_idle([] if self.latent_weight else ["latent_loss"], "at a latent_weight of 0")


class QatConfig(Option):
    steps: NonNegativeInt = 0
    learning_rate: PositiveFloat | Auto = "auto"

    @property
    def enabled(self) -> bool:
        return self.steps > 0


class ThroughputConfig(Section):
    max_latency_ms: PositiveFloat | None = None
    max_memory_mb: PositiveFloat | None = None
    max_batch_size: PositiveInt | None = None

    @property
    def enabled(self) -> bool:
        return bool(self.changed())
