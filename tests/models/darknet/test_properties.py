"""The cfg, weights and tree parsers, on made-up and damaged files."""

import shutil
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_yolo.core.errors import InputError
from edge_yolo.core.spec import ModelSpec
from edge_yolo.models.darknet.cfg import Section, read_cfg
from edge_yolo.models.darknet.convert import convert
from edge_yolo.models.darknet.files import read_tree
from edge_yolo.models.darknet.weights import read_weights
from edge_yolo.models.layouts.hints import Hints
from tests.damage import RANDOMS, with_a_word_changed
from tests.models.darknet import models


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("darknet")
    for name in models.MODELS:
        models.write(name, folder)
    return folder


def as_editors_save_it(text, random):
    ending = random.choice(["\n", "\r\n", "\r"])
    pads = ["", " ", "\t"]
    lines = (random.choice([*pads, ending]) + line + random.choice(pads) for line in text.splitlines())
    return (random.choice(["", "\ufeff"]) + ending.join(lines)).encode()


@given(st.sampled_from(list(models.MODELS)), RANDOMS)
def test_a_cfg_reads_alike_however_it_is_spaced(folder, name, random):
    text = models.cfg_text(models.MODELS[name]).replace("=", random.choice(["=", " = ", "\t="]))
    (folder / "saved.cfg").write_bytes(as_editors_save_it(text, random))
    assert [(section.kind, section.options) for section in read_cfg(folder / "saved.cfg")[1:]] == [
        (kind, {key: ",".join(map(str, np.ravel(value))) for key, value in options.items()})
        for kind, options in models.MODELS[name]
    ]


@settings(max_examples=400)
@given(st.sampled_from(list(models.MODELS)), RANDOMS)
def test_a_damaged_cfg_is_refused_by_name_or_gives_a_sound_spec(folder, name, random):
    cfg = folder / "bad.cfg"
    cfg.write_text(with_a_word_changed((folder / f"{name}.cfg").read_text(), random), "utf-8")
    try:
        spec = convert(cfg, folder / f"{name}.weights", Hints()).spec
    except InputError as error:
        assert "bad.cfg" in str(error)
    else:
        assert ModelSpec.from_json(spec.to_json(), cfg) == spec


@given(st.lists(st.integers(0, 30), min_size=1, max_size=8), st.booleans(), st.integers(-40, 40).filter(bool))
def test_weights_are_split_in_order_and_only_at_their_exact_length(folder, counts, wide, surplus):
    needs = [(Section(folder / "a.cfg", 1, "convolutional"), count) for count in counts]
    header = struct.pack("<3iq", 0, 2, 0, 9) if wide else struct.pack("<4i", 0, 1, 0, 9)
    content, path = header + np.arange(sum(counts), dtype="<f4").tobytes(), folder / "made.weights"
    path.write_bytes(content)
    shares = [share.values.tolist() for share in read_weights(path, needs)]
    assert (list(map(len, shares)), [v for share in shares for v in share]) == (counts, [*range(sum(counts))])
    path.write_bytes(content[:surplus] if surplus < 0 else content + bytes(surplus))
    with pytest.raises(InputError, match="too short" if surplus < 0 else "too long"):
        read_weights(path, needs)


@given(st.lists(st.integers(0, 4), max_size=20), RANDOMS)
def test_any_tree_reads_back(folder, child_counts, random):
    parents = [-1, -1]
    for node, count in enumerate(child_counts):
        parents += [node] * count if node < len(parents) else []
    labels = [f"größe {node}" for node in range(len(parents))]
    text = "\n".join(f"{label} {parent}" for label, parent in zip(labels, parents, strict=True))
    (folder / "made.tree").write_bytes(as_editors_save_it(text, random))
    assert read_tree(folder / "made.tree") == (tuple(labels), tuple(parents))


@given(RANDOMS)
def test_a_damaged_tree_is_refused_or_is_still_a_tree(folder, random):
    cfg = shutil.copy(folder / "tree.cfg", folder / "other.cfg")
    cfg.write_text(cfg.read_text().replace("data/small.tree", "bad.tree"))
    (folder / "bad.tree").write_text(
        with_a_word_changed((folder / "data/small.tree").read_text(), random), "utf-8"
    )
    try:
        spec = convert(cfg, folder / "tree.weights", Hints()).spec
    except InputError as error:
        assert "bad.tree" in str(error)
    else:
        assert spec.checked(cfg).head.label_count == len(models.TREE)
