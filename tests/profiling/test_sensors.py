from types import SimpleNamespace

import pynvml
import pytest

import edge_yolo
from edge_yolo.profiling import summary
from edge_yolo.profiling.figures import Hardware
from edge_yolo.profiling.passes import Rate
from edge_yolo.profiling.sensors import JetsonSensors, Reading
from tests.backends.backends import picture, small_model_path
from tests.profiling.boards import BOARDS, write_files


@pytest.mark.parametrize("name", BOARDS)
def test_each_board_is_read_without_counting_a_rail_twice(root, name):
    board = BOARDS[name]
    write_files(root, board.files)
    sensors = JetsonSensors()
    assert (sensors.power_source, sensors.power_mode, sensors.gpu_max_mhz) == (board.rails, board.mode, 918)
    assert sensors.read() == Reading(board.watts, 306, 1510.4, 51.5, pytest.approx(1024), ())


def test_throttling_is_what_happens_during_the_run(root):
    write_files(root, BOARDS["orin nano"].files)
    sensors = JetsonSensors()
    write_files(root, {"sys/class/hwmon/hwmon0/oc3_event_cnt": 380})
    assert sensors.read().throttling == ("over-current",)
    write_files(root, {"sys/class/thermal/cooling_device0/cur_state": 3})
    assert sensors.read().throttling == ("heat",)


def test_what_cannot_be_read_is_unknown_and_not_zero(root):
    assert JetsonSensors().read() == Reading()
    write_files(root, BOARDS["agx orin"].files)
    (root / "sys/class/hwmon/hwmon1/curr2_input").unlink()
    assert JetsonSensors().read().watts is None


def test_energy_is_settled_power_over_throughput_and_clocks_are_those_of_the_latency_pass(root):
    lockstep = [(at_s, Reading(5, gpu_mhz=300)) for at_s in (0, 1)]
    loaded = [(2.5, Reading(6, 900)), (3.5, Reading(19, 900)), (4.5, Reading(21, 900, throttling=("heat",)))]
    found = Hardware.of(JetsonSensors(), lockstep + loaded, Rate(50, 0, 1, 50, 0), Rate(300, 2, 5, 300, 0))
    assert (found.watts, found.joules_per_frame, found.gpu_mhz, found.throttling) == (20, 0.2, 300, ["heat"])


def test_a_profile_on_a_jetson(root, simulated_gpu, monkeypatch):
    monkeypatch.setattr("edge_yolo.profiling.profiler._POWER_S", 0.6)
    write_files(root, BOARDS["orin nano"].files | {"etc/nv_tegra_release": "# R36 (release), REVISION: 4.3"})
    result = edge_yolo.profile(small_model_path(), picture(), frames=2, precision="fp32")
    figures = result.figures
    assert figures.hardware.joules_per_frame == pytest.approx(10 / figures.throughput_fps, rel=1e-3)
    assert summary.facts(figures)["power"].startswith("10.0 W")
    assert "306 of 918 MHz. `sudo jetson_clocks`" in " ".join(figures.advice)
    assert "The power mode is 15W" in " ".join(figures.advice)
    assert "Power, in watts" in result.to_html()
    counters = [event for event in result.to_trace()["traceEvents"] if event["name"] == "W"]
    assert {event["args"]["value"] for event in counters} == {10}


def test_nvml_is_asked_about_the_card_that_cuda_uses(simulated_gpu, monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    calls = []
    for name, answer in {
        "nvmlInit": lambda: calls.append("init"),
        "nvmlShutdown": lambda: calls.append("shutdown"),
        "nvmlDeviceGetHandleByPciBusId": calls.append,
        "nvmlDeviceGetEnforcedPowerLimit": lambda _: 450_000,
        "nvmlDeviceGetMaxClockInfo": lambda *_: 2520,
        "nvmlDeviceGetClockInfo": lambda *_: 1200,
        "nvmlDeviceGetPowerUsage": lambda _: 123_500,
        "nvmlDeviceGetTemperature": unsupported,
        "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(used=2_000_000_000),
        "nvmlDeviceGetCurrentClocksEventReasons": lambda _: 0x1 | 0x4,  # idle, and the power cap
    }.items():
        monkeypatch.setattr(pynvml, name, answer)
    result = edge_yolo.profile(small_model_path(), picture(), frames=2, precision="fp32")
    assert calls == ["init", "0000:65:00.0", "shutdown"]
    assert {reading for _, reading in result.readings} == {
        Reading(123.5, 1200, memory_mb=2000, throttling=("the power limit",))
    }
    assert result.figures.hardware.power_mode == "450 W limit"
    assert "nvidia-smi -q -d POWER" in " ".join(result.figures.advice)
