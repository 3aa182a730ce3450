"""The teacher on smaller images, and with a smaller decoder: what each size saves, and what it loses."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from slimgate.core.base.errors import first_line
from slimgate.core.base.progress import log
from slimgate.core.data.images import Preprocessing
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.evaluation import Judge
from slimgate.core.models.bundle import Bundle
from slimgate.core.structure.form import Form

_RUNGS = 14  # The teacher's size is divided into so many, which makes steps of 16 px at 224.
_SMALLEST_SHARE, _SMALLEST_SIDE = 0.4, 16
# This is a share of the teacher's side. The damage at this size is what a smaller decoder has to beat,
_PRICED_SIDE = 0.85
_USUAL_PRICE = 0.15  # or else this, in divergence for each factor of e in speed.
_QUERY_SHARES = (2 / 3, 1 / 3, 1 / 6)
_CLOSER = 0.875  # A closer crop keeps objects nearer to the size that the teacher knows.


@dataclass(frozen=True)
class View:
    form: Form
    damage: float


class Views:
    """Each size is judged once, and only when it is asked for."""

    def __init__(self, teacher: Bundle, feed: Feed, judge: Judge) -> None:
        self._teacher, self._feed, self._judge = teacher, feed, judge
        images, patches = teacher.spec.preprocessing, teacher.structure.patches
        self.side = images.image_size if isinstance(images, Preprocessing) else 1  # Which has no smaller size.
        self.finest_step = patches.size if patches else 2
        self._step = patches.size if patches else 2 ** max(1, round(math.log2(self.side / _RUNGS)))
        self._crops = [1.0, _CLOSER]  # These are shares of the side.
        if scaling := teacher.structure.scaling:  # A crop would lose the objects at the edge.
            self.side, self.finest_step, self._step, self._crops = scaling.side, scaling.step, scaling.step, [1.0]
        self._judged: dict[int, View] = {}
        self.own = View(Form(), 0.0)  # This is the view at the teacher's size.

    def form_at(self, size: int | None) -> Form:
        return self.own.form.model_copy(update={"image_size": size})

    def trim_decoder(self, share_of: Callable[[Form], float], aim: float, may_shrink: bool) -> None:
        """Drop a detector's last decoder layers and queries, as long as that saves time more cheaply than images do.

        `share_of` gives the latency of a form, as `aim` is given. All later views have the trimmed decoder.
        """
        if not (decoder := self._teacher.structure.query_decoder):
            return

        def price(view: View) -> float:
            saving = math.log(share_of(self.own.form) / share_of(view.form))
            return (view.damage - self.own.damage) / saving if saving > 0 else math.inf

        usual = _USUAL_PRICE * self._feed.task.pruning_price
        ladder = self.ladder() if may_shrink else ()
        smaller = next((size for size in ladder if size <= _PRICED_SIDE * self.side), None)
        highest = price(self._judge_view(self.form_at(smaller))) if smaller else usual
        fewer_queries = [round(share * decoder.queries) for share in _QUERY_SHARES if share * decoder.queries >= 1]
        for key, counts in (("queries", fewer_queries), ("decoder_layers", range(decoder.depth - 1, 0, -1))):
            for count in counts:
                form = self.own.form.model_copy(update={key: count})
                if share_of(self.own.form) <= aim or not self._runs(form):
                    break
                if price(view := self._judge_view(form)) > highest:
                    break
                self.own = view

    def ladder(self) -> Iterator[int]:
        """Falling sizes. It ends before the first that the model cannot take."""
        smallest = max(_SMALLEST_SIDE, int(_SMALLEST_SHARE * self.side))
        for size in range((self.side - 1) // self._step * self._step, smallest - 1, -self._step):
            if size not in self._judged and not self.takes(size):
                return
            yield size

    def takes(self, size: int) -> bool:
        return self._runs(self.form_at(size))

    @torch.no_grad()
    def _runs(self, form: Form) -> bool:
        try:
            self._teacher.formed(form).model(*self._teacher.example(1))
        except Exception as error:  # The model's own code may raise anything.
            log.info("The model does not run with %s (%s).", form, first_line(error)[:120])
            return False
        return True

    def __getitem__(self, size: int) -> View:
        """The first size that is asked for tries both crops, and the others take the one that was better."""
        if size not in self._judged:
            views = {share: self._judge_view(self._form(size, share)) for share in self._crops_for(size)}
            best = min(views, key=lambda share: views[share].damage)
            self._judged[size] = views[best]
            if len(views) > 1:
                self._crops = [best]
        return self._judged[size]

    def _crops_for(self, size: int) -> list[float]:
        """Lists the crops to try at this size, leaving out one that would cut nothing off."""
        return [share for share in self._crops if share == 1 or self._form(size, share).crop] or [1.0]

    def _form(self, size: int, share: float) -> Form:
        crop = max(size, 2 * round(share * self.side / 2))
        return self.form_at(size).model_copy(update={"crop": crop if share < 1 and crop < self.side else None})

    def _judge_view(self, form: Form) -> View:
        damage, _ = self._judge.distance(self._teacher.formed(form).working_copy(self._feed.device))
        return View(form, damage)
