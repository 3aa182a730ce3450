"""Find the teacher again in each step, which may run on another machine."""

from slimgate.core.base.errors import Fault
from slimgate.core.models.source import TeacherSource, locate_teacher


def find_again(source: TeacherSource) -> TeacherSource:
    """The step that found the weights may have run on a machine that shares no disk with this one."""
    if source.is_at_hand:
        return source
    again = locate_teacher(source.origin)
    if again.digest != source.digest:
        raise Fault(f"The teacher {source.origin.id} has changed since this run began. Start it again.")
    return again
