"""Decide what becomes of a run's version."""

from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from slimgate.core.base.errors import InputError
from slimgate.core.config.recipe import Recipe, Workload
from slimgate.core.data.copies import without_seen
from slimgate.core.data.dataset import Split
from slimgate.core.models.bundle import Bundle, Stored
from slimgate.core.reports.contest import (
    Contest,
    Decision,
    Promotion,
    drop_limit,
    hold_contest,
    judged_by_teacher,
    why_incomparable,
    why_index_breaks,
    wins,
)
from slimgate.core.reports.output import read_report
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.steps.tracking import scores, tags
from slimgate.steps.tracking.aliases import Aliases, withdrawn
from slimgate.steps.tracking.packaging import read_interface
from slimgate.steps.tracking.queries import get_version, versions_of
from slimgate.steps.tracking.runs import user_name
from slimgate.steps.tracking.versions import BrokenVersion, downloaded, hash_inputs, is_intact, proven


class Incomparable(Exception):
    pass


def consider(name: str, number: int, recipe: Recipe, teacher: Bundle, reporting: Split) -> Promotion:
    aliases, version = Aliases(name), get_version(name, number)
    with proven(version) as folder:
        if recipe.promotion.mode == "off":
            return Promotion(decision="off", reason="no alias was to move", champion=aliases.champion())
        candidate = _Candidate(version, folder, recipe, teacher, reporting)
        # Measuring takes minutes, so it holds no lock. If the champion changes meanwhile, it starts again.
        while (champion := aliases.champion()) != number:
            decision, reason, contest = candidate.judge(champion)
            if decision == "promoted" and (hold := candidate.why_to_wait()):
                decision, reason = "pending", f"{reason}; {hold}, so it waits for `slimgate promote`"
            if decision == "rejected" and version.tags.get(tags.DECISION) == "rolled back":
                return Promotion(decision=decision, reason=reason, champion=champion)  # Its tags say more.
            if decision == "promoted":
                if aliases.crown(number, champion, "automatic", user_name(), reason):
                    return Promotion(decision=decision, reason=reason, champion=number, contest=contest)
            elif aliases.set_aside(number, champion, decision, reason):
                return Promotion(decision=decision, reason=reason, champion=champion, contest=contest)
    return Promotion(decision="kept", reason="it is the champion already", champion=number)


def check_comparable(champion: ModelVersion, theirs: Path, ours: Path) -> None:
    if tags.BUNDLE not in champion.tags:
        raise Incomparable("is not from slimgate")
    if difference := why_incomparable(*read_interface(theirs), *read_interface(ours)):
        raise Incomparable(difference)


