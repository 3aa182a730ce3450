"""The real stages, with their work on a pretended GPU."""

import copy
import functools

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from slimgate.core.config.loops import FinetuneConfig, RefitConfig, SearchConfig, TeacherTrainingConfig
from slimgate.core.config.options import MaskedConfig, PlainConfig, QatConfig, SparsityConfig
from slimgate.core.config.recipe import (
    FormConfig,
    ImportanceConfig,
    ProbeConfig,
    PruningConfig,
    QuantizeConfig,
    Target,
    Workload,
)
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import held_out_logits
from slimgate.core.measure.frontier import Frontier
from slimgate.core.measure.innovations import Moments
from slimgate.core.precision.sensitivity import rank_sensitivity
from slimgate.core.pruning import planner
from slimgate.core.pruning.search import Search
from slimgate.core.run import cut_stages, option_stages, stages
from slimgate.core.run.frontier_stages import explore_cuts
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.training.distill import Distillation
from tests.second_device import SECOND, Generator, SecondDevice, StrayTensor, is_second
from tests.support import interrupt_at, make_data, make_limits, make_teacher, profile_by_macs
from tests.texts import text_teacher, write_prose, write_reviews

LOOP = {"steps": 3, "batch_size": 4, "checkpoint_every": 2}
PRUNING, REFIT, UNTIMED = PruningConfig(multiple=4), RefitConfig(rounds=2, samples=16), ProbeConfig(enabled=False)
INT8, QUANTIZE = PrecisionPlan(name="int8"), QuantizeConfig(samples=8)
FAMILIES = ["basic", "vit", "bert", "llama"]


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(torch, "Generator", Generator)
    held_out_logits.cache_clear()
    with SecondDevice() as mode:
        yield mode
    held_out_logits.cache_clear()


def make_subject(kind, folder, images, device):
    """A teacher, and its data for that device."""
    write = {"bert": write_reviews, "llama": write_prose}.get(kind)
    teacher = text_teacher(folder, kind) if write else make_teacher(kind)
    source = write(folder / ("texts.csv" if kind == "bert" else "texts.txt")) if write else images
    data = make_data(source, device=device, task=teacher.spec.architecture.task)
    return teacher, data.model_copy(update={"effort": 0.05})


@pytest.fixture(scope="module")
def subjects(images, tmp_path_factory):
    return functools.cache(lambda kind: make_subject(kind, tmp_path_factory.mktemp(kind), images, str(SECOND)))


@pytest.fixture
def subject(kind, subjects, request):
    found = subjects(kind)
    mode = request.getfixturevalue("device")
    yield found
    assert mode.operations > 100


def cut(teacher):
    return teacher.pruned(make_limits(teacher, min_keep=0.7, max_dropped_blocks=0).smallest_plan())


def is_at_home(tensor):
    return not (tensor.is_cuda or is_second(tensor))


def assert_at_home(*bundles):
    """What a stage gives is stored and exported, from the CPU."""
    assert all(is_at_home(x) for bundle in bundles for x in (*bundle.model.parameters(), *bundle.model.buffers()))


def resumed(monkeypatch, objective, stage):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, objective, 2)
        stage()
    return stage()


REFUSED = {
    "operands": lambda there, here: there + here,
    "a layer": lambda there, here: nn.Linear(3, 3)(there),
    "a scalar from the device": lambda there, here: here * there.sum(),
    "a sum in place": lambda there, here: torch.zeros(()).add_(there.sum()),
    "stacked scalars": lambda there, here: torch.stack([there.sum(), here.sum()]),
    "numpy": lambda there, here: there[1:].detach().numpy(),
    "a copy": lambda there, here: copy.deepcopy(there) + here,
    "a gradient": lambda there, here: (there.requires_grad_().sum().backward(), there.grad + here),
    "indices": lambda there, here: here[there > 0],
    "index_select": lambda there, here: there.index_select(0, here.long()),
    "index_put": lambda there, here: there.index_put((here.long(),), here),
    "the CPU's generator": lambda there, here: there.bernoulli_(generator=torch.Generator()),
    "the device's generator": lambda there, here: torch.rand(3, generator=torch.Generator(SECOND)),
}


