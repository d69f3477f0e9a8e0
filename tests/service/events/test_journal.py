import csv
import io
import json
import shutil
import sqlite3
import time
from contextlib import closing
from datetime import datetime
from datetime import time as TimeOfDay

import pytest

from edge_yolo import InputError
from edge_yolo.service import retention
from edge_yolo.service.events.database import EventReader, Filter
from edge_yolo.service.events.journal import EventJournal, Totals, last_reset
from edge_yolo.service.retention import Clocks, Limits
from tests.service.event_scenes import crossing, store

HOUR, DAY, NOON = 3600, 86400, 1_800_014_400  # 2027-01-15 12:00 UTC


@pytest.fixture
def berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def opened(folder, reset=None, **limits):
    return closing(EventJournal(folder, reset, Limits(**limits)))


def total(journal, *events):
    return journal.record("gate", events, ["door"], time.time())["door"]


def test_pages_and_filters_give_each_event_once_in_order(tmp_path):
    made = [
        crossing(NOON + number // 3 * 900, "ab"[number % 2], "car" if number % 5 else "cat")
        for number in range(1200)
    ]
    store(tmp_path, made[600:] + made[:600])
    reader, pages = EventReader(tmp_path), []
    assert list(reader.oldest()) == made
    which = Filter("a", "car", since=NOON + HOUR, until=NOON + 9 * HOUR)
    while page := reader.newest(which, 7, pages[-1]["id"] if pages else None):
        pages += page
    wanted = [
        at
        for at in made
        if (at["source"], at["label"]) == ("a", "car") and 1 <= (at["timestamp"] - NOON) / HOUR < 9
    ]
    assert pages == wanted[::-1]
    assert (reader.cameras(), reader.labels()) == (["a", "b"], ["car", "cat"])


def test_counts_by_hour_follow_a_zone_of_half_hours(tmp_path):
    store(tmp_path, [crossing(NOON + minutes * 60) for minutes in (0, 29, 31, 200)])
    counts = EventReader(tmp_path).counts_by_hour
    assert counts() == [
        (NOON, "gate", "cross", "door", "in", 3),
        (NOON + 3 * HOUR, "gate", "cross", "door", "in", 1),
    ]
    assert [((at.hour - NOON) / HOUR, at.events) for at in counts(utc_offset_s=19800)] == [
        (-0.5, 2),
        (0.5, 1),
        (2.5, 1),
    ]


def test_only_files_that_are_there_and_in_the_folder_are_given(tmp_path):
    folder, names = tmp_path / "store", ("a.jpg", "gone.jpg", "../outside.jpg", str(tmp_path / "outside.jpg"))
    events, reader = store(folder, [crossing(snapshot=name) for name in names]), EventReader(folder)
    for path in (folder / "a.jpg", tmp_path / "outside.jpg"):
        path.touch()
    assert [reader.media(event["id"], "snapshot") for event in events] == [folder / "a.jpg", None, None, None]
    assert [event["snapshot"] for event in reader.oldest()] == ["a.jpg", None, None, None]
    assert reader.media("' OR 1 --", "snapshot") is reader.media(events[0]["id"], "clip") is None


def test_totals_outlast_a_restart_and_a_store_has_one_writer(tmp_path):
    store(tmp_path, [crossing(), crossing(label="cat", direction="out"), crossing(source="yard")])
    with opened(tmp_path) as journal:
        by_class = {"car": {"in": 2, "out": 0}, "cat": {"in": 0, "out": 1}}
        assert total(journal, crossing()) == {"in": 2, "out": 1, "by_class": by_class}
        with pytest.raises(InputError, match="another pipeline"):
            opened(tmp_path)


def test_a_reset_that_fell_while_it_was_off_is_made_up(tmp_path, monkeypatch, berlin):
    monkeypatch.setattr(time, "time", lambda: NOON - DAY)
    store(tmp_path, [crossing(NOON - DAY), crossing(NOON - 12.5 * HOUR)])  # the second is at 00:30 in Berlin
    for now, expected in ((NOON, 1), (0, 1), (NOON + HOUR, 1), (NOON + DAY, 0)):
        monkeypatch.setattr(time, "time", lambda now=now: now)
        with opened(tmp_path, TimeOfDay(0, 0)) as journal:
            assert total(journal)["in"] == expected
            journal.save()


def test_a_reset_comes_once_a_day_through_summer_time_and_a_wrong_clock(berlin):
    for month, at in ((3, TimeOfDay(2, 30)), (10, TimeOfDay(2, 30)), (10, TimeOfDay(0, 0))):
        start = int(datetime(2027, month, 26, 12).timestamp())
        totals = Totals({}, last_reset(at, start), at)
        assert sum(totals.reset_if_due(now) for now in range(start, start + 7 * DAY, 50)) == 7
    totals, midnight = Totals({}, NOON, TimeOfDay(1, 0)), NOON + 12 * HOUR
    moments = (NOON + 999 * DAY, midnight - 1, midnight + 1, midnight - 2, midnight + 2)
    assert list(map(totals.reset_if_due, moments)) == [True, False, True, False, False]


def test_events_expire_by_time_that_has_passed_unless_the_broker_is_owed_them(tmp_path, monkeypatch):
    clocks = {"uptime_s": 0, "wall_s": 0}
    monkeypatch.setattr(retention, "read_clocks", lambda: Clocks("boot", **clocks))
    with opened(tmp_path, days=2) as journal:

        def left(**now):
            clocks.update(now)
            journal.save()
            journal.tidy()
            return [event["label"] for event in EventReader(tmp_path).oldest()]

        total(journal, crossing(label="plain"))
        journal.forwarding = True
        total(journal, crossing(label="owed"))
        assert left() == left(wall_s=NOON) == left(uptime_s=DAY) == ["plain", "owed"]
        assert left(uptime_s=3 * DAY) == ["owed"]
        journal.mark_sent(journal.unsent(0)[0][0])
        assert (left(), total(journal)["in"]) == ([], 2)


def test_a_store_past_its_size_loses_its_oldest_events(tmp_path):
    made = store(tmp_path, [crossing(NOON + number) for number in range(2000)])
    with opened(tmp_path, size_bytes=600_000) as journal:
        for _ in range(5):
            journal.tidy()
    kept = list(EventReader(tmp_path).oldest())
    assert 0 < len(kept) < 2000
    assert kept == made[-len(kept) :]


def test_events_wait_out_a_full_disk_and_reach_the_broker_meanwhile(small_disk):
    folder = small_disk.path / "events"
    first = store(folder, [crossing()])
    small_disk.fill()
    with opened(folder) as journal:
        journal.forwarding, later = True, [crossing(), crossing()]
        assert total(journal, *later)["in"] == 3
        assert not journal.unsent(0)
        with pytest.raises(InputError, match="cannot be written"):
            journal.save()
        assert [event for _, event in journal.unsent(0)] == later
        journal.mark_sent(journal.unsent(0)[0][0])
        small_disk.empty()
        journal.save()
    with opened(folder) as journal:
        assert (total(journal)["in"], [event for _, event in journal.unsent(0)]) == (3, later[1:])
    assert list(EventReader(folder).oldest()) == first + later


def test_a_store_that_is_deleted_while_it_runs_is_made_again(tmp_path):
    folder = tmp_path / "events"
    with opened(folder) as journal:
        total(journal, crossing())
        journal.save()
        shutil.rmtree(folder)
        total(journal, later := crossing())
        journal.save()
    with opened(folder) as journal:
        assert (total(journal)["in"], list(EventReader(folder).oldest())) == (2, [later])


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("PRAGMA user_version = 2", "version 2"),
        ("PRAGMA application_id = 7", "not an event store"),
        (None, "Move it away"),
    ],
)
def test_a_file_that_is_not_this_format_is_named_and_left_alone(tmp_path, edge_yolo, script, said):
    store(tmp_path, [crossing()])
    path = tmp_path / "events.sqlite"
    if script:
        with closing(sqlite3.connect(path)) as database:
            database.execute(script)
    else:
        path.write_text("my notes, which are not a database" * 9)
    content, outcome = path.read_bytes(), edge_yolo("events", tmp_path)
    assert (outcome.status, said in outcome.err) == (2, True)
    with pytest.raises(InputError, match=said):
        opened(tmp_path)
    assert path.read_bytes() == content


