"""This machine's own video decoder: NVDEC, or a Jetson's."""

import pytest

from tests.clips import save_numbered
from tests.media.gpu.test_decoder import assert_as_on_the_cpu


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("name", ["clip.mp4", "clip.ts"])
def test_a_video_stays_on_the_gpu_and_gives_the_cpus_frames(hardware, tmp_path, caplog, codec, name):
    path = save_numbered(tmp_path / name, count=150, codec=codec, scale=5)
    assert assert_as_on_the_cpu(path)[-1], caplog.text
