"""The runs that are benchmarked, and the setting that their rivals share."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from benchmarks.page import percent
from slimgate.core.config.settings import make_recipe
from slimgate.core.feeding.feed import Feed, open_reader
from slimgate.core.measure.evaluation import open_predictor
from slimgate.core.measure.latency_profile import LatencyProfile, profile_latency
from slimgate.core.models.bundle import Bundle
from slimgate.core.run import stages
from slimgate.core.runtimes.export import checked_in
from slimgate.core.runtimes.quantize import PrecisionPlan

RESNET18, RESNET50 = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"
IMAGE_SIZE = 160
WORK = Path(__file__).parent / "work"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_VIT, SMOLLM = "google/vit-base-patch16-224", "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL_IMAGES, _HALF_EFFORT = {"workload.image_size": IMAGE_SIZE}, {"effort": 0.5}
_BUDGETED = {"time_budget": "8m"}


@dataclass(frozen=True)
class Run:
    title: str
    model: str
    data: str
    speedup: float
    precision: str
    settings: dict[str, Any] = field(default_factory=dict)

    def keys(self, data: Path) -> dict[str, Any]:
        usual = {"model.id": self.model, "data.path": str(data / self.data), "target.speedup": self.speedup}
        return usual | {"precision": self.precision} | self.settings


# A speed-up of 1 prunes nothing.
RESNET_RUNS = {
    "resnet18-2x": Run("ResNet-18, 2×, fp32", RESNET18, "imagewoof", 2, "fp32", _SMALL_IMAGES),
    "resnet18-4x": Run("ResNet-18, 4×, auto", RESNET18, "imagewoof", 4, "auto", _SMALL_IMAGES),
    "resnet18-int8": Run("ResNet-18, int8 alone", RESNET18, "imagewoof", 1, "int8", _SMALL_IMAGES),
    "resnet50-2x": Run("ResNet-50, 2×, fp32", RESNET50, "imagewoof", 2, "fp32", _SMALL_IMAGES),
}
TRANSFORMER_RUNS = {
    "distilbert-2x": Run("DistilBERT, 2×, fp32", DISTILBERT, "sst2", 2, "fp32"),
    "distilbert-4x": Run("DistilBERT, 4×, auto", DISTILBERT, "sst2", 4, "auto"),
    "vit": Run("ViT-B, 1.5×, fp32, effort 0.5", _VIT, "imagewoof", 1.5, "fp32", _HALF_EFFORT),
    "smollm": Run("SmolLM2, 1.25×, fp32, effort 0.5", SMOLLM, "wikitext2", 1.25, "fp32", _HALF_EFFORT),
}
IMAGENET_RUNS = {
    "1k-resnet18-2x": Run("ResNet-18, 2×, fp32", RESNET18, "imagenet1k", 2, "fp32"),
    **{
        f"1k-resnet18-2x-seed{x}": Run(f"ResNet-18, 2×, fp32, seed {x}", RESNET18, "imagenet1k", 2, "fp32", {"seed": x})
        for x in (1, 2)
    },
    "1k-resnet18-4x": Run("ResNet-18, 4×, auto", RESNET18, "imagenet1k", 4, "auto"),
    "1k-resnet50-2x": Run("ResNet-50, 2×, fp32", RESNET50, "imagenet1k", 2, "fp32"),
    "1k-vit": Run("ViT-B, 1.5×, fp32", _VIT, "imagenet1k", 1.5, "fp32"),
    "1k-budget": Run("ResNet-18, 2×, fp32, in 8 min", RESNET18, "imagenet1k", 2, "fp32", _BUDGETED),
}
_EMBEDDER, _RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_ANSWERER, _TAGGER = "distilbert/distilbert-base-cased-distilled-squad", "dslim/bert-base-NER"
TASK_RUNS = {
    "embedder-2x": Run("MiniLM on stsb, 2×, fp32", _EMBEDDER, "stsb", 2, "fp32"),
    "embedder-4x": Run("MiniLM on stsb, 4×, auto", _EMBEDDER, "stsb", 4, "auto"),
    "reranker-2x": Run("MiniLM on trecqa, 2×, fp32", _RERANKER, "trecqa", 2, "fp32"),
    "reranker-4x": Run("MiniLM on trecqa, 4×, auto", _RERANKER, "trecqa", 4, "auto"),
    "embedder-scifact": Run("MiniLM on scifact, 2×, auto", _EMBEDDER, "scifact", 2, "auto"),
    "answerer-2x": Run("DistilBERT on squad, 2×, fp32", _ANSWERER, "squad", 2, "fp32"),
    "answerer-4x": Run("DistilBERT on squad, 4×, auto", _ANSWERER, "squad", 4, "auto"),
    "tagger-2x": Run("BERT on wnut17, 2×, fp32", _TAGGER, "wnut17", 2, "fp32"),
    "tagger-4x": Run("BERT on wnut17, 4×, auto", _TAGGER, "wnut17", 4, "auto"),
    "dinov2-4x": Run("DINOv2-small on imagewoof, 4×, auto", "facebook/dinov2-small", "imagewoof", 4, "auto"),
}
_WINDOWS = {"data.report_windows": 64}
_AT_ANY_PRICE = {"quantize.kl_per_doubling": 100}
_DECODING = _WINDOWS | {"workload.phase": "decode"}
LANGUAGE_RUNS = {
    "smollm-decode-2x": Run("SmolLM2, decoding at 2×", SMOLLM, "wikitext2", 2, "auto", _DECODING),
    "smollm-w4": Run("SmolLM2, 4 bits in every layer", SMOLLM, "wikitext2", 1, "w4", _DECODING | _AT_ANY_PRICE),
    "smollm-decode-4x": Run("SmolLM2, decoding at 4×", SMOLLM, "wikitext2", 4, "auto", _DECODING),
    "smollm-prefill": Run(
        "SmolLM2, prefill at 1.5×", SMOLLM, "wikitext2", 1.5, "auto", _WINDOWS | {"time_budget": "22m"}
    ),
}
_HALF_POINT, _ONE_POINT = {"target.max_drop": 0.5}, {"target.max_drop": 1}
WRITING_RUNS = {
    "whisper-tiny": Run("whisper-tiny, 4×", "openai/whisper-tiny", "librispeech", 4, "auto", _ONE_POINT),
    "whisper-base": Run("whisper-base, 4×", "openai/whisper-base", "librispeech", 4, "auto", _ONE_POINT),
    "wav2vec2": Run("wav2vec2-base, 2×", "facebook/wav2vec2-base-960h", "librispeech", 2, "auto", _HALF_POINT),
    "t5-small": Run("t5-small, 2.5×", "google-t5/t5-small", "wmt_en_de", 2.5, "auto", _ONE_POINT),
}
_DETR, _AT_400, UNET = "facebook/detr-resnet-50", {"workload.image_size": 400}, WORK / "unet-teacher"
PHOTO_RUNS = {
    "detr-2x": Run("DETR on coco, 2×", _DETR, "coco", 2, "auto", _AT_400),
    "detr-3x": Run("DETR on coco, 3×", _DETR, "coco", 3, "auto", _AT_400),
    "unet": Run("U-Net on camvid, 5×", str(UNET), "camvid", 5, "auto"),
}
RUNS = IMAGENET_RUNS | RESNET_RUNS | TRANSFORMER_RUNS | TASK_RUNS | LANGUAGE_RUNS | WRITING_RUNS | PHOTO_RUNS
# Those that are set beside Torch-Pruning and the shortcuts.
CONTESTED = ("1k-resnet18-2x", "1k-resnet18-4x", "1k-resnet50-2x", "1k-vit", "resnet18-2x")


class Setting:
    """A teacher with its data, for benchmarks that call the stages themselves."""

    def __init__(self, data: Path, run: str = "resnet18-2x", settings: dict[str, Any] | None = None) -> None:
        self.recipe = make_recipe({}, RUNS[run].keys(data) | (settings or {}))
        source, self.data, self.reporting = stages.fingerprint(self.recipe)
        self.teacher, _ = stages.load_teacher(
            source,
            self.data,
            self.reporting,
            self.recipe.workload.input_size,
            False,
            "auto",
            runtime=checked_in(self.recipe.workload),
        )
        self.feed = Feed(self.data, self.teacher)

    @cached_property
    def profile(self) -> LatencyProfile:
        return self.measure_profile(PrecisionPlan(name="fp32"))

    def measure_profile(self, precision: PrecisionPlan) -> LatencyProfile:
        recipe = self.recipe
        return profile_latency(self.teacher, recipe.workload, precision, recipe.profile, recipe.pruning)

    def score(self, shipped: Bundle) -> str:
        """Scores the file on the reporting split."""
        spec, predictor = shipped.spec, open_predictor(shipped, "onnxruntime", "cpu")
        batches = open_reader(self.reporting, spec, torch.device("cpu")).batches(self.reporting.most_scored)
        return quality(spec.task.quality(((predictor(x.inputs), x.targets) for x in batches), spec.labels).model_dump())


def quality(figures: dict[str, Any]) -> str:
    if figures["perplexity"]:
        return f"perplexity {figures['perplexity']:.1f}"
    return f"{figures['score']:.1f}" if figures["accuracy"] is None else percent(figures["accuracy"])
