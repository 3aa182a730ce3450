"""The verdict of a run, and the figures behind it."""

from typing import Literal

from pydantic import Field

from slimgate.core.export.bundle import Bundle
from slimgate.core.hardware import Hardware
from slimgate.core.latency.benchmark import Benchmark, Performance
from slimgate.core.latency.profile import Profile
from slimgate.core.recipe import Precision, Target, Workload
from slimgate.core.record import Record
from slimgate.core.scores import Evaluation, Quality

_SLOWER_MACHINE = 1.25


class ModelReport(Performance, Quality):
    pass


class Report(Record):
    target: Target
    target_met: bool
    missed: list[str]
    speedup: float
    speedup_interval: tuple[float, float]
    precision: Precision
    precision_speedup: float | None
    float_layers: list[str]
    teacher: ModelReport
    student: ModelReport
    agreement: float
    kl: float
    samples: int
    kept: dict[str, tuple[int, int]]
    workload: Workload
    hardware: Hardware
    steps: dict[str, Literal["ran", "cached"]] = Field(default_factory=dict)
    step_seconds: dict[str, float] = Field(default_factory=dict)
    mlflow_run_id: str | None = None
    registered_model: str | None = None


def build_report(
    target: Target, shipped: Bundle, profile: Profile, benchmark: Benchmark, evaluation: Evaluation
) -> Report:
    plan, structure = shipped.spec.plan, shipped.structure
    # A model timed against itself gives 1 only up to noise.
    is_teacher = structure.removes_nothing(plan) and shipped.precision == "fp32"
    missed = []
    if target.speedup is not None and (1.0 if is_teacher else benchmark.speedup) < target.speedup:
        missed.append(f"the speed-up is {benchmark.speedup:.3f}×, and the target was {target.speedup:g}×")
    if target.latency_ms is not None and benchmark.student.median_ms > target.latency_ms:
        missed.append(f"the latency is {benchmark.student.median_ms:.4g} ms, and the target was {target.latency_ms:g}")
    if missed and benchmark.teacher.median_ms > _SLOWER_MACHINE * profile.teacher_ms:
        missed[-1] += (
            f" (the machine seems busy: the teacher took {benchmark.teacher.median_ms:.3g} ms, against "
            f"{profile.teacher_ms:.3g} in the profile; another benchmark.pairs times it again)"
        )
    if target.max_drop is not None and evaluation.drop > target.max_drop:
        missed.append(f"the quality dropped by {evaluation.drop:.2f} points, and the limit was {target.max_drop:g}")

    dropped = {site.name for site in structure.sites if not site.kept(plan)}
    return Report(
        target=target,
        target_met=not missed,
        missed=missed,
        speedup=benchmark.speedup,
        speedup_interval=benchmark.speedup_interval,
        precision=shipped.precision,
        precision_speedup=benchmark.precision_speedup,
        float_layers=profile.precision.float_layers,
        teacher=ModelReport(**dict(benchmark.teacher), **dict(evaluation.teacher)),
        student=ModelReport(**dict(benchmark.student), **dict(evaluation.student)),
        agreement=evaluation.agreement,
        kl=evaluation.kl,
        samples=evaluation.samples,
        kept={site.name: (0 if site.block in dropped else len(site.kept(plan)), site.size) for site in structure.sites},
        workload=benchmark.workload,
        hardware=benchmark.hardware,
    )
