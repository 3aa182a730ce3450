"""Which of a model's outputs each class of the boxes or masks belongs to."""

from collections.abc import Collection

from slimgate.core.base.errors import InputError
from slimgate.core.data.classes import fold
from slimgate.core.data.dataset import Split

_SHOWN = 5


def name_outputs(count: int, classes: dict[int, str]) -> list[str]:
    """For a model that has no names: those of the data, by their numbers or, where those do not fit, in order."""
    if not classes or all(name.isdecimal() for name in classes.values()):
        return list(map(str, range(count)))
    if max(classes) < count:
        return [classes.get(number, str(number)) for number in range(count)]
    if len(classes) == count:
        return [classes[number] for number in sorted(classes)]
    raise InputError(f"The model has {count} classes, and the data {len(classes)}. Name the model's in model.labels.")


def find_outputs(split: Split, used: Collection[str], labels: list[str], first_value: int = 0) -> dict[str, int]:
    """Finds the model's output for each class that is `used`.

    One that is only a number is that of its output, counted from `first_value`.
    """
    # Roboflow adds a class 0 that has no boxes, and often the name of a real one. So of two alike, the later counts.
    by_name = {fold(label): output for output, label in enumerate(labels)}
    if all(name.isdecimal() for name in used) and (first_value or not all(fold(name) in by_name for name in used)):
        outputs = {name: int(name) - first_value for name in used if int(name) >= first_value}
        if beyond := [name for name, output in outputs.items() if output >= len(labels)]:
            raise InputError(
                f"{split.root} has the class {beyond[0]}, and the model has only {len(labels)}. "
                "If that is a mask's value for pixels to ignore, set data.ignore_value."
            )
        return outputs
    if unknown := sorted(name for name in used if fold(name) not in by_name):
        raise InputError(
            f"The model has no class named {', '.join(unknown[:_SHOWN])}, which {split.root} has. Its own begin with "
            f"{', '.join(labels[:_SHOWN])}. Rename them in model.labels, or list the data's in data.ignore."
        )
    return {name: by_name[fold(name)] for name in used}
