import pytest

from edge_yolo.core.errors import InputError
from edge_yolo.core.yaml_files import read_yaml
from edge_yolo.service.document import Document


def multiplied(item, levels):
    """Each line stands for ten of the one before."""
    lines = [f"a{n}: &a{n} {item.format(', '.join([f'*a{n - 1}'] * 10))}" for n in range(1, levels)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "a.yaml").write_bytes(text.encode())
        return tmp_path / "a.yaml"

    return save


REFUSED = {
    "a key twice": ("val: a\nnc: 1\nval: b", "line 3: val is given twice, first on line 1"),
    "a class id twice": ("names:\n  0: cat\n  '0': dog", "line 3: 0 is given twice"),
    "a list as a key": ("a: 1\n[b]: 2", "line 2: a key must be"),
    "aliases": (multiplied("[{}]", 12), "line 6: .* 100,000 values"),
    "merges": (multiplied("{{<<: [{}]}}", 12), "line 6: .* 100,000 values"),
    "an alias of itself": ("a: &a [*a]", "line 1: this alias is inside"),
    "nesting": ("a: " + "[" * 5000, "line 1: .* 32 levels"),
    "nesting by alias": (
        "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)),
        "32 lev",
    ),
    "size": ("a: 1\n" + "#" * 2**20, "1,048,576 bytes"),
    "code": ("a: !!python/object/apply:print [1]", "line 1"),
    "a control character": ("a: \0", "control character"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_refused(case, saved):
    text, cause = REFUSED[case]
    with pytest.raises(InputError, match=rf"a\.yaml.*{cause}"):
        read_yaml(saved(text))
    if case != "code":  # a pipeline file's values are all text
        with pytest.raises(InputError, match=cause):
            Document.read(saved(text))


@pytest.mark.parametrize("value", ["2024-13-45", "!!bool maybe", "!!int x", "!!timestamp x", "!!float ''"])
def test_a_value_that_is_not_of_its_type(value, saved):
    with pytest.raises(InputError, match="line 2: not valid YAML"):
        read_yaml(saved(f"a: 1\nb: {value}"))


def test_aliases_and_merges_within_the_limits_work(saved):
    document = read_yaml(saved("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nc\xa0: " + "[" * 31 + "]" * 31))
    assert document["b"] == {"x": 1, "y": 3}
    assert str(document["c"]).count("[") == 31


def test_folders_named_like_numbers_stay_as_written(saved):
    document = read_yaml(saved("path: 2024_01\nval: [010, 1.10]\ntest:\nnc: 2"), ["path", "val", "test"])
    assert document == {"path": "2024_01", "val": ["010", "1.10"], "test": None, "nc": 2}
