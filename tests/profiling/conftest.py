import pytest

from edge_yolo.profiling import profiler
from edge_yolo.system import machine


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty machine, which a test may fill, and no waiting for its sensors to settle."""
    monkeypatch.setattr(machine, "ROOT", tmp_path / "root")
    monkeypatch.setattr(profiler, "_POWER_S", 0)
    return machine.ROOT
