"""Compiling the CUDA sources in plugins/ on first use."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from edge_yolo.backends.gpu.cuda.driver import newest_cuda_major
from edge_yolo.core.errors import InputError, SetupError
from edge_yolo.core.files import cache_folder, read_bytes, sha256, write_whole
from edge_yolo.core.log import log

USUAL_TOOLKIT = Path("/usr/local/cuda")
# Without fused multiply-adds, the kernels round as the NumPy reference does.
FLAGS = ("-std=c++17", "--fmad=false")


def source_folder() -> Path:
    """plugins/ lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[3]
    return package / "plugins" if (package / "plugins").is_dir() else package.parent / "plugins"


def source_digest(*options: str) -> str:
    """Changes with any CUDA source, flag or option."""
    sources = map(read_bytes, sorted(source_folder().glob("*.cu*")))
    return sha256(b"".join([repr((FLAGS, options)).encode(), *sources]))[:12]


def find_nvcc() -> Path | None:
    """In CUDA_HOME, on PATH, or in the toolkit's usual folder, where JetPack keeps it off PATH."""
    home = os.environ.get("CUDA_HOME")
    folders = [*([f"{home}/bin"] if home else []), *os.get_exec_path(), str(USUAL_TOOLKIT / "bin")]
    found = shutil.which("nvcc", path=os.pathsep.join(folders))
    return Path(found) if found else None


def architecture(compute_capability: tuple[int, int]) -> str:
    return "sm_{}{}".format(*compute_capability)


def release_of(nvcc: Path) -> str | None:
    found = re.search(r"release (\d+\.\d+)", _answer(nvcc, "--version"))
    return found[1] if found else None


def require_driver_for(nvcc: Path) -> None:
    """No driver loads what a later major release of CUDA compiled, and the cache would keep such a file."""
    release, newest = release_of(nvcc), newest_cuda_major()
    if release and newest and int(release.partition(".")[0]) > newest:
        raise SetupError.with_fix(
            f"{nvcc} is from CUDA {release}, and NVIDIA's driver here runs only CUDA {newest}",
            f"Update the driver, or set CUDA_HOME to a CUDA {newest} toolkit.",
        )


def _known_to(nvcc: Path, target: str) -> str:
    """For a GPU later than the toolkit, the nearest earlier PTX, which the driver compiles as it loads."""
    wanted = int(target.removeprefix("sm_"))
    known = map(int, re.findall(r"compute_(\d+)", _answer(nvcc, "--list-gpu-arch")))
    nearest = max((number for number in known if number <= wanted), default=wanted)
    return target if nearest == wanted else f"compute_{nearest}"


def _answer(nvcc: Path, question: str) -> str:
    return subprocess.run([nvcc, question], capture_output=True, text=True, errors="replace").stdout


def compile_source(name: str, target: str, options: Sequence[str]) -> bytes:
    """What nvcc makes of one file in plugins/, for an architecture such as sm_87."""
    nvcc = find_nvcc()
    if nvcc is None:
        raise SetupError(
            f"nvcc, which compiles {name}, is not in CUDA_HOME, on PATH or in {USUAL_TOOLKIT}. Install the "
            "CUDA toolkit (on Jetson: sudo apt install nvidia-cuda-dev), or set CUDA_HOME to its folder."
        )
    require_driver_for(nvcc)
    known = _known_to(nvcc, target)
    if known != target:  # a cubin holds only machine code
        options = ["-fatbin" if option == "-cubin" else option for option in options]
    options = [f"-arch={known}", *options]
    log.info("compiling %s with %s, once", name, nvcc)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        command = [str(nvcc), *FLAGS, *options, "-o", str(output), str(source_folder() / name)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SetupError(
                f"{nvcc} could not compile {name}:\n{done.stderr.strip()[-1500:]}\n"
                "It needs g++, and a CUDA toolkit of 12.0 or later that serves this GPU. CUDA_HOME picks one."
            )
        return output.read_bytes()


def places_for(name: str, beside: Path | None) -> list[Path]:
    """Where a compiled file may be: next to the engine file `beside`, and in the cache."""
    cached = cache_folder("kernels") / name
    return [beside.with_name(name), cached] if beside else [cached]


def kept(name: str, beside: Path | None, make: Callable[[], bytes]) -> Path:
    """A compiled file, made if it is nowhere yet. A copy goes next to `beside`, for machines with no nvcc."""
    first, *others = places_for(name, beside)
    if first.is_file():
        return first
    if not others:
        write_whole(first, make())
        return first
    cached = kept(name, None, make)
    try:
        write_whole(first, read_bytes(cached))
    except InputError:  # an engine on a read-only disk still runs
        return cached
    return first


def compiled_kernels(compute_capability: tuple[int, int], beside: Path | None = None) -> bytes:
    """The kernels' cubin, or their PTX if this GPU is later than the toolkit."""
    target = architecture(compute_capability)
    name = f"edge-yolo-kernels-{target}-{source_digest()}.cubin"
    return read_bytes(kept(name, beside, lambda: compile_source("kernels.cu", target, ["-cubin"])))
