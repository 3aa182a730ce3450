"""The stages after `fingerprint`, in order, and what each is given of the recipe `r` and of all that is `made`.

`compress`, the pipeline with its steps, the placement of pods and the report all follow from this table.
A row's step, such as `kd_finetune`, is made by `steps/compression.py`.
"""

from typing import Any

from slimgate.core.config.options import MaskedConfig
from slimgate.core.config.recipe import FormKind, Recipe
from slimgate.core.measure.benchmark import benchmark
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.measure.reporting_sets import read_reporting_sets
from slimgate.core.precision.rebuilt_survey import FILE_SHORTCUTS
from slimgate.core.precision.selection import choose_precision
from slimgate.core.precision.survey import survey_precisions
from slimgate.core.reports.report import CUT, EXPORT, SEARCH, TEACHER
from slimgate.core.run import cut_stages, frontier_stages, option_stages, stages
from slimgate.core.run.picking import PickSettings, pick_best
from slimgate.core.run.stage import Stage
from slimgate.core.run.time_budget import plan_effort
from slimgate.core.runtimes.export import checked_in
from slimgate.core.toolbox.checks import OPTIONS_WITH_FILES, check_options


def _has_gates(recipe: Recipe) -> bool:
    return not recipe.plain.enabled


def _any_means_will_do(recipe: Recipe) -> bool:
    """Who asks for a ratio or for zeros wants that model, whatever else is as fast."""
    return not (recipe.plain.enabled or recipe.sparsity.enabled)


def _precision(recipe: Recipe) -> str:
    """A speed-up of 1 is met in fp32, so there is nothing to survey."""
    return "fp32" if recipe.precision == "auto" and recipe.target.speedup == 1 else recipe.precision


def _shortcuts(recipe: Recipe) -> list[FormKind]:
    """The kinds of form that a survey may try, in the files of a model that writes text."""
    return [] if recipe.target.speedup == 1 else [x for x in FILE_SHORTCUTS if x in recipe.resolved_form.kinds]


def _has_limit_alone(recipe: Recipe) -> bool:
    return _has_gates(recipe) and not recipe.target.limits_latency


def _has_no_gate(given: dict[str, Any]) -> bool:
    return not given["gated"].logits


def _beside(recipe: Recipe) -> MaskedConfig:
    return recipe.masked if recipe.masked.mode == "beside" else MaskedConfig()


# The first stages, up to a teacher that is ready. After them, a pipeline may end early with its champion.
PREPARATIONS = ("load_teacher", "check_options", "read_reporting_sets", "train_teacher")

