"""Each layer's time in a TensorRT engine."""

from collections import defaultdict
from contextlib import closing

from edge_yolo.backends.gpu.engine.bindings import load_tensorrt
from edge_yolo.backends.gpu.engine.execution import Engine, Shape


def time_layers(engine: Engine, shape: Shape, rounds: int) -> dict[str, list[float]]:
    """Milliseconds in each round, on what the input buffer holds. The device must be current.

    A profiler makes every run wait and cannot be taken off again, so it gets a context of its own.
    """
    trt, this_round = load_tensorrt(), defaultdict[str, float](float)

    class Listener(trt.IProfiler):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            trt.IProfiler.__init__(self)

        def report_layer_time(self, layer_name: str, ms: float) -> None:
            this_round[layer_name] += ms

    times: dict[str, list[float]] = {}
    listener = Listener()
    with closing(engine.new_context()) as context:
        context.set_shape(shape)
        context.enqueue(engine.stream)  # TensorRT sets itself up on the first run
        engine.stream.wait()
        context.raw.profiler = listener
        for _ in range(rounds):
            this_round.clear()
            context.enqueue(engine.stream)
            engine.stream.wait()
            for name, ms in this_round.items():
                times.setdefault(name, []).append(ms)
    return times
