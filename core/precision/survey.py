"""Measure what each lower precision gives by itself, whatever the target."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import cast

from slimgate.core.base.errors import InputError, first_line
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import WEIGHTS_ONLY, FormKind, Precision, QuantizeConfig, Target, Workload
from slimgate.core.data.dataset import TrainingData
from slimgate.core.data.images import Preprocessing
from slimgate.core.feeding.effort import Effort
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.evaluation import Judge, open_predictor
from slimgate.core.measure.frontier import Candidate, Frontier, is_gain
from slimgate.core.measure.timer import Comparison, export_for_timing, time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.memory_needs import count_weights
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.precision.formats import choose_formats
from slimgate.core.precision.graph_sensitivity import rank_graph_layers
from slimgate.core.precision.rebuilt_survey import rounded_plans, survey_rebuilt
from slimgate.core.precision.sensitivity import measure_sensitivity, rank_sensitivity
from slimgate.core.precision.shipping import ship
from slimgate.core.precision.tune import tune, tuned_full
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.core.runtimes.tables import large_tables, round_tables
from slimgate.core.structure.form import Form
from slimgate.core.structure.layers import Rebuilt, is_language_model, weighted_layers

_TIMED_PAIRS = 30
_FORMAT_PAIRS = 100  # Two formats may differ by only a few percent.
_FORMAT_MARGIN = 1.08  # Decoding's speed-up moves by so much with the other work on a machine.
_TRIED_SIDE = 6 / 7  # This share of an image's side makes 192 px of 224.
_TABLE_SAMPLES, _FREE_OF_COST = 16, 5e-4  # The second is a divergence, a tenth of one that is negligible.
_SMALL_DAMAGE = 0.2  # This is in doublings of speed. So little is not worth a search for sensitive layers.


def survey_precisions(
    teacher: Bundle,
    data: TrainingData,
    wanted: str,
    workload: Workload,
    config: QuantizeConfig,
    static: bool,
    shortcuts: list[FormKind] | None = None,
) -> Frontier:
    """Measures the wanted precision or, with `auto`, every one that this machine has.

    One that is named must be faster than fp32.
    """
    full = tuned_full(teacher, workload)
    if wanted != "auto" and not find_runtime(workload.runtime).has_hardware_for(cast(Precision, wanted)):
        raise InputError(f"This CPU has no instructions for {wanted}. Use --precision fp32 or auto.")
    lower = [plan for plan in draft_plans(teacher, workload, full, static)[1:] if wanted in ("auto", plan.name)]
    if not lower and wanted not in ("auto", "fp32"):
        raise InputError(f"This model has no {wanted} on this workload. Use another precision, or auto.")

    bench, postponed = Bench(teacher, data, workload, config, full), []
    if isinstance(teacher.model, Rebuilt):
        candidates = survey_rebuilt(teacher, bench, full, wanted, shortcuts or [])
    else:
        postponed = [plan for plan in lower if wanted == "auto" and plan.packs and plan.name != "w8"]
        candidates = [found for plan in lower if plan not in postponed for found in bench.measure_precision(plan)]
    if lower and wanted != "auto" and not any(is_gain(candidate.speedup) for candidate in candidates):
        speedup = candidates[-1].speedup if candidates else bench.draft_speedup(lower[0])
        why = "overflows in this model" if is_gain(speedup) else f"runs at {speedup:.2f}×, which is no gain"
        decoding = ", or set workload.phase=decode" if wanted in WEIGHTS_ONLY and workload.phase != "decode" else ""
        raise InputError(f"{wanted} {why}. Use --precision fp32 or auto{decoding}.")
    return Frontier(full=full, candidates=candidates, postponed=postponed)


def draft_plans(
    teacher: Bundle,
    workload: Workload,
    full: PrecisionPlan | None = None,
    static: bool = False,
) -> list[PrecisionPlan]:
    """One for each precision that this model can have on this machine, from fp32 down."""
    full, generates = full or PrecisionPlan.full(workload, teacher), is_language_model(teacher.model)
    if isinstance(teacher.model, Rebuilt):
        return [full, *rounded_plans(teacher, full)]
    by_token = generates and not static
    # A GPU's kernels bear all eight bits, whatever those of its host do.
    shared = {"static": static} | ({"levels": 127} if workload.tensorrt else {})
    plans = [full]
    # TensorRT has no scale for each token, and a language model does not bear one for all.
    lacking: tuple[str, ...] = WEIGHTS_ONLY
    if generates:
        lacking = ("int8",) if workload.tensorrt else ()
    for name in filter(find_runtime(workload.runtime).has_hardware_for, workload.precisions[1:]):
        own = {"half": name in WEIGHTS_ONLY and workload.device == "cuda", "by_token": by_token and name == "int8"}
        plans += [full.model_copy(update=shared | own | {"name": name})] if name not in lacking else []
    return plans


class Bench:
    """Exports, times and scores models as the files that would ship."""

    def __init__(
        self, teacher: Bundle, data: TrainingData, workload: Workload, config: QuantizeConfig, full: PrecisionPlan
    ) -> None:
        self._teacher, self._data, self._workload, self._config, self._full = teacher, data, workload, config, full
        # What a doubling of speed is taken to cost by pruning, in divergence.
        self.price = config.kl_per_doubling * teacher.spec.task.pruning_price
        self.decodes = workload.phase == "decode"

    @cached_property
    def feed(self) -> Feed:
        return Feed(self._data, self._teacher)

    @cached_property
    def judge(self) -> Judge:
        return Judge(self._teacher, self.feed)

    @cached_property
    def _baseline(self) -> Bundle:
        return export_baseline(self._teacher, self._workload.runtime, self._full.baseline)

    def measure(self, model: Bundle, precision: PrecisionPlan) -> Candidate:
        """Raises `FloatingPointError` if the model overflows in that precision."""
        is_teacher, model = model.is_whole and precision.is_exact, self.calibrated(model)
        shipped = self._baseline if is_teacher else ship(model, precision, self.feed, self._config)
        candidate = Candidate(
            precision=precision,
            form=model.spec.form,
            plan={} if model.structure.removes_nothing(model.spec.plan) else model.spec.plan,
            parameters=count_weights(model.model),
            speedup=1.0 if is_teacher else self._time(shipped).speedup,
            scores=self.judge.score_file(shipped, self._workload.runtime, self._workload.device),
        )
        if not is_teacher:
            figures = (candidate.speedup, candidate.scores.drop, candidate.scores.kl)
            log.info("%s: %.2f×, a drop of %.2f points, and %.3f from the teacher in KL.", candidate.name, *figures)
        return candidate

    def calibrated(self, model: Bundle) -> Bundle:
        """A smaller image makes a classifier less sure, and one factor on its head mends that with no training."""
        heads = [name for name in model.spec.architecture.heads if name in weighted_layers(model.model)]
        if not (model.spec.form.view and heads):
            return model
        copy = model.working_copy(self.feed.device)
        scale, _ = self.judge.rescaled(copy)
        for name in heads:
            for parameter in copy.get_submodule(name).parameters():
                parameter.data.mul_(scale)
        return model.with_model(copy)

    def measure_precision(
        self, plan: PrecisionPlan, needed: float = math.inf, to_beat: float = 1.0, limits: Target | None = None
    ) -> list[Candidate]:
        """Every layer rounded, and then the most sensitive 1, 2, 4… spared, until the loss or the gain is too small.

        In w4, no more layers get 4 bits than the `needed` speed-up takes.
        """
        plan = tune(self._teacher, plan, self._workload)
        if plan.name == "int8" and not plan.packs and self._can_round_tables():
            plan = plan.model_copy(update={"rounds_tables": True})
        # Rounding packed weights well takes minutes, and a draft shows whether that can pay.
        if (
            plan.packs
            and not isinstance(self._teacher.model, Rebuilt)
            and not is_gain((speedup := self.draft_speedup(plan)) / to_beat)
        ):
            log.info("%s runs at %.2f×, which does not pay.", plan.name, speedup)
            return []
        return self._measure_until_close(self._variants(plan, needed), limits)

    def _can_round_tables(self) -> bool:
        """Whether the teacher has large embedding tables, and gives all but the same outputs with those in int8."""
        workload, file = self._workload, self._baseline.onnx
        if (workload.runtime, workload.device) != ("onnxruntime", "cpu") or self._teacher.structure.int8 == "static":
            return False
        assert file is not None
        if file.is_split or not large_tables((model := file.graph()).graph):
            return False
        round_tables(model.graph)
        inputs = self.feed.batch("tables", 0, _TABLE_SAMPLES).inputs.to("cpu")
        exact, rounded = (
            open_predictor(replace(self._baseline, onnx=x), workload.runtime, "cpu")(inputs)
            for x in (file, OnnxFile.of(model))
        )
        return float(self.feed.task.divergence(rounded, exact, 1.0)) < _FREE_OF_COST

    def spare_more(self, plan: PrecisionPlan, limits: Target) -> list[Candidate]:
        """Goes on where the survey stopped, which knew of no quality limit."""
        further = (x for x in self._spared(plan) if len(x.float_layers) > len(plan.float_layers))
        return self._measure_until_close(further, limits)

    def _measure_until_close(self, variants: Iterator[PrecisionPlan], limits: Target | None) -> list[Candidate]:
        found = []
        for variant in variants:
            try:
                candidate = self.measure(self._teacher, variant)
            except FloatingPointError:
                log.info("%s overflows with %d layers in float.", variant.name, len(variant.float_layers))
                continue
            found.append(candidate)
            is_close = candidate.scores.is_negligible or candidate.scores.kl < _SMALL_DAMAGE * self.price
            is_allowed = limits is None or candidate.keeps_limit(limits)
            if (is_close and is_allowed) or not is_gain(candidate.speedup):
                break
        return found

    def _variants(self, plan: PrecisionPlan, needed: float) -> Iterator[PrecisionPlan]:
        if plan.name == "w4":
            sizes = {name: layer.weight.numel() for name, layer in weighted_layers(self._teacher.model).items()}
            formats = plan.block_formats

            def damage_in(name: str) -> dict[str, float]:
                return measure_sensitivity(self._teacher, "w4", self.feed, formats[name])

            def speedup_of(draft: PrecisionPlan) -> float:
                return self.time_draft(draft, _FORMAT_PAIRS).speedup

            plan = choose_formats(plan, damage_in, sizes, speedup_of, _FORMAT_MARGIN * needed, self.price)
        yield plan
        yield from self._spared(plan)

    def _spared(self, plan: PrecisionPlan) -> Iterator[PrecisionPlan]:
        # These precisions have no way to spare a layer, and a module is cast as a whole.
        if plan.name in (*WEIGHTS_ONLY, "bf16") or find_runtime(self._workload.runtime).runs_module:
            return
        if plan.shortcuts:  # Their loss is not that of any layer's rounding.
            return
        if self._teacher.spec.architecture.is_graph:
            ranked = rank_graph_layers(self._teacher, plan, self.feed)
        else:
            ranked = rank_sensitivity(self._teacher, plan.name, self.feed)
        count = 1
        while count < len(ranked):
            yield plan.model_copy(update={"float_layers": ranked[:count]})
            count *= 2

    def price_of_smaller_images(self) -> float:
        """What a doubling of speed costs a teacher that cannot be pruned. Without images, nothing can buy one."""
        images, scaling = self._teacher.spec.preprocessing, self._teacher.structure.scaling
        side = images.image_size if isinstance(images, Preprocessing) else scaling and scaling.side
        if not side:
            return math.inf
        size = round(_TRIED_SIDE * side)
        try:
            damage, _ = self.judge.distance(self._teacher.formed(Form(image_size=size)).working_copy(self.feed.device))
        except Exception as error:  # The model's own code may raise anything.
            log.info("The model does not run at %d px (%s).", size, first_line(error)[:120])
            return math.inf
        return max(damage, _FREE_OF_COST) / math.log2((side / size) ** 2)

    def draft_speedup(self, plan: PrecisionPlan) -> float:
        return self.time_draft(plan).speedup

    def time_draft(self, plan: PrecisionPlan, pairs: int = _TIMED_PAIRS) -> Comparison:
        """Times the teacher with its weights rounded to the nearest, which is quick and runs just as fast."""
        return self._time(export_for_timing(self._teacher, plan, self._workload.runtime), pairs)

    def teacher_ms(self) -> float:
        return time_against(self._baseline, self._baseline, self._workload, _TIMED_PAIRS).baseline_ms

    def _time(self, exported: Bundle, pairs: int = _TIMED_PAIRS) -> Comparison:
        affordable = Effort.of_timing(self._teacher, self._workload).count("auto", pairs, least=pairs // 4 + 1)
        return time_against(self._baseline, exported, self._workload, affordable)
