"""What to try, given where the time went."""

from collections.abc import Iterator, Mapping
from typing import Any

from edge_yolo.profiling.figures import Figures, Hardware

_WORTH_A_WORD = 0.25  # of the time
_SAGGING = 0.85  # of the top clock
_RAGGED = 2.0  # p99 over p50

_FOR_STAGE = {
    "decode": "Reading frames is costly. Use a smaller stream or smaller pictures; the network sees few of "
    "their pixels. In `detect`, reading overlaps inference, so it costs latency more than throughput.",
    "queue": "Frames wait for the detector. Use a lower frame rate or fewer cameras, or speed up the rest.",
    "upload": "Pass NV12 or I420 frames, which are half of BGR's size, smaller frames, or frames that are "
    "already on the GPU.",
    "letterbox": "Capture at a size nearer to the network's, so that less is resized.",
    "box_decode": "Decoding grows with the candidates. Raise --conf, or use --no-multi-label.",
    "nms": "NMS has many candidates. Raise --conf, lower --max-det, or use an NMS-free model such as YOLO26.",
    "extras": "Masks and keypoints are computed for each kept box. Raise --conf or lower --max-det.",
    **dict.fromkeys(
        ("download", "rescale"),
        "Each detection is mapped back to the frame. Raise --conf or lower --max-det.",
    ),
    "merge": "The tiles give many boxes to merge. Raise --conf, or use a larger --tile.",
}
_FOR_THROTTLING = {
    "heat": "The clocks were cut because of heat. Improve the cooling, or choose a lower power mode.",
    "over-current": "The clocks were cut because of over-current. Check the power supply, or choose a lower "
    "power mode.",
    "the power limit": "The GPU ran at its power limit. `nvidia-smi -q -d POWER` shows if that can rise.",
}


def advice(figures: Figures, keywords: Mapping[str, Any], on_gpu: bool) -> list[str]:
    """For the bottleneck first. `keywords` are the Detector's."""
    lines: list[str] = []
    for stage in sorted(figures.stages.keys() - {"total"}, key=figures.share, reverse=True):
        if stage == figures.bottleneck or figures.share(stage) >= _WORTH_A_WORD:
            lines += _for_network(keywords, on_gpu) if stage == "network" else [_FOR_STAGE[stage]]
    if figures.dropped:
        lines.append(
            f"{figures.dropped} of {figures.captured} frames were dropped. Lower the frame rate to under "
            f"{figures.throughput_fps:.3g} a second in all, or make the slowest stage faster."
        )
        if on_gpu and len(figures.sources) > 1 and not keywords.get("batch"):
            lines.append("--batch lets several cameras share one run of the network.")
    if figures.hardware:
        lines += _for_hardware(figures.hardware, on_gpu)
    total = figures.stages["total"]
    if total.p99_ms > _RAGGED * total.p50_ms:
        lines.append(
            f"The slowest frames take {total.p99_ms / total.p50_ms:.1f} times the median. Look for other "
            "programs on this machine, and for frames of other sizes; --trace shows each frame."
        )
    return lines


def _for_network(keywords: Mapping[str, Any], on_gpu: bool) -> Iterator[str]:
    if keywords.get("tile"):
        yield "Each tile is a run of the network. A larger --tile makes fewer."
    elif keywords.get("fit") is False:
        yield "Leave out --no-fit, so that the network does not run on padding."
    if on_gpu and keywords.get("precision") == "fp32":
        yield "Use --precision fp16."
    elif on_gpu and keywords.get("precision") != "int8":
        yield "If the engine is not INT8 yet, try `edge-yolo build --precision int8 --calib IMAGES`."
    elif not on_gpu and keywords.get("precision") in ("fp16", "int8"):
        yield "Leave out --precision: on the CPU it shows an engine's accuracy, and is not meant for speed."
    yield "Try a smaller --imgsz or a smaller model, and see what that costs with `edge-yolo eval`."


def _for_hardware(hardware: Hardware, on_gpu: bool) -> Iterator[str]:
    yield from (_FOR_THROTTLING[cause] for cause in hardware.throttling)
    clock, top = hardware.gpu_mhz, hardware.gpu_max_mhz
    if on_gpu and clock and top and clock < _SAGGING * top and not hardware.throttling:
        cure = "sudo jetson_clocks" if hardware.is_jetson else f"sudo nvidia-smi -lgc {top:.0f}"
        yield f"The GPU ran at {clock:.0f} of {top:.0f} MHz. `{cure}` holds the clock up, for more power."
    if hardware.is_jetson and hardware.power_mode and not hardware.power_mode.startswith("MAXN"):
        yield f"The power mode is {hardware.power_mode}. `sudo nvpmodel -p --verbose` lists the others."
