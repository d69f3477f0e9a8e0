#!/usr/bin/env bash
# Runs the README's first command on a fresh clone of HEAD, then deletes the clone's sources and uses what
# was installed. With nvcc present, that includes compiling the kernels.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet "$(dirname "$0")/.." "$scratch/clone"
cd "$scratch/clone"
export EDGE_YOLO_CACHE=$scratch/cache PIP_QUIET=1

bash -ec "$(grep -m 1 'edge-yolo demo$' README.md)"
ls edge-yolo-demo/*.jpg

rm -r edge_yolo plugins
.venv/bin/edge-yolo inspect demo >/dev/null
if command -v nvcc >/dev/null; then
    .venv/bin/python -c 'from edge_yolo.backends.gpu.cuda.compiler import compiled_kernels; compiled_kernels((8, 7), None)'
    echo "The installed package compiles its kernels."
fi
