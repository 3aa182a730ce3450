"""Smaller images are judged and trained on views with smaller objects too."""

import numpy as np
import pytest
import torch

from slimgate.core.config.recipe import Augmentation
from slimgate.core.data.hard_views import zoom_out
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.evaluation import Judge
from slimgate.core.structure.form import Form


def test_zooming_out_shrinks_an_object_and_moves_it_inside_the_frame():
    images = torch.zeros(2, 1, 100, 100)
    images[:, :, 40:60, 40:60] = 1
    same, far = zoom_out(images, np.array([[0, 0.3, 0.9], [1, 0, 0]]))
    torch.testing.assert_close(same, images[0], atol=1e-4, rtol=0)
    # At 0.55 of its size and in the last corner, the whole image fills the last 55 rows and columns.
    assert far[0, 45:, 45:].sum() == pytest.approx(11 * 11, rel=0.03)
    assert far[0, 68:77, 68:77].min() == pytest.approx(1)


def test_hard_views_count_in_the_distance_alone_and_only_where_crops_are_allowed(teacher, feed):
    small = teacher.formed(Form(image_size=16)).model.eval()
    (plain, scores), (hard, same_scores) = (Judge(teacher, feed, x).distance(small) for x in (False, True))
    assert hard != pytest.approx(plain) and scores == same_scores
    assert Judge(teacher, feed, hard_views=True).distance(teacher.model)[0] == pytest.approx(0, abs=1e-4)

    whole = Feed(feed.data.model_copy(update={"augment": Augmentation(min_crop=1)}), teacher)
    assert Judge(teacher, whole, hard_views=True).distance(small)[0] == pytest.approx(plain)
