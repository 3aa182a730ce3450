"""Every setting of a run, typed and validated. docs/recipe.md explains each key."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from slimgate.core.record import Record

Share = Annotated[float, Field(ge=0, le=1)]
PartialShare = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["fp32", "fp16", "int8"]
SiteKind = Literal["channels", "stream", "heads", "mlp", "block"]
Task = Literal["image-classification", "text-classification", "text-generation"]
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


class ModelConfig(Section):
    id: str = Field(min_length=1)
    pretrained: bool = True
    architecture: str | None = None
    args: dict[str, JsonValue] = {}
    labels: list[str] | None = None
    keep_all_classes: bool = False
    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None
    crop_pct: float | None = Field(default=None, gt=0, le=1)

    @model_validator(mode="after")
    def _one_of_each_for_a_channel(self) -> Self:
        if (self.mean, self.std) != (None, None) and not len(self.mean or ()) == len(self.std or ()) in (1, 3):
            raise ValueError("mean and std go together, with one value each or three")
        return self


class DataConfig(Section):
    path: str = Field(min_length=1)
    holdout: float = Field(default=0.1, gt=0, le=0.5)
    text_column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None
    report_windows: PositiveInt | None = 256


class Augmentation(Section):
    min_crop: float = Field(default=0.3, gt=0, le=1)
    flip: bool = True


class Target(Section):
    speedup: float | None = Field(default=None, ge=1)
    latency_ms: PositiveFloat | None = None
    max_drop: float | None = Field(default=None, ge=0, lt=100)

    @property
    def limits_latency(self) -> bool:
        return self.speedup is not None or self.latency_ms is not None

    @property
    def latency(self) -> "Target":
        """The latency target alone, for stages that the quality limit does not change."""
        return Target(speedup=self.speedup, latency_ms=self.latency_ms)

    @model_validator(mode="after")
    def _one_latency_target(self) -> Self:
        if self.speedup is not None and self.latency_ms is not None:
            raise ValueError("give speedup or latency_ms, not both")
        if not self.limits_latency and self.max_drop is None:
            raise ValueError("give one of --speedup, --latency-ms and --max-drop")
        return self


class Workload(Section):
    runtime: Literal["onnxruntime", "pytorch"] = "onnxruntime"
    device: Literal["cpu", "cuda"] = "cpu"
    batch_size: PositiveInt = 1
    threads: PositiveInt = 1
    image_size: int | None = Field(default=None, ge=8)
    sequence_length: int | None = Field(default=None, ge=4)
    phase: Literal["prefill", "decode"] = "prefill"
    tensorrt: bool = False
    cuda_graphs: bool = False

    @model_validator(mode="after")
    def _options_fit_the_runtime(self) -> Self:
        if (self.tensorrt or self.cuda_graphs) and (self.runtime, self.device) != ("onnxruntime", "cuda"):
            raise ValueError("tensorrt and cuda_graphs need the runtime onnxruntime and the device cuda")
        return self

    def __str__(self) -> str:
        size = f"{self.image_size} px" if self.image_size else f"{self.sequence_length} tokens"
        phase = ", decoding" if self.phase == "decode" else ""
        device = self.device + ", TensorRT" * self.tensorrt + ", CUDA graphs" * self.cuda_graphs
        return f"{self.runtime}, {device}, {size}{phase}, batch {self.batch_size}, threads {self.threads}"

    @property
    def input_size(self) -> int | None:
        """Pixels or tokens, whichever the model takes."""
        return self.image_size or self.sequence_length

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """The precisions that this runtime has kernels for on this device."""
        if self.device == "cuda":
            return ("fp32", "fp16")
        return ("fp32", "int8") if self.runtime == "onnxruntime" else ("fp32",)


class QuantizeConfig(Section):
    samples: Count = "auto"
    kl_per_doubling: PositiveFloat = 0.1


class ProfileConfig(Section):
    plans: Annotated[int, Field(ge=4)] | Auto = "auto"
    pairs: Pairs = "auto"


class PruningConfig(Section):
    kinds: list[SiteKind] = Field(default=["channels", "stream", "heads", "mlp", "block"], min_length=1)
    multiple: PositiveInt = 16
    min_keep: Share = 0.1
    max_dropped_blocks: Share = 0.5


class ImportanceConfig(Section):
    method: Literal["second_order", "magnitude"] = "second_order"
    samples: Annotated[int, Field(ge=8)] | Auto = "auto"


class ProbeConfig(Section):
    enabled: bool = True
    every: PositiveInt = 20
    pairs: Pairs = "auto"
    attempts: PositiveInt = 8
    margin: float = Field(default=0.035, ge=0, le=0.5)


class LoopConfig(Section):
    steps: NonNegativeInt | Auto = "auto"
    epochs: PositiveFloat | None = None
    batch_size: Count = "auto"
    accumulation: PositiveInt = 1
    learning_rate: PositiveFloat | Auto = "auto"
    weight_decay: NonNegativeFloat = 0.0
    warmup: PartialShare = 0.05
    decay: Literal["cosine", "linear"] = "cosine"
    clip_norm: PositiveFloat | None = 1.0
    mixed_precision: Literal["auto", "bf16", "fp16", "off"] = "auto"
    checkpoint_every: PositiveInt = 100

    @model_validator(mode="after")
    def _parts_are_not_empty(self) -> Self:
        if self.batch_size != "auto" and self.accumulation > self.batch_size:
            raise ValueError("accumulation splits a batch, so it cannot exceed batch_size")
        return self


class TeacherTrainingConfig(LoopConfig):
    enabled: bool | Auto = "auto"
    steps: PositiveInt = 400
    batch_size: PositiveInt = 32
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


class BenchmarkConfig(Section):
    pairs: Pairs = "auto"


class TrackingConfig(Section):
    experiment: str = Field(default="slimgate", min_length=1)
    model_name: str | None = Field(default=None, pattern=r"^[\w.\- ]+$")


class PromotionConfig(Section):
    mode: Literal["auto", "manual", "off"] = "auto"
    max_drop: Annotated[float, Field(ge=0, le=100)] | Auto = "auto"
    prefer: Literal["quality", "speed"] | Auto = "auto"
    significance: float = Field(default=0.025, gt=0, lt=0.5)
    min_speedup: float = Field(default=1.05, ge=1)


class Recipe(Section):
    model: ModelConfig
    data: DataConfig
    target: Target
    precision: Precision | Auto = "auto"
    seed: int = Field(default=0, ge=0, lt=2**32)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    effort: PositiveFloat = 1.0
    workload: Workload = Workload()
    augment: Augmentation = Augmentation()
    train_teacher: TeacherTrainingConfig = TeacherTrainingConfig()
    quantize: QuantizeConfig = QuantizeConfig()
    profile: ProfileConfig = ProfileConfig()
    pruning: PruningConfig = PruningConfig()
    importance: ImportanceConfig = ImportanceConfig()
    probes: ProbeConfig = ProbeConfig()
    search: SearchConfig = SearchConfig()
    refit: RefitConfig = RefitConfig()
    finetune: FinetuneConfig = FinetuneConfig()
    benchmark: BenchmarkConfig = BenchmarkConfig()
    tracking: TrackingConfig = TrackingConfig()
    promotion: PromotionConfig = PromotionConfig()

    @property
    def most_gpus(self) -> int:
        return max(self.search.gpus, self.finetune.gpus)

    @model_validator(mode="after")
    def _precision_has_kernels(self) -> Self:
        if self.precision != "auto" and self.precision not in self.workload.precisions:
            raise ValueError(
                f"precision {self.precision} is not available for {self.workload.runtime} on "
                f"{self.workload.device}; use {', '.join(self.workload.precisions)} or auto"
            )
        return self
