"""A few lines that say how the data was read, so that a misreading shows before any training."""

import re

from slimgate.core.data.dataset import Sample, Split, TrainingData

_FILES_SHOWN, _PARTS_SHOWN, _CHARACTERS_SHOWN = 3, 8, 120
_LONG_DECIMALS = re.compile(r"(\b0\.\d\d)\d+(?=[,)])")  # This shortens the corners of a box.


def describe_reading(task: str, data: TrainingData, reporting: Split) -> list[str]:
    lines = [f"Task: {task}"]
    for title, split in {"Trained on": data.train, "Held out": data.holdout, "Reported on": reporting}.items():
        files = ", ".join(split.files[:_FILES_SHOWN])
        if more := len(split.files[_FILES_SHOWN:]):
            files += f" and {more} more files"
        lines.append(f"{title}: {len(split.samples):,} samples" + (f" of {files}" if files else ""))
    if roles := data.train.columns:
        by_role = {role: [name or "(no name)" for name in roles if roles[name] == role] for role in roles.values()}
        lines.append("Columns: " + "; ".join(f"{', '.join(names)} ({role})" for role, names in by_role.items()))
    return [*lines, f"Sample: {_show(data.train.samples[0])}"]


def _show(sample: Sample) -> str:
    texts = _first_parts([_shortened(text) for text in sample.texts])
    labels = [_LONG_DECIMALS.sub(r"\1", label) for label in (sample.label, *sample.truth) if label]
    scores = [f"{score:g}" for score in sample.scores]
    answer = _first_parts(labels + scores) or "no label"
    return f"{sample.name}: {texts} -> {answer}" if texts else f"{sample.name} -> {answer}"


def _first_parts(parts: list[str]) -> str:
    shown = " ".join(parts[:_PARTS_SHOWN])
    return f"{shown} ..." if len(parts) > _PARTS_SHOWN else shown


def _shortened(text: str) -> str:
    shown = repr(text[:_CHARACTERS_SHOWN])
    return f"{shown}..." if len(text) > _CHARACTERS_SHOWN else shown
