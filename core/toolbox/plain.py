"""Take the same share of units from every site, with no gates and no timing."""

import torch

from slimgate.core.config.options import PlainConfig
from slimgate.core.config.recipe import PruningConfig
from slimgate.core.data.tokens import Tokenization
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.importance import weight_norms
from slimgate.core.structure.limits import Limits
from slimgate.core.structure.sites import Plan
from slimgate.core.toolbox.tensor_files import read_tensors


def plain_limits(teacher: Bundle, config: PruningConfig) -> Limits:
    """A text model's stream stays whole: a few of its channels carry it, and a weight's norm does not show which."""
    is_text = isinstance(teacher.spec.preprocessing, Tokenization)
    return Limits(
        teacher.structure, config, [x.name for x in teacher.structure.sites if not (is_text and x.kind == "stream")]
    )


def plan_by_ratio(teacher: Bundle, limits: Limits, config: PlainConfig) -> Plan:
    """Each site keeps its best units, as many as the allowed width that is nearest to the ratio."""
    assert config.ratio is not None
    sites, plan = [site for site in limits.sites if site.kind != "block"], teacher.structure.keep_all()
    if config.scores:
        scores = read_tensors(config.scores, {site.name: (site.size,) for site in sites})
    else:
        scores = {site.name: weight_norms(teacher.model, site, {"l1": 1, "l2": 2}[config.norm]) for site in sites}
    for site in sites:
        wanted = (1 - config.ratio) * site.size
        count = min(reversed(limits.sizes[site.name]), key=lambda size: abs(size - wanted))
        plan[site.name] = sorted(torch.argsort(scores[site.name], descending=True, stable=True)[:count].tolist())
    return plan
