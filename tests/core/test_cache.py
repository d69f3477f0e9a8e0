import os
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from edge_yolo import Detector, SetupError
from edge_yolo.core import cache
from edge_yolo.core.cache import Entry, cached
from edge_yolo.media.scene import scene_frames

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the package's source, which stands for the code that is running."""
    copy = shutil.copytree(cache._PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache, "_PACKAGE", copy)
    monkeypatch.setattr(cache, "code_digest", cache.code_digest.__wrapped__)
    return copy


def test_an_entry_is_kept_until_the_code_that_made_it_changes(package):
    makers = (
        *("models/onnx/tail.py", "ops/boxes.py", "building/precision/half.py"),
        *("backends/cpu/rewrites.py", "backends/gpu/engine/builder.py"),
    )
    for number, maker in enumerate(makers):
        (package / maker).write_text((package / maker).read_text() + "\n")
        results = [cached("kind", [b"model"], int, lambda made=made: (made, True)) for made in (number, -1)]
        assert results == [number, number]


def test_what_another_program_makes_outlives_our_code_but_not_its_own(package):
    Entry("timings", [], "TensorRT 10.3").write(b"slow to measure")
    (package / "ops/boxes.py").write_text("")
    assert Entry("timings", [], "TensorRT 10.3").read() == b"slow to measure"
    assert Entry("timings", [], "TensorRT 10.4").read() is None


@pytest.mark.parametrize("emptied", [False, True])
def test_a_missing_or_empty_folder_of_code_is_an_error(package, emptied):
    shutil.rmtree(package / "building")
    if emptied:
        (package / "building").mkdir()
    with pytest.raises(SetupError, match="building holds no Python source"):
        cache.code_digest()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.binary(max_size=40), st.data())
def test_a_changed_cut_or_zeroed_entry_is_never_read(content, data):
    entry = Entry("kind", [content])
    assert entry.write(content)
    assert entry.read() == content
    whole = entry.path.read_bytes()
    at, flip = data.draw(st.integers(0, len(whole) - 1)), data.draw(st.integers(1, 255))
    for damaged in (whole[:at] + bytes([whole[at] ^ flip]) + whole[at + 1 :], whole[:at], bytes(len(whole))):
        entry.path.write_bytes(damaged)
        assert entry.read() is None


@pytest.mark.parametrize("kind", ["prepared", "cpu"])
def test_a_damaged_block_among_the_weights_changes_no_box(kind, empty_cache, caplog):
    frame, _ = next(scene_frames(seed=1, count=1))
    expected = Detector("demo", backend="cpu")(frame)
    (entry,) = empty_cache.glob(f"{kind}/*")
    whole = entry.read_bytes()
    middle = len(whole) // 2
    entry.write_bytes(whole[:middle] + b"\x42" * 4096 + whole[middle + 4096 :])
    if kind == "prepared":
        shutil.rmtree(empty_cache / "cpu")
    assert len(expected)
    np.testing.assert_array_equal(Detector("demo", backend="cpu")(frame).xyxy, expected.xyxy)
    assert "is damaged, so it is made again" in caplog.text
    assert entry.read_bytes() == whole


@pytest.mark.parametrize(("limit", "value"), [("MOST_FILES", 3), ("MOST_BYTES", 350)])
def test_the_least_recently_used_entries_go_first(monkeypatch, limit, value):
    monkeypatch.setattr(cache, limit, value)
    entries = [Entry("kind", [bytes([number])]) for number in range(4)]
    for age, entry in enumerate(entries[:3]):
        entry.write(bytes(100))
        os.utime(entry.path, (age, age))
    entries[0].read()
    entries[3].write(bytes(100))
    assert [entry.path.exists() for entry in entries] == [True, False, True, True]


def test_eviction_spares_the_new_entry_other_kinds_and_the_users_files(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 10)
    old, new, other = Entry("engines", [b"old"]), Entry("engines", [b"new"]), Entry("cpu", [b"old"])
    for entry in (old, other):
        entry.write(bytes(100))
    os.utime(old.path, (2**32, 2**32))  # written before the clock was set back
    users = old.path.with_name("mine.engine")
    users.write_bytes(bytes(100))
    new.write(bytes(100))
    assert [path.exists() for path in (old.path, new.path, other.path, users)] == [False, True, True, True]


def test_an_unwritable_cache_costs_only_time(empty_cache):
    empty_cache.touch()
    assert [cached("kind", [], int, lambda made=made: (made, True)) for made in (1, 2)] == [1, 2]
