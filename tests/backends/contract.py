"""What every Backend promises. A subclass supplies the fixture `open_backend(model, fit, batch)`."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame
from edge_yolo.core.settings import Settings
from tests.backends.backends import Reference, assert_same, picture, small_model
from tests.matching import rows_of

DEFAULT = Settings()
LOW = Settings(conf=0.001, multi_label=True)
SIZES = ((120, 160), (160, 90), (1000, 1500), (90, 160), (33, 400), (160, 160))


class BackendContract:
    tolerance = {}  # noqa: RUF012

    @pytest.fixture
    def backend(self, open_backend):
        with closing(open_backend(small_model(), True, 3)) as opened:
            yield opened

    @pytest.fixture
    def check(self):
        reference = Reference(small_model())

        def compare(results, frames, settings=DEFAULT):
            for found, frame in zip(results, frames, strict=True):
                assert_same(found, reference(frame, settings), **self.tolerance)

        return compare

    @pytest.mark.parametrize("family", ["yolov2", "yolox", "yolov8", "yolo26"])
    def test_each_family_fitted_and_not(self, open_backend, family):
        model, frame = small_model(family), picture(90, 160)
        for fit, size in ((True, (96, 160)), (False, (160, 160))):
            with closing(open_backend(model, fit, 1)) as backend:
                for settings in (DEFAULT, LOW):
                    (found,) = backend.detect([frame], settings)
                    assert len(found)
                    assert_same(found, Reference(model)(frame, settings, size), **self.tolerance)

    def test_a_long_list_of_mixed_sizes_comes_back_in_order(self, backend, check):
        frames = [picture(*SIZES[seed % 4], seed) for seed in range(17)]
        check(backend.detect(frames, DEFAULT), frames)
        assert backend.detect([], DEFAULT) == []

    def test_thresholds_change_with_each_call(self, backend, check):
        frames, counts = [picture()], set()
        changes = {
            "conf": 0.4,
            "iou": 0.1,
            "max_det": 3,
            "classes": (1,),
            "multi_label": True,
            "agnostic": True,
        }
        for name, value in [*changes.items(), ("conf", 0.25)] * 2:
            settings = Settings(**{"iou": 0.3, "max_det": 2000, name: value})
            results = backend.detect(frames, settings)
            check(results, frames, settings)
            counts.add(len(results[0]))
        assert len(counts) == len(changes) + 1

    def test_no_detections(self, backend):
        (found,) = backend.detect([picture()], Settings(conf=1))
        assert (found.xyxy.shape, found.labels, found.capped) == ((0, 4), [], False)
        assert (found.xyxy.dtype, found.confidence.dtype, found.class_id.dtype) == ("f4", "f4", "i4")

    def test_one_pixel_and_8k(self, backend, check):
        frames = [picture(1, 1), picture(4320, 7680), picture(1, 4000)]
        for found, frame in zip(backend.detect(frames, DEFAULT), frames, strict=True):
            assert len(found)
            assert (found.xyxy >= 0).all()
            assert (found.xyxy <= frame.size[::-1] * 2).all()
        check(backend.detect(frames[1:2], DEFAULT), frames[1:2])

    def test_every_pixel_format(self, backend, check):
        luma, (u, v, _) = (
            picture(241, 321).planes[0][..., 0],
            picture(121, 161, 1).planes[0].transpose(2, 0, 1),
        )
        frames = [
            Frame((luma, u, v), "i420", "bt709"),
            Frame((luma, np.dstack([u, v])), "nv12", full_range=True),
            Frame((np.dstack([luma] * 4),), "bgrx"),
        ]
        check(backend.detect(frames, DEFAULT), frames)

    def test_results_belong_to_the_caller_and_repeat_exactly(self, backend):
        (first,) = backend.detect([picture()], LOW)
        copy = rows_of(first)
        for seed in range(1, 8):
            backend.detect([picture(seed=seed)], LOW)
        np.testing.assert_array_equal(rows_of(backend.detect([picture()], LOW)[0]), copy)
        backend.close()
        np.testing.assert_array_equal(rows_of(first), copy)

    def test_more_in_flight_than_the_depth_collected_in_any_order(self, backend, check):
        frames = [picture(seed=seed) for seed in range(3 * backend.depth)]
        pending = [backend.submit([frame], DEFAULT) for frame in frames]
        check([work.collect()[0] for work in pending[::-1]], frames[::-1])

    def test_work_that_nobody_collects_blocks_no_one(self, backend, check):
        for seed in range(3 * backend.depth):
            backend.submit([picture(seed=seed)], DEFAULT)
        gc.collect(0)
        check(backend.detect([picture()], DEFAULT), [picture()])

    def test_eight_threads(self, backend, check):
        def camera(number):
            frames = [picture(*SIZES[number % 6], number * 10 + step) for step in range(5)]
            settings = Settings(conf=0.2 + number / 50)
            pending = [backend.submit([frame], settings) for frame in frames[:3]]
            late = backend.detect(frames[3:], settings)
            return [*(work.collect()[0] for work in pending), *late], frames, settings

        with ThreadPoolExecutor(8) as pool:
            for outcome in list(pool.map(camera, range(8))):
                check(*outcome)

    def test_closing_twice_from_another_thread_with_work_in_flight(self, backend, check):
        pending = backend.submit([picture()], DEFAULT)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(backend.close).result()
        backend.close()
        check(pending.collect(), [picture()])
        with pytest.raises(InputError, match="closed"):
            backend.detect([picture()], DEFAULT)
