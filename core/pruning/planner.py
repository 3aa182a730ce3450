"""Choose the student's form, and how the saving is shared between resolution, tokens, ranks and widths.

Estimates of damage pick a few candidates. Those are built, timed and judged on held-out data, beside the shortcut.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import get_args

import numpy as np

from slimgate.core.base.progress import log
from slimgate.core.config.loops import RefitConfig
from slimgate.core.config.recipe import FormConfig, FormKind, ImportanceConfig, ProbeConfig, Target
from slimgate.core.feeding.effort import count_work
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.latency_profile import CostModel, LatencyProfile, Prober, make_probe
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning import trades
from slimgate.core.pruning.checks import check_surgery, why_unfit
from slimgate.core.pruning.importance import Importance, measure_ranking
from slimgate.core.pruning.importance_cache import cached_importance
from slimgate.core.pruning.low_rank import factorable_layers
from slimgate.core.pruning.refit import has_narrower_layers, refit_layers
from slimgate.core.pruning.solver import Landing, solve
from slimgate.core.pruning.student import HEADROOM, GatedStudent, initial_logits
from slimgate.core.pruning.token_damage import measure_merging
from slimgate.core.pruning.trades import NOTHING, Offer
from slimgate.core.pruning.views import View, Views
from slimgate.core.structure.form import Form, rank_site
from slimgate.core.structure.limits import Limits
from slimgate.core.structure.sites import Plan

NEGLIGIBLE = 0.005  # This is a KL. Nothing that a search could save is worth its time below this.
UNTIMED = ProbeConfig(enabled=False)
_TRIALS = 3
_ROOM = 0.85  # This is a share of the aim. A mix must be able to go further, in case the cost model flatters it.
_FEW_PAIRS = 12
_FEWEST_PATCHES = 16
# For the same KL, a smaller image loses from half to all of the accuracy that a cut does.
_VIEW_WEIGHT = 0.7


@dataclass(frozen=True)
class Mix:
    view: View
    tokens: Offer = NOTHING
    ranks: Offer = NOTHING
    widths: Offer = NOTHING

    @property
    def damage(self) -> float:
        return _VIEW_WEIGHT * self.view.damage + self.tokens.damage + self.ranks.damage + self.widths.damage

    @property
    def kind(self) -> tuple[int | None, bool, bool, bool]:
        return self.view.form.image_size, self.tokens.share < 1, self.ranks.share < 1, self.widths.share < 1


@dataclass
class FormTrial:
    """Its cut is made and judged only if there is something to compare it with."""

    student: GatedStudent
    view: View
    make_cut: Callable[[], Bundle]
    judge: Callable[[Bundle], float]
    reaches: bool = True  # The target. One that does not is a last resort.

    @cached_property
    def cut(self) -> Bundle:
        return self.make_cut()

    @cached_property
    def damage(self) -> float:
        damage = self.judge(self.cut)
        widths = " and narrower layers" if has_narrower_layers(self.cut) else ""
        log.info("With %s%s, the student starts %.3f from the teacher in KL.", self.cut.spec.form, widths, damage)
        return damage - (1 - _VIEW_WEIGHT) * min(damage, self.view.damage)


class Planner:
    """Chooses the student's form and first plan. With `probes` off, it goes by the cost model and times nothing."""

    def __init__(
        self,
        teacher: Bundle,
        feed: Feed,
        profile: LatencyProfile,
        form: FormConfig,
        importance: ImportanceConfig,
        probes: ProbeConfig,
        refit: RefitConfig,
        importance_file: Path | None = None,
    ) -> None:
        self._teacher, self._feed, self._profile = teacher, feed, profile
        self._config, self._probes, self._importance_file = importance, probes, importance_file
        self._kinds: Collection[FormKind] = get_args(FormKind) if form.kinds == "auto" else form.kinds
        self._limits = Limits(teacher.structure, profile.pruning)
        self._judge = Judge(teacher, feed, hard_views="resolution" in self._kinds)
        self._views = Views(teacher, feed, self._judge)
        self._refit = refit.model_copy(update={"rounds": min(1, refit.rounds)})
        self._shares: dict[int | None, float] = {}

    def floor(self) -> float:
        """The latency of the smallest allowed plan on the smallest image."""
        if not self._sizes:
            return self._profile.floor
        base, plan = self._teacher.formed(Form(image_size=self._sizes[-1])), self._limits.smallest_plan()
        if not self._probes.enabled:
            return min(self._profile.floor, self._cost_of(base)(base.structure.fractions(plan)))
        return min(self._profile.floor, 1 / self._prober(base)(plan, _FEW_PAIRS).speedup_interval()[1])

    def choose(self, target: Target, trials: int = _TRIALS) -> FormTrial:
        """The cheapest ways to the target come first, and one that loses next to nothing ends the search.

        1. A smaller image alone.
        2. Merged tokens, with any image that is too slow alone.
        3. The mixes with ranks and widths whose estimated damage is least. Only these need the importance.
        """
        aim = Landing(self._profile.budget(target), self._probes).aim
        if "decoder" in self._kinds:
            self._views.trim_decoder(
                lambda form: _whole(self._cost_of(self._teacher.formed(form))), aim, bool(self._sizes)
            )
        shrunk = self.shrink_image(target)
        tried = [shrunk] if shrunk else []
        views = [self._views.own, *(self._views[size] for size in self._sizes_too_slow(aim))]

        if self._token_offers:
            merged = min(self._mixes(views, aim, [NOTHING], [NOTHING]), key=_damage, default=None)
            if merged and merged.damage < NEGLIGIBLE:
                tried.append(self._try(merged, target))

        if not any(trial.reaches and trial.damage < NEGLIGIBLE for trial in tried):
            tried += [self._try(mix, target) for mix in self._promising(views, aim, trials)]

        reaching = [trial for trial in tried if trial.reaches]
        if not reaching:  # The offers drop no blocks, and the gates do.
            narrowest = min(self._width_offers, key=lambda offer: offer.share)
            reaching = [self._try(Mix(views[-1], widths=narrowest), target)]

        # A trial is cut and judged when its damage is first read, and a lone one needs neither.
        best = min(reaching, key=_damage) if len(reaching) > 1 else reaching[0]
        uncut = [trial.student.bundle.spec.form for trial in reaching if not trial.student.logits]
        best.student = replace(best.student, rivals=[form for form in uncut if form])
        return best

    def shrink_image(self, target: Target) -> FormTrial | None:
        """The largest image that meets the target with no other change, if there is one."""
        landing = Landing(self._profile.budget(target), self._probes)
        too_slow = self._sizes_too_slow(landing.aim)
        if too_slow == self._sizes:
            return None
        rung = self._sizes[len(too_slow)]
        view = self._largest_inside(rung, too_slow[-1] if too_slow else None, landing.aim)
        return self._try(Mix(self._landed_view(view, target, landing)), target)

    def rebuild(self, form: Form, plan: Plan) -> Bundle:
        """The untrained cut that a trial with this form and plan has made."""
        base = self._teacher.formed(form, self._importance.bases if form.ranks else {})
        return refit_layers(self._teacher, base.pruned(plan), self._feed, self._refit, base) if plan else base

    def cut_alike(self, form: Form, plan: Plan) -> tuple[Bundle, Bundle]:
        """The teacher in this form, and that with the widths of another teacher's plan, which take the same time.

        A unit's number means nothing across two trainings, so this teacher's own importance says which ones stay.
        """
        narrowed = [x for x in self._teacher.structure.sites if x.consumers and len(x.kept(plan)) < x.size]
        ranking = measure_ranking(self._teacher, self._feed, self._config, narrowed, list(form.ranks))
        base, own = self._teacher.formed(form, ranking.bases), {}
        for site in base.structure.sites:
            count = len(site.kept(plan))
            # A factored layer's components are in order already, and a block has only one unit.
            order = ranking.orders.get(site.name, range(site.size))
            own[site.name] = sorted(order[:count])
        return base, base.pruned(own)

    @cached_property
    def _sizes(self) -> list[int]:
        return list(self._views.ladder()) if "resolution" in self._kinds else []

    def _sizes_too_slow(self, aim: float) -> list[int]:
        return list(takewhile(lambda size: self._share(size) > aim, self._sizes))

    def _largest_inside(self, inside: int, outside: int | None, aim: float) -> View:
        """Finds the largest image that meets the aim, between two rungs.

        Sizes that the strides do not divide are often worse, so the rung competes too.
        """
        low, high, step = inside, outside or self._views.side, self._views.finest_step
        while (middle := (low + high) // (2 * step) * step) > low and self._views.takes(middle):
            low, high = (middle, high) if self._share(middle) <= aim else (low, middle)
        return min(self._views[inside], self._views[low], key=_damage)

    def _landed_view(self, view: View, target: Target, landing: Landing) -> View:
        """The timings that found it were too brief to promise the target."""
        for _ in range(self._probes.attempts if self._probes.enabled else 0):
            probe = make_probe(self._teacher, self._profile, target, self._teacher.formed(view.form))
            smaller = (view.form.image_size or 0) - self._views.finest_step
            if probe({}, self._probes.pairs) <= landing.slowest or not (smaller > 0 and self._views.takes(smaller)):
                break
            view = self._views[smaller]
        return view

    def _share(self, size: int | None) -> float:
        if size not in self._shares:
            base = self._teacher.formed(self._views.form_at(size))
            timed = self._probes.enabled and base.spec.form
            self._shares[size] = (
                1 / self._prober(base)({}, _FEW_PAIRS).speedup if timed else _whole(self._cost_of(base))
            )
        return self._shares[size]

    def _mixes(self, views: list[View], aim: float, ranks: list[Offer], widths: list[Offer]) -> Iterator[Mix]:
        for view in views:
            share = aim / self._share(view.form.image_size)
            if offers := trades.cheapest_mix([self._token_offers or [NOTHING], ranks, widths], share):
                yield Mix(view, *offers)

    def _promising(self, views: list[View], aim: float, count: int) -> list[Mix]:
        """The estimates for ranks and widths err in different ways, so each is also tried without the other."""
        ranks, widths = self._rank_offers, self._width_offers
        ways = [(ranks, widths), (ranks, [NOTHING]), ([NOTHING], widths)]
        ranked = [sorted(self._mixes(views, aim, *way), key=_damage) for way in ways]
        best_of_each_way = [way[0] for way in ranked if way]
        second_with_both = ranked[0][1:2]
        mixes = best_of_each_way + second_with_both
        best_of_kind: dict[object, Mix] = {}
        for mix in sorted(mixes, key=_damage):
            best_of_kind.setdefault(mix.kind, mix)
        return list(best_of_kind.values())[:count]

    def _try(self, mix: Mix, target: Target) -> FormTrial:
        landing = Landing(self._profile.budget(target), self._probes)
        if mix.ranks.share < 1 or mix.widths.share < 1:
            return self._gated(mix, landing.aim)
        base, reaches = self._landed_tokens(mix, target, landing) if mix.tokens.share < 1 else (self._base(mix), True)
        return FormTrial(GatedStudent(base, {}, self._cost_of(base)), mix.view, lambda: base, self._distance, reaches)

    def _distance(self, student: Bundle) -> float:
        return self._judge.distance(student.working_copy(self._feed.device))[0]

    def _gated(self, mix: Mix, aim: float) -> FormTrial:
        base, importance = self._base(mix), self._importance
        damage = {rank_site(name): importance.components[name][:rank] for name, rank in mix.ranks.ranks.items()}
        free = None if mix.widths.share < 1 else damage.keys()
        limits, cost = Limits(base.structure, self._profile.pruning, free), self._cost_of(base)
        damage = damage | importance.units

        def plan_for(budget: float) -> dict[str, list[int]]:
            return solve(initial_logits(damage, cost, budget, limits), cost, budget, limits)

        if self._probes.enabled:
            plan = plan_for(aim)
            measured = 1 / self._prober(base)(plan, 2 * _FEW_PAIRS).speedup
            cost = cost.scaled(measured / cost(base.structure.fractions(plan)))
        # With every gate wide open there would be no loss, and so no gradient.
        start = min(HEADROOM * aim, (aim + _whole(cost)) / 2)
        return FormTrial(
            GatedStudent(base, initial_logits(damage, cost, start, limits), cost),
            mix.view,
            lambda: refit_layers(self._teacher, base.pruned(plan_for(aim)), self._feed, self._refit, base),
            self._distance,
            cost(base.structure.fractions(limits.smallest_plan())) <= _ROOM * aim,
        )

    def _landed_tokens(self, mix: Mix, target: Target, landing: Landing) -> tuple[Bundle, bool]:
        """With no gates to tighten later, the schedule itself has to meet the target."""

        def offer_for(latency: float) -> Offer:
            offers, share = self._token_offers, latency / self._share(mix.view.form.image_size)
            return (trades.cheapest_mix([offers], share) or [min(offers, key=lambda offer: offer.share)])[0]

        def measure(offer: Offer) -> float:
            base = self._base(replace(mix, tokens=offer))
            return make_probe(self._teacher, self._profile, target, base)({}, self._probes.pairs)

        offer, journal = landing.approach(offer_for, measure if self._probes.enabled else None)
        return self._base(replace(mix, tokens=offer)), journal.summary.get("speedup", np.inf) >= 1 / landing.slowest

    def _base(self, mix: Mix) -> Bundle:
        form, patches = mix.view.form, self._teacher.structure.patches
        if patches and mix.tokens.tokens:
            count = (form.image_size // patches.size if form.image_size else patches.side) ** 2
            kept = {name: int(np.ceil(x * count)) for name, x in zip(patches.blocks, mix.tokens.tokens, strict=True)}
            form = form.model_copy(update={"tokens": {name: keep for name, keep in kept.items() if keep < count}})
        bases = self._importance.bases if mix.ranks.ranks else {}
        return self._teacher.formed(form.model_copy(update={"ranks": mix.ranks.ranks}), bases)

    def _cost_of(self, base: Bundle) -> CostModel:
        return self._profile.cost.of(count_work(base)) if base.spec.form else self._profile.cost

    def _prober(self, base: Bundle) -> Prober:
        return Prober(self._teacher, self._profile.workload, self._profile.precision, base)

    @cached_property
    def _importance(self) -> Importance:
        check_surgery(self._teacher, self._limits)
        layers = factorable_layers(self._teacher, self._profile.pruning.multiple) if "rank" in self._kinds else []
        if layers and (why := why_unfit(self._teacher, Form(ranks=dict.fromkeys(layers, 2)))):
            log.info("No layer is factored, because the model would not run so (%s).", why)
            layers = []
        return cached_importance(self._teacher, self._feed, self._config, layers, self._importance_file)

    @cached_property
    def _width_offers(self) -> list[Offer]:
        return [NOTHING, *trades.width_offers(self._importance.units, self._profile.cost, self._limits)]

    @cached_property
    def _rank_offers(self) -> list[Offer]:
        # The importance is shared with other targets, whose precisions may keep other layers in float.
        profile, spared = self._profile, self._profile.precision.float_layers
        components = {name: damage for name, damage in self._importance.components.items() if name not in spared}
        if decoder := self._teacher.structure.query_decoder:
            depth = self._views.own.form.decoder_layers
            components = {name: damage for name, damage in components.items() if not decoder.is_idle(name, depth)}
        return [NOTHING, *trades.rank_offers(self._teacher, components, profile.cost, profile.pruning.multiple)]

    @cached_property
    def _token_offers(self) -> list[Offer]:
        patches = self._teacher.structure.patches
        if not ("tokens" in self._kinds and patches and patches.blocks and patches.side**2 >= _FEWEST_PATCHES):
            return []
        damage = measure_merging(self._teacher, self._feed, self._feed.effort.count("auto", usual=256, least=48))
        return [NOTHING, *trades.token_offers(self._teacher, damage, self._profile.cost)]


def _damage(candidate: Mix | FormTrial | View) -> float:
    return candidate.damage


def _whole(cost: CostModel) -> float:
    return sum(amount for _, amount in cost.terms)
