"""The recipe's sections for the stages that train."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from slimgate.core.config.section import Auto, Count, PartialShare, Section, Share


class LoopConfig(Section):
    steps: NonNegativeInt | Auto = "auto"
    epochs: PositiveFloat | None = None
    batch_size: Count = "auto"
    memory_gb: PositiveFloat | None = None
    accumulation: PositiveInt = 1
    learning_rate: PositiveFloat | Auto = "auto"
    weight_decay: NonNegativeFloat = 0.0
    warmup: PartialShare = 0.05
    decay: Literal["cosine", "linear"] = "cosine"
    clip_norm: PositiveFloat | None = 1.0
    mixed_precision: Literal["auto", "bf16", "fp16", "off"] = "auto"
    checkpoint_every: PositiveInt = 100

    @property
    def has_automatic_length(self) -> bool:
        return self.steps == "auto" and self.epochs is None

    @model_validator(mode="after")
    def _parts_are_not_empty(self) -> Self:
        if self.batch_size != "auto" and self.accumulation > self.batch_size:
            raise ValueError("accumulation splits a batch, so it cannot exceed batch_size")
        if self.memory_gb and (self.batch_size != "auto" or self.epochs):
            raise ValueError(
                "memory_gb chooses the batch size, so it needs batch_size auto, and steps in place of epochs"
            )
        return self


class TeacherTrainingConfig(LoopConfig):
    enabled: bool | Auto = "auto"
    steps: PositiveInt = 400
    batch_size: Count = 32
    weight_decay: NonNegativeFloat = 0.05
    label_smoothing: PartialShare = 0.1


class DualConfig(Section):
    initial: NonNegativeFloat = 3.0
    step: PositiveFloat = 2.0
    proportional: NonNegativeFloat = 20.0
    smoothing: PartialShare = 0.5
    clip: PositiveFloat = 50.0


class SearchConfig(LoopConfig):
    gpus: PositiveInt = 1
    temperature: PositiveFloat | Auto = "auto"
    logit_mse: NonNegativeFloat = 0.0
    gate_learning_rate: PositiveFloat = 0.2
    gate_decay: NonNegativeFloat = 1.0
    gate_warmup: PartialShare = 0.1
    ramp: Share = 0.3
    sparsity: NonNegativeFloat = 0.0
    binarisation: NonNegativeFloat = 0.1
    patience: PositiveInt | None = 20
    dual: DualConfig = DualConfig()


class RefitConfig(Section):
    rounds: NonNegativeInt = 3
    samples: Count = "auto"
    ridge: PositiveFloat = 0.05


class FinetuneConfig(LoopConfig):
    gpus: PositiveInt = 1
    temperature: PositiveFloat | Auto = "auto"
    final_temperature: PositiveFloat = 1.0
    logit_mse: NonNegativeFloat = 0.0
    features: NonNegativeFloat | Auto = "auto"
    feature_loss: Literal["mse", "kl"] = "mse"
    label_loss: NonNegativeFloat | Auto = "auto"
    whiten: bool = True
    batchnorm: Literal["frozen", "recalibrate"] = "frozen"
    validate_every: PositiveInt = 250
    shard: bool | Auto = "auto"

    def lasting(self, steps: int) -> "FinetuneConfig":
        """Gives these settings with another length, for a stage that borrows them."""
        return self.model_copy(update={"steps": steps, "epochs": None})
