"""A report in sentences: what was done, and what to do next."""

from slimgate.core.data.photo_rules import PhotoRules
from slimgate.core.data.sequences import SequenceRules
from slimgate.core.models.bundle import Bundle
from slimgate.core.reports.report import Report

_STAGES = {
    "sparsity": "set weights to zero",
    "masked": "trained the result on masked patches",
    "fine-tune": "trained the result to imitate the teacher",
    "qat": "trained the result to bear int8's rounding",
}
_ROUNDINGS = {
    "bf16": "ran the model in 16-bit floats (bf16)",
    "fp16": "rounded the model to 16-bit floats (fp16)",
    "int8": "rounded the model to 8-bit integers (int8)",
    "w8": "rounded the weights to 8 bits (w8)",
    "w4": "rounded the weights to 4 bits (w4)",
}


def what_was_done(report: Report) -> str:
    form, means = report.form, []
    if form.image_size:
        means.append(f"shrank the images to {form.image_size} px")
    if form.decoder_layers:
        means.append(f"stopped the decoder after layer {form.decoder_layers}")
    if form.queries:
        means.append(f"kept {form.queries} of its queries")
    if form.tokens:
        means.append("merged similar tokens")
    if form.ranks:
        means.append(f"split {len(form.ranks)} of the layers into two thinner ones")
    if any(kept < units for site, (kept, units) in report.kept.items() if not site.endswith(".rank")):
        means.append(f"pruned the model to {report.student.parameters / report.teacher.parameters:.0%} of its weights")
    means += [_STAGES[stage.name] for stage in report.history if stage.name in _STAGES and not stage.was_undone]
    if (shortcuts := report.file_shortcuts).window:
        means.append("replaced the silence after the speech with a stored summary")
    if shortcuts.kept_frames < 1:
        means.append(f"merged similar frames down to {shortcuts.kept_frames:.0%}")
    if shortcuts.shortlist:
        means.append(f"computed exact logits only for the {shortcuts.shortlist} likeliest tokens")
    if (encoder := report.graphs.get("encoder", report.precision)) != report.precision:
        means.append(f"rounded the encoder to {encoder} and the decoder to {report.precision}")
    elif report.precision in _ROUNDINGS:
        means.append(_ROUNDINGS[report.precision])
    if not means:
        return "slimgate exported the teacher as it is."
    listed = means[0] if len(means) == 1 else f"{', '.join(means[:-1])} and {means[-1]}"
    return f"slimgate {listed}, for a speed-up of {report.speedup:.2f}×."


def describe_requests(shipped: Bundle) -> str | None:
    """What the figures are for, where requests differ in size."""
    rules = shipped.spec.preprocessing
    if isinstance(rules, PhotoRules) and rules.size_varies:
        return f"a typical photo was timed, at {rules.width} by {rules.height} px; other shapes take time by their area"
    if not isinstance(rules, SequenceRules):
        return None
    parts = [f"whole requests were timed, of {rules.lengths_in_words()}"]
    if rules.generation:
        beams = rules.generation.num_beams
        parts.append("decoding is greedy" if beams == 1 else f"decoding has {beams} beams")
    if rules.prefix:
        parts.append(f"each text gets the prefix {rules.prefix!r}")
    if rules.languages:
        parts.append(f"the data's languages are {', '.join(rules.languages)}, and no other was measured")
    return "; ".join(parts)


def missing_levers(shipped: Bundle) -> str | None:
    """What this teacher did not allow."""
    if shipped.spec.architecture.is_graph:
        return (
            "The teacher is an ONNX file, which cannot be trained. The PyTorch model that it was made of would also "
            "allow pruning, low-rank layers, merged tokens and distillation."
        )
    if not shipped.spec.structure.sites:
        return "No part of this teacher can be pruned; `slimgate inspect` says why."
    return None


def with_next_step(report: Report) -> Report:
    return report.model_copy(update={"next_step": _next_step(report)})


def _next_step(report: Report) -> str:
    if not report.target_met:
        return report.advice or "Do not ship this model. Ask for less, or bring more data."
    if not (report.promotion and report.registered_model):
        return "Try the model on inputs of your own with `slimgate predict`, and serve it with `slimgate serve`."
    _, name, number = report.registered_model.split("/")
    serve, promote = (
        f"`slimgate serve {_quoted(f'models:/{name}@champion')}`",
        f"slimgate promote {_quoted(name)} {number}",
    )
    return {
        "promoted": f"Serve it with {serve}. A server that follows that alias changes over by itself.",
        "kept": "Nothing needs doing: this model is the champion, and stays in service.",
        "pending": f"Check why it waits, and approve it with `{promote}`.",
        "rejected": f"It was rejected, so nothing changes in service. To serve it anyway, run `{promote} --force`.",
        "incomparable": f"If its callers can bear the difference, put it into service with `{promote} --force`.",
        "off": f"To put it into service, run `{promote}`.",
    }[report.promotion.decision]


def _quoted(word: str) -> str:
    """A model's name may have spaces, and no other sign that a shell reads."""
    return f"'{word}'" if " " in word else word
