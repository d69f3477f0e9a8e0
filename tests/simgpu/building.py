"""Compiling the simulated driver, once for each version of its source."""

import hashlib
import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import platformdirs
from filelock import FileLock

from edge_yolo.backends.gpu.cuda.compiler import USUAL_TOOLKIT, find_nvcc

HERE = Path(__file__).parent
# Looked up on import, before any test has changed the environment.
REAL_NVCC = find_nvcc()
CACHE = Path(platformdirs.user_cache_dir("edge-yolo-tests"))


def cuda_headers():
    toolkits = [*([REAL_NVCC.resolve().parents[1]] if REAL_NVCC else []), USUAL_TOOLKIT]
    return next((root / "include" for root in toolkits if (root / "include/cuda.h").is_file()), None)


def missing_parts():
    needs = {
        "g++": shutil.which("g++"),
        "the CUDA headers": cuda_headers(),
        "pycuda": importlib.util.find_spec("pycuda"),
    }
    return [name for name, found in needs.items() if not found]


def driver_folder():
    """The folder that holds the stand-in libcuda.so.1, and later the kernels compiled against it."""
    header = (cuda_headers() / "cuda.h").read_bytes()
    sources = sorted((HERE / "driver").iterdir())
    folder = CACHE / hashlib.sha256(b"".join([header, *map(Path.read_bytes, sources)])).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "driver.lock"):
        if not (folder / "libcuda.so.1").exists():
            _compile([path for path in sources if path.suffix == ".cpp"], folder)
    return folder


def surface_library():
    """The stand-in for NVIDIA's libnvbufsurface, which lies on the simulated driver."""
    source, folder = HERE / "video/nvbufsurface.cpp", driver_folder()
    library = folder / f"nvbufsurface-{hashlib.sha256(source.read_bytes()).hexdigest()[:16]}.so"
    with FileLock(folder / "driver.lock"):
        if not library.exists():
            options = ["-std=gnu++17", "-shared", "-fPIC", "-I", cuda_headers(), "-L.", "-l:libcuda.so.1"]
            naming = ["-Wl,-soname,libnvbufsurface.so.1.0.0", "-o", "partial"]
            subprocess.run(["g++", source, *options, *naming], cwd=folder, check=True)
            (folder / "partial").rename(library)
    return library


def _compile(sources, folder):
    # pycuda will not load unless every call that it links to exists.
    include = ["-I", str(cuda_headers())]
    declarations = subprocess.check_output(
        ["g++", "-E", "-P", *include, "-xc", "-"], input="#include <cuda.h>", text=True
    )
    names = {
        *re.findall(r"CUresult\s+(cu\w+)", declarations),
        "cuProfilerInitialize",
        "cuProfilerStart",
        "cuProfilerStop",
    }
    (folder / "unsupported.cpp").write_text(
        "".join(
            f'extern "C" __attribute__((weak)) int {name}() {{ return 801; }}\n' for name in sorted(names)
        )
    )
    (folder / "driver.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
    # Fortification forbids a longjmp to another stack, which is how CUDA threads take turns.
    options = [
        "-std=c++17",
        "-O2",
        "-U_FORTIFY_SOURCE",
        "-fcf-protection=none",
        "-w",
        "-shared",
        "-fPIC",
        "-pthread",
    ]
    linking = ["-Wl,-soname,libcuda.so.1,-Bsymbolic-functions", "-o", "partial", "-ldl"]
    subprocess.run(
        ["g++", *options, *include, "driver.cpp", "unsupported.cpp", *linking], cwd=folder, check=True
    )
    (folder / "partial").rename(folder / "libcuda.so.1")
