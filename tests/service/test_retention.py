import shutil
from pathlib import Path

import pytest

from edge_yolo import InputError
from edge_yolo.service import retention
from edge_yolo.service.retention import Clocks, Limits, Retention

DAY_S = 86400


class Machine:
    def __init__(self):
        self.boots, self.uptime_s, self.wall_s = 0, 50.0, 1.8e9

    def run(self, days):
        self.uptime_s += days * DAY_S
        self.wall_s += days * DAY_S

    def reboot(self, days_off):
        self.boots, self.uptime_s, self.wall_s = self.boots + 1, 0, self.wall_s + days_off * DAY_S


@pytest.fixture
def machine(monkeypatch):
    it = Machine()
    monkeypatch.setattr(retention, "read_clocks", lambda: Clocks(str(it.boots), it.uptime_s, it.wall_s))
    return it


def add(keeper, path, size=100):
    keeper.begin(path)
    path.write_bytes(bytes(size))
    keeper.finish(path)
    keeper.tidy()


def run(folder, *names, size=100, **limits):
    """One run of a program that records these. Gives what is in the folder afterwards."""
    keeper = Retention(folder, "events", Limits(**limits))
    try:
        keeper.tidy()
        for name in names:
            add(keeper, folder / name, size)
    finally:
        keeper.close()
    return "".join(sorted(path.name for path in folder.glob("[!.]*")))


@pytest.mark.parametrize("jump_days", [0, 20_000, -20_000])
def test_days_are_counted_by_uptime_whatever_the_date(tmp_path, machine, jump_days):
    run(tmp_path, "b", days=30)
    machine.run(days=20)
    machine.wall_s += jump_days * DAY_S
    assert run(tmp_path, "a", days=30) == "ab"
    machine.run(days=9.9)
    assert run(tmp_path, days=30) == "ab"
    machine.run(days=0.2)
    assert run(tmp_path, days=30) == "a"


@pytest.mark.parametrize(("days_off", "days_left"), [(2, 28), (20_000, 27), (-20_000, 30)])
def test_time_switched_off_counts_as_far_as_it_is_believable(tmp_path, machine, days_off, days_left):
    run(tmp_path, "a", days=30)
    machine.reboot(days_off)
    machine.run(days_left - 0.1)
    assert run(tmp_path, days=30) == "a"
    machine.run(0.2)
    assert run(tmp_path, days=30) == ""


def test_the_size_limit_takes_the_oldest_and_never_the_only_file(tmp_path):
    assert run(tmp_path, *"dcba", size_bytes=250) == "ab"
    assert run(tmp_path, "e", size=999, size_bytes=250) == "e"


def test_files_that_were_changed_or_taken_away_are_neither_deleted_nor_counted(tmp_path):
    keeper = Retention(tmp_path, "events", Limits(files=3))
    for name in "abc":
        add(keeper, tmp_path / name)
    (tmp_path / "c").unlink()
    add(keeper, tmp_path / "d")
    keeper.close()
    assert run(tmp_path, files=3) == "abd"
    (tmp_path / "a").write_text("someone's edit")
    assert run(tmp_path, "e", files=1) == "ae"


def test_a_lower_limit_makes_room_on_a_full_disk(small_disk):
    run(small_disk.path, *"acde", size=200_000)
    small_disk.fill()
    with pytest.raises(InputError, match="nearly full"):
        run(small_disk.path, "f", files=4)
    assert run(small_disk.path, "f", files=2) == "ballastef"


def test_a_killed_runs_empty_file_is_cleared_and_counts_for_nothing(tmp_path):
    run(tmp_path, "a")
    keeper = Retention(tmp_path, "events", Limits())
    keeper.begin(tmp_path / "b")
    (tmp_path / "b").touch()
    keeper.close()
    assert run(tmp_path, files=1) == "a"


def test_a_file_that_will_not_go_is_told_and_holds_up_no_other(tmp_path, monkeypatch):
    run(tmp_path, *"abc")
    unlink = Path.unlink

    def refuse_a(path, **how):
        if path.name == "a":
            raise PermissionError(1, "Operation not permitted")
        unlink(path, **how)

    monkeypatch.setattr(Path, "unlink", refuse_a)
    with pytest.raises(InputError, match=r"/a: .*not permitted"):
        run(tmp_path, files=1)
    assert run(tmp_path) == "ac"


def test_the_journal_stays_small(tmp_path):
    assert run(tmp_path, *map(str, range(100)), files=1) == "99"
    assert len((tmp_path / ".events.recordings").read_text().splitlines()) < 130


def test_a_stored_journal_opens_even_when_damaged_and_reaches_nothing_outside(tmp_path):
    folder = tmp_path / "events"
    folder.mkdir()
    journal = shutil.copy(
        Path(__file__).parents[1] / "stored/v1/recordings.jsonl", folder / ".events.recordings"
    )
    for path in (folder / "a", folder / "b", folder / "c", tmp_path / "x"):
        path.write_bytes(bytes(100))
    with journal.open("ab") as file:
        file.write(b'{"type":"file","name":"../x","at_s":0,"size_bytes":100,"share":1}\n\0\xff{"type":"fi')
    assert run(folder, files=2) == "ab"
    assert run(folder, "d", files=1) == "d"
    assert (tmp_path / "x").exists()
    journal.write_text('{"type":"journal","version":2}\n')
    with pytest.raises(InputError, match="newer edge-yolo"):
        run(folder, files=1)
