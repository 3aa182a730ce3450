"""The tests of the pretended second device, on a real one. Imported tests take this module's `subject`."""

import pytest
import torch

from tests.core.test_second_device import (  # noqa: F401
    make_subject,
    test_a_plain_cut_is_made_sparse_and_trained_with_the_loops_options,
    test_a_student_is_planned_searched_cut_refitted_and_distilled,
    test_layers_are_ranked_rounded_and_scored_as_a_file,
    test_masked_recovery,
    test_the_search_for_a_batch_size,
    test_the_teacher_trains_and_is_checked,
    test_the_trials_for_a_quality_limit,
    test_training_for_int8,
)
from tests.gpu import ON_A_CARD

pytestmark = [*ON_A_CARD, pytest.mark.slow]


@pytest.fixture
def subject(kind, images, tmp_path):
    torch.cuda.reset_peak_memory_stats()
    yield make_subject(kind, tmp_path, images, "cuda")
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()
