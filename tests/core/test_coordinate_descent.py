import pytest
import torch

from slimgate.core.precision import blockwise
from slimgate.core.runtimes.gguf.formats import FORMATS
from slimgate.core.runtimes.grids import Format

NARROW = {"4 bits": Format(4), "blocks of 64": Format(4, block=64)} | {
    x: FORMATS[x] for x in ("Q5_0", "IQ4_NL", "Q4_0")
}


def make_layer(width):
    """Gives a weight, and inputs whose channels are correlated and differ in size."""
    generator = torch.Generator().manual_seed(0)
    mixing = torch.eye(width) + 0.1 * torch.randn(width, width, generator=generator)
    inputs = torch.randn(4096, width, generator=generator) @ mixing * (0.5 + torch.rand(width, generator=generator))
    return torch.randn(48, width, generator=generator), inputs


@pytest.mark.parametrize("name", NARROW)
def test_the_outputs_err_less_than_after_gptq_on_inputs_that_were_not_seen(name, monkeypatch):
    form, (weight, inputs) = NARROW[name], make_layer(128)
    seen, unseen = inputs.chunk(2)
    layer = blockwise.LayerInputs.of(None, seen, form)
    descended = layer.round(weight, form)
    monkeypatch.setattr(blockwise, "descend", lambda grid, *_: grid)
    before, after = (((x.weight() - weight) @ unseen.T).square().mean() for x in (layer.round(weight, form), descended))
    assert after < 0.95 * before
    assert torch.equal(form.storable(descended.steps), descended.steps)
    assert form.codes[0] <= descended.codes.min() and descended.codes.max() <= form.codes[1]


def test_zeros_stay_and_a_short_last_block_is_rounded():
    weight, inputs = make_layer(80)
    weight[:, ::2], weight[0] = 0, 0
    rounded = blockwise.LayerInputs.of(None, inputs, Format(4)).round(weight, Format(4)).weight()
    assert not rounded[weight == 0].any()
    assert (rounded - weight).norm() < 0.1 * weight.norm()
