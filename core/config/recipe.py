"""Every setting of a run, typed and validated. docs/recipe.md explains each key."""

import math
import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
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

from slimgate.core.base.plugins import LLAMA_CPP, RUNTIMES
from slimgate.core.config.loops import FinetuneConfig, RefitConfig, SearchConfig, TeacherTrainingConfig
from slimgate.core.config.options import MaskedConfig, PlainConfig, QatConfig, SparsityConfig, ThroughputConfig
from slimgate.core.config.section import Auto, Count, Duration, Pairs, PartialShare, Section, Share

Precision = Literal["fp32", "bf16", "fp16", "int8", "w8", "w4"]
WEIGHTS_ONLY: tuple[Precision, ...] = ("w8", "w4")  # These are for language models.
Exporter = Literal["auto", "torchscript"]
SiteKind = Literal["channels", "stream", "heads", "mlp", "block"]
FormKind = Literal["resolution", "tokens", "rank", "window", "shortlist", "decoder"]
Resize = Literal["short-side", "letterbox", "stretch"]
_GGUF_BLOCK = 32
FILE_KEYS = ("plain.scores", "sparsity.scores", "masked.token_ids")


class ModelConfig(Section):
    id: str = Field(min_length=1)
    task: str | None = None
    pretrained: bool = True
    architecture: str | None = None
    args: dict[str, JsonValue] = {}
    labels: list[str] | None = None
    keep_all_classes: bool = False
    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None
    crop_pct: float | None = Field(default=None, gt=0, le=1)
    max_length: int | None = Field(default=None, ge=4)
    pooling: Literal["mean", "cls", "max", "lasttoken"] | None = None
    normalize: bool = False
    generation: dict[str, JsonValue] = {}
    resize: Resize | None = None

    @model_validator(mode="after")
    def _pooling_makes_an_embedder(self) -> Self:
        if self.normalize and not self.pooling:
            raise ValueError("normalize goes with pooling")
        if self.pooling and self.task not in (None, "text-embedding"):
            raise ValueError(f"pooling makes a text embedder, and the task is {self.task}")
        return self

    @model_validator(mode="after")
    def _one_of_each_for_a_channel(self) -> Self:
        if (self.mean, self.std) != (None, None) and not len(self.mean or ()) == len(self.std or ()) in (1, 3):
            raise ValueError("mean and std go together, with one value each or three")
        return self


class DataConfig(Section):
    path: str = Field(min_length=1)
    holdout: float = Field(default=0.1, gt=0, le=0.5)
    max_damaged: PartialShare = 0.01
    text_column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None
    ignore: list[str] = []
    max_rows: PositiveInt = 100_000
    report_windows: PositiveInt | None = 256
    workers: NonNegativeInt | Auto = "auto"
    args: dict[str, JsonValue] = {}
    only_similar_text: bool = False
    report_samples: PositiveInt | Auto | None = "auto"
    ignore_value: NonNegativeInt | Auto | None = "auto"


class ReportingSet(Section):
    """Further data on which the file that ships is scored."""

    path: str = Field(min_length=1)
    max_drop: float | None = Field(default=None, ge=0, lt=100)
    text_column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None
    ignore: list[str] = []


class Augmentation(Section):
    min_crop: float = Field(default=0.3, gt=0, le=1)
    flip: bool = True


class Target(Section):
    speedup: float | None = Field(default=None, ge=1)
    latency_ms: PositiveFloat | None = None
    max_drop: float | None = Field(default=None, ge=0, lt=100)
    max_perplexity_rise: NonNegativeFloat | None = None  # This is in percent.

    @field_validator("speedup", "latency_ms", mode="before")
    @classmethod
    def _drop_the_unit(cls, value: Any, info: ValidationInfo) -> Any:
        unit = "[x×]" if info.field_name == "speedup" else "ms"
        return re.sub(rf"(?i) ?{unit}$", "", value.strip()) if isinstance(value, str) else value

    @property
    def limits_latency(self) -> bool:
        return self.speedup is not None or self.latency_ms is not None

    def allows(self, drop: float, perplexity_rise: float) -> bool:
        limits = (drop, self.max_drop), (perplexity_rise, self.max_perplexity_rise)
        return all(limit is None or value <= limit for value, limit in limits)

    @property
    def latency(self) -> "Target":
        """The latency target alone, for stages that the quality limit does not change."""
        return Target(speedup=self.speedup, latency_ms=self.latency_ms)

    @model_validator(mode="after")
    def _one_latency_target(self) -> Self:
        if self.speedup is not None and self.latency_ms is not None:
            raise ValueError("give speedup or latency_ms, not both")
        if not self.limits_latency and self.max_drop is None and self.max_perplexity_rise is None:
            raise ValueError("give one of --speedup, --latency-ms and --max-drop")
        return self


