import pytest
from msgspec.structs import replace

from edge_yolo.core.head import WordTree
from edge_yolo.core.options import overridden
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.prepare import prepare


@pytest.mark.parametrize(("typed", "class_id"), [("caf\xe9", 1), ("wing nut", 2), ("Cafe\u0301", 3)])
def test_a_class_is_chosen_by_how_its_name_looks(typed, class_id):
    spec = replace(prepare("demo", Hints()).spec, names=("a", "cafe\u0301", "wing\xa0nut", "Caf\xe9"))
    assert overridden(spec.defaults, spec, {"classes": typed}).classes == (class_id,)


@pytest.mark.parametrize(("mapped", "chosen"), [(None, (0, 2, 3)), ((1, 0, 3), (1,))])
def test_a_node_brings_its_descendants_unless_the_tree_is_mapped(mapped, chosen):
    spec, nodes = prepare("demo", Hints()).spec, ("animal", "plant", "cat", "dog")
    head = replace(spec.head, tree=WordTree((-1, -1, 0, 0), mapped))
    spec = replace(spec, head=head, names=tuple(nodes[node] for node in mapped or range(4)))
    assert overridden(spec.defaults, spec, {"classes": "animal"}).classes == chosen
