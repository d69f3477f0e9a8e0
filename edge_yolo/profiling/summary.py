"""A profile's figures in words, with what to try next, for the terminal and the page alike."""

from collections.abc import Iterator

from edge_yolo.core.options import Options
from edge_yolo.profiling import service_summary
from edge_yolo.profiling.figures import Figures, Hardware, Layer


def conditions(figures: Figures) -> str:
    shown, hidden = figures.sources[:3], len(figures.sources[3:])
    sources = ", ".join(shown) + (f" and {hidden} more" if hidden else "")
    cameras = f", from each of {figures.camera_count} cameras" if (figures.camera_count or 0) > 1 else ""
    cameras = ", from one camera" if figures.camera_count == 1 else cameras
    return (
        f"{figures.frames} frame{'s' * (figures.frames > 1)} of {sources} at {figures.frame_size}, with "
        f"{figures.detections_per_frame:g} detections a frame. Pace: {figures.pace}{cameras}."
    )


def verdict(figures: Figures) -> list[str]:
    """What a reader wants first, the headline leading."""
    total, budget, comparison = figures.stages["total"], figures.budget, figures.comparison
    lines = [f"A frame takes {total.p50_ms:.1f} ms, and {total.p99_ms:.1f} ms at p99."]
    if budget:
        outcome = "met" if budget.met else "MISSED"
        outcome += ", but only by the frames that were not dropped" if budget.met and figures.dropped else ""
        lines = [f"The budget is {outcome}: p99 is {total.p99_ms:.3f} ms, of {budget.p99_ms:g} ms allowed."]
    if figures.falls_behind:
        offered_fps = figures.throughput_fps * figures.captured / figures.frames
        lines.insert(
            bool(budget),
            f"It does not keep up: {figures.dropped / figures.captured:.1%} of the frames were dropped. "
            f"{offered_fps:.1f} arrived each second, and {figures.throughput_fps:.1f} were processed.",
        )
    if figures.service:
        lines += service_summary.verdict(figures, figures.service)
    else:
        lines.append(f"The bottleneck is {bottleneck(figures)}.")
    if figures.sizing:
        lines.insert(bool(budget), service_summary.carried(figures, figures.sizing))
    if comparison:
        change = signed(comparison.stages.get("total", {}).get("p50_ms")) or "an unknown amount"
        lines.append(f"Since the earlier profile, the median has changed by {change}.")
        if comparison.differences:
            lines.append(f"The conditions differ: {'; '.join(comparison.differences)}.")
        if comparison.unrecorded:
            lines.append(f"These may differ, as it did not record them: {', '.join(comparison.unrecorded)}.")
        if not (comparison.differences or comparison.unrecorded):
            lines.append("Both ran under the same conditions.")
    return lines


def facts(figures: Figures) -> dict[str, str]:
    change = figures.comparison and f" ({signed(figures.comparison.throughput_fps)})"
    keeps_up = figures.camera_count and not figures.dropped
    paced = ", which is all that arrived and not the most possible" if keeps_up else ""
    found = {
        "throughput": f"{figures.throughput_fps:.1f} frames a second{change or ''}{paced}",
        "dropped": f"{figures.dropped} of {figures.captured} frames",
        "peak memory": _listed((figures.peak_memory_mb, "{:.0f} MB in this process")),
        **(_hardware_facts(figures.hardware) if figures.hardware else {}),
    }
    return {name: text for name, text in found.items() if text}


def stage_rows(figures: Figures) -> list[list[str]]:
    """A table of text, with its heading."""
    comparison = figures.comparison
    rows = [["stage", "p50 ms", "p95 ms", "p99 ms", "max ms", "share"]]
    rows[0] += ["p50 change", "p99 change"] if comparison else []
    for stage, times in figures.stages.items():
        row = [stage, *(f"{ms:.3f}" for ms in (times.p50_ms, times.p95_ms, times.p99_ms, times.max_ms))]
        row.append("" if stage == "total" else f"{figures.share(stage):.0%}")
        if comparison:
            changes = comparison.stages.get(stage)
            row += [signed(changes[key]) if changes else "new" for key in ("p50_ms", "p99_ms")]
        rows.append(row)
    return rows


def slowest_layers(figures: Figures, count: int) -> list[tuple[Layer, float]]:
    """Each with its share of all the layers' time."""
    total_ms = sum(layer.p50_ms for layer in figures.layers)
    ranked = sorted(figures.layers, key=lambda layer: -layer.p50_ms)[:count]
    return [(layer, layer.p50_ms / total_ms) for layer in ranked if layer.p50_ms]


def bottleneck(figures: Figures) -> str:
    stage = figures.bottleneck
    return (
        f"{stage}, with {figures.stages[stage].p50_ms:.3f} ms, {figures.share(stage):.0%} of the stages' time"
    )


def signed(change: float | None) -> str:
    return "" if change is None else f"{change:+.1%}"


def _hardware_facts(hardware: Hardware) -> dict[str, str]:
    power = _listed((hardware.watts, "{:.1f} W"), (hardware.joules_per_frame, "{:.3g} J a frame"))
    memory = "RAM" if hardware.is_jetson else "GPU memory"
    return {
        "hardware": _listed((hardware.name, "{}"), (hardware.power_mode, "power mode {}")),
        "power": f"{power}, at {hardware.power_source}" if power else "not measured",
        "clocks": _listed(
            (hardware.gpu_mhz, "GPU {:.0f} MHz"),
            (hardware.gpu_max_mhz, "its top {:.0f} MHz"),
            (hardware.cpu_mhz, "CPU {:.0f} MHz"),
        ),
        "temperature": _listed((hardware.temperature_c, "{:.0f} C at most")),
        "throttling": ", ".join(hardware.throttling) or "none seen",
        memory: _listed((hardware.peak_memory_mb, "{:.0f} MB in use at most, by all programs")),
    }


def _listed(*parts: tuple[object, str]) -> str:
    return ", ".join(form.format(value) for value, form in parts if value is not None)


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


def advice(figures: Figures, options: Options, on_gpu: bool) -> list[str]:
    """For the bottleneck first."""
    lines = service_summary.advice(figures.service) if figures.service else []
    for stage in sorted(figures.stages.keys() - {"total"}, key=figures.share, reverse=True):
        if stage == "queue" and figures.service and not figures.falls_behind:
            continue  # cameras take turns
        if stage == figures.bottleneck or figures.share(stage) >= _WORTH_A_WORD:
            lines += _for_network(options, on_gpu) if stage == "network" else [_FOR_STAGE[stage]]
    if figures.falls_behind:
        lines.append(
            f"{figures.dropped} of {figures.captured} frames were dropped. Lower the frame rate to under "
            f"{figures.throughput_fps:.3g} a second in all, or make the slowest stage faster."
        )
        if on_gpu and (figures.camera_count or 0) > 1 and figures.setup and figures.setup.batch == 1:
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


def _for_network(options: Options, on_gpu: bool) -> Iterator[str]:
    if options.tile:
        yield "Each tile is a run of the network. A larger --tile makes fewer."
    elif options.fit is False:
        yield "Leave out --no-fit, so that the network does not run on padding."
    if on_gpu and options.precision == "fp32":
        yield "Use --precision fp16."
    elif on_gpu and options.precision != "int8":
        yield "If the engine is not INT8 yet, try `edge-yolo build --precision int8 --calib IMAGES`."
    elif not on_gpu and options.precision in ("fp16", "int8"):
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
