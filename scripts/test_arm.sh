#!/usr/bin/env bash
# Runs tests on an emulated Jetson CPU. Arguments go to pytest; test_arm_setup.sh lists the needs and variables.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x "${VENV:-.venv}/bin/python" ] || scripts/test_setup.sh
scripts/test_arm_setup.sh
unset CI # the simulated GPU is not built for the emulator, so its tests must be free to skip
exec ".cache/jetpack${JETPACK:-6}/bin/python" -m pytest -m 'not slow and not servers' "$@"