def test_the_command_narrows_by_camera_and_by_each_form_of_time(tmp_path, edge_yolo, berlin, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOON + 2 * HOUR)
    made = store(tmp_path, [crossing(NOON - 1), crossing(NOON), crossing(NOON + 1, "yard")])
    assert edge_yolo("events", tmp_path, "--json", "-").lines == made
    assert edge_yolo("events", tmp_path, "--camera", "yard").lines == made[2:]
    for since in ("2027-01-15 13:00", "2027-01-15T12:00:00Z", "2027-01-15T17:30+05:30", NOON, "2h", "120m"):
        assert edge_yolo("events", tmp_path, "--since", since).lines == made[1:]
    assert edge_yolo("events", tmp_path, "--since", "2027-01-15", "--until", NOON).lines == made[:1]
    for arguments in (["--since", "01/02/2027"], ["--since", "2027"], ["--json", "-", "--csv", "-"]):
        assert edge_yolo("events", tmp_path, *arguments)[:2] == (2, "")
    assert "gate, yard" in edge_yolo("events", tmp_path, "--camera", "Gate").err
    assert "no events.sqlite" in edge_yolo("events", tmp_path / "typo").err


def test_exports_keep_text_as_text_and_replace_only_their_own(tmp_path, edge_yolo, berlin):
    store(tmp_path, [crossing(NOON, '=1+1,"門"', "@cat", line="-door")])
    (row,) = csv.DictReader(io.StringIO(edge_yolo("events", tmp_path, "--csv", "-").out.lstrip("\ufeff")))
    expected = {
        "time": "2027-01-15 13:00:00",
        "source": '\'=1+1,"門"',
        "label": "'@cat",
        "line": "'-door",
        "y2": "4.5",
    }
    assert row.items() >= expected.items()
    export, mine = tmp_path / "out.jsonl", tmp_path / "mine.csv"
    assert edge_yolo("events", tmp_path, "--json", export).status == 0
    assert json.loads(export.read_text())["label"] == "@cat"
    assert edge_yolo("events", tmp_path, "--json", export, "--since", NOON + 1).status == 0
    assert not export.read_text()
    mine.write_text("mine")
    assert (edge_yolo("events", tmp_path, "--csv", mine).status, mine.read_text()) == (2, "mine")
    assert edge_yolo("events", tmp_path, "--csv", tmp_path / "events.sqlite", "--force").status == 2
