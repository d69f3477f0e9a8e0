import pytest

from edge_yolo.core import cache as remembered


@pytest.mark.parametrize("maker", ["models/onnx/tail.py", "ops/boxes.py", "models/prepare.py"])
def test_an_entry_is_kept_until_the_code_that_made_it_changes(maker, tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(remembered, "__file__", tmp_path / "building" / "remembered.py")
    monkeypatch.setattr(remembered, "_code_digest", remembered._code_digest.__wrapped__)
    (tmp_path / maker).parent.mkdir(parents=True)

    def result(code, made):
        (tmp_path / maker).write_text(code)
        return remembered.remembered("kind", [b"model"], int, lambda: (made, True))

    assert [result("old", 1), result("old", 2), result("new", 3)] == [1, 1, 3]
