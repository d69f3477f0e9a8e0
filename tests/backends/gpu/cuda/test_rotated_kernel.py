"""The one-pass NMS of rotated boxes, against NumPy's."""

import numpy as np
import pytest

from edge_yolo.core.head import Extra, ExtraRule, Field
from edge_yolo.core.settings import Settings
from edge_yolo.models.layouts.tasks import with_extra
from tests.backends.gpu.cuda.heads import crowd, finished_head
from tests.backends.gpu.cuda.kernel_bench import assert_identical


@pytest.mark.parametrize(
    "settings", [{"max_det": 3000}, {"max_det": 40, "agnostic": True}, {"iou": 1.0}], ids=str
)
def test_a_rotated_crowd_of_several_rounds_with_broken_values(any_order, settings):
    random, count = np.random.default_rng(0), 1500
    head, outputs = finished_head(random.integers(5, 16, (count, 3)) / 16, crowd(count, span=120))
    head = with_extra(head, Extra(ExtraRule.ANGLE_RADIANS, 1), [Field("angles", 0, 0, 1, 1)])
    outputs["angles"] = random.uniform(-3, 3, count).astype(np.float16)
    outputs["angles"][::50], outputs["boxes"][1::50, 2], outputs["boxes"][2::50] = np.nan, np.inf, 7
    found = assert_identical(any_order, head, outputs, Settings(**{"iou": 0.4} | settings))
    assert 40 <= len(found.scores) < 1000
