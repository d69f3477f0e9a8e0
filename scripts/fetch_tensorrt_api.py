#!/usr/bin/env python3
"""Record the Python API of each supported TensorRT, for tests/backends/gpu/engine/test_api_surface.py.

The bindings wheels are about 1 MB each, and import against empty stand-ins for TensorRT's libraries. Each
one's names and signatures go to .cache/tensorrt-api/NAME.json. Needs pip, gcc and binutils.
"""

import ctypes
import importlib
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / ".cache" / "tensorrt-api"
WHEELS = {
    "10.3": "tensorrt-cu12-bindings==10.3.0",
    "10.16": "tensorrt-cu12-bindings==10.16.1.11",
    "11": "tensorrt-cu13-bindings==11.4.0.106",
    "rtx": "tensorrt-rtx-cu13-bindings==1.7.1.116",
}


def output_of(*command: str | Path, text: str = "") -> str:
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def load_stand_ins(extension: Path, scratch: Path) -> None:
    undefined = re.findall(r" U (\w+)$", output_of("nm", "-D", "-u", extension), re.MULTILINE)
    source = "".join(f"void {name}(void) {{}}" for name in undefined if not re.match("_?Py", name))
    for soname in re.findall(r"NEEDED.*\[(lib(?:nv|tensorrt).*)\]", output_of("readelf", "-d", extension)):
        flags = "-xc", "-shared", "-fPIC", f"-Wl,-soname,{soname}"
        output_of("gcc", *flags, "-o", scratch / soname, "-", text=source)
        ctypes.CDLL(str(scratch / soname), ctypes.RTLD_GLOBAL)


def describe(owner: object, prefix: str = "") -> dict[str, list[str]]:
    """Every public dotted name, with the signatures of those that can be called."""
    api = {}
    for name in dir(owner):
        if name.startswith("_") and name not in ("__init__", "__version__"):
            continue
        member = getattr(owner, name)
        text = getattr(member, "__doc__", None) or ""
        api[prefix + name] = re.findall(rf"^\s*(?:\d+\. )?{name}\((.*)\) ->", text, re.MULTILINE)
        if isinstance(member, type) and prefix.count(".") < 2:
            api |= describe(member, f"{prefix}{name}.")
    return api


def record(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        download = "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest"
        output_of(sys.executable, *download, scratch, WHEELS[name])
        with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
            wheel.extractall(scratch)
        extension = next(scratch.glob("*_bindings/tensorrt*.so"))
        load_stand_ins(extension, scratch)
        sys.path.insert(0, folder)
        api = describe(importlib.import_module(extension.parent.name))
    FOLDER.mkdir(parents=True, exist_ok=True)
    partial = FOLDER / f"{name}.partial"
    partial.write_text(json.dumps(api))
    partial.replace(FOLDER / f"{name}.json")


def record_or_explain(name: str) -> str:
    try:
        record(name)
    except (subprocess.CalledProcessError, OSError, ImportError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[-1]
        return f"TensorRT {name}: not recorded, so its tests will skip, or fail in CI. {cause}"
    return f"TensorRT {name}: recorded"


if __name__ == "__main__":
    for wanted in WHEELS:
        if not (FOLDER / f"{wanted}.json").exists():
            with ProcessPoolExecutor(1) as fresh:  # one process cannot hold two versions
                print(fresh.submit(record_or_explain, wanted).result(), file=sys.stderr)
