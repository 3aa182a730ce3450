"""A module of the user's own, on a dataset of their own."""

import copy
import random

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

from slimgate.core import InputError, compress, load
from slimgate.core.base.imports import lend
from slimgate.core.data.own_data import by_split
from slimgate.core.feeding.feed import Feed, open_reader
from slimgate.core.pruning.checks import surgery_error
from slimgate.core.run.recheck import evaluate_stored
from slimgate.core.runtimes.export import check_parity, export_onnx
from slimgate.core.structure.adapter import leaves
from tests.own_modules import Pricing, Signal, Table, fit, rows, table
from tests.support import same_weights, write_images
from tests.tasks import CPU, GATED, PLAIN, covariance_of_direction, hessian_of, open_run


@pytest.fixture
def opened():
    """As `open_run`, for objects, which stay lent until the test ends."""
    loans = []

    def open_live(model, data):
        loans.extend([lend(model), lend(by_split(data))])
        return open_run(*(loan.__enter__() for loan in loans[-2:]))

    yield open_live
    for loan in loans:
        loan.__exit__(None, None, None)


def signals(count=120):
    signal = torch.randn(count, 2, 40, generator=torch.Generator().manual_seed(0))
    classes = torch.arange(count) % 3
    return signal + classes[:, None, None], classes


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*rows(30), strict=True)


def test_each_way_to_give_samples_gives_the_same_inputs_and_targets(opened):
    numbers, kind, prices = tensors = rows(30)
    dataset, longer = TensorDataset(*tensors), TensorDataset(*(torch.cat([x, x[:9] * 0]) for x in tensors))
    ways = {
        "dataset": dataset,
        "arrays": (numbers.double().numpy(), kind.numpy(), prices.numpy()),
        "named": {"labels": prices, "kind": kind, "numbers": numbers},
        "nested": [((a, b), c) for a, b, c in dataset],
        "keywords": [({"numbers": a.tolist(), "kind": int(b)}, c) for a, b, c in dataset],
        "loader": DataLoader(dataset, batch_size=7, shuffle=True, drop_last=True),
        "subset": DataLoader(longer, sampler=SubsetRandomSampler(range(30))),
        "collated": DataLoader(range(30), batch_size=4, collate_fn=lambda indices: dataset[indices]),
        "stream": Stream(),
        "listed": DataLoader(longer, sampler=range(30)),
        "batched": DataLoader(longer, batch_sampler=BatchSampler(SubsetRandomSampler(range(30)), 4, False)),
        "collated stream": DataLoader(Stream(), collate_fn=lambda items: default_collate(items)),
    }
    for name, data in ways.items():
        teacher, _, _, reporting = opened(table(), data)
        (batch,) = open_reader(reporting, teacher.spec, CPU).batches()
        chosen = [int(sample.name.split()[1]) for sample in reporting.samples]
        assert len(chosen) == 6
        torch.testing.assert_close(batch.inputs.tensors, {"numbers": numbers[chosen], "kind": kind[chosen]}, msg=name)
        assert [float(row.detail) for row in batch.truth] == prices[chosen].tolist(), name
        assert teacher.spec.preprocessing.outputs == {"price": (), "more_0": (3,)}


@pytest.mark.parametrize(("build", "data", "sites"), [(table, rows, 2), (Signal, signals, 2)])
def test_gates_slices_the_file_and_the_module_that_is_given_back_agree(opened, build, data, sites):
    teacher = opened(model := build().eval(), data())[0]
    plan = {site.name: list(range(1, site.size, 2)) for site in teacher.structure.sites}
    assert (len(plan), teacher.structure.left_whole) == (sites, {})
    assert surgery_error(teacher, plan) < 1e-5
    pruned, inputs = teacher.pruned(plan), teacher.example(5)
    check_parity(exported := export_onnx(pruned), inputs)
    check_parity(exported, inputs[:1])
    assert {len(x.dims) for x in exported.onnx.graph().graph.initializer} <= {1, 2, 3}
    assert [type(x) for x in pruned.for_callers().modules()] == [type(x) for x in model.modules()]
    given_back = torch.cat([x.reshape(5, -1) for _, x in leaves(pruned.for_callers()(*inputs))], 1)
    torch.testing.assert_close(given_back, pruned.model(*inputs))
    assert same_weights(teacher.for_callers(), model)


def test_the_direction_follows_the_divergence_whatever_an_outputs_unit(opened):
    teacher = opened(table(), rows())[0]
    task, found = teacher.spec.task, teacher.model(*teacher.example(1)).detach()
    torch.testing.assert_close(
        covariance_of_direction(task, found).diag(), hessian_of(task, found).diag(), atol=0, rtol=0.01
    )


def test_a_dataset_that_draws_random_numbers_gives_the_same_batch_again(opened):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] + torch.rand(()) + np.random.rand() + random.random()

    (teacher, _, data, _), again = (opened(Signal(), Noisy(signals()[0])) for _ in "12")
    assert data.digest == again[2].digest
    feed, state = Feed(data, teacher), random.getstate()
    first, same, later = (feed.batch("any", number, feed.size).inputs.tensors["signal"] for number in (0, 0, 1))
    assert torch.equal(first, same)
    assert not torch.allclose(first.sum(0), later.sum(0))
    assert random.getstate() == state