@pytest.mark.parametrize("case", REFUSED)
def test_it_refuses_what_cuda_would(case, device):
    with pytest.raises(StrayTensor):
        REFUSED[case](torch.ones(3, device=SECOND), torch.ones(3))


def test_it_allows_what_cuda_would(device):
    here = torch.arange(3.0)
    there = here.to(SECOND)
    there[:2] = here[1:]
    results = [there * here.sum(), there[here.long()], there + here.to(there), nn.Linear(3, 3).to(SECOND)(there)]
    assert [x.device for x in results] == [SECOND] * 4
    assert (there.cpu() + here).numpy().tolist() == [1, 3, 4]


def test_a_stray_tensor_that_is_planted_in_a_stage_fails(subjects, device, monkeypatch):
    (teacher, data), second = subjects("basic"), Moments.second
    monkeypatch.setattr(Moments, "second", lambda self: (moment := second(self)) + 1e-9 * torch.eye(len(moment)))
    stages.kd_finetune(
        teacher, cut(teacher), data.model_copy(update={"device": "cpu"}), FinetuneConfig(**LOOP), MaskedConfig()
    )
    with pytest.raises(StrayTensor, match="got a CPU tensor"):
        stages.kd_finetune(teacher, cut(teacher), data, FinetuneConfig(**LOOP), MaskedConfig())


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_teacher_trains_and_is_checked(subject, kind):
    teacher, data = subject
    config = TeacherTrainingConfig(steps=2 if kind == "llama" else 40, batch_size=16, learning_rate=2e-3)
    trained, _ = stages.train_teacher(teacher, True, False, data, config)
    stages.train_teacher(trained, False, True, data, config)
    assert_at_home(teacher, trained)


@pytest.mark.parametrize("kind", ["llama"])
def test_a_language_models_held_out_states_wait_on_the_cpu(subject):
    teacher, data = subject
    kept = [logits for logits, _ in held_out_logits(teacher, Feed(data, teacher))]
    assert {(x.values.device, x.compute().device) for x in kept} == {(torch.device("cpu"), SECOND)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_layers_are_ranked_rounded_and_scored_as_a_file(subject):
    teacher, data = subject
    for precision in ("int8", "fp16"):
        assert rank_sensitivity(teacher, precision, Feed(data, teacher))
    shipped, journal = stages.export_onnx(teacher, teacher, data, INT8, QUANTIZE, "cpu")
    assert journal.summary["holdout_kl"] > 0
    assert_at_home(shipped)


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *((kind, "widths") for kind in FAMILIES),
        *(("vit", "rank"), ("vit", "resolution"), ("vit", "tokens")),
        *(pytest.param(kind, "rank", marks=pytest.mark.slow) for kind in ("basic", "bert", "llama")),
        pytest.param("basic", "resolution", marks=pytest.mark.slow),
        *(pytest.param(kind, "widths", marks=pytest.mark.slow) for kind in ("convnext", "swin", "depthwise", "dense")),
    ],
)
def test_a_student_is_planned_searched_cut_refitted_and_distilled(subject, form, monkeypatch, tmp_path):
    (teacher, data), target, kinds = subject, Target(speedup=1.2), FormConfig(kinds=[] if form == "widths" else [form])
    profile = profile_by_macs(teacher, Workload(), PrecisionPlan(name="fp32"), None, PRUNING)
    # The trials are all made and judged, but the one with the form that is to be tested wins.
    judged = planner.FormTrial.damage.func
    monkeypatch.setattr(planner.FormTrial, "damage", property(lambda x: 1 + judged(x) + 1e6 * (not x.cut.spec.form)))
    gated = cut_stages.build_gated_student(
        teacher, data, profile, target, ImportanceConfig(samples=16), kinds, UNTIMED, REFIT
    )
    shape = gated.bundle.spec.form
    assert {"widths": not shape, "rank": shape.ranks, "resolution": shape.image_size, "tokens": shape.tokens}[form]

    def search():
        config = SearchConfig(**LOOP | {"steps": 4})
        return cut_stages.lagrangian_train(gated, data, profile, target, config, UNTIMED, teacher, tmp_path / "search")

    if gated.logits:
        gated, _ = resumed(monkeypatch, Search, search)
        assert all(map(is_at_home, gated.logits.values()))
        limits = gated.limits(PRUNING)
        Search(gated, Feed(data, teacher), 0.8, limits, SearchConfig(), None, 5).judge(
            gated.logits, gated.bundle.working_copy(Feed(data, teacher).device)
        )
    student, _ = cut_stages.export_pruned(teacher, gated, data, profile, target, UNTIMED, REFIT)
    config = FinetuneConfig(**LOOP, validate_every=2)
    tuned, journal = resumed(
        monkeypatch,
        Distillation,
        lambda: stages.kd_finetune(teacher, student, data, config, MaskedConfig(), tmp_path / "tune"),
    )
    assert journal.summary["steps"] == 3
    assert_at_home(teacher, gated.bundle, student, tuned)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_plain_cut_is_made_sparse_and_trained_with_the_loops_options(subject):
    teacher, data = subject
    student, _ = option_stages.prune_plain(teacher, data, PlainConfig(ratio=0.3), PRUNING, REFIT)
    options = {"mixed_precision": "fp16", "batchnorm": "recalibrate", "feature_loss": "kl", "logit_mse": 1}
    config = FinetuneConfig(steps=1, batch_size=4, accumulation=2, **options)
    for zeros in (0.5, "2:4"):
        sparse, _ = option_stages.sparsify(teacher, student, data, SparsityConfig(zeros=zeros))
    assert_at_home(student, sparse, stages.kd_finetune(teacher, sparse, data, config, MaskedConfig())[0])


