"""Every TensorRT name and call in the package, against the real bindings of each supported version.

scripts/fetch_tensorrt_api.py records the bindings. TensorRT's objects have no static types, so RECEIVERS says
what each expression in our source stands for; the last test keeps that table complete.
"""

import ast
import inspect
import json
import re
from pathlib import Path

import pytest

import edge_yolo
from tests.simgpu.fixtures import unavailable

PACKAGE = Path(edge_yolo.__file__).parent
RECORDS = Path(__file__).parents[4] / ".cache" / "tensorrt-api"
VERSIONS = ("10.3", "10.16", "11", "rtx")
SOURCES = sorted(PACKAGE.glob("backends/gpu/engine/*.py"))
assert SOURCES

MODULE = ("trt", "self._trt", "load_tensorrt()")
RECEIVERS = {
    "builder.py": {
        "builder": "Builder",
        "network": "INetworkDefinition",
        "network_input": "ITensor",
        "tensor": "ITensor",
        "parser": "OnnxParser",
        "parser.get_error(i)": "ParserError",
        "config": "IBuilderConfig",
        "shapes": "IOptimizationProfile",
        "timings": "ITimingCache",
    },
    "bindings.py": {"kind": "DataType"},
    "layer_times.py": {"context.raw": "IExecutionContext"},
    "plugin.py": {"registry": "IPluginRegistry"},
    "execution.py": {
        "self._natives[0]": "Runtime",
        "self._raw": "ICudaEngine",
        "engine": "ICudaEngine",
        "self.raw": "IExecutionContext",
        "context.raw": "IExecutionContext",
        "config": "IRuntimeConfig",
        "kind": "DataType",
        "self._kernels": "IRuntimeCache",
    },
}
# Names that the code reaches only after asking backends/gpu/engine/bindings.py.
ONLY_IN = {
    r"BuilderFlag\.(FP16|INT8)": ("10.3", "10.16"),
    r".*[cC]ompute_?[cC]apabilit.*|IRuntime(Config|Cache).*|.*create_runtime_config": ("rtx",),
    r"BuilderFlag\.REQUIRE_USER_ALLOCATION|DynamicShapesKernelSpecializationStrategy.*": ("rtx",),
    r".*[tT]iming_?[cC]ache.*": ("10.3", "10.16", "11"),
}


def api_of(version):
    if not (RECORDS / f"{version}.json").exists():
        unavailable("TensorRT's bindings are not recorded; run scripts/fetch_tensorrt_api.py")
    return json.loads((RECORDS / f"{version}.json").read_text())


def dotted(node, receivers):
    """The TensorRT name that an attribute stands for, or None."""
    if not isinstance(node, ast.Attribute):
        return None
    owner = ast.unparse(node.value)
    if owner in MODULE:
        return node.attr
    parent = receivers.get(owner) or dotted(node.value, receivers)
    is_value = parent and owner not in receivers and not parent.rpartition(".")[2][0].isupper()
    return f"{parent}.{node.attr}" if parent and not is_value else None


def accepts(signature, call):
    while (plainer := re.sub(r"\[[^][]*\]|<[^<>]*>|\([^()]*\)", "", signature)) != signature:
        signature = plainer
    parameters = [
        inspect.Parameter(
            text.split(":")[0].strip(),
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=None if "=" in text else inspect.Parameter.empty,
        )
        for text in signature.split(",")
        if text and not text.startswith("self:")
    ]
    starred = any(isinstance(argument, ast.Starred) for argument in call.args)
    expected = inspect.Signature(parameters)
    try:
        (expected.bind_partial if starred else expected.bind)(*call.args, **{k.arg: k for k in call.keywords})
    except TypeError:
        return False
    return True


def mistakes(source, receivers, version):
    api, found = api_of(version), []
    for node in ast.walk(ast.parse(source)):
        name = dotted(node.func if isinstance(node, ast.Call) else node, receivers)
        limited = [versions for pattern, versions in ONLY_IN.items() if name and re.fullmatch(pattern, name)]
        if name and version in (limited or [VERSIONS])[0]:
            if name not in api:
                found.append(name)
            elif isinstance(node, ast.Call) and not name.endswith("__init__"):
                signatures = api.get(f"{name}.__init__", api[name])
                if not any(accepts(signature, node) for signature in signatures):
                    found.append(ast.unparse(node))
        if isinstance(node, ast.ClassDef) and (base := dotted(next(iter(node.bases), None), receivers)):
            overrides = [f"{base}.{item.name}" for item in node.body if isinstance(item, ast.FunctionDef)]
            found += [override for override in overrides if override not in api]
    return found


@pytest.mark.parametrize("version", VERSIONS)
def test_every_name_and_call_exists(version):
    found = {path.name: mistakes(path.read_text(), RECEIVERS.get(path.name, {}), version) for path in SOURCES}
    assert not {name: wrong for name, wrong in found.items() if wrong}


@pytest.mark.parametrize(
    "source",
    [
        "trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH",
        "builder.platform_has_fast_fp16",
        "trt.Builder()",
        "config.set_timing_cache(timings, ignore_mismatches=False)",
        "class Monitor(trt.IProgressMonitor):\n def phase_end(self): ...",
    ],
)
def test_mistakes_are_noticed(source):
    assert mistakes(source, RECEIVERS["builder.py"], "11")


@pytest.mark.parametrize("version", VERSIONS)
def test_the_version_probes_tell_the_versions_apart(version):
    api = api_of(version)
    assert ("ComputeCapability" in api) == (version == "rtx")
    assert ("BuilderFlag.FP16" in api) == version.startswith("10")


def test_no_use_of_tensorrt_escapes_the_table():
    members = {name.rpartition(".")[2] for version in VERSIONS for name in api_of(version)}
    everything = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    ours = set(re.findall(r"def (\w+)", everything))
    escaped = [
        f"{path.name}: {ast.unparse(node)}"
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in members - ours and "_" in node.attr.strip("_")
        if not dotted(node, RECEIVERS.get(path.name, {}))
    ]
    assert not escaped
