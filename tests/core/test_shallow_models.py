"""Models so shallow that a cut could take every layer that reads one of their inputs."""

import numpy as np
import pytest
import torch
from torch import nn

from slimgate.core.data.signature import Tensors
from slimgate.core.pruning.solver import solve
from slimgate.core.runtimes.exporters import trace
from slimgate.core.runtimes.onnx_runtime import open_session
from tests.support import mac_cost, make_limits, make_teacher
from tests.texts import text_teacher

DEPTH_KEYS = {"bert": "num_hidden_layers", "distilbert": "n_layers", "gpt2": "n_layer", "llama": "num_hidden_layers"}


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("kind", [*DEPTH_KEYS, "vit"])
def test_no_plan_drops_the_last_attention(kind, depth, tmp_path):
    if kind == "vit":
        teacher = make_teacher(kind, depth=depth)
    else:
        teacher = text_teacher(tmp_path, kind, **{DEPTH_KEYS[kind]: depth})
    sites = teacher.structure.sites
    attentions = [site.block for site in sites if site.kind == "heads"]
    # These gates would rather lose the attention than anything else.
    logits = {site.name: torch.full([site.size], -9.0 if site.name in attentions else 0.0) for site in sites}
    for share in (0.5, 1.0):
        limits, rng = make_limits(teacher, max_dropped_blocks=share), np.random.default_rng(0)
        gated = {site.name: logits[site.name] for site in limits.sites}
        extremes = [limits.smallest_plan(), solve(gated, mac_cost(teacher), 0.0, limits)]
        for plan in (*extremes, *(limits.random_plan(rng, 0.0) for _ in range(40))):
            assert any(block is None or plan[block] for block in attentions)
    # With no cap, all other blocks do go.
    assert [sum(bool(plan[block]) for block in limits.blocks) <= 1 for plan in extremes] == [True, True]


class Deaf(nn.Module):
    def forward(self, hint, numbers):
        return 2 * numbers


def test_a_traced_file_takes_an_input_that_nothing_reads():
    inputs = Tensors({"hint": torch.zeros(2, 4, dtype=torch.long), "numbers": torch.ones(2, 3)})
    file = trace(Deaf(), inputs, {name: {0: "batch"} for name in ("hint", "numbers", "output")})
    session = open_session(file, "cpu", 1)
    assert [(x.name, x.type, x.shape) for x in session.get_inputs()] == [
        ("hint", "tensor(int64)", ["batch", 4]),
        ("numbers", "tensor(float)", ["batch", 3]),
    ]
    np.testing.assert_array_equal(session.run(None, inputs[:1].arrays())[0], [[2, 2, 2]])
