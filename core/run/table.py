"""The stages after `fingerprint`, in order. Each `takes` parts of the recipe, and what earlier stages have `made`.

`compress`, the pipeline with its steps, the placement of pods and the report all follow from this table.
A stage's step, such as `kd_finetune`, is made by `steps/compression.py`.
"""

# Arguments read best as keywords, so the table calls `dict`.
# ruff: noqa: C408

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

STAGES = [
    Stage(
        stages.load_teacher,
        "Loading the teacher",
        takes=lambda recipe, made: dict(
            source=made.source,
            data=made.data,
            reporting=made.reporting,
            input_size=recipe.workload.input_size,
            keep_all_classes=recipe.model.keep_all_classes,
            train=recipe.train_teacher.enabled,
            lengths=recipe.workload.lengths,
            runtime=checked_in(recipe.workload),
        ),
        gives={"teacher": "loaded_teacher", "untaught": "needs_training"},
        nodes="any",
    ),
    Stage(
        check_options,
        "Checking the options and their files",
        takes=lambda recipe, made: dict(teacher=made.teacher, data=made.data, recipe=recipe),
        gives={f"{option}_files": f"{option}_files" for option in OPTIONS_WITH_FILES},
        when=lambda recipe: recipe.masked.enabled or recipe.files,
        nodes="any",
        cached=False,
    ),
    Stage(
        read_reporting_sets,
        "Reading the further reporting sets",
        takes=lambda recipe, made: dict(teacher=made.teacher, data=made.data, recipe=recipe),
        gives={"sets": "reporting_sets"},
        when=lambda recipe: recipe.reporting_sets,
        nodes="any",
        cached=False,
    ),
    Stage(
        stages.train_teacher,
        "Preparing and checking the teacher",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            needed=made.untaught,
            pretrained=recipe.model.pretrained,
            data=made.data,
            config=recipe.train_teacher,
        ),
        gives={"teacher": "teacher"},
        journal=TEACHER,
    ),
    Stage(
        survey_precisions,
        "Measuring each precision",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            data=made.data,
            wanted=_precision(recipe),
            workload=recipe.workload,
            config=recipe.quantize,
            static=recipe.qat.enabled,
            shortcuts=_shortcuts(recipe),
        ),
        gives={"frontier": "precisions"},
        nodes="serving",
    ),
    Stage(
        choose_precision,
        "Choosing the precision",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            data=made.data,
            wanted=_precision(recipe),
            target=recipe.target,
            workload=recipe.workload,
            config=recipe.quantize,
            frontier=made.frontier,
        ),
        gives={"precision": "precision"},
        nodes="serving",
    ),
    Stage(
        plan_effort,
        "Planning the time",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            data=made.data,
            reporting=made.reporting,
            workload=recipe.workload,
            target=recipe.target,
            precision=made.precision,
            allows_shortcuts=_any_means_will_do(recipe),
        ),
        gives={"data": "planned_data", "precision": "planned_precision"},
        when=lambda recipe: recipe.time_budget,
        nodes="trials",
        cached=False,
    ),
    Stage(
        cut_stages.profile_latency,
        "Profiling latency",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            workload=recipe.workload,
            precision=made.precision,
            config=recipe.profile,
            pruning=recipe.resolved_pruning,
            known=made.known,
        ),
        gives={"profile": "profile"},
        when=_has_gates,
        nodes="serving",
        is_idle=lambda given: given["precision"].is_enough,
    ),
    Stage(
        frontier_stages.explore_cuts,
        "Cutting at several speeds",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            data=made.data,
            frontier=made.frontier,
            profile=made.profile,
            importance=recipe.importance,
            refit=recipe.refit,
            quantize=recipe.quantize,
            form=recipe.resolved_form,
            is_timed=recipe.probes.enabled,
        ),
        gives={"frontier": "frontier"},
        when=_has_limit_alone,
        nodes="trials",
    ),
    Stage(
        frontier_stages.choose_target,
        "Finding the highest speed-up inside the quality limit",
        takes=lambda recipe, made: dict(frontier=made.frontier, profile=made.profile, limits=recipe.target),
        gives={"target": "chosen_target"},
        when=_has_limit_alone,
        nodes="any",
    ),
    Stage(
        cut_stages.build_gated_student,
        "Building the gated student",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            data=made.data,
            profile=made.profile,
            target=made.target,
            config=recipe.importance,
            form=recipe.resolved_form,
            probes=recipe.probes,
            refit=recipe.refit,
            known=made.known,
        ),
        gives={"gated": "gated_student"},
        when=_has_gates,
        nodes="probing",
        is_idle=lambda given: given["profile"].precision.is_enough and (not given["data"].shortcuts_only),
    ),
    Stage(
        cut_stages.lagrangian_train,
        "Training the gates",
        takes=lambda recipe, made: dict(
            gated=made.gated,
            data=made.data,
            profile=made.profile,
            target=made.target,
            config=recipe.search,
            probes=recipe.probes,
            teacher=made.teacher,
        ),
        gives={"gated": "trained_gates"},
        journal=SEARCH,
        when=_has_gates,
        nodes="probing",
        gpus=lambda recipe: recipe.search.gpus,
        is_idle=_has_no_gate,
    ),
    Stage(
        cut_stages.export_pruned,
        "Cutting and refitting",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            gated=made.gated,
            data=made.data,
            profile=made.profile,
            target=made.target,
            probes=recipe.probes,
            config=recipe.refit,
        ),
        gives={"student": "pruned_student"},
        journal=CUT,
        when=_has_gates,
        nodes="probing",
        is_idle=_has_no_gate,
    ),
    Stage(
        option_stages.prune_plain,
        "Cutting to a ratio",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            data=made.data,
            config=recipe.plain,
            pruning=recipe.resolved_pruning,
            refit=recipe.refit,
        ),
        gives={"student": "pruned_student"},
        journal=CUT,
        when=lambda recipe: recipe.plain.enabled,
        files_of="plain",
    ),
    Stage(
        stages.benchmark_pruned,
        "Benchmarking the cut",
        takes=lambda recipe, made: dict(
            teacher=made.teacher, pruned=made.student, workload=recipe.workload, pairs=recipe.benchmark.pairs
        ),
        gives={"pruned_timing": "pruned_benchmark"},
        nodes="serving",
    ),
    Stage(
        option_stages.sparsify,
        "Setting weights to zero",
        takes=lambda recipe, made: dict(
            teacher=made.teacher, student=made.student, data=made.data, config=recipe.sparsity
        ),
        gives={"student": "sparse_student"},
        journal="sparsity",
        when=lambda recipe: recipe.sparsity.enabled,
        files_of="sparsity",
    ),
    # It is not given the fine-tune's own steps, which would otherwise be in its cache key.
    Stage(
        option_stages.recover_masked,
        "Recovering on masked patches",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            student=made.student,
            data=made.data,
            config=recipe.finetune.lasting(recipe.masked.steps),
            masked=recipe.masked,
        ),
        gives={"student": "recovered_student"},
        journal="masked",
        when=lambda recipe: recipe.masked.mode == "before",
        files_of="masked",
        gpus=lambda recipe: recipe.finetune.gpus,
    ),
    Stage(
        stages.kd_finetune,
        "Distilling",
        takes=lambda recipe, made: dict(
            teacher=made.teacher, pruned=made.student, data=made.data, config=recipe.finetune, masked=_beside(recipe)
        ),
        gives={"student": "finetuned_student"},
        journal="fine-tune",
        files_of="masked",
        gpus=lambda recipe: recipe.finetune.gpus,
        ends_at_deadline=True,
        is_idle=lambda given: given["pruned"].is_whole or given["data"].shortcuts_only,
    ),
    Stage(
        option_stages.train_quantized,
        "Distilling with int8's rounding",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            student=made.student,
            data=made.data,
            config=recipe.finetune,
            qat=recipe.qat,
            precision=made.precision,
            quantize=recipe.quantize,
        ),
        gives={"student": "qat_student"},
        journal="qat",
        when=lambda recipe: recipe.qat.enabled,
        gpus=lambda recipe: recipe.finetune.gpus,
    ),
    Stage(
        stages.export_onnx,
        "Exporting in {precision.name}",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            model=made.student,
            data=made.data,
            precision=made.precision,
            config=recipe.quantize,
            device=recipe.workload.device,
            exporter=recipe.exporter,
            stock=recipe.pruning.uniform,
        ),
        gives={"shipped": "shipped_student"},
        journal=EXPORT,
        nodes="serving",
    ),
    # This comes before the benchmark, so that a machine too busy to time on leaves only the timing to repeat.
    Stage(
        evaluate,
        "Evaluating the file that ships",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            shipped=made.shipped,
            reporting=made.reporting,
            device=recipe.workload.device,
            runtime=recipe.workload.runtime,
            batch_size=recipe.workload.batch_size,
            unlike_text=not recipe.data.only_similar_text,
            sets=made.sets,
        ),
        gives={"evaluation": "evaluation"},
        nodes="serving",
    ),
    Stage(
        benchmark,
        "Benchmarking",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            student=made.shipped,
            precision=made.precision,
            workload=recipe.workload,
            pairs=recipe.benchmark.pairs,
        ),
        gives={"timing": "benchmark"},
        nodes="serving",
    ),
    Stage(
        pick_best,
        "Picking the model that ships",
        takes=lambda recipe, made: dict(
            teacher=made.teacher,
            student=made.shipped,
            data=made.data,
            reporting=made.reporting,
            frontier=made.frontier,
            gated=made.gated,
            profile=made.profile,
            timing=made.timing,
            evaluation=made.evaluation,
            settings=PickSettings.of(recipe),
            sets=made.sets,
        ),
        gives={"pick": "pick"},
        when=_any_means_will_do,
        nodes="serving",
    ),
    Stage(
        option_stages.sweep_batch_sizes,
        "Finding the best batch size",
        takes=lambda recipe, made: dict(
            shipped=made.shipped, workload=recipe.workload, config=recipe.throughput, pick=made.pick
        ),
        gives={"throughput": "throughput"},
        when=lambda recipe: recipe.throughput.enabled,
        nodes="serving",
    ),
]
