import numpy as np
import pytest
import torch

from slimgate.core.base.linear_algebra import solve_each


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


# Three query heads of 64 that share their keys are one unit of 192 channels.
@pytest.mark.parametrize("size", [1, 128, 192, 304])
def test_a_batch_is_solved_on_several_threads(size, two_threads):
    rng = np.random.default_rng(0)
    matrices, right_sides = rng.normal(size=(3, size, size)) + size * np.eye(size), rng.normal(size=(3, size, 2))
    solved = solve_each(torch.from_numpy(matrices), torch.from_numpy(right_sides))
    np.testing.assert_allclose(solved, np.linalg.solve(matrices, right_sides), atol=1e-10)
