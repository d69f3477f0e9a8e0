import os

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that import onnxruntime themselves

pytest_plugins = ["tests.command_line", "tests.simgpu.fixtures", "tests.server_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """GStreamer comes with the servers, so every test that uses it runs with them."""
    for item in items:
        if "gst" in item.fixturenames:
            item.add_marker(pytest.mark.servers)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never read or fill the user's cache or state."""
    os.environ["EDGE_YOLO_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_YOLO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
