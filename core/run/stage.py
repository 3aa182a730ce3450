"""What describes a stage, and how one stage's outputs reach the next."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from types import SimpleNamespace
from typing import Any, Literal

from slimgate.core.config.recipe import Recipe


class Made(SimpleNamespace):
    """The outputs so far. In a pipeline these are placeholders, so a stage may branch on the recipe but not on them."""

    def __init__(self, recipe: Recipe, source: Any, data: Any, reporting: Any) -> None:
        target = recipe.target.latency if recipe.target.limits_latency else None
        optional = dict.fromkeys(("known", "profile", "pick", "throughput", "sets"))
        super().__init__(source=source, data=data, reporting=reporting, target=target, **optional)
        self.journals: dict[str, Any] = {}


@dataclass
class Stage:
    function: Callable[..., Any]  # Its ZenML step has its name, parameters and types, and is cached by them.
    title: str  # It may show an argument, as in `{precision.name}`.
    # This gives the arguments by name. In a pipeline, a parameter `checkpoint` also gets a file to resume from, and
    # `importance_file` gets a file that all runs on the same teacher and data share.
    takes: Callable[[Recipe, Made], dict[str, Any]]
    gives: dict[str, str]  # For each output, its name in `Made` and that of its artifact.
    _: KW_ONLY
    journal: str | None = None  # The stage's name in the report, if its last output is a `Journal`.
    when: Callable[[Recipe], Any] = lambda recipe: True
    # This says where the stage runs on a cluster. A stage on the `serving` nodes is cached for their hardware. One that
    # is `probing` runs there too, unless probes are off, and knows the hardware by its profile, as does one that makes
    # `trials`.
    nodes: Literal["any", "training", "probing", "trials", "serving"] = "training"
    gpus: Callable[[Recipe], int] = lambda recipe: 1
    cached: bool = True
    files_of: str | None = None  # The section whose files must be in the cache key.
    # Its result depends on the time budget, and a run with another budget goes on from its last checkpoint.
    ends_at_deadline: bool = False
    # Whether it has nothing to do with these arguments. Then its title is not shown.
    is_idle: Callable[[dict[str, Any]], bool] = lambda given: False

    def __post_init__(self) -> None:
        self.name = self.function.__name__

    @property
    def artifacts(self) -> list[str]:
        return [*self.gives.values(), *([f"{self.journal.replace('-', '')}_history"] if self.journal else [])]

    def keep(self, outputs: Any, made: Made) -> None:
        outputs = outputs if len(self.artifacts) > 1 else [outputs]
        vars(made).update(zip(self.gives, outputs, strict=False))
        if self.journal:
            made.journals[self.journal] = outputs[-1]
