import logging

import pytest

from edge_yolo.media.gpu import check, decoder
from edge_yolo.streaming import camera_feed
from tests.simgpu.video.nvdec import doubled_nvdec
from tests.simgpu.video.nvmm import jetson_board


@pytest.fixture
def fall_backs(caplog):
    """A function that gives the warnings so far that frames left the GPU."""
    check._told.cache_clear()
    warned = (logging.WARNING, "%s: frames cannot stay")
    return lambda: [
        record.getMessage() for record in caplog.records if (record.levelno, str(record.msg)[:22]) == warned
    ]


@pytest.fixture
def board(simulated_gpu, gst, rig, monkeypatch):
    """A function that makes this machine a Jetson, with the traits of `Board`."""
    for module in (camera_feed, decoder):
        monkeypatch.setattr(module, "is_jetson", lambda: True)
    simulated_gpu.controls.integrated = True
    return lambda **traits: rig._stack.enter_context(jetson_board(**traits))


@pytest.fixture
def nvdec(simulated_gpu, monkeypatch):
    """A function that gives the GPU a video decoder, with the given `Faults`."""
    return lambda **faults: doubled_nvdec(monkeypatch, **faults)
