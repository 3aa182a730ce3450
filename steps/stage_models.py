"""The models that a run's stages left in the artifact store."""

from zenml.client import Client

from slimgate.core.base.errors import Fault, InputError
from slimgate.core.models.bundle import Bundle
from slimgate.core.reports.pick import what_ships
from slimgate.core.reports.report import EXPORT, SEARCH
from slimgate.core.run.table import STAGES
from slimgate.core.runtimes.export import export_onnx, for_users
from slimgate.steps.skipping import Skipped
from slimgate.steps.tracking import tags
from slimgate.steps.tracking.listing import find_run

_OUTPUTS = {stage.journal: stage.artifacts[0] for stage in STAGES if stage.journal and stage.journal != SEARCH}


def stage_model(reference: str, stage: str, trusted: str | None) -> Bundle:
    """Gives the model after a stage with its file, which before the export is in ONNX and fp32.

    A run that failed later has its earlier stages too.
    """
    key = find_run(reference).data.tags.get(tags.RUN_KEY)
    runs = Client().list_pipeline_runs(name=key).items if key else []
    if not runs:
        raise InputError(f"The steps of {reference} are not here. Give the --workspace or the --on of that run.")
    steps = Client().list_run_steps(pipeline_run_id=runs[0].id, size=1000, hydrate=True).items
    outputs = {name: versions[0] for step in steps for name, versions in step.outputs.items()}
    stored = {name: outputs[output] for name, output in _OUTPUTS.items() if output in outputs}
    stored = {name: artifact for name, artifact in stored.items() if artifact.data_type.attribute != Skipped.__name__}
    if stage not in stored:
        raise InputError(f"That run has no stage {stage}. It has: {', '.join(stored) or 'none'}.")
    try:
        architecture = outputs["teacher_source"].load().architecture
        if architecture.needs_trust and architecture.name != trusted:
            raise InputError(
                f"That model is built by {architecture.name}. If you trust that, give it as --architecture."
            )
        pick = outputs["pick"].load() if stage == EXPORT and "pick" in outputs else None
        bundle = what_ships(stored[stage].load(), pick)
    except Fault as error:
        raise Fault(f"The model after {stage} is gone or damaged: `slimgate gc` frees those of old runs.") from error
    return bundle if bundle.file else for_users(export_onnx(bundle))
