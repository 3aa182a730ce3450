"""Tiny models and image folders."""

import numpy as np
import torch
from PIL import Image
from timm.layers.grn import GlobalResponseNorm
from torch import nn

from slimgate.core.base.plugins import TASKS
from slimgate.core.config.loops import RefitConfig
from slimgate.core.config.recipe import Augmentation, DataConfig, FormConfig, ModelConfig, ProbeConfig, PruningConfig
from slimgate.core.data import sources
from slimgate.core.data.dataset import TrainingData
from slimgate.core.data.images import Preprocessing
from slimgate.core.feeding.effort import count_work
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.latency_profile import CostModel, LatencyProfile
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.source import locate_teacher
from slimgate.core.precision.selection import choose_precision
from slimgate.core.precision.survey import survey_precisions
from slimgate.core.run.cut_stages import build_gated_student
from slimgate.core.run.table import STAGES
from slimgate.core.structure.limits import Limits
from slimgate.core.tasks.plugin import TeacherOptions

IMAGE_TASK = TASKS["image-classification"]
COLOURS = {"blue": (40, 40, 220), "green": (40, 200, 40), "red": (220, 40, 40)}
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2, "num_heads": 3}
ARCHITECTURES = {
    "basic": ("resnet18", {"channels": [16, 24, 32, 32]}),
    "bottleneck": ("resnet26", {"channels": [8, 8, 16, 16]}),
    "deep_stem": ("resnet18d", {"channels": [16, 24, 32, 32]}),
    "grouped": ("resnext50_32x4d", {"layers": [2, 1, 1, 1], "channels": [16, 16, 32, 32]}),
    "squeeze_excite": ("seresnet18", {"channels": [16, 24, 32, 32]}),
    "depthwise": ("tf_mobilenetv3_small_075", {}),
    "convnext": ("convnextv2_atto", {"depths": [1, 2, 1, 1], "dims": [16, 16, 24, 32], "conv_mlp": False}),
    "layer_scale": ("convnext_atto", {"depths": [1, 2, 1, 1], "dims": [16, 16, 24, 32]}),
    "dense": ("densenet121", {"block_config": [2, 2], "growth_rate": 8}),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"img_size": 32, "window_size": 4, "embed_dim": 24, "depths": [2, 1], "num_heads": [2, 3]},
    ),
    "vit": ("vit_tiny_patch16_224", VIT),
    "vit_layer_scale": ("deit3_small_patch16_224", VIT),
    "vit_pooled": ("vit_tiny_patch16_224", VIT | {"global_pool": "avg", "qk_norm": True, "reg_tokens": 1}),
}
HUGGING_FACE = {
    "vit": {
        "image_size": 32,
        "patch_size": 8,
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "intermediate_size": 64,
        "num_labels": 3,
    },
    "resnet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2], "num_labels": 3},
}


def load_model(model_id, classes, *, keep_all=False, train="auto", image_size=None, **config):
    source = locate_teacher(ModelConfig(id=str(model_id), **config))
    return TASKS[source.architecture.task].load_teacher(source, TeacherOptions(classes, image_size, keep_all, train))


def make_teacher(kind="basic", **args):
    name, usual = ARCHITECTURES[kind]
    return bundle_of(Architecture(name=name, args=usual | {"num_classes": len(COLOURS)} | args))


def bundle_of(architecture, image_size=32):
    """Fresh norms and scales are ones and zeros, which would hide slicing errors, so they are randomised."""
    model = architecture.build()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm | GlobalResponseNorm):
                layer.weight.uniform_(0.5, 1.5, generator=generator)
                layer.bias.normal_(0, 0.2, generator=generator)
            if isinstance(layer, nn.BatchNorm2d):
                layer.running_mean.normal_(0, 0.2, generator=generator)
                layer.running_var.uniform_(1, 2, generator=generator)
            for name, parameter in layer.named_parameters(recurse=False):
                if name in ("gamma", "layer_scale"):
                    parameter.uniform_(0.5, 1.5, generator=generator)
            if isinstance(layer, nn.Linear):
                layer.weight.normal_(0, layer.in_features**-0.5, generator=generator)
    preprocessing = Preprocessing(
        image_size=image_size,
        crop_pct=1.0,
        crop_mode="center",
        interpolation="bilinear",
        mean=[0.5] * 3,
        std=[0.25] * 3,
    )
    return Bundle(model, ModelSpec(architecture=architecture, preprocessing=preprocessing, labels=list(COLOURS)))


def make_limits(teacher, **settings):
    return Limits(teacher.structure, PruningConfig(**{"multiple": 4} | settings))


def mac_cost(teacher, fixed=0.1):
    """A deterministic stand-in for a profile: latency follows arithmetic."""
    work = count_work(teacher)
    return CostModel(terms=[], prices={"fixed": fixed, "macs": (1 - fixed) / sum(work["macs"].values())}).of(work)


def profile_by_macs(teacher, workload, precision, config, pruning, known=None):
    cost = mac_cost(teacher)
    return LatencyProfile(workload=workload, precision=precision, pruning=pruning, teacher_ms=1, cost=cost, floor=0.2)


def write_images(folder, classes=COLOURS, count=20, seed=0):
    """`classes` maps a folder name to the colour of its noisy pictures."""
    rng = np.random.default_rng(seed)
    for name, colour in classes.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = np.clip(rng.normal(colour, 60, (8, 10, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize((40, 32)).save(folder / name / f"{index}.png")
    return folder


def index_data(config, task="image-classification", labels=None):
    return sources.index_data(config, TASKS[task], labels)


def replace_stage(monkeypatch, name, function):
    """The replacement gets the stage's arguments in order, so it need not name them all."""
    stage = next(stage for stage in STAGES if stage.name == name)
    monkeypatch.setattr(stage, "function", lambda **given: function(*given.values()))


def survey_and_choose(teacher, data, wanted, target, workload, config):
    frontier = survey_precisions(teacher, data, wanted, workload, config, static=False)
    return choose_precision(teacher, data, wanted, target, workload, config, frontier)


def gate_widths(teacher, data, profile, target, importance):
    """Builds a gated student that keeps the teacher's form, and times nothing."""
    untimed = ProbeConfig(enabled=False)
    return build_gated_student(teacher, data, profile, target, importance, FormConfig(kinds=[]), untimed, RefitConfig())


def make_data(folder, seed=0, device="cpu", task="image-classification"):
    train, holdout, _ = index_data(DataConfig(path=str(folder), holdout=0.25), task)
    return TrainingData(train=train, holdout=holdout, augment=Augmentation(), seed=seed, device=device)


def make_feed(teacher, folder, **options):
    return Feed(make_data(folder, task=teacher.spec.architecture.task, **options), teacher)


def same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def interrupt_at(monkeypatch, objective, at):
    begin_step = objective.begin_step

    def interrupted(self, step):
        if step == at:
            raise KeyboardInterrupt
        begin_step(self, step)

    monkeypatch.setattr(objective, "begin_step", interrupted)


# Enough to pass through every stage. No test that uses these asserts a speed.
BRIEF = {
    "model.pretrained": False,
    "workload.image_size": 32,
    "train_teacher.steps": 60,
    "train_teacher.batch_size": 16,
    "profile.plans": 4,
    "profile.pairs": 6,
    "pruning.multiple": 8,
    "importance.samples": 32,
    "probes.pairs": 6,
    "probes.attempts": 2,
    "probes.every": 5,
    "search.steps": 10,
    "refit.rounds": 1,
    "refit.samples": 64,
    "finetune.steps": 10,
    "quantize.samples": 16,
    "benchmark.pairs": 6,
    "exporter": "torchscript",
}
