#!/usr/bin/env bash
# Makes or updates .cache/jetpack6/bin/python: JetPack's Python and packages, on an emulated Jetson CPU.
# Needs qemu-user-static and micromamba.
#   JETPACK  6 (the default), or 7 for .cache/jetpack7
#   VENV     an environment that test_setup.sh has made, for its uv (default: .venv)
set -euo pipefail
cd "$(dirname "$0")/.."
fail() { echo "$1; see docs/testing.md" >&2 && exit 1; }

case ${JETPACK:=6} in
6) version=3.10 numpy='numpy==1.26.*' ;;
7) version=3.12 numpy=numpy ;;
*) fail "JETPACK is $JETPACK, not 6 or 7" ;;
esac
for program in qemu-aarch64-static micromamba; do
    command -v $program >/dev/null || fail "$program is missing"
done

arm=$PWD/.cache/jetpack$JETPACK
base=$arm/base
sysroot=$base/aarch64-conda-linux-gnu/sysroot
[ -x "$base/bin/python$version" ] || micromamba create --quiet --yes --prefix "$base" --platform linux-aarch64 \
    --channel conda-forge "python=$version" sysroot_linux-aarch64 libstdcxx-ng >/dev/null

# qemu looks for each file in the sysroot first. Recent ONNX Runtime crashes on the host's own cpuinfo.
mkdir -p "$sysroot/proc" "$arm/bin"
for ((core = 0; core < $(nproc --all); core++)); do
    printf '%s\t: %s\n' processor $core Features 'fp asimd crc32 atomics fphp asimdhp asimdrdm asimddp' \
        'CPU implementer' 0x41 'CPU architecture' 8 'CPU variant' 0x4 'CPU part' 0xd0b 'CPU revision' 1
    echo
done >"$sysroot/proc/cpuinfo"

# A virtual environment whose python starts the emulator, so that the tests' own subprocesses are Arm too.
# The Cortex-A76 has the instructions of Orin's A78AE that libraries look for: FP16 and dot products.
echo "home = $base/bin" >"$arm/pyvenv.cfg"
cat >"$arm/bin/python" <<END
#!/bin/sh
exec qemu-aarch64-static -cpu cortex-a76 -L "$sysroot" -E LD_LIBRARY_PATH="$base/lib:$sysroot/lib64" \\
    -0 "$arm/bin/python" "$base/bin/python$version" "\$@"
END
chmod +x "$arm/bin/python"

host=${VENV:-.venv}/bin/python
"$host" -m uv pip install --quiet --python "$host" --target "$arm/lib/python$version/site-packages" \
    --python-version "$version" --python-platform aarch64-manylinux_2_34 --editable '.[test]' "$numpy"
