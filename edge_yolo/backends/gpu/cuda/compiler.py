"""Compiling the CUDA sources in plugins/ on first use."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from edge_yolo.backends.gpu.cuda.device import newest_cuda_major
from edge_yolo.core.cache import Entry, read_verified, write_with_checksum
from edge_yolo.core.errors import InputError, SetupError
from edge_yolo.core.files import read_bytes, sha256
from edge_yolo.core.log import log

USUAL_TOOLKIT = Path("/usr/local/cuda")
OLDEST_CUDA = (11, 7)  # the first with __grid_constant__
# Without fused multiply-adds, the kernels round as the NumPy reference does.
FLAGS = ("-std=c++17", "--fmad=false")


def source_folder() -> Path:
    """plugins/ lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[3]
    return package / "plugins" if (package / "plugins").is_dir() else package.parent / "plugins"


def source_digest(*options: str) -> str:
    """Changes with any CUDA source, flag or option."""
    sources = [read_bytes(path) for path in sorted(source_folder().glob("*.cu*"))]
    if not sources:
        raise SetupError(f"{source_folder()} holds no CUDA source. Install edge-yolo again.")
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


def require_usable(nvcc: Path) -> None:
    release, newest = release_of(nvcc), newest_cuda_major()
    if release and tuple(map(int, release.split("."))) < OLDEST_CUDA:
        raise SetupError.with_fix(
            f"{nvcc} is from CUDA {release}, which cannot compile the kernels",
            "Install CUDA {}.{} or later, and set CUDA_HOME to it.".format(*OLDEST_CUDA),
        )
    # No driver loads what a later major release of CUDA compiled, and the cache would keep such a file.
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
    require_usable(nvcc)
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
                "It needs g++, and a CUDA toolkit that serves this GPU. CUDA_HOME picks one."
            )
        return output.read_bytes()


class Compiled(NamedTuple):
    content: bytes
    path: Path | None  # None: no folder could be written


def compiled(name: str, beside: Path | None, make: Callable[[], bytes]) -> Compiled:
    """Made only if no sound copy exists. One goes next to the engine `beside`, for machines with no nvcc.

    `name` holds the digest of the sources.
    """
    copy = beside.with_name(name) if beside else None
    if copy and (found := read_verified(copy)):
        return Compiled(bytes(found), copy)
    entry = Entry("kernels", [], maker=name)
    found = entry.read()
    content = bytes(found) if found else make()
    path = entry.path if found or entry.write(content) else None
    if copy:
        with suppress(InputError):  # an engine on a read-only disk still runs
            write_with_checksum(copy, content)
            path = copy
    return Compiled(content, path)


def compiled_kernels(compute_capability: tuple[int, int], beside: Path | None = None) -> bytes:
    """The kernels' cubin, or their PTX if this GPU is later than the toolkit."""
    target = architecture(compute_capability)
    name = f"edge-yolo-kernels-{target}-{source_digest()}.cubin"
    return compiled(name, beside, lambda: compile_source("kernels.cu", target, ["-cubin"])).content