@dataclass(frozen=True)
class _Candidate:
    version: ModelVersion
    folder: Path
    recipe: Recipe
    teacher: Bundle
    reporting: Split

    def judge(self, champion: int | None) -> tuple[Decision, str, Contest | None]:
        target, config = self.recipe.target, self.recipe.promotion
        if broken := read_report(self.folder).broken_limits(config):
            return "rejected", "; ".join(broken), None
        bundle = self.version.tags[tags.BUNDLE]
        rival = None if champion is None else get_version(self.version.name, champion)
        if rival and rival.tags.get(tags.BUNDLE) == bundle:
            if tags.BROKEN not in rival.tags and is_intact(rival):
                return "rejected", f"it is the same model as the champion, version {champion}", None
            return "promoted", f"it is a sound copy of version {champion}, which is damaged", None
        # Or the next scheduled run would undo a rollback.
        for arrival in withdrawn(Aliases(self.version.name).history()):
            if arrival.bundle == bundle:
                return "rejected", f"a person took this model out of service, as version {arrival.version}", None
        if rival is None:
            return "promoted", "it keeps the limits, and there was no champion", None

        try:
            contest = self._earlier_contest(rival) or self._contest(rival)
        except Incomparable as why:
            return "incomparable", f"it cannot be compared with the champion, version {champion}, which {why}", None
        if wins(contest, target, config):
            return "promoted", f"it beats version {champion}: {contest}", contest
        if scores.breaks_its_limits(rival, self.version.tags[tags.DATA]):
            return "promoted", f"it keeps the limits, and version {champion} no longer does: {contest}", contest
        return "rejected", f"it is not clearly better than version {champion}: {contest}", contest

    def why_to_wait(self) -> str | None:
        if self.recipe.promotion.mode == "manual":
            return "the mode is manual"
        report = read_report(self.folder)
        if unproven := report.why_unproven(drop_limit(self.recipe.target, self.recipe.promotion)):
            return unproven
        if report.collapse:
            return report.collapse
        history = Aliases(self.version.name).history()
        arrivals = list(withdrawn(history))
        inputs = self._inputs(history[-1].version) if arrivals else set()
        for arrival in arrivals:
            if arrival.inputs in inputs and arrival.inputs != history[-1].inputs:
                return f"a person took out version {arrival.version}, which had the same teacher, data and recipe"
        return None

    def _inputs(self, champion: int | None) -> set[str]:
        """The same files may have had another hash in the first release. While its champion serves, the path counts."""
        name, ours = self.version.name, self.version.tags
        earlier = [x for x in versions_of(name) if tags.DATA_RULES not in x.tags]
        serving = champion in [int(x.version) for x in earlier]
        alike = (x.tags[tags.DATA] for x in earlier if serving and x.tags.get(tags.DATA_PATH) == self.recipe.data.path)
        return {ours[tags.INPUTS], *(hash_inputs(ours[tags.TEACHER], data, self.recipe) for data in alike)}

    def _contest(self, rival: ModelVersion) -> Contest:
        workload, pairs = read_report(self.folder).workload, self.recipe.benchmark.pairs
        try:
            with downloaded(rival) as theirs:
                check_comparable(rival, theirs, self.folder)
                other_teacher = rival.tags.get(tags.TEACHER) != self.version.tags[tags.TEACHER]
                if other_teacher and judged_by_teacher(self.teacher.spec, self.reporting):
                    raise Incomparable("had another teacher, and there are no labels to decide between the two")
                models = self._open(theirs, workload), self._open(self.folder, workload)
        except (BrokenVersion, InputError) as error:
            raise Incomparable(f"cannot be opened ({str(error).rstrip('.')})") from error
        # As the data grows, samples that the champion was trained on may come to lie in the reporting split.
        unseen = without_seen(self.reporting, models[0].seen)
        if not unseen.samples:
            raise Incomparable("was made with every sample of this reporting split")
        limit = drop_limit(self.recipe.target, self.recipe.promotion)
        if why := why_index_breaks(*models, self.teacher, unseen, workload, limit):
            raise Incomparable(f"has filled an index that would have to be rebuilt: {why}")
        contest = hold_contest(*models, self.teacher, unseen, workload, pairs)
        note = self._contest_key(rival) + contest.model_dump_json()
        MlflowClient().set_model_version_tag(self.version.name, self.version.version, tags.CONTEST, note)
        return contest

    def _open(self, folder: Path, workload: Workload) -> Bundle | Stored:
        if not find_runtime(workload.runtime).runs_module:
            return Stored.open(folder)
        own_module = Stored.open(folder).spec.architecture.needs_trust
        return Bundle.open_trusting(folder, self.teacher.spec.architecture.name if own_module else None)

    def _earlier_contest(self, rival: ModelVersion) -> Contest | None:
        """Reuses an earlier contest, or an unchanged run would try nightly until noise changed the result.

        Crowning takes a fresh contest.
        """
        note, key = self.version.tags.get(tags.CONTEST, ""), self._contest_key(rival)
        if not note.startswith(key):
            return None
        contest = Contest.model_validate_json(note.removeprefix(key))
        return contest if self.why_to_wait() or not wins(contest, self.recipe.target, self.recipe.promotion) else None

    def _contest_key(self, rival: ModelVersion) -> str:
        return f"version {rival.version}, data {self.reporting.digest[:12]}: "
