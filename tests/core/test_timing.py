import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from slimgate.core import InputError
from slimgate.core.config.recipe import PruningConfig, Target, Workload
from slimgate.core.feeding.effort import count_work, total
from slimgate.core.measure.benchmark import benchmark
from slimgate.core.measure.latency_profile import fit_cost_model, make_probe
from slimgate.core.measure.memory import peak_memory
from slimgate.core.measure.timer import Comparison, check_workload
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.onnx_runtime import open_session
from slimgate.core.runtimes.quantize import PrecisionPlan
from tests.machine import Machine
from tests.support import make_limits, make_teacher, profile_by_macs


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_asking_for_cuda_without_it_is_an_error(teacher):
    with pytest.raises(InputError, match="CUDA"):
        check_workload(Workload(device="cuda"))
    with pytest.raises(InputError, match="CUDAExecutionProvider"):
        open_session(export_onnx(teacher).onnx, "cuda", 1)


def test_a_workload_that_cannot_be_timed_is_refused():
    with pytest.raises(InputError, match="workload"):
        check_workload(Workload(threads=100_000))


@pytest.mark.parametrize("runtime", ["onnxruntime", "pytorch"])
def test_the_benchmark_counts_samples_bytes_and_work(teacher, runtime, tmp_path, monkeypatch):
    student = export_onnx(teacher.pruned(make_limits(teacher).smallest_plan()))
    module = "slimgate.core.measure.benchmark"
    monkeypatch.setattr(f"{module}.time_against", lambda *_, **__: Machine().compare(30))
    result = benchmark(teacher, student, PrecisionPlan(name="fp32"), Workload(runtime=runtime, batch_size=4), 30)
    student.save(tmp_path)
    served = tmp_path / ("model.onnx" if runtime == "onnxruntime" else "weights.safetensors")
    assert result.student.size_bytes == served.stat().st_size
    assert result.student.samples_per_second == pytest.approx(400)
    assert (result.teacher.p95_ms, result.teacher.spread_ms) == pytest.approx((20, 0), abs=1e-6)
    with FlopCounterMode(display=False) as counter:
        student.model(*student.example(1))
    assert result.student.macs == counter.get_total_flops() // 2


def test_memory_is_the_peak_and_so_includes_activations(teacher, tmp_path):
    export_onnx(teacher).save(tmp_path)
    stem_output = 1024 * 64 * 16 * 16 * 4
    assert peak_memory(tmp_path, Workload(batch_size=1024), teacher.example(1024).arrays()) > stem_output


@pytest.mark.parametrize("kind", ["basic", "vit"])
def test_the_cost_model_predicts_unseen_plans_of_a_simulated_runtime(kind):
    teacher, rng = make_teacher(kind), np.random.default_rng(0)
    limits, work = make_limits(teacher), count_work(teacher)
    efficiency = {sites: rng.uniform(0.6, 1.6) * macs for sites, macs in work["macs"].items()}

    def latency(plan):
        arithmetic = total(efficiency, plan) / sum(efficiency.values())
        return 0.15 + 0.65 * arithmetic + 0.2 * total(work["written"], plan) / sum(work["written"].values())

    def draw(count):
        return [teacher.structure.fractions(limits.random_plan(rng, x)) for x in np.linspace(0.2, 0.95, count)]

    seen = draw(24)
    cost = fit_cost_model(work, seen, [latency(plan) * rng.normal(1, 0.02) for plan in seen])
    assert np.median([abs(cost(plan) / latency(plan) - 1) for plan in draw(30)]) < 0.03
    assert cost(dict.fromkeys(seen[0], 0.0)) > 0.05

    fractions = {name: torch.tensor(0.7, requires_grad=True) for name in seen[0]}
    cost(fractions).backward()
    slopes = cost.slopes(dict.fromkeys(fractions, 0.7))
    assert slopes == pytest.approx({name: value.grad.item() for name, value in fractions.items()}, abs=1e-5)


def test_a_probe_counts_the_worse_moments_of_a_machine_that_drifts(teacher, monkeypatch):
    drifting = Comparison(np.repeat([[2.1], [2.1], [2.1], [1.9]], 30, 1), np.ones((4, 30)))
    monkeypatch.setattr("slimgate.core.measure.latency_profile.time_against", lambda *_: drifting)
    profile = profile_by_macs(teacher, Workload(), PrecisionPlan(name="fp32"), None, PruningConfig())
    assert 1 / make_probe(teacher, profile, Target(speedup=2))({}, 120) == pytest.approx(1.9)
