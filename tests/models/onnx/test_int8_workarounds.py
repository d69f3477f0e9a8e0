"""Integer products, at the values that saturate on x86 without VNNI."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

from edge_yolo.models.onnx import int8_workarounds
from edge_yolo.models.onnx.session import open_session
from tests.simgpu.fixtures import unavailable

STEP = 2048
RANDOM = np.random.default_rng(0)
W = RANDOM.choice(np.int8([-128, 0, 100, 126, 127, 127]), (16, 16))
X = RANDOM.integers(100, 128, (1, 16, 16)).astype(np.float32)
CONSTANTS = {
    "one": np.float32(1),
    "ones": np.ones(16, np.float32),
    "step": np.float32(STEP),
    "unsigned": np.uint8(128),
    "signed": np.int8(0),
    "zeros": np.zeros(16, np.int8),
    "matrix": W,
    "kernel": W[..., None],
    "floats": W[..., None].astype(np.float32),
    "first": np.int64([0]),
}


def rounded(name, zero, scale="one"):
    """Makes `name`_dq."""
    return f"""{name}_q = QuantizeLinear({name}, {scale}, {zero})
        {name}_dq = DequantizeLinear({name}_q, {scale}, {zero}) """


def layer(zero, call="Conv(x_dq, w)", result="c"):
    return f"{result} = {call} {rounded(result, zero, 'step')}"


def qdq(zero, weights, call="Conv(x_dq, w)", end="y = Identity(c_dq)"):
    return f"{rounded('x', zero)} {weights} {layer(zero, call)} {end}"


def operator(zero, call):
    return f"q = QuantizeLinear(x, one, {zero}) {call} y = DequantizeLinear(c, step, {zero})"


PER_TENSOR = "w = DequantizeLinear(kernel, one, signed)"
SECOND = "t = Abs(x) "
# Each graph, and what it gives in exact arithmetic.
GRAPHS = {
    "unsigned": (qdq("unsigned", PER_TENSOR), W @ X),
    "symmetric": (qdq("signed", PER_TENSOR), W @ X),
    "per_channel": (qdq("signed", "w = DequantizeLinear<axis = 0>(kernel, ones, zeros)"), W @ X),
    "no_zero_point": (qdq("unsigned", "w = DequantizeLinear<axis = 0>(kernel, ones)"), W @ X),
    "float_weights": (qdq("signed", rounded("floats", "signed"), "Conv(x_dq, floats_dq)"), W @ X),
    "two_activations": (
        qdq(
            "unsigned",
            SECOND + rounded("t", "signed"),
            "MatMul(x_dq, t_dq)",
            "y = Max(c_dq, t_dq)",  # a second reader, which keeps ONNX Runtime from making t unsigned
        ),
        X @ X,
    ),
    "shared_weights": (
        qdq(
            "unsigned",
            PER_TENSOR + SECOND + rounded("t", "unsigned") + layer("unsigned", "Conv(t_dq, w)", "d"),
            end="y = Min(c_dq, d_dq)",
        ),
        W @ X,
    ),
    **{
        f"{zero}_operator": (
            operator(zero, f"c = QLinearConv(q, one, {zero}, kernel, one, signed, step, {zero})"),
            W @ X,
        )
        for zero in ("unsigned", "signed")
    },
    "matrix_operator": (
        operator("unsigned", "c = QLinearMatMul(q, one, unsigned, matrix, one, signed, step, unsigned)"),
        X @ W,
    ),
    "gemm_operator": (
        operator(
            "unsigned",
            "a = Squeeze(q, first) "
            'b = com.microsoft.QGemm(a, one, unsigned, matrix, one, signed, "", step, unsigned) '
            "c = Unsqueeze(b, first)",
        ),
        X @ W,
    ),
    "dynamic": (
        "q = QuantizeLinear(x, one, unsigned) c = MatMulInteger(q, matrix, unsigned) y = Cast<to = 1>(c)",
        X @ W,
    ),
}


def model(name):
    proto = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19, "com.microsoft": 1]>'
        f"g (float[1, 16, 16] x) => (float[1, 16, 16] y) {{ {GRAPHS[name][0]} }}"
    )
    proto.graph.initializer.extend(from_array(np.asarray(values), key) for key, values in CONSTANTS.items())
    return proto.SerializeToString()


def wrong_graphs(**options):
    """Those that are off by more than the rounding of their result."""
    found = {name: open_session(model(name), threads=1, **options).run(None, {"x": X})[0] for name in GRAPHS}
    return [name for name, (_, exact) in GRAPHS.items() if np.abs(found[name] - exact).max() > STEP / 2]


@pytest.mark.parametrize("optimise", [False, True])
@pytest.mark.parametrize("always_unsigned", [False, True])
def test_products_are_exact_on_this_processor(monkeypatch, optimise, always_unsigned):
    if always_unsigned:
        monkeypatch.setattr(int8_workarounds, "_saturates", lambda: True)
    assert wrong_graphs(optimise=optimise) == []


ON_HASWELL = """
from tests.models.onnx.test_int8_workarounds import int8_workarounds, wrong_graphs
print(wrong_graphs(optimise=True), wrong_graphs(optimise=False))
int8_workarounds._saturates = lambda: False
print(*wrong_graphs())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates an x86 processor for this Python")
def test_products_are_exact_with_avx2_and_no_vnni(pytestconfig):
    if not (qemu := shutil.which("qemu-x86_64-static") or shutil.which("qemu-x86_64")):
        unavailable("emulating a processor without VNNI needs qemu-user-static")
    command = [qemu, "-cpu", "Haswell", sys.executable, "-c", ON_HASWELL]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rewritten, as_written = done.stdout.splitlines()
    assert rewritten == "[] []"
    assert set(GRAPHS) - set(as_written.split()) == {"signed_operator"}, "the rest should show the fault"
