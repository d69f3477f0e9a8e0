"""An event store as version 1 wrote it, with events that its broker never got. Never make it again."""

import shutil
from contextlib import closing
from pathlib import Path

from edge_yolo.service.events.journal import EventJournal
from edge_yolo.service.retention import Limits
from tests.streaming.doubles import json_lines

V1 = Path(__file__).with_name("v1")


def test_a_store_opens_whole_and_goes_on(tmp_path, edge_yolo):
    folder, events = shutil.copytree(V1 / "events", tmp_path / "events"), json_lines(V1 / "events.jsonl")
    assert [event["type"] for event in events] == ["cross", "enter", "exit"]
    assert edge_yolo("events", folder, "--json", "-").lines == events
    with closing(EventJournal(folder, None, Limits())) as journal:
        assert [event for _, event in journal.unsent(0)] == events
        totals = journal.record("gate", [events[0] | {"id": "new"}], ["door"], events[0]["timestamp"])
        assert totals["door"]["by_class"] == {"red": {"in": 2, "out": 0}}
        journal.save()
    assert len(edge_yolo("events", folder).lines) == 4
