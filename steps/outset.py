"""Decide how a run begins: it ends with the champion, searches on from it, or searches from scratch."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion
from pydantic import ValidationError

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_tensors
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import Recipe
from slimgate.core.data.copies import without_seen
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.measure.reporting_sets import ReportingSets
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.known import FINDINGS, Findings, Known, hash_layout
from slimgate.core.reports.contest import why_incomparable
from slimgate.core.reports.origin import count_samples
from slimgate.core.reports.output import REPORT, read_report
from slimgate.core.reports.report import Report
from slimgate.core.reports.start import Score, Start
from slimgate.core.run.drift import rescore
from slimgate.steps.alerts import post
from slimgate.steps.tracking import changes, scores, tags
from slimgate.steps.tracking.listing import find_version
from slimgate.steps.tracking.packaging import read_interface
from slimgate.steps.tracking.queries import champion_of
from slimgate.steps.tracking.versions import BrokenVersion, downloaded, hash_inputs, model_name, uri_of

_OF_A_TIMING = (tags.MACHINE, tags.CODE, tags.LIBRARIES)  # A timing holds while these stay.


@dataclass(frozen=True)
class Beginning:
    start: Start
    kept: Report | None = None  # The champion's, on this run's data, if the run ends with it.
    known: Known = field(default_factory=Known)


@dataclass(frozen=True)
class Situation:
    """What a run has been given. `lineage` has its tags."""

    recipe: Recipe
    teacher: Bundle
    data: TrainingData
    reporting: Split
    sets: ReportingSets | None
    lineage: dict[str, str]
    is_trained_here: bool  # Whether this run has trained the teacher, as it does one that gets a new head.

    @cached_property
    def teacher_weights(self) -> str:
        """Unlike the tag, this tells two teachers apart that slimgate has trained on other data."""
        return hash_tensors(self.teacher.model.state_dict())


def decide(now: Situation) -> Beginning:
    """The least work that is safe comes first.

    1. A run that repeats the last one begins as that did, and so finds its steps in the cache.
    2. On new data the champion is scored. If nothing else is new and it does as well as before, the run ends.
    3. Otherwise the search begins with what the champion's has found, if that was for this recipe and hardware.
    """
    recipe, name = now.recipe, model_name(now.recipe)
    if (last := changes.last_run(name)) is None:
        return Beginning(Start())
    changed = changes.find_changes(last, now.lineage, recipe, sum(count_samples(now.data, now.reporting).values()))
    start, earlier = Start(changes=list(changed.values())), changes.start_of(last)
    log.info("%s", start.what_changed)

    is_repeat = not changed and last.data.params.get("promotion.search", "auto") == recipe.promotion.search
    if is_repeat and earlier.version is None:
        return Beginning(start)
    champion = champion_of(name)
    try:
        if is_repeat and earlier.route != "kept" and not (champion and _is_made_of_these(champion, now)):
            with _opened(find_version(str(earlier.version)), now) as first:
                return first.as_start_of_search(start)
        if champion is None or tags.BUNDLE not in champion.tags:
            return Beginning(start)
        with _opened(champion, now) as current:
            return current.decide(start, set(changed), last)
    except (BrokenVersion, InputError) as error:
        log.warning("The champion cannot be used, so the search begins from scratch: %s", error)
        return Beginning(start.model_copy(update={"why": "The champion could not be used."}))


def _is_made_of_these(version: ModelVersion, now: Situation) -> bool:
    """Whether a run that may keep its champion has nothing new to show this one."""
    same = (tags.SOURCE, tags.DATA, tags.REPORTING_SETS, *_OF_A_TIMING)
    is_same = all(version.tags.get(name) == now.lineage[name] for name in same)
    return is_same and _has_this_recipe(version, now.recipe) and now.recipe.promotion.search == "auto"


def _has_this_recipe(version: ModelVersion, recipe: Recipe) -> bool:
    """The files that an option reads are in no hash, so such a recipe never counts as the same."""
    own = hash_inputs(version.tags[tags.TEACHER], version.tags[tags.DATA], recipe)
    return own == version.tags.get(tags.INPUTS) and not (recipe.files or recipe.masked.enabled)


@contextmanager
def _opened(version: ModelVersion, now: Situation) -> Iterator["_Champion"]:
    with downloaded(version) as folder:
        yield _Champion(version, folder, now)


class _Champion:
    def __init__(self, version: ModelVersion, folder: Path, now: Situation) -> None:
        self._version, self._folder, self._now, self._uri = version, folder, now, uri_of(version)

    def decide(self, start: Start, changed: set[str], last: Run) -> Beginning:
        recipe, teacher = self._now.recipe, self._now.teacher
        difference = why_incomparable(*read_interface(self._folder), teacher.spec, teacher.spec.sized(recipe.workload))
        is_same_recipe = _has_this_recipe(self._version, recipe)
        may_keep = is_same_recipe and changed <= {changes.DATA} and recipe.promotion.search == "auto"

        # One that takes other inputs, or has other classes, cannot be scored on this data.
        report, objection = None if changed or difference else self._earlier_report(last), difference
        if not (report or objection) and (may_keep or changes.DATA in changed):
            report, score, objection = self._score()
            start = start.model_copy(update={"score": score})
        if report and not objection and (broken := report.broken_limits(recipe.promotion)):
            objection = f"breaks its limits: {'; '.join(broken)}"
        if report and may_keep and not objection:
            why = (
                f"The champion, {self._uri}, still meets the target and the limit and has not drifted, "
                "so no search was run. `--force-search` runs one."
            )
            return Beginning(start.model_copy(update={"route": "kept", "version": self._uri, "why": why}), report)

        if objection:
            log.info("The champion, %s, %s.", self._uri, objection)
            start = start.model_copy(update={"why": f"The champion, {self._uri}, {objection}."})
        if not is_same_recipe or recipe.promotion.search == "from_scratch":
            return Beginning(start)
        return self.as_start_of_search(start)

    def _earlier_report(self, last: Run) -> Report | None:
        """The champion's scores on this very data, from its own run or from the last one."""
        if _is_made_of_these(self._version, self._now):
            return read_report(self._folder)
        earlier = changes.start_of(last)
        if (earlier.route, earlier.version) != ("kept", self._uri):
            return None
        with tempfile.TemporaryDirectory() as folder:
            MlflowClient().download_artifacts(last.info.run_id, REPORT, folder)
            return read_report(Path(folder))

    def _score(self) -> tuple[Report | None, Score | None, str | None]:
        """Its report on this run's data, that as a score, and why it cannot stay without a search."""
        now, own = self._now, read_report(self._folder)
        unseen = without_seen(now.reporting, self._model.seen)
        if not unseen.samples:
            return None, None, "was made with every sample of this reporting split"
        if not self._model.seen:
            log.warning("The champion has no record of the samples that it was made with, so none of them is left out.")
        log.info("Scoring the champion, %s, on the new data.", self._uri)
        before = self._first_score(own)
        is_timing_known = now.teacher.spec.sized(now.recipe.workload).lengths == "fixed" and self._shares(*_OF_A_TIMING)
        given = (now.teacher, now.data, unseen, now.recipe, now.sets)
        report, drift = rescore(self._model, own, before, *given, not is_timing_known, now.is_trained_here)
        broken = report.broken_limits(now.recipe.promotion)
        score = scores.score_of(report, now.lineage, broken, drift)
        scores.record(self._version, score)
        if broken:
            post(f"{self._uri}, the champion, no longer keeps its limits on new data: {'; '.join(broken)}.")
            return report, score, f"no longer keeps its limits: {'; '.join(broken)}"
        if before is None:
            return report, score, "had not been scored beside this teacher, so its drift is unknown"
        return report, score, drift and f"has drifted: {drift}"

    def _first_score(self, own: Report) -> Score | None:
        """Gives the score that the model first had beside this teacher. Later scores would let a slow drift pass."""
        if self._shares(tags.SOURCE if tags.SOURCE in self._version.tags else tags.TEACHER):
            return scores.score_of(own, self._version.tags, [])
        teacher = scores.teacher_of(self._now.lineage)
        return next((score for score in scores.scores_of(self._version) if score.teacher_sha256 == teacher), None)

    def as_start_of_search(self, start: Start) -> Beginning:
        now, findings = self._now, self._findings()
        if not (findings and self._shares(*_OF_A_TIMING) and findings.teacher_layout == hash_layout(now.teacher)):
            return Beginning(start)
        recipe, student = now.recipe, None
        if not recipe.target.limits_latency:  # Then the speed to aim at is found anew.
            findings = findings.model_copy(update={"untrained_kl": None})
        # The stages that make zeros, or train for int8's rounding, expect weights that have been through neither.
        is_plain = not (recipe.sparsity.enabled or recipe.qat.enabled)
        if findings.untrained_kl is not None and findings.teacher_weights == now.teacher_weights and is_plain:
            spec = now.teacher.spec.model_copy(update={"form": findings.form, "plan": findings.plan})
            student = Bundle(self._model.model, spec, seen=self._model.seen)
        return Beginning(start.model_copy(update={"version": self._uri}), known=Known(findings, student))

    def _findings(self) -> Findings | None:
        """A version of another release has none, or those of another search."""
        try:
            return Findings.model_validate_json((self._folder / FINDINGS).read_bytes())
        except (FileNotFoundError, ValidationError):
            log.info("%s holds no findings that this release's search can use.", self._uri)
            return None

    def _shares(self, *names: str) -> bool:
        return all(self._version.tags.get(name) == self._now.lineage[name] for name in names)

    @cached_property
    def _model(self) -> Bundle:
        """It imports no module but the one that this run's teacher is built by."""
        architecture = self._now.teacher.spec.architecture
        return Bundle.open_trusting(self._folder, architecture.name if architecture.needs_trust else None)