class Workload(Section):
    runtime: str = Field(default="onnxruntime", json_schema_extra=lambda x: x.update(enum=list(RUNTIMES.names())))
    device: Literal["cpu", "cuda"] = "cpu"
    batch_size: PositiveInt = 1
    threads: PositiveInt = 1
    image_size: int | None = Field(default=None, ge=8)
    sequence_length: int | None = Field(default=None, ge=4)
    phase: Literal["prefill", "decode"] = "prefill"
    tensorrt: bool = False
    cuda_graphs: bool = False
    lengths: Literal["fixed", "data"] = "fixed"
    percentile: Literal[50, 95] = 50
    logits: Literal["all", "last"] = "all"
    operators: Literal["auto", "standard"] = "auto"

    @field_validator("runtime")
    @classmethod
    def _is_installed(cls, name: str) -> str:
        RUNTIMES[name]
        return name

    @model_validator(mode="after")
    def _options_fit_the_runtime(self) -> Self:
        if (self.tensorrt or self.cuda_graphs) and (self.runtime, self.device) != ("onnxruntime", "cuda"):
            raise ValueError("tensorrt and cuda_graphs need the runtime onnxruntime and the device cuda")
        if (self.tensorrt or self.cuda_graphs) and self.lengths == "data":
            raise ValueError("tensorrt and cuda_graphs are built for one shape, so lengths must be fixed")
        if not RUNTIMES[self.runtime].precisions(self.device):
            raise ValueError(f"the runtime {self.runtime} does not run on {self.device}")
        if self.logits == "last" and RUNTIMES[self.runtime].runs_module:
            raise ValueError(f"logits shapes the ONNX file, which the runtime {self.runtime} does not run")
        if self.operators == "standard" and self.runtime == LLAMA_CPP:
            raise ValueError(f"operators shapes the ONNX file, which the runtime {self.runtime} does not run")
        return self

    def __str__(self) -> str:
        size = f", {self.input_size} {'px' if self.image_size else 'tokens'}" if self.input_size else ""
        phase = ", decoding" if self.phase == "decode" else ""
        departures = {
            "last logits": self.logits == "last",
            "standard operators": self.operators == "standard",
            "lengths of the data": self.lengths == "data",
            "p95": self.percentile == 95,
        }
        phase += "".join(f", {name}" for name, applies in departures.items() if applies)
        device: str = self.device
        if self.tensorrt:
            device += ", TensorRT"
        if self.cuda_graphs:
            device += ", CUDA graphs"
        return f"{self.runtime}, {device}{size}{phase}, batch {self.batch_size}, threads {self.threads}"

    @property
    def input_size(self) -> int | None:
        """Pixels or tokens, whichever the model takes."""
        return self.image_size or self.sequence_length

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """The precisions that this runtime has kernels for on this device."""
        own = RUNTIMES[self.runtime].precisions(self.device)
        if self.tensorrt or self.operators == "standard":
            own = tuple(name for name in own if name not in WEIGHTS_ONLY)
        return (*own, "int8") if self.tensorrt else own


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
    uniform: bool = False


class FormConfig(Section):
    kinds: list[FormKind] | Auto = "auto"


class ImportanceConfig(Section):
    method: Literal["second_order", "magnitude"] = "second_order"
    samples: Annotated[int, Field(ge=8)] | Auto = "auto"


class ProbeConfig(Section):
    enabled: bool = True
    every: PositiveInt = 20
    pairs: Pairs = "auto"
    attempts: PositiveInt = 8
    margin: float = Field(default=0.035, ge=0, le=0.5)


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
    search: Literal["auto", "always", "from_scratch"] = "auto"


