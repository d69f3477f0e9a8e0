#!/usr/bin/env bash
# Tests and times the GPU path on this machine's GPU, and writes a report. Exits 1 if any step fails.
# Usage: check_gpu.sh [MODEL]      MODEL is timed end to end (default: demo)
#   PYTHON          an interpreter with edge-yolo[gpu,test] (default: .venv/bin/python, else python3)
#   REPORT          the report's path (default: reports/gpu.md); the full log goes beside it
#   ROUNDS          how often each benchmark repeats (default: 200)
#   PYTEST_ADDOPTS  narrows the tests, as in "-k letterbox"
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
[[ -n ${PYTHON:-} || -x $python ]] || python=python3
report=${REPORT:-$root/reports/gpu.md}
log=${report%.md}.log
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

# Without this, the tests would use the simulated GPU, pass, and say nothing about the hardware.
gpu=$("$python" -c '
from edge_yolo.core.errors import EdgeYoloError
from edge_yolo.backends.gpu.cuda.device import Device
try:
    print(Device().name)
except EdgeYoloError as error:
    raise SystemExit(f"check_gpu: {error}")
') || exit 2
mkdir -p "$(dirname "$report")" && : >"$log" || exit 2
output=$(mktemp)
trap 'rm -f "$output"' EXIT
failed=()

say() { printf '%s\n\n' "$1" | tee -a "$report"; }

# step TITLE COMMAND...: the report gets the verdict and the end of the output.
step() {
    local title=$1 verdict=passed
    shift
    echo "Running: $title" >&2
    "$@" >"$output" 2>&1 || { verdict=FAILED && failed+=("$title"); }
    cat "$output" >>"$log"
    say "## $title: $verdict"
    say "$(tail -n 25 "$output" | sed 's/^/    /')"
}

: >"$report"
say "# edge-yolo on $gpu"
say "$(date -u +%FT%TZ), commit $(git -C "$root" describe --always --dirty 2>/dev/null || echo unknown)."
[[ $gpu != Simulated* ]] || say "**This is the simulation, not hardware.** It checks this script's own logic."
say "## Machine"
say "$({
    "$python" -m edge_yolo doctor
    nvidia-smi --query-gpu=name,driver_version,power.limit,clocks.max.sm --format=csv
} 2>/dev/null | sed 's/^/    /')"

pytest=("$python" -m pytest -q --color=no -p no:cacheprovider --maxprocesses 8)
kernel_tests=("$root"/tests/backends/gpu/cuda/test_*_kernel*.py "$root/tests/backends/gpu/test_tasks.py")
backend_tests=("$root"/tests/backends/{test_contract,gpu/test_{backend,device_frames,exit,real_photos}}.py)
step "Kernels against NumPy and OpenCV" "${pytest[@]}" -n auto "${kernel_tests[@]}"
step "The backend and the plugin, with ONNX Runtime in TensorRT's place" "${pytest[@]}" -n auto \
    "${backend_tests[@]}" "$root/tests/backends/gpu/engine/test_plugin.py"
if "$python" -c 'from edge_yolo.backends.gpu.engine.bindings import installed_module; exit(not installed_module())'; then
    step "TensorRT engines, in FP32, FP16 and INT8" "${pytest[@]}" "$root/tests/gpu"
else
    say "## TensorRT engines: not run, since TensorRT is not installed"
fi

sanitizer=$(PATH=${CUDA_HOME:-/usr/local/cuda}/bin:$PATH command -v compute-sanitizer)
for tool in memcheck racecheck; do
    if [[ -z $sanitizer ]]; then
        say "## compute-sanitizer $tool: not run, since it is not installed"
        continue
    fi
    # The tests make one driver call fail on purpose, which is not the sanitizer's business.
    step "compute-sanitizer $tool" "$sanitizer" --tool "$tool" --error-exitcode 1 --report-api-errors no \
        "${pytest[@]}" "${kernel_tests[@]}"
done

say "## Benchmarks"
"$python" "$root/scripts/benchmark_gpu.py" --rounds "${ROUNDS:-200}" -- "${1:-demo}" 2>"$output" | tee -a "$report" ||
    { failed+=("Benchmarks") && say "$(tail -n 25 "$output" | sed 's/^/    /')"; }
cat "$output" >>"$log"

if ((${#failed[@]})); then
    say "## Result: FAILED$(printf '\n- %s' "${failed[@]}")"
else
    say "## Result: every step that ran passed"
fi
echo "The report is $report, and the full log is $log." >&2
((${#failed[@]} == 0))