# fmt: off
STAGES = [
    Stage(stages.load_teacher, "Loading the teacher",
          lambda r, made: (made.source, made.data, made.reporting, r.workload.input_size, r.model.keep_all_classes,
                           r.train_teacher.enabled, r.workload.lengths, checked_in(r.workload)),
          {"teacher": "loaded_teacher", "untaught": "needs_training"}, nodes="any"),
    Stage(check_options, "Checking the options and their files",
          lambda r, made: (made.teacher, made.data, r),
          {f"{option}_files": f"{option}_files" for option in OPTIONS_WITH_FILES},
          when=lambda r: r.masked.enabled or r.files, nodes="any", cached=False),
    Stage(read_reporting_sets, "Reading the further reporting sets",
          lambda r, made: (made.teacher, made.data, r),
          {"sets": "reporting_sets"}, when=lambda r: r.reporting_sets, nodes="any", cached=False),
    Stage(stages.train_teacher, "Preparing and checking the teacher",
          lambda r, made: (made.teacher, made.untaught, r.model.pretrained, made.data, r.train_teacher),
          {"teacher": "teacher"}, journal=TEACHER),
    Stage(survey_precisions, "Measuring each precision",
          lambda r, made: (made.teacher, made.data, _precision(r), r.workload, r.quantize, r.qat.enabled,
                           _shortcuts(r)),
          {"frontier": "precisions"}, nodes="serving"),
    Stage(choose_precision, "Choosing the precision",
          lambda r, made: (made.teacher, made.data, _precision(r), r.target, r.workload, r.quantize, r.qat.enabled,
                           made.frontier),
          {"precision": "precision"}, nodes="serving"),
    Stage(plan_effort, "Planning the time",
          lambda r, made: (made.teacher, made.data, made.reporting, r.workload, r.target, made.precision,
                           _any_means_will_do(r)),
          {"data": "planned_data", "precision": "planned_precision"},
          when=lambda r: r.time_budget, nodes="trials", cached=False),

    Stage(cut_stages.profile_latency, "Profiling latency",
          lambda r, made: (made.teacher, r.workload, made.precision, r.profile, r.resolved_pruning, made.known),
          {"profile": "profile"}, when=_has_gates, nodes="serving", is_idle=lambda given: given["precision"].is_enough),
    Stage(frontier_stages.explore_cuts, "Cutting at several speeds",
          lambda r, made: (made.teacher, made.data, made.frontier, made.profile, r.importance, r.refit, r.quantize,
                           r.resolved_form, r.probes.enabled),
          {"frontier": "frontier"}, when=_has_limit_alone, nodes="trials"),
    Stage(frontier_stages.choose_target, "Finding the highest speed-up inside the quality limit",
          lambda r, made: (made.frontier, made.profile, r.target),
          {"target": "chosen_target"}, when=_has_limit_alone, nodes="any"),
    Stage(cut_stages.build_gated_student, "Building the gated student",
          lambda r, made: (made.teacher, made.data, made.profile, made.target, r.importance, r.resolved_form, r.probes,
                           r.refit, made.known),
          {"gated": "gated_student"}, when=_has_gates, nodes="probing",
          is_idle=lambda given: given["profile"].precision.is_enough and not given["data"].shortcuts_only),
    Stage(cut_stages.lagrangian_train, "Training the gates",
          lambda r, made: (made.gated, made.data, made.profile, made.target, r.search, r.probes, made.teacher),
          {"gated": "trained_gates"}, journal=SEARCH, when=_has_gates, nodes="probing", gpus=lambda r: r.search.gpus,
          is_idle=_has_no_gate),
    Stage(cut_stages.export_pruned, "Cutting and refitting",
          lambda r, made: (made.teacher, made.gated, made.data, made.profile, made.target, r.probes, r.refit),
          {"student": "pruned_student"}, journal=CUT, when=_has_gates, nodes="probing", is_idle=_has_no_gate),
    Stage(option_stages.prune_plain, "Cutting to a ratio",
          lambda r, made: (made.teacher, made.data, r.plain, r.resolved_pruning, r.refit),
          {"student": "pruned_student"}, journal=CUT, when=lambda r: r.plain.enabled, files_of="plain"),
    Stage(stages.benchmark_pruned, "Benchmarking the cut",
          lambda r, made: (made.teacher, made.student, r.workload, r.benchmark.pairs),
          {"pruned_timing": "pruned_benchmark"}, nodes="serving"),

    Stage(option_stages.sparsify, "Setting weights to zero",
          lambda r, made: (made.teacher, made.student, made.data, r.sparsity),
          {"student": "sparse_student"}, journal="sparsity", when=lambda r: r.sparsity.enabled, files_of="sparsity"),
    # Without the fine-tune's own steps, which would otherwise be in the cache key.
    Stage(option_stages.recover_masked, "Recovering on masked patches",
          lambda r, made: (made.teacher, made.student, made.data, r.finetune.lasting(r.masked.steps), r.masked),
          {"student": "recovered_student"}, journal="masked", when=lambda r: r.masked.mode == "before",
          files_of="masked", gpus=lambda r: r.finetune.gpus),
    Stage(stages.kd_finetune, "Distilling",
          lambda r, made: (made.teacher, made.student, made.data, r.finetune, _beside(r)),
          {"student": "finetuned_student"}, journal="fine-tune", files_of="masked", gpus=lambda r: r.finetune.gpus,
          ends_at_deadline=True, is_idle=lambda given: given["pruned"].is_whole or given["data"].shortcuts_only),
    Stage(option_stages.train_quantized, "Distilling with int8's rounding",
          lambda r, made: (made.teacher, made.student, made.data, r.finetune, r.qat, made.precision, r.quantize),
          {"student": "qat_student"}, journal="qat", when=lambda r: r.qat.enabled, gpus=lambda r: r.finetune.gpus),

    Stage(stages.export_onnx, "Exporting in {precision.name}",
          lambda r, made: (made.teacher, made.student, made.data, made.precision, r.quantize, r.workload.device,
                           r.exporter, r.pruning.uniform),
          {"shipped": "shipped_student"}, journal=EXPORT, nodes="serving"),
    # Before the verdict, so that nothing but a withheld timing is left to repeat.
    Stage(evaluate, "Evaluating the file that ships",
          lambda r, made: (made.teacher, made.shipped, made.reporting, r.workload.device, r.workload.runtime,
                           r.workload.batch_size, not r.data.only_similar_text, getattr(made, "sets", None)),
          {"evaluation": "evaluation"}, nodes="serving"),
    Stage(benchmark, "Benchmarking",
          lambda r, made: (made.teacher, made.shipped, made.precision, r.workload, r.benchmark.pairs),
          {"timing": "benchmark"}, nodes="serving"),
    Stage(pick_best, "Picking the model that ships",
          lambda r, made: (made.teacher, made.shipped, made.data, made.reporting, made.frontier, made.gated,
                           made.profile, made.timing, made.evaluation, PickSettings.of(r), getattr(made, "sets", None)),
          {"pick": "pick"}, when=_any_means_will_do, nodes="serving"),
    Stage(option_stages.sweep_batch_sizes, "Finding the best batch size",
          lambda r, made: (made.shipped, r.workload, r.throughput, made.pick),
          {"throughput": "throughput"}, when=lambda r: r.throughput.enabled, nodes="serving"),
]
# fmt: on
