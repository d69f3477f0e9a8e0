"""What a reader of either page meets first, and whether its pictures can be read."""

import itertools
import re

import pytest

import edge_yolo
from tests.squares import HEIGHT, WIDTH, picture, save_coco, save_model


def opening(page):
    """The kind and the text of the verdict, which must come straight after the title."""
    kind, markup = re.search(
        r'</h1>\s*<section class="verdict (\w*)">(.*?)</section>', page, re.DOTALL
    ).groups()
    return kind, " ".join(re.sub("<.*?>", "", markup).split())


def accuracy_page(folder, shown, labelled, names=("red", "green", "blue")):
    data = save_coco(folder, [shown], [labelled], list(enumerate(names)))
    return edge_yolo.evaluate(save_model(folder / "m.onnx", names), data, backend="cpu").to_html()


def test_the_accuracy_page_opens_with_what_is_found_and_what_is_missed(tmp_path):
    shown = [(0, 0, 0), (1, 2, 1)]
    kind, text = opening(accuracy_page(tmp_path, shown, [*shown, (1, 4, 1), (2, 5, 3), (2, 5, 3)]))
    assert "finds 50% of the objects, and 100% of its boxes are right" in text
    assert "green (1 of 2), blue (1 of 1)" in text and "Lowest AP50-95: blue (0.000)" in text
    assert (kind, "repeat another, and are left out: 1" in text) == ("warning", True)


@pytest.mark.parametrize(("budget", "kind", "word"), [(1e-6, "failed", "MISSED"), (1e9, "passed", "met")])
def test_the_speed_page_opens_with_the_budget(tmp_path, budget, kind, word):
    model = save_model(tmp_path / "m.onnx")
    found, text = opening(
        edge_yolo.profile(model, picture(), frames=2, budget_p99=budget, backend="cpu").to_html()
    )
    assert (found, text.partition(":")[0]) == (kind, f"The budget is {word}")


def test_names_on_mistakes_stay_apart_and_inside_the_picture(tmp_path):
    cells = list(itertools.product(range(6), range(4)))
    names = ("a rather long name for a red square", "緑の四角", "blue")
    page = accuracy_page(
        tmp_path, [(2, 0, 0)], [(2, 0, 0), *((c, *at) for at in cells for c in (0, 1))], names
    )
    pattern = r'translate\((\d+) (\d+)\)"><rect width="(\d+)" height="(\d+)"'
    tags = [tuple(map(int, found)) for found in re.findall(pattern, page)]
    assert len(tags) == page.count('class="tag ') > 6
    assert all(x + width <= 640 and y + height <= round(640 * HEIGHT / WIDTH) for x, y, width, height in tags)
    for (x, y, width, height), (left, top, across, down) in itertools.combinations(tags, 2):
        assert x + width <= left or left + across <= x or y + height <= top or top + down <= y
    assert all(f"<bdi>{name}</bdi> &times;24" in page for name in names[:2])  # also those that got no tag
