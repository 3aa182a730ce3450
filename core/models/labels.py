"""Match the classes of the data to the outputs of a model, by name."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass

from slimgate.core.base.errors import InputError
from slimgate.core.serving.whole_samples import class_names


@dataclass(frozen=True)
class LabelNames:
    """The names of each output, or of the two classes of a lone logit. The first name is the usual one."""

    names: list[list[str]]

    @classmethod
    def of(cls, labels: list[str] | None, outputs: int) -> "LabelNames":
        if outputs == 1:
            labels, outputs = labels and class_names(labels), 2
        if labels is not None:
            if len(labels) != outputs or len(set(labels)) != outputs:
                raise InputError(f"The model has {outputs} classes, but {len(set(labels))} distinct labels.")
            return cls([[label] for label in labels])
        return cls([[str(output)] for output in range(outputs)])

    def with_numbers(self) -> "LabelNames":
        """Adds each output's number as a name for it, which is the custom in a table's label column.

        A folder's number may mean anything.
        """
        if any(names[0].isdecimal() for names in self.names):
            return self
        return LabelNames([[*names, str(output)] for output, names in enumerate(self.names)])

    def match(self, classes: list[str]) -> dict[str, int]:
        """The output of each class that the model knows under exactly one name."""
        exact = {names[0]: output for output, names in enumerate(self.names)}
        loose = defaultdict(set)
        for output, names in enumerate(self.names):
            for name in names:
                loose[_simplify(name)].add(output)
        matched = {}
        for name in classes:
            candidates = {exact[name]} if name in exact else loose[_simplify(name)]
            if len(candidates) == 1:
                (matched[name],) = candidates
        signs = {_simplify(name): name for name in classes}
        if len(self.names) == len(classes) == 2 and signs.keys() == {"-1", "1"}:
            positive = matched.get(signs["1"], 1)
            return {signs["-1"]: 1 - positive, signs["1"]: positive}
        return matched


def check_distinct(matched: dict[str, int]) -> None:
    first_with: dict[int, str] = {}
    for name, output in matched.items():
        if first_with.setdefault(output, name) != name:
            raise InputError(f"The classes {first_with[output]} and {name} name the same output of the model.")


def _simplify(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).casefold()
    return str(int(name)) if re.fullmatch(r"[-+]?\d+", name) else re.sub(r"[\s_-]+", " ", name).strip()
