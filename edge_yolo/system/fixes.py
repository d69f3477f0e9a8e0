"""What to do about each missing piece, on a Jetson and on a desktop."""

from edge_yolo.system import machine

_SETUP_SCRIPT = "scripts/setup_jetson.sh in the edge-yolo checkout"


def tensorrt_fix() -> str:
    if not machine.is_jetson():
        return "Run: pip install tensorrt (or, for a GeForce RTX card: pip install tensorrt-rtx)"
    if (machine.l4t_release() or machine.OLDEST_L4T) < machine.OLDEST_L4T:
        return "Upgrade the board to JetPack 6.1 or later."
    if any(machine.ROOT.glob("usr/lib/python3*/dist-packages/tensorrt")):
        return (
            "JetPack's copy works only in a virtual environment made by /usr/bin/python3 -m venv "
            f"--system-site-packages. Run {_SETUP_SCRIPT}, which makes one."
        )
    return f"Run {_SETUP_SCRIPT}, which installs it with apt."


def tensorrt_import_fix(cause: str) -> str:
    # JetPack 6's TensorRT links to this library, and some of its images leave the package out.
    if "libnvdla_compiler" in cause and _on_jetpack_6():
        return "Run: sudo apt install nvidia-l4t-dla-compiler (for a container, on its host)"
    return tensorrt_fix()


def tensorrt_start_fix(package: str) -> str:
    if machine.is_jetson():
        return "Use the TensorRT that came with this JetPack, and close other programs if memory is short."
    return (
        f"pip's {package} is built for CUDA 13, and needs NVIDIA's driver 580 or later. Update the driver, "
        f"or install {package}-cu12 in its place, in a new virtual environment."
    )


def pycuda_fix() -> str:
    if machine.is_jetson():
        return f"Run {_SETUP_SCRIPT}."
    return "With the CUDA toolkit installed, run: PATH=/usr/local/cuda/bin:$PATH pip install pycuda"


def nvcc_fix() -> str:
    if machine.is_jetson():
        return "Run: sudo apt install nvidia-cuda-dev"
    return (
        "Install the CUDA toolkit from https://developer.nvidia.com/cuda-downloads, or set CUDA_HOME to it."
    )


def driver_fix() -> str:
    if machine.is_jetson():
        return "Run: sudo usermod -aG video,render $USER, and log in again. Docker needs --runtime nvidia."
    return "Get nvidia-smi to work: install NVIDIA's driver, or reboot after an update. In Docker: --gpus all"


def package_fix(distribution: str) -> str:
    pin = " 'numpy<2'" if _on_jetpack_6() else ""  # its own packages are built for NumPy 1
    return f"Run: pip install --force-reinstall {distribution}{pin}"


def _on_jetpack_6() -> bool:
    release = machine.l4t_release()
    return release is not None and release[0] == 36
