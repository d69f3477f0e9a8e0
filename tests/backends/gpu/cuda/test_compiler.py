"""The real nvcc, and where compiled kernels are kept."""

import shutil
import subprocess

import pytest

from edge_yolo.backends.gpu.cuda import compiler, kernels
from edge_yolo.core.errors import SetupError
from edge_yolo.core.head import BoxRule, ExtraRule, ScoreRule
from edge_yolo.core.settings import MAX_CANDIDATES
from edge_yolo.ops import packed_head
from tests.simgpu.building import REAL_NVCC
from tests.simgpu.fixtures import unavailable

EM_CUDA = 190


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    if REAL_NVCC is None:
        unavailable("nvcc is missing")
    monkeypatch.setenv("EDGE_YOLO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_HOME", str(REAL_NVCC.parents[1]))
    return REAL_NVCC


def remove_nvcc(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(compiler, "USUAL_TOOLKIT", tmp_path / "no-toolkit")


@pytest.mark.parametrize("capability", [(8, 7), (9, 0), (11, 0)], ids=["orin", "h100", "thor"])
def test_nvcc_compiles_the_kernels(nvcc, capability):
    if compiler.architecture(capability) not in subprocess.check_output([nvcc, "--list-gpu-code"], text=True):
        unavailable("this CUDA toolkit predates that GPU")
    cubin = compiler.compiled_kernels(capability)
    assert cubin[18] == EM_CUDA
    assert all(b".text." + name + b"\0" in cubin for name in (b"letterbox", b"decode", b"nms"))


def test_python_and_cuda_agree_on_every_struct_and_constant(nvcc, tmp_path):
    structs = {
        "Channel": kernels.CHANNEL,
        "Source": kernels.SOURCE,
        "LetterboxJob": kernels.LETTERBOX_JOB,
        "Tensor": kernels.TENSOR,
        "SelectJob": kernels.SELECT_JOB,
        "Field": packed_head.FIELD,
        "Grid": packed_head.GRID,
        "Head": packed_head.HEAD,
        "Extra": packed_head.EXTRA,
        "ExtraRows": kernels.EXTRA_ROWS,
        "Thresholds": packed_head.THRESHOLDS,
    }
    facts = {
        "MAX_CANDIDATES": MAX_CANDIDATES,
        "WARP": packed_head.TILE,
        "LETTERBOX_COLUMNS": kernels.LETTERBOX_BLOCK[0],
        "LETTERBOX_ROWS": kernels.LETTERBOX_BLOCK[1],
        "DECODE_THREADS": kernels.DECODE_BLOCK[0],
        "EXTRAS_THREADS": kernels.EXTRAS_BLOCK[0],
        "EXTRAS_BLOCKS": kernels.EXTRAS_BLOCKS,
        "sizeof(Gaussian)": kernels.GAUSSIAN_BYTES,
        "sizeof(SelectJob) <= 4096": 1,
        "NMS_THREADS": kernels.NMS_BLOCK[0],
        f"2 * MAX_CANDIDATES <= {packed_head.KEY_CAPACITY}": 1,
        **{f"Element::{dtype.name.upper()}": index for index, dtype in enumerate(kernels.ELEMENTS)},
        **{
            f"{rules.__name__}::{r.name}": i
            for rules in (BoxRule, ScoreRule, ExtraRule)
            for i, r in enumerate(rules)
        },
    }
    for name, dtype in structs.items():
        facts[f"sizeof({name})"] = dtype.itemsize
        facts |= {f"offsetof({name}, {field})": offset for field, (_, offset) in dtype.fields.items()}
    checks = "".join(f"static_assert(int({fact}) == {value});\n" for fact, value in facts.items())
    source = tmp_path / "layout.cu"
    source.write_text(f'#include <cstddef>\n#include "kernels.cu"\nusing namespace edge_yolo;\n{checks}')
    command = [nvcc, "-std=c++17", "-ptx", "-I", compiler.source_folder(), "-o", tmp_path / "out", source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_copy_beside_the_engine_serves_a_machine_with_no_nvcc(simulated_gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_YOLO_CACHE", str(tmp_path / "cache"))
    engine = tmp_path / "models" / "x.engine"
    cubin = compiler.compiled_kernels((8, 7), engine)
    remove_nvcc(monkeypatch, tmp_path)
    assert compiler.compiled_kernels((8, 7)) == cubin
    (tmp_path / "file").touch()
    assert compiler.compiled_kernels((8, 7), tmp_path / "file" / "unwritable.engine") == cubin
    shutil.rmtree(tmp_path / "cache")
    assert compiler.compiled_kernels((8, 7), engine) == cubin
    with pytest.raises(SetupError, match=r"nvcc.*Install the CUDA toolkit"):
        compiler.compiled_kernels((9, 0), engine)


def test_damaged_kernels_are_never_loaded(simulated_gpu, tmp_path, empty_cache):
    engine = tmp_path / "x.engine"
    cubin = compiler.compiled_kernels((8, 7), engine)
    copies = [*tmp_path.glob("*.cubin"), *empty_cache.glob("kernels/*")]
    whole = copies[0].read_bytes()
    for copy in copies:
        copy.write_bytes(whole[:4096] + b"\xff" * 512 + whole[4608:])
    assert compiler.compiled_kernels((8, 7), engine) == cubin
    assert [copy.read_bytes() for copy in copies] == [whole, whole]


def test_kernels_run_though_no_folder_can_be_written(simulated_gpu, empty_cache):
    empty_cache.touch()
    assert compiler.compiled_kernels((8, 7)).startswith(b"\x7fELF")


def test_missing_sources_are_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "source_folder", lambda: tmp_path)
    with pytest.raises(SetupError, match="holds no CUDA source"):
        compiler.source_digest()


def test_changed_sources_are_compiled_again(tmp_path, monkeypatch):
    before = compiler.source_digest()
    copy = shutil.copytree(compiler.source_folder(), tmp_path / "plugins")
    monkeypatch.setattr(compiler, "source_folder", lambda: copy)
    assert compiler.source_digest() == before
    (copy / "nms.cuh").write_text("")
    assert compiler.source_digest() != before


def test_nvcc_is_found_off_the_path(tmp_path, monkeypatch):
    remove_nvcc(monkeypatch, tmp_path)
    assert compiler.find_nvcc() is None
    for toolkit in (compiler.USUAL_TOOLKIT, tmp_path / "chosen"):
        (toolkit / "bin").mkdir(parents=True)
        (toolkit / "bin/nvcc").touch(0o755)
    assert compiler.find_nvcc() == compiler.USUAL_TOOLKIT / "bin/nvcc"
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "chosen"))
    assert compiler.find_nvcc() == tmp_path / "chosen/bin/nvcc"


def test_a_gpu_later_than_the_toolkit_gets_the_latest_ptx(nvcc, monkeypatch):
    monkeypatch.setattr(compiler, "FLAGS", (*compiler.FLAGS, "-Xfatbin=-compress=false"))
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    latest = max(known, key=lambda name: int(name.removeprefix("sm_")))
    image = compiler.compiled_kernels((99, 0))
    assert f".target {latest}".encode() in image
    assert b".entry nms(" in image


def test_a_gpu_that_the_toolkit_has_dropped_is_explained(nvcc):
    with pytest.raises(SetupError, match=r"(?s)sm_30.*CUDA_HOME"):
        compiler.compiled_kernels((3, 0))
