"""How far a student's candidates are from its teacher's, in whatever order and number they come.

A smaller image has other cells, and queries swap their objects, so candidates are paired by what they say.
A pair counts as far as either side sees an object there, which leaves the background out.
"""

import torch
from scipy.optimize import linear_sum_assignment

from slimgate.core.serving.boxes import CORNERS
from slimgate.core.tasks.measured import signs

_CONFIDENT, _CONSIDERED = 100, 300  # So many of the best candidates look for a partner among so many.
_LEAST_CHANCE = 1e-6
_MISSED = 0.01  # The score of an object for which the student has no candidate left.
_SPREAD, _SMALLEST = 0.2, 0.02  # A corner that moves by this share of its box is one deviation off; of the image.


def divergence(student: torch.Tensor, teacher: torch.Tensor, suppresses: bool) -> torch.Tensor:
    """Gives one photo's divergence, in KL for each object that the teacher sees.

    `suppresses` says whether NMS removes repeats.
    """
    student, teacher = _best(student.float(), _CONSIDERED), _best(teacher.float().detach(), _CONSIDERED)
    costs, objects = _pair_costs(student, teacher), 1 + _confidence(teacher[:_CONFIDENT]).sum()
    if suppresses:  # Several cells may stand for one object, so each takes its nearest on the other side.
        found, made_up = costs[:_CONFIDENT].amin(1).sum(), costs[:, :_CONFIDENT].amin(0).sum()
        return (found + made_up) / 2 / objects
    missed = _confidence(teacher) * _class_costs(torch.full_like(teacher[:1], _MISSED), teacher)[:, 0]
    gains = costs - missed[:, None] if len(student) < len(teacher) else costs
    rows, columns = linear_sum_assignment(gains.detach().nan_to_num().cpu().numpy())
    unpaired = missed.sum() - missed[rows].sum() if len(student) < len(teacher) else 0
    return (costs[rows, columns].sum() + unpaired) / objects


def direction(candidates: torch.Tensor, suppresses: bool, generator: torch.Generator) -> torch.Tensor:
    """Noise whose covariance is the Hessian of the divergence, for one photo."""
    candidates = candidates.detach().float()
    confidence, chances = _confidence(candidates), _chances(candidates)
    order = confidence.argsort(descending=True)
    weights = confidence.index_fill(0, order[_CONFIDENT if suppresses else _CONSIDERED :], 0)
    weights = weights / (1 + confidence[order[:_CONFIDENT]].sum())
    deviations = torch.cat([_SPREAD * _sides(candidates), (chances * (1 - chances)).sqrt()], 1)
    return signs(candidates, generator) * weights.sqrt()[:, None] / deviations


def _pair_costs(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """Gives the cost of each pair, as (teacher's candidate, student's candidate).

    The cost of a box grows only as a logarithm, once it is far off.
    """
    moves = (student[None, :, :CORNERS] - teacher[:, None, :CORNERS]) / (_SPREAD * _sides(teacher)[:, None])
    of_boxes = moves.square().sum(2).log1p() / 2
    theirs, ours = _confidence(teacher)[:, None], _confidence(student).detach()[None]
    return torch.maximum(theirs, ours) * _class_costs(student, teacher) + theirs * of_boxes


def _class_costs(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """The KL of each class's score, summed. In doubles, as the entropy nearly cancels the cross-entropy."""
    ours, theirs = _chances(student).double(), _chances(teacher).double()
    entropy = -(theirs * theirs.log() + (1 - theirs) * (1 - theirs).log()).sum(1, keepdim=True)
    cross_entropy = -(theirs @ ours.log().T + (1 - theirs) @ (1 - ours).log().T)
    return (cross_entropy - entropy).clamp_min(0).float()


def _best(candidates: torch.Tensor, most: int) -> torch.Tensor:
    return candidates[_confidence(candidates).topk(min(most, len(candidates))).indices]


def _confidence(candidates: torch.Tensor) -> torch.Tensor:
    return candidates[:, CORNERS:].amax(1)


def _chances(candidates: torch.Tensor) -> torch.Tensor:
    return candidates[:, CORNERS:] * (1 - 2 * _LEAST_CHANCE) + _LEAST_CHANCE


def _sides(candidates: torch.Tensor) -> torch.Tensor:
    """The box's width or height, for each of its four coordinates."""
    return (candidates[:, 2:CORNERS] - candidates[:, :2]).clamp_min(_SMALLEST).repeat(1, 2)
