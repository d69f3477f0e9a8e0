"""Profiles as each format wrote them can be compared with one made today."""

import json
from pathlib import Path

import pytest

import edge_yolo
from tests.backends.backends import picture


def compared_with(version):
    path = Path(__file__).with_name(version) / "profile.json"
    result = edge_yolo.profile("demo", picture(), frames=1, imgsz=96, conf=0.5, backend="cpu", compare=path)
    return json.loads(path.read_text()), json.loads(json.dumps(result.to_dict()))["comparison"], result


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_every_condition_and_time_is_read(version):
    stored, comparison, _ = compared_with(version)
    for key, value in comparison["earlier"].items():
        assert value == stored.get(key) or stored[key].items() <= value.items()
    assert "earlier conf: 0.25 (now 0.5)" in comparison["differences"]


def test_format_1_is_said_to_lack_the_input_size():
    _, comparison, result = compared_with("v1")
    assert {"imgsz", "precision", "camera count"} <= set(comparison["unrecorded"])
    assert "did not record" in result.to_html()


def test_format_2_has_it():
    stored, comparison, _ = compared_with("v2")
    assert comparison["unrecorded"] == []
    assert f"earlier imgsz: {stored['setup']['imgsz']} (now 96x96)" in comparison["differences"]
