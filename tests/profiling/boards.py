"""The files that each Jetson's kernel shows, with made-up readings. `watts` is worked out by hand."""

from typing import NamedTuple

_MODES = """# < POWER_MODEL ID=id_num NAME=mode_name >
< POWER_MODEL ID=0 NAME=MAXN >
< POWER_MODEL ID=1 NAME=15W >
< POWER_MODEL ID=2 NAME=MAXN_SUPER >
"""


class Board(NamedTuple):
    files: dict
    watts: float
    rails: str
    mode: str


def _ina3221(number, *rails):
    files = {"name": "ina3221", "in7_label": "sum of shunt voltages", "in7_input": 900, "curr4_input": 7000}
    for channel, (label, millivolts, milliamps) in enumerate(rails, 1):
        files |= {f"in{channel}_label": label, f"in{channel}_input": millivolts}
        files[f"curr{channel}_input"] = milliamps
    return {f"sys/class/hwmon/hwmon{number}/{name}": value for name, value in files.items()}


def _board(model, mode, gpu, other_clock):
    return {
        "proc/device-tree/model": f"{model}\0",
        "proc/device-tree/compatible": "nvidia,tegra234\0",
        "proc/meminfo": "MemTotal: 8000000 kB\nMemFree: 100 kB\nMemAvailable: 7000000 kB",
        "var/lib/nvpmodel/status": f"pmode:000{mode}",
        "etc/nvpmodel.conf": _MODES,
        f"sys/class/devfreq/{gpu}/cur_freq": 306_000_000,
        f"sys/class/devfreq/{gpu}/max_freq": 918_000_000,
        f"sys/class/devfreq/{other_clock}/cur_freq": 3_000_000_000,
        f"sys/class/devfreq/{other_clock}/max_freq": 3_000_000_000,
        "sys/devices/system/cpu/cpufreq/policy0/scaling_cur_freq": 729_600,
        "sys/devices/system/cpu/cpufreq/policy4/scaling_cur_freq": 1_510_400,
        "sys/class/thermal/thermal_zone0/type": "cpu-thermal",
        "sys/class/thermal/thermal_zone0/temp": 51_500,
        "sys/class/thermal/thermal_zone1/type": "gpu-thermal",  # powered down, so it has no reading
        "sys/class/thermal/thermal_zone2/type": "iwlwifi_1",
        "sys/class/thermal/thermal_zone2/temp": 70_000,
        "sys/class/thermal/cooling_device0/type": f"devfreq-{gpu}",
        "sys/class/thermal/cooling_device0/cur_state": 0,
        "sys/class/thermal/cooling_device1/type": "pwm-fan",
        "sys/class/thermal/cooling_device1/cur_state": 2,
        "sys/class/thermal/cooling_device2/type": "hot-surface-alert",
        "sys/class/thermal/cooling_device2/cur_state": 1,
        "sys/class/hwmon/hwmon0/name": "soctherm_oc",
        "sys/class/hwmon/hwmon0/oc3_event_cnt": 379,
    }


BOARDS = {
    "orin nano": Board(
        _board("NVIDIA Jetson Orin Nano Developer Kit", 1, "17000000.gpu", "15340000.vic")
        | _ina3221(1, ("VDD_IN", 5000, 2000), ("VDD_CPU_GPU_CV", 5000, 800), ("VDD_SOC", 5000, 400)),
        10.0,
        "VDD_IN",
        "15W",
    ),
    "orin nx": Board(
        _board("NVIDIA Jetson Orin NX", 2, "17000000.ga10b", "15480000.nvdec")
        | _ina3221(3, ("VDD_IN", 19000, 1000), ("VDD_CPU_GPU_CV", 19000, 400), ("VDD_SOC", 19000, 200)),
        19.0,
        "VDD_IN",
        "MAXN_SUPER",
    ),
    "agx orin": Board(
        _board("NVIDIA Jetson AGX Orin Developer Kit", 0, "17000000.gpu", "15340000.vic")
        | _ina3221(1, ("VDD_GPU_SOC", 20000, 1000), ("VDD_CPU_CV", 20000, 250), ("VIN_SYS_5V0", 5000, 1200))
        | _ina3221(2, ("NC", 5000, 5), ("VDDQ_VDD2_1V8AO", 5000, 400), ("NC", 5000, 5)),
        31.0,
        "VDD_GPU_SOC + VDD_CPU_CV + VIN_SYS_5V0",
        "MAXN",
    ),
    "thor": Board(
        _board("NVIDIA Jetson AGX Thor Developer Kit", 7, "gpu-gpc-0", "gpu-nvd-0")
        | _ina3221(6, ("VDD_GPU", 20000, 1500), ("VDD_CPU_SOC_MSS", 20000, 700), ("VIN_SYS_5V0", 5000, 2000))
        | {"sys/class/hwmon/hwmon5/name": "ina238", "sys/class/hwmon/hwmon5/power1_input": 62_500_000},
        62.5,
        "VIN",
        "mode 7",
    ),
}


def write_files(root, files):
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")
