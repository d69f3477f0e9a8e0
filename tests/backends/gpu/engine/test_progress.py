"""What a long build shows."""

import time

from edge_yolo.backends.gpu.engine import builder


def build_until(shown):
    def build(phases):
        phases.start("Building", 2)
        phases.start("Timing [tactics]", 40)
        phases.step("Timing [tactics]", 6)
        deadline_s = time.monotonic() + 30
        while not shown() and time.monotonic() < deadline_s:
            time.sleep(0.01)
        return shown()

    return build


def test_a_log_gets_the_longest_phase_now_and_then(monkeypatch, caplog):
    monkeypatch.setattr(builder, "_LOG_EVERY_S", 0)
    assert builder.watched(build_until(lambda: "Timing [tactics]: 7 of 40" in caplog.text))


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    drawn = []

    def shown():
        drawn.append(capsys.readouterr().err)
        return all(text in "".join(drawn) for text in ("Timing [tactics]", "7/40"))

    assert builder.watched(build_until(shown))
