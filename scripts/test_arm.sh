#!/usr/bin/env bash
# Runs tests on an emulated Jetson CPU. Arguments go to pytest; test_arm_setup.sh lists the needs and variables.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x "${VENV:-.venv}/bin/python" ] || scripts/test_setup.sh
scripts/test_arm_setup.sh

# With no path given: the tests of arithmetic and media that an emulator gets through in a few minutes.
usual=(
    tests/{accuracy,media,ops,streaming}
    tests/building/precision/test_half.py
    tests/models/onnx/test_{int8_workarounds,session}.py
    tests/backends/test_contract.py
)
# It runs the demo's network on hundreds of frames.
too_slow=tests/streaming/test_counting.py::test_the_demo_belt_is_counted_right_at_30_and_5_fps
export EDGE_YOLO_TEST_DATA=/nonexistent # real models would take hours
unset CI                                # the simulated GPU is not built for Arm, so its tests must be free to skip
exec ".cache/jetpack${JETPACK:-6}/bin/python" -m pytest -m 'not slow and not servers' --deselect "$too_slow" \
    -o "testpaths=${usual[*]}" "$@"
