"""The latency model: a polynomial in the kept fractions, fitted to measured plans."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from scipy.optimize import nnls

from slimgate.core.base.record import Record
from slimgate.core.models.work import Amounts, total

Fraction = TypeVar("Fraction", float, torch.Tensor)

_MEASUREMENT_NOISE = 0.02
_TERM_SPREAD = 0.25  # How far one layer's efficiency may differ from the model-wide one.
_PRIOR_PULL = 0.02
_LEAST_EFFICIENCY = 0.2


class CostModel(Record):
    """Latency as a share of the teacher's at fp32. The term with no sites is what no pruning removes."""

    terms: list[tuple[tuple[str, ...], float]]

    def __call__(self, fractions: Mapping[str, Fraction]) -> Fraction:
        return sum(cost * math.prod(fractions[site] for site in sites) for sites, cost in self.terms)  # type: ignore

    def slopes(self, fractions: Mapping[str, float]) -> dict[str, float]:
        """The derivative with respect to each fraction."""
        slopes = dict.fromkeys(fractions, 0.0)
        for sites, cost in self.terms:
            for index, site in enumerate(sites):
                slopes[site] += cost * math.prod(fractions[other] for other in sites[:index] + sites[index + 1 :])
        return slopes

    def scaled(self, factor: float) -> "CostModel":
        return CostModel(terms=[(sites, cost * factor) for sites, cost in self.terms])


def fit_cost_model(work: dict[str, Amounts], plans: list[dict[str, float]], latencies: list[float]) -> CostModel:
    """First one price for each kind of work, then a cautious correction for each layer."""
    measured = np.array(latencies)
    kinds: list[Amounts] = [*work.values(), {(): 1.0}]
    wholes = np.array([sum(amounts.values()) for amounts in kinds])
    # Rows are divided by the measurement, so the fit minimises relative error.
    design = np.array([[total(amounts, plan) for amounts in kinds] for plan in plans]) / wholes / measured[:, None]
    # The kinds are nearly collinear; a weak pull towards arithmetic keeps noise from choosing among them.
    prior = np.array([float(kind == "macs") for kind in [*work, "fixed"]])
    pull = _PRIOR_PULL * np.eye(len(kinds)) / measured.max()
    prices, _ = nnls(np.vstack([design, pull]), np.concatenate([np.ones(len(plans)), _PRIOR_PULL * prior]))

    costs: Amounts = defaultdict(float)
    for amounts, price in zip(kinds, prices / wholes, strict=True):
        for sites, amount in amounts.items():
            costs[sites] += price * amount

    shares = np.array([[total({sites: cost}, plan) for sites, cost in costs.items()] for plan in plans])
    shares /= measured[:, None]
    covariance = shares @ shares.T + (_MEASUREMENT_NOISE / _TERM_SPREAD) ** 2 * np.eye(len(plans))
    corrections = 1 + shares.T @ np.linalg.solve(covariance, 1 - shares.sum(1))
    corrected = np.maximum(corrections, _LEAST_EFFICIENCY) * list(costs.values())
    return CostModel(terms=[(sites, cost) for sites, cost in zip(costs, corrected.tolist(), strict=True) if cost])
