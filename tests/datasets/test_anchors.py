import numpy as np
import pytest

from edge_yolo.core.errors import InputError
from edge_yolo.datasets.anchors import AnchorFit, cluster


def test_planted_sizes_come_back_small_to_large():
    planted = np.array([(4, 6), (12, 5), (20, 60), (90, 40), (300, 310)])
    sizes = np.repeat(planted, [50, 900, 300, 20, 400], axis=0)
    noisy = sizes * np.random.default_rng(0).lognormal(0, 0.05, sizes.shape)
    assert cluster(noisy, 5, seed=1) == pytest.approx(planted, rel=0.04)


def test_the_distance_is_iou_and_not_pixels():
    # In pixels, the two large sizes are by far the furthest apart.
    small, middle, large = cluster([(4, 4), (12, 12), (400, 400), (440, 440)] * 10, 3)[:, 0]
    assert (small, middle) == pytest.approx((4, 12))
    assert 399 < large < 441


def test_a_seed_repeats_whatever_the_order_of_the_boxes():
    sizes = np.random.default_rng(0).lognormal(4, 1, (300, 2))
    assert np.array_equal(cluster(sizes, 9, seed=5), cluster(sizes[::-1], 9, seed=5))


def test_mean_iou_and_best_possible_recall():
    fit = AnchorFit.of(
        np.array([(10, 10), (100, 100)], "f4"), np.array([(10, 10), (10, 20), (50, 100), (2, 10)], "f4")
    )
    assert (fit.mean_iou, fit.best_possible_recall) == pytest.approx(((1 + 0.5 + 0.5 + 0.2) / 4, 0.75))


@pytest.mark.parametrize("sizes", [[], [(5, 5)] * 9, [(5, 5), (0, 9)], [(5, 5), (np.nan, 9)]])
def test_too_few_or_impossible_sizes_are_refused(sizes):
    with pytest.raises(InputError):
        cluster(sizes, 2)
