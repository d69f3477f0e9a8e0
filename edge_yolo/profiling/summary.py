"""A profile's figures in words, for the terminal and the page alike."""

from edge_yolo.profiling.figures import Figures, Hardware, Layer


def conditions(figures: Figures) -> str:
    shown, hidden = figures.sources[:3], len(figures.sources[3:])
    sources = ", ".join(shown) + (f" and {hidden} more" if hidden else "")
    return (
        f"{figures.frames} frame{'s' * (figures.frames > 1)} of {sources} at {figures.frame_size}, with "
        f"{figures.detections_per_frame:g} detections a frame. Pace: {figures.pace}."
    )


def facts(figures: Figures) -> dict[str, str]:
    change = figures.comparison and f" ({signed(figures.comparison.throughput_fps)})"
    found = {
        "throughput": f"{figures.throughput_fps:.1f} frames a second{change or ''}",
        "dropped": f"{figures.dropped} of {figures.captured} frames",
        "peak memory": _listed((figures.peak_memory_mb, "{:.0f} MB in this process")),
        **(_hardware_facts(figures.hardware) if figures.hardware else {}),
    }
    if figures.comparison:
        found["compared"] = "; ".join(figures.comparison.differences) or "under the same conditions"
    if figures.budget:
        verdict = "met" if figures.budget.met else "MISSED"
        p99_ms = figures.stages["total"].p99_ms
        found["budget"] = f"{verdict}: p99 is {p99_ms:.3f} ms, of {figures.budget.p99_ms:g} ms allowed"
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
