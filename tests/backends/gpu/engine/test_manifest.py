import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from edge_yolo.backends.gpu.engine.manifest import CheckReport, Manifest, Observation, StoredCheck, Target
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.core.errors import ModelError
from edge_yolo.core.files import sha256
from edge_yolo.inspection import describe
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.prepare import prepare
from tests.damage import RANDOMS, with_a_value_changed, with_a_word_changed


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    engine = tmp_path_factory.mktemp("manifest") / "m.engine"
    engine.write_bytes(b"plan")
    return engine.with_name("m.engine.json")


@pytest.fixture(scope="module")
def manifest():
    spec = prepare("demo", Hints()).spec
    counts = dict.fromkeys(("images", "found", "matched", "lost", "new"), 1)
    return Manifest(
        plan_sha256=sha256(b"plan"), source="m.onnx", target=Target("TensorRT 10.3", None), precision="fp16",
        post="kernel", profile=Profile.choose(spec.input, True, 2), weakly_typed=False, spec=spec,
        check=CheckReport(subject="onnx", threshold=0.2, score_shift=0, overlap=1, head_error=None, **counts),
        first_load_check=StoredCheck((b"jpeg",), (Observation(bytes(24), 0, {"box": bytes(8)}),)),
    )  # fmt: skip


TEXT = st.text('aé写😀 \\"\n\0\u2028')


@given(st.tuples(*[TEXT] * 4), TEXT)
def test_any_names_read_back(path, manifest, names, source):
    named = replace(manifest, source=source, spec=replace(manifest.spec, names=names))
    path.write_bytes(named.to_json())
    assert Manifest.read(path) == named


@settings(max_examples=300)
@given(st.sampled_from([with_a_value_changed, with_a_word_changed]), RANDOMS)
def test_a_damaged_manifest_is_refused_by_name_or_can_be_described(path, manifest, damage, random):
    path.write_text(damage(manifest.to_json().decode(), random), "utf-8")
    try:
        facts = describe(path.with_suffix(""), Hints())
    except ModelError as error:
        assert path.name in str(error)
    else:
        assert facts["boxes"] > 0
        assert facts["names"] is None or len(facts["names"]) == facts["classes"]


def test_nesting_without_end(path, manifest):
    path.write_text(json.dumps(json.loads(manifest.to_json()))[:-1] + ', "x": ' + "[" * 100_000)
    with pytest.raises(ModelError, match="not a whole edge-yolo manifest"):
        Manifest.read(path)
