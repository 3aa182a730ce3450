"""The teacher on smaller images: what each size saves, and what it loses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from slimgate.core.base.progress import log
from slimgate.core.data.images import Preprocessing
from slimgate.core.measure.evaluation import Judge
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.feed import Feed
from slimgate.core.structure.form import Form

_RUNGS = 14  # In the teacher's size, which makes steps of 16 px at 224.
_SMALLEST_SHARE, _SMALLEST_SIDE = 0.4, 16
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
        self._side = images.image_size if isinstance(images, Preprocessing) else 1  # Which has no smaller size.
        self.finest_step = patches.size if patches else 2
        self._step = patches.size if patches else 2 ** max(1, round(math.log2(self._side / _RUNGS)))
        self._judged: dict[int, View] = {}
        self._crops = [1.0, _CLOSER]  # As shares of the side.

    def ladder(self) -> Iterator[int]:
        """Falling sizes. It ends before the first that the model cannot take."""
        smallest = max(_SMALLEST_SIDE, int(_SMALLEST_SHARE * self._side))
        for size in range((self._side - 1) // self._step * self._step, smallest - 1, -self._step):
            if size not in self._judged and not self.takes(size):
                return
            yield size

    def takes(self, size: int) -> bool:
        try:
            self._teacher.formed(Form(image_size=size)).model(*self._teacher.example(1))
        except Exception as error:  # The model's own code may raise anything.
            log.info("The model does not run at %d px (%s).", size, str(error).partition("\n")[0][:120])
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
        """Without a crop that would cut nothing off."""
        return [share for share in self._crops if share == 1 or self._form(size, share).crop] or [1.0]

    def _form(self, size: int, share: float) -> Form:
        crop = max(size, 2 * round(share * self._side / 2))
        return Form(crop=crop if share < 1 and crop < self._side else None, image_size=size)

    def _judge_view(self, form: Form) -> View:
        damage, _ = self._judge.distance(self._teacher.formed(form).working_copy(self._feed.device))
        return View(form, damage)