class Choosing(Signal):
    def forward(self, signal):
        return super().forward(signal).argmax(1)


class Causal(Signal):
    def forward(self, signal):
        return super().forward(nn.functional.pad(signal, (self.stem[0].kernel_size[0] - 1, 0)))


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (Signal, lambda: [torch.ones(2, 40 + n // 39) * n for n in range(40)], {}, r"sample 39 is float32 \(2, 41\)"),
        (Signal, lambda: signals()[0] / torch.arange(120)[:, None, None], {}, "sample 0 holds a NaN"),
        (Signal, lambda: [f"text {n}" for n in range(20)], {}, "its signal is a str"),
        (Signal, lambda: {"audio": signals()[0]}, {}, r"No key of a sample \(audio\)"),
        (Signal, lambda: signals()[0][:, :1], {}, r"does not run on signal of float32 \(1, 40\)"),
        (Signal, lambda: (signals()[0], torch.ones(3)), {}, "one row for each sample"),
        (Signal, lambda: iter(signals()), {}, "The data is a tuple_iterator"),
        (Causal, signals, {}, "read a Conv1d's weight, kernel_size"),
        (Choosing, signals, {}, "the model's output is a torch.int64"),
        (Signal, signals, {"metric": lambda outputs, _: outputs.logits}, "The metric fails"),
        (Signal, signals, {"loss": lambda *_: torch.ones(())}, "The loss fails"),
        (Signal, lambda: signals()[0], {"loss": nn.CrossEntropyLoss()}, "The loss needs targets"),
        (Signal, signals, {"settings": {"finetune.label_loss": 2}}, "needs a loss"),
        (Signal, lambda: "photos", {"metric": fit}, "not with files"),
        (Signal, signals, {"settings": {"workload.image_size": 32}}, "this model does module"),
    ],
)
def test_bad_input_names_its_fault(model, data, options, message):
    with pytest.raises(InputError, match=message):
        compress(model(), data(), speedup=2, **options)


def test_a_class_with_random_weights_is_no_teacher():
    with pytest.raises(InputError, match="has no weights"):
        compress("tests.own_modules:Table", "tests.own_modules:rows", speedup=2)


@pytest.mark.slow
def test_a_live_module_is_left_as_it_was_and_comes_back_smaller_with_its_own_call(tmp_path):
    model, (numbers, kind, prices) = table().train(), rows()
    before, data = (
        copy.deepcopy(model),
        {"train": (-numbers, kind, table()(-numbers, kind)["price"].detach()), "test": (numbers, kind, prices)},
    )
    result = compress(
        model,
        data,
        precision="fp32",
        out=tmp_path,
        settings=PLAIN | {"finetune.steps": 100},
        metric=fit,
        loss=Pricing().loss,
    )
    assert model.training
    assert same_weights(model, before)
    assert (type(result.model), result.model.price.in_features, result.report.metric) == (Table, 68, "fit")

    outputs = result.model(numbers=numbers, kind=kind)
    assert result.report.teacher.score == pytest.approx(fit(model.eval()(numbers, kind), prices), abs=1e-3)
    assert result.report.student.score == pytest.approx(fit(outputs, prices), abs=1e-3)
    assert result.report.student.score > 90
    session = onnxruntime.InferenceSession(result.onnx, providers=["CPUExecutionProvider"])
    (served,) = session.run(["price"], {"numbers": numbers.numpy(), "kind": kind.numpy()})
    np.testing.assert_allclose(served, outputs["price"].detach(), atol=1e-2)

    assert same_weights(load(tmp_path, architecture=Table()), result.model)
    with pytest.raises(InputError, match="give `load` an unpruned instance"):
        load(tmp_path)
    with pytest.raises(InputError, match=r"Name it in model\.task"):
        evaluate_stored(tmp_path, {"data.path": "tests.own_modules:rows"})
    again = evaluate_stored(
        tmp_path, {"data.path": "tests.own_modules:rows", "model.task": "tests.own_modules:Pricing"}
    )
    assert again.score == pytest.approx(result.report.student.score, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("labelled", [True, False])
def test_signals_go_through_the_gates_with_or_without_classes(labelled):
    torch.manual_seed(0)
    optimizer, (signal, classes) = torch.optim.Adam((model := Signal()).parameters(), 0.01), signals(300)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(signal), classes).backward()
        optimizer.step()
    settings = GATED | {"workload.batch_size": 256, "probes.enabled": False}
    data = (signal, classes) if labelled else signal
    report = compress(model, data, speedup=1.15, precision="fp32", settings=settings).report
    assert report.metric == ("accuracy" if labelled else "explained variance")
    assert report.student.score > 90
    assert report.student.macs < report.teacher.macs


@pytest.mark.slow
def test_a_live_classifier_reads_a_folder_of_images(tmp_path):
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 5)
    settings = {"model.mean": [0.5] * 3, "model.std": [0.5] * 3, "workload.image_size": 32, "train_teacher.steps": 60}
    result = compress(nn.Sequential(*layers), write_images(tmp_path), precision="fp32", settings=PLAIN | settings)
    assert (result.report.metric, result.model[0].out_channels) == ("top-1", 24)
    assert result.report.student.accuracy > 0.9
