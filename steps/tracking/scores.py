"""A version's quality over time: its verdict, and then each check on new data. They are tags of the version."""

import re
from collections.abc import Mapping

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from slimgate.core.reports.origin import now
from slimgate.core.reports.report import Report
from slimgate.core.reports.start import Score
from slimgate.steps.tracking import tags

_LONGEST_MISS = 300  # A tag holds 5,000 characters.
_MISSES_KEPT = 3


def score_of(report: Report, lineage: Mapping[str, str], missed: list[str], drift: str | None = None) -> Score:
    def points(model: str) -> float | None:
        quality = getattr(report, model)
        # A report of the first release has an accuracy, and no score.
        return quality.score if quality.score is not None or quality.accuracy is None else 100 * quality.accuracy

    return Score(
        when=now(),
        teacher_sha256=teacher_of(lineage),
        data_sha256=lineage[tags.DATA],
        samples=report.samples,
        metric=report.metric,
        teacher=points("teacher"),
        student=points("student"),
        drop=report.drop,
        kl=report.kl,
        missed=[miss[:_LONGEST_MISS] for miss in missed[:_MISSES_KEPT]],
        drift=drift,
    )


def teacher_of(lineage: Mapping[str, str]) -> str:
    """An earlier release has hashed only its weights."""
    return lineage.get(tags.SOURCE, lineage[tags.TEACHER])


def breaks_its_limits(champion: ModelVersion, data_sha256: str) -> bool:
    """Whether the champion missed a limit in its last check on this data.

    Its own verdict does not count, as a person may have overruled that.
    """
    checks = [
        score for score in scores_of(champion) if score.data_sha256 == data_sha256 != champion.tags.get(tags.DATA)
    ]
    return bool(checks and checks[-1].missed)


def as_tag(score: Score) -> dict[str, str]:
    return {tags.SCORE + re.sub(r"\D", "", score.when)[:14]: score.model_dump_json()}


def record(version: ModelVersion, score: Score) -> None:
    for key, value in as_tag(score).items():
        MlflowClient().set_model_version_tag(version.name, version.version, key, value)


def scores_of(version: ModelVersion) -> list[Score]:
    """Oldest first."""
    keys = sorted(key for key in version.tags if key.startswith(tags.SCORE))
    return [Score.model_validate_json(version.tags[key], extra="ignore") for key in keys]
