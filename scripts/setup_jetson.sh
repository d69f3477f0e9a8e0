#!/usr/bin/env bash
# Install edge-yolo from this checkout on a Jetson with JetPack 6.1 or later, JetPack 7 included.
#
#   scripts/setup_jetson.sh [--dry-run] [VENV]
#
# VENV defaults to .venv in the checkout. Run it as yourself: it calls sudo only for missing apt packages.
# It is safe to run again. --dry-run prints the commands and changes nothing.
set -euo pipefail

root=${EDGE_YOLO_SYSROOT:-} # tests point this at a mock file system
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$root/usr/bin/python3 # TensorRT's bindings are built for this interpreter alone
cuda=${CUDA_HOME:-$root/usr/local/cuda}
venv=$checkout/.venv
dry_run=false

fail() {
    echo "setup_jetson.sh: $*" >&2
    exit 2
}

run() {
    echo "+$(printf ' %q' "$@")" >&2
    $dry_run || "$@"
}

as_root() {
    if [[ $(id -u) == 0 ]]; then run "$@"; else run sudo "$@"; fi
}

installed() {
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

# Prints the major release of Jetson Linux: 36 is JetPack 6, and 38 and later are JetPack 7.
jetson_linux() {
    local file=$root/etc/nv_tegra_release pattern='R([0-9]+) .*REVISION: ([0-9]+)'
    # pycuda is compiled as it is installed, and finds the toolkit only through nvcc on PATH.
    [[ -r $file ]] || fail "this is not a Jetson: there is no $file. On a desktop, install the CUDA toolkit" \
        "and run: PATH=$cuda/bin:\$PATH pip install '.[gpu]' tensorrt"
    [[ $(head -n 1 "$file") =~ $pattern ]] || fail "$file names no release. Reinstall nvidia-l4t-core."
    local major=${BASH_REMATCH[1]} minor=${BASH_REMATCH[2]}
    if ((major < 36 || (major == 36 && minor < 4))); then
        fail "Jetson Linux $major.$minor has no TensorRT 10.3. Upgrade the board to JetPack 6.1 or later."
    fi
    echo "$major"
}

check_venv() {
    [[ -e $venv ]] || return 0
    if [[ ! -f $venv/pyvenv.cfg ]]; then
        [[ -d $venv && -z $(ls -A "$venv") ]] || fail "$venv is not a virtual environment. Name another folder."
    elif ! grep -qix 'include-system-site-packages *= *true' "$venv/pyvenv.cfg" ||
        ! grep -qxF "home = $(dirname "$python")" "$venv/pyvenv.cfg"; then
        fail "$venv cannot see JetPack's TensorRT: it was not made by $python with --system-site-packages." \
            "Remove it, or name another folder."
    fi
}

install_system_packages() {
    local package missing=()
    for package in build-essential python3-dev python3-venv python3-gi gir1.2-gst-plugins-base-1.0; do
        installed "$package" || missing+=("$package")
    done
    "$python" -c 'import tensorrt' 2>/dev/null || missing+=(nvidia-tensorrt-dev python3-libnvinfer)
    [[ -x $cuda/bin/nvcc && -f $cuda/include/cuda.h ]] || missing+=(nvidia-cuda-dev)
    ((${#missing[@]})) || return 0
    as_root apt-get update
    as_root apt-get install --yes "${missing[@]}"
    # JetPack 6's TensorRT links to this library, and some of its images leave the package out.
    if ((release == 36)) && [[ $("$python" -c 'import tensorrt' 2>&1) == *libnvdla_compiler* ]]; then
        as_root apt-get install --yes nvidia-l4t-dla-compiler
    fi
}

for argument in "$@"; do
    case $argument in
    --dry-run) dry_run=true ;;
    -h | --help) sed -n '2,7s/^# \?//p' "${BASH_SOURCE[0]}" && exit ;;
    -*) fail "unknown option $argument. See --help." ;;
    *) venv=$argument ;;
    esac
done
[[ -z ${SUDO_USER:-} || $(id -u) != 0 ]] || fail "run this without sudo, or root will own the environment."

release=$(jetson_linux)
check_venv
install_system_packages

pins=()
((release > 36)) || pins=('numpy<2') # JetPack 6's own packages are built for NumPy 1

[[ -x $venv/bin/pip ]] || run "$python" -m venv --system-site-packages "$venv"
run "$venv/bin/python" -m pip install --upgrade pip
# pycuda is compiled here, and finds the toolkit through nvcc, which JetPack keeps off PATH.
export PATH=$cuda/bin:$PATH CUDA_ROOT=$cuda
run "$venv/bin/python" -m pip install "${checkout}[gpu,mqtt,serve,track]" "${pins[@]}"
run "$venv/bin/edge-yolo" doctor

$dry_run || printf '\nReady. Next:\n  source %q\n  edge-yolo doctor --self-test\n' "$venv/bin/activate"
