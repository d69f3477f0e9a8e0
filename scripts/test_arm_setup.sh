#!/usr/bin/env bash
# Makes or updates .cache/arm/bin/python: JetPack 6's Python and packages, on an emulated Jetson CPU.
# Needs qemu-user-static and micromamba.
#   VENV          an environment that test_setup.sh has made, for its uv (default: .venv)
#   ARM_PACKAGES  requirements in place of JetPack 6's "numpy==1.26.*"
set -euo pipefail
cd "$(dirname "$0")/.."
arm=$PWD/.cache/arm
base=$arm/base
sysroot=$base/aarch64-conda-linux-gnu/sysroot

for program in qemu-aarch64-static micromamba; do
    command -v $program >/dev/null || { echo "$program is missing; see docs/testing.md" >&2 && exit 1; }
done
[ -x "$base/bin/python3.10" ] || micromamba create --quiet --yes --prefix "$base" --platform linux-aarch64 \
    --channel conda-forge python=3.10 sysroot_linux-aarch64 libstdcxx-ng >/dev/null

# A virtual environment whose python starts the emulator, so that the tests' own subprocesses are Arm too.
# The Cortex-A76 has the instructions of Orin's A78AE that libraries look for: FP16 and dot products.
mkdir -p "$arm/bin"
echo "home = $base/bin" >"$arm/pyvenv.cfg"
cat >"$arm/bin/python.new" <<END
#!/bin/sh
exec qemu-aarch64-static -cpu cortex-a76 -L "$sysroot" -E LD_LIBRARY_PATH="$base/lib:$sysroot/lib64" \\
    -0 "$arm/bin/python" "$base/bin/python3.10" "\$@"
END
chmod +x "$arm/bin/python.new"
mv "$arm/bin/python.new" "$arm/bin/python"

read -ra packages <<<"${ARM_PACKAGES:-numpy==1.26.*}"
host=${VENV:-.venv}/bin/python
"$host" -m uv pip install --quiet --python "$host" --target "$arm/lib/python3.10/site-packages" \
    --python-version 3.10 --python-platform aarch64-manylinux_2_35 --editable '.[test]' "${packages[@]}"
