#!/usr/bin/env bash
# Runs the README's first command on a fresh clone of HEAD. Then installs from a wheel, and from a git URL, and
# checks that each runs the demo and serves the whole page outside the checkout. With nvcc, it compiles the kernels.
set -euo pipefail
scratch=$(mktemp -d)
trap 'jobs -p | xargs -r kill; wait; rm -rf "$scratch"' EXIT
clone=$scratch/clone bin=$scratch/clone/.venv/bin
git clone --quiet "$(dirname "$0")/.." "$clone"
cd "$clone"
export EDGE_YOLO_CACHE=$scratch/cache PIP_QUIET=1

bash -ec "$(grep -m 1 'edge-yolo demo$' README.md)"
ls edge-yolo-demo/*.jpg
"$bin/pip" wheel --no-deps --wheel-dir "$scratch" .

# The environment is used again for its dependencies. No install may lean on the clone's files.
mv edge_yolo/service/page/static "$scratch/page-files"
rm -r edge_yolo plugins

check_install() {
    "$bin/pip" uninstall --yes edge-yolo
    "$bin/pip" install "edge-yolo[serve] @ $1"
    cd "$(mktemp -d -p "$scratch")"
    "$bin/edge-yolo" demo >/dev/null
    test -s edge-yolo-demo/demo.jpg

    local port file name
    port=$("$bin/python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    get() { curl --silent --fail --noproxy '*' --max-time 30 "http://127.0.0.1:$port/$1" "${@:2}"; }
    "$bin/edge-yolo" detect demo 'demo://live?fps=5' --serve "$port" >/dev/null &
    get cameras/0.jpg --retry 60 --retry-delay 1 --retry-all-errors --output picture.jpg
    for file in "$scratch"/page-files/*; do
        name=${file##*/}
        get "${name#index.html}" | cmp - "$file"
    done
    kill $!
    wait $!
    echo "Installed from $2, it runs the demo and serves the page with all its files."
}
check_install "file://$(echo "$scratch"/edge_yolo-*.whl)" "a wheel"
check_install "git+file://localhost$clone" "a git URL"

if command -v nvcc >/dev/null; then
    "$bin/python" -c 'from edge_yolo.backends.gpu.cuda.compiler import compiled_kernels; compiled_kernels((8, 7), None)'
    echo "The installed package compiles its kernels."
fi
