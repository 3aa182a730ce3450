"""What a champion's search has found, for the next search to begin with."""

from dataclasses import dataclass
from pathlib import Path

from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.journal import Journal
from slimgate.core.base.progress import log
from slimgate.core.base.record import Record
from slimgate.core.config.loops import RefitConfig
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.latency_profile import LatencyProfile
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.manifest_file import MANIFEST
from slimgate.core.pruning.planner import NEGLIGIBLE, Planner
from slimgate.core.pruning.refit import refit_if_better
from slimgate.core.pruning.student import GatedStudent
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.form import Form
from slimgate.core.structure.sites import Plan

FINDINGS = "search.json"
# A first candidate may be so many times as far from its teacher as the champion was before its training.
_TOLERATED = 1.5
BEGAN_WITH = "began_with_champion"  # The cut's journal has 1 here for the champion's plan, and 2 for its weights.


class Findings(Record):
    """A registered version keeps these beside its bundle."""

    teacher_layout: str  # Equal for two teachers that differ only in the values of their weights.
    teacher_weights: str
    profile: LatencyProfile
    # These describe the model that shipped. `untrained_kl` is None unless that was the run's student, and met its
    # target.
    form: Form = Form()
    plan: Plan = {}
    untrained_kl: float | None = None


def hash_layout(teacher: Bundle) -> str:
    shapes = [f"{name} {tuple(tensor.shape)}" for name, tensor in teacher.model.state_dict().items()]
    sites = [f"{site.name} {site.size}" for site in teacher.structure.sites]
    lengths = getattr(teacher.spec.preprocessing, "lengths", None)
    return hash_parts([*shapes, *sites, str(teacher.spec.preprocessing.shape), str(lengths)])


@dataclass(frozen=True)
class Known:
    """It is empty where a search begins from scratch."""

    findings: Findings | None = None
    student: Bundle | None = None  # The champion's weights, if it has this very teacher.

    def profile_for(self, precision: PrecisionPlan) -> LatencyProfile | None:
        profile = self.findings.profile if self.findings else None
        if (
            not profile
            or profile.precision.is_enough
            or precision.is_enough
            or not profile.precision.is_like(precision)
        ):
            return None
        return profile.model_copy(update={"precision": precision})

    def first_candidate(
        self, teacher: Bundle, feed: Feed, profile: LatencyProfile, planner: Planner, refit: RefitConfig
    ) -> GatedStudent | None:
        """The champion's weights or else its plan, if that starts about as near to the teacher as the champion did.

        Either has the champion's graph, and so meets the target with no new timing.
        """
        findings = self.findings
        if not findings or findings.untrained_kl is None or not self.profile_for(profile.precision):
            return None
        if self.student:
            cut, figures = self.student, Judge(teacher, feed)(self.student.working_copy(feed.device)).holdout_figures()
            journal = Journal(summary=figures | {f"cut_{name}": value for name, value in figures.items()})
        else:
            base, cut = planner.cut_alike(findings.form, findings.plan)
            cut, journal = refit_if_better(teacher, cut, feed.data, refit, Journal(), base)

        what, kl = "weights start" if self.student else "plan starts", journal.summary["holdout_kl"]
        if kl > _TOLERATED * findings.untrained_kl + NEGLIGIBLE:
            log.info(
                "The champion's %s %.3f from the teacher in KL, which is too far, so the search goes on.", what, kl
            )
            return None
        log.info("The champion's %s %.3f from the teacher in KL, so no other candidate is tried.", what, kl)
        journal.summary.update({BEGAN_WITH: 2 if self.student else 1, "untrained_kl": findings.untrained_kl})
        is_uncut = cut.structure.removes_nothing(cut.spec.plan) and not findings.form.ranks
        return GatedStudent(cut, {}, profile.cost, [findings.form] if is_uncut else [], journal)

    @property
    def digest(self) -> str:
        return hash_parts(
            [self.findings.model_dump_json() if self.findings else "", self.student.digest if self.student else ""]
        )

    def save(self, folder: Path) -> None:
        (folder / FINDINGS).write_text(self.findings.model_dump_json() if self.findings else "null", encoding="utf-8")
        if self.student:
            self.student.save(folder)

    @classmethod
    def open(cls, folder: Path) -> "Known":
        content = (folder / FINDINGS).read_bytes()
        if content == b"null":
            return cls()
        return cls(
            Findings.model_validate_json(content), Bundle.open_sharing(folder) if (folder / MANIFEST).exists() else None
        )