@pytest.mark.parametrize("kind", ["basic", "vit", "bert"])  # A language model refuses it.
def test_training_for_int8(subject):
    (teacher, data), plan = subject, INT8.model_copy(update={"static": True})
    config = FinetuneConfig(batch_size=4)
    assert_at_home(
        option_stages.train_quantized(teacher, cut(teacher), data, config, QatConfig(steps=2), plan, QUANTIZE)[0]
    )


@pytest.mark.parametrize("kind", ["vit"])
@pytest.mark.parametrize("targets", ["pixels", "codebook", "stored"])
def test_masked_recovery(subject, targets, tmp_path):
    (teacher, data), config = subject, FinetuneConfig(**LOOP)
    if targets == "pixels":
        masked = MaskedConfig(mode="before", target="pixels", denormalise=True, latent_weight=1, steps=2)
        student, _ = option_stages.recover_masked(teacher, cut(teacher), data, config, masked)
    else:
        save_file(
            {sample.name: torch.arange(16) % 8 for sample in data.train.samples}, path := tmp_path / "ids.safetensors"
        )
        masked = MaskedConfig(mode="beside", vocabulary=8, token_ids=str(path) if targets == "stored" else None)
        student, _ = stages.kd_finetune(teacher, cut(teacher), data, config, masked)
    assert_at_home(student)


@pytest.mark.parametrize("kind", ["basic", "bert"])
def test_the_search_for_a_batch_size(subject, monkeypatch):
    (teacher, data), peaks = subject, iter([1e9, 2e9])
    monkeypatch.setattr("slimgate.core.training.loop.measure_peak", lambda work, _: (work(), next(peaks))[1])
    _, journal = stages.kd_finetune(teacher, cut(teacher), data, FinetuneConfig(steps=1, memory_gb=3), MaskedConfig())
    assert journal.summary["batch_size"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["basic"])
def test_the_trials_for_a_quality_limit(subject):
    teacher, data = subject
    profile = profile_by_macs(teacher, Workload(), PrecisionPlan(name="fp32"), None, PRUNING)
    settings = ImportanceConfig(samples=16), REFIT, QUANTIZE, FormConfig(kinds=[])
    frontier = explore_cuts(teacher, data, Frontier(full=profile.precision), profile, *settings, is_timed=False)
    assert frontier.candidates[-1].parameters < frontier.candidates[0].parameters
