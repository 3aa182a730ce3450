"""A tiny model of every family and form, with the outliers that trained ones have."""

import torch
from torch import nn

from slimgate.core.models.architecture import Architecture
from slimgate.core.structure.form import Form
from slimgate.core.structure.layers import weighted_layers
from tests.support import ARCHITECTURES, HUGGING_FACE, bundle_of, load_model, make_limits, make_teacher
from tests.texts import FAMILIES, LENGTH, save_embedder, text_teacher

_FORMS = {
    "small_image": ("basic", Form(crop=28, image_size=24)),
    "factored": ("basic", Form(ranks={"layer3.0.conv2": 8})),
    "merged_tokens": ("vit", Form(tokens={"blocks.0": 8, "blocks.1": 0})),
}
KINDS = [*ARCHITECTURES, *(f"hf_{name}" for name in HUGGING_FACE), *FAMILIES, *_FORMS, "embedder"]
OUTLIER = 2000.0  # Its square is far beyond fp16. SmolLM2's stream has values ten times as large.


def make_model(kind, folder):
    if kind in _FORMS:
        teacher = make_teacher(_FORMS[kind][0])
        formed = teacher.formed(_FORMS[kind][1])
        for name in formed.spec.form.ranks:
            for half in formed.model.get_submodule(name):
                nn.init.normal_(half.weight, std=0.1, generator=torch.Generator().manual_seed(0))
        return formed
    if kind == "embedder":
        save_embedder(folder / kind)
        return load_model(folder / kind, [], image_size=LENGTH, task="text-embedding")[0]
    if kind in FAMILIES:
        return text_teacher(folder / kind, kind)
    if kind.startswith("hf_"):
        name = kind.removeprefix("hf_")
        return bundle_of(Architecture(library="transformers", name=name, args=HUGGING_FACE[name]))
    return make_teacher(kind)


def cut(bundle, rng):
    """With uneven widths and, where a block can go, without one."""
    limits = make_limits(bundle)
    return bundle.pruned(limits.random_plan(rng, 0.6) | {name: [] for name in limits.blocks[-1:]})


@torch.no_grad()
def with_outliers(bundle):
    """In a transformer, one channel of the stream becomes huge. In a CNN, one of each of three layers becomes large."""
    inputs, layers = bundle.example(2, ragged=True), weighted_layers(bundle.model)
    if bundle.structure.has_heads:
        site = next(site for site in bundle.structure.sites if site.kind == "mlp")
        sizes = {site.consumers[0].layer: OUTLIER}
    else:
        sizes = dict.fromkeys(list(layers)[1:4], 100.0)
    for name, size in sizes.items():
        seen = []
        with layers[name].register_forward_hook(lambda _, __, y, seen=seen: seen.append(y.clone())):
            bundle.model(*inputs)
        channel = seen[0][..., 0] if isinstance(layers[name], nn.Linear) else seen[0][:, 0]
        layers[name].weight[0] *= size / channel.abs().max().clamp_min(1e-2)
    return bundle