class Recipe(Section):
    model: ModelConfig
    data: DataConfig
    target: Target
    precision: Precision | Auto = "auto"
    seed: int = Field(default=0, ge=0, lt=2**32)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    effort: PositiveFloat = 1.0
    workload: Workload = Workload.model_construct()  # Validating it would import a runtime, which imports this.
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
    plain: PlainConfig = PlainConfig()
    sparsity: SparsityConfig = SparsityConfig()
    masked: MaskedConfig = MaskedConfig()
    qat: QatConfig = QatConfig()
    benchmark: BenchmarkConfig = BenchmarkConfig()
    throughput: ThroughputConfig = ThroughputConfig()
    tracking: TrackingConfig = TrackingConfig()
    promotion: PromotionConfig = PromotionConfig()
    form: FormConfig = FormConfig()
    time_budget: Duration | None = None
    exporter: Exporter = "auto"
    reporting_sets: dict[str, ReportingSet] = {}

    @property
    def resolved_form(self) -> FormConfig:
        """A recipe that says what to prune, or whose options name the teacher's layers, keeps the teacher's form."""
        if self.form.kinds != "auto":
            return self.form
        stays = "kinds" in self.pruning.changed() or self._needs_teacher_form
        return FormConfig(kinds=[] if stays else list(get_args(FormKind)))

    @property
    def resolved_pruning(self) -> PruningConfig:
        """llama.cpp takes only layers that are all alike, with their heads whole and their widths in whole blocks."""
        if self.workload.runtime != LLAMA_CPP:
            return self.pruning
        multiple = math.lcm(self.pruning.multiple, _GGUF_BLOCK)
        return self.pruning.model_copy(update={"kinds": ["mlp"], "multiple": multiple, "uniform": True})

    @property
    def _needs_teacher_form(self) -> str | None:
        causes = {
            "pruning.uniform": self.pruning.uniform,
            f"workload.runtime {LLAMA_CPP}": self.workload.runtime == LLAMA_CPP,
            "importance.method magnitude": self.importance.method == "magnitude",
            "sparsity.zeros": self.sparsity.enabled,
            "masked.mode": self.masked.enabled,
        }
        return next((key for key, is_set in causes.items() if is_set), None)

    @property
    def most_gpus(self) -> int:
        return max(self.search.gpus, self.finetune.gpus)

    @property
    def files(self) -> dict[str, str]:
        """Gives the files that the options read, by their keys."""
        named = {key: getattr(getattr(self, key.split(".")[0]), key.split(".")[1]) for key in FILE_KEYS}
        return {key: location for key, location in named.items() if location}

    @model_validator(mode="before")
    @classmethod
    def _a_ratio_needs_no_target(cls, values: Any) -> Any:
        """With no promise of speed, its result must not replace a champion by itself."""
        sections = [
            values.get(key) or {} if isinstance(values, dict) else None for key in ("plain", "target", "promotion")
        ]
        match sections:
            case [{"ratio": ratio}, dict(target), dict(promotion)] if ratio and all(x is None for x in target.values()):
                return values | {"target": target | {"speedup": 1}, "promotion": {"mode": "off"} | promotion}
        return values

    @model_validator(mode="after")
    def _options_go_together(self) -> Self:
        if self.plain.enabled:
            idle = [
                f"{x}.{key}"
                for x in ("profile", "importance", "probes", "search", "form")
                for key in getattr(self, x).changed()
            ]
            if "max_dropped_blocks" in self.pruning.changed():
                idle.append("pruning.max_dropped_blocks")
            if idle:
                raise ValueError(
                    f"{idle[0]} has no effect beside plain.ratio, which trains no gates and drops no block"
                )
        if self.form.kinds not in ("auto", []) and (key := self._needs_teacher_form):
            raise ValueError(f"{key} works on the teacher's own form, so form.kinds must be empty or auto")
        if self.finetune.shard is True and (
            self.finetune.gpus == 1 or self.finetune.memory_gb or self.sparsity.enabled
        ):
            raise ValueError("finetune.shard needs several finetune.gpus, and goes with neither memory_gb nor sparsity")
        if self.qat.enabled and self.precision != "int8":
            raise ValueError("qat trains for int8, so it needs the precision int8")
        if self.qat.enabled and self.workload.tensorrt:
            raise ValueError("qat trains for the CPU's rounding of activations, which is not TensorRT's")
        if self.masked.mode == "beside" and self.finetune.steps == 0:
            raise ValueError("masked.mode is beside, but there is no fine-tune to be beside")
        if self.masked.enabled and self.target.speedup == 1 and not (self.plain.enabled or self.sparsity.enabled):
            raise ValueError("at a speedup of 1 nothing is pruned, so masked.mode has nothing to recover")
        if self.masked.token_ids and (self.augment.flip or self.augment.min_crop < 1):
            raise ValueError(
                "masked.token_ids are those of the centre crop, so set augment.min_crop=1 augment.flip=false"
            )
        if (self.sparsity.enabled or self.masked.mode == "before") and not (
            self.target.limits_latency or self.plain.enabled
        ):
            raise ValueError("the trials behind max_drop alone know neither sparsity nor masking; add a latency target")
        return self

    @model_validator(mode="after")
    def _llama_cpp_can_run_it(self) -> Self:
        idle = {
            "pruning.kinds": "kinds" in self.pruning.changed() and self.pruning.kinds != ["mlp"],
            "pruning.max_dropped_blocks": "max_dropped_blocks" in self.pruning.changed(),
            "sparsity.zeros": self.sparsity.enabled,
            "exporter": self.exporter != "auto",
        }
        if self.workload.runtime == LLAMA_CPP and (key := next((key for key in idle if idle[key]), None)):
            raise ValueError(f"{key} has no effect with {LLAMA_CPP}, for which only the MLPs' widths are pruned")
        return self

    @model_validator(mode="after")
    def _the_budget_alone_sets_the_time(self) -> Self:
        rivals = {
            "effort": self.effort != 1,
            "finetune.steps": self.finetune.steps != "auto",
            "finetune.epochs": self.finetune.epochs,
            "qat.steps": self.qat.enabled,
        }
        if self.time_budget and (key := next((key for key, is_set in rivals.items() if is_set), None)):
            raise ValueError(f"time_budget decides how long the run trains, so {key} cannot be set beside it")
        return self

    @model_validator(mode="after")
    def _precision_has_kernels(self) -> Self:
        if self.precision != "auto" and self.precision not in self.workload.precisions:
            on_cuda = (self.workload.runtime, self.workload.device) == ("onnxruntime", "cuda")
            other_way = ", or set workload.tensorrt=true" if on_cuda else ""
            raise ValueError(
                f"precision {self.precision} is not available for {self.workload.runtime} on "
                f"{self.workload.device}; use {', '.join(self.workload.precisions)} or auto{other_way}"
            )
        return self
