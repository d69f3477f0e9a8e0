import itertools
import threading
from contextlib import closing

from edge_yolo import Frame, InputError
from edge_yolo.core.settings import Settings
from edge_yolo.service import health
from edge_yolo.service.sinks.sink import LINE_BACKLOG, JsonSink, Outlet, plain_names
from edge_yolo.streaming.feeds import RecordedFeed
from edge_yolo.streaming.scheduler import Lane, Scheduler
from tests.servers import until
from tests.streaming.doubles import HandFeed, SerialBackend, bgr


def deliver(feed, write, persistent=False):
    sink, stopping = JsonSink("-", line=lambda result: str(result.frame.index)), threading.Event()
    sink.outlets = [Outlet("lines", write, LINE_BACKLOG, persistent=persistent)]

    def results():
        sink.open(stopping)
        for _, found in Scheduler(SerialBackend(), [Lane(feed, Settings())]).results():
            sink.add(found)
            yield found
        sink.drain()

    return sink.outlets[0], closing(results())


def test_a_stuck_sink_stalls_no_camera_and_keeps_the_newest_results():
    camera, free, written, count = HandFeed("a"), threading.Event(), [], LINE_BACKLOG + 50
    outlet, reports = deliver(camera, lambda line: free.wait() and written.append(int(line)))
    with reports as flowing:
        for _ in itertools.islice(flowing, count):
            camera.show()
        free.set()
        until(lambda: not outlet.pending)
    assert written[-LINE_BACKLOG:] == list(range(50, count))
    assert outlet.dropped == count - len(written) >= 49


def test_a_slow_sink_loses_nothing_of_a_file():
    written, count, pixels = [], LINE_BACKLOG + 50, (bgr(),)
    film = RecordedFeed(Frame(pixels, index=index) for index in range(count))

    def write(line):
        until(lambda: written or outlet.pending > LINE_BACKLOG + 1)
        written.append(int(line))

    outlet, reports = deliver(film, write)
    with reports as flowing:
        list(flowing)
    assert written == list(range(count))


def test_a_service_outlives_a_full_disk_and_says_so_once(caplog, monkeypatch):
    monkeypatch.setattr(health, "HOLD_S", 0.3)
    camera, written = HandFeed("a"), []

    def write(line):
        if 2 <= int(line) < 6:
            raise InputError("the disk is full.")
        written.append(int(line))

    outlet, reports = deliver(camera, write, persistent=True)
    with reports as flowing:
        for _ in itertools.islice(flowing, 8):
            camera.show()
        until(lambda: not outlet.pending)
    assert (written, outlet.dropped) == ([0, 1, 6, 7], 4)
    until(lambda: outlet.working)
    assert caplog.text.count("the disk is full") == 1


def test_names_for_files_and_topics_are_distinct_and_harmless():
    names = plain_names(["a/b", "A+b", "..", "#", "門"])
    assert list(names.values()) == ["a-b", "A-b-2", "camera", "camera-2", "門"]


def test_names_keep_their_combining_marks():
    names = ["द्वार", "दीवार", "ประตูหน้า", "café"]
    assert list(plain_names(names).values()) == names
    assert plain_names(["caf\xe9", "cafe\u0301"])["cafe\u0301"] == "cafe\u0301-2"
