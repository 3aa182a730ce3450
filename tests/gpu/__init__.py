import pytest
import torch

from benchmarks.card import lack_of

ON_A_CARD = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def need(provider):
    if lack := lack_of(provider):
        pytest.skip(lack)
