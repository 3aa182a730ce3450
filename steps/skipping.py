"""A pipeline's steps are fixed before it runs. To end early, a step gives this in place of what later ones need."""

from typing import Literal

from slimgate.core.base.record import Record


class Skipped(Record):
    """A step that gets one does nothing, and gives one. It is always the same, so those steps are soon cached."""

    why: Literal["the champion is kept"]


SKIPPED = Skipped(why="the champion is kept")
