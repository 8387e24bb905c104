"""TensorRT's names, in castguard and in `migrate`, against its real Python bindings.

`make bindings` installs those. They import against stub libraries, so nothing is built or run.
"""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import stand_ins

import castguard
from castguard.commands.migrate.api import _DATA_TYPES, ENUM, STRONG
from castguard.commands.migrate.migration import MIGRATIONS
from castguard.commands.migrate.pins import _OPS
from castguard.commands.migrate.versions import Goal
from castguard.targets.dla.building import _TRTEXEC_FLAGS

HOME = Path(os.environ.get("TENSORRT_BINDINGS", Path(sys.prefix, "bindings")))
pytestmark = pytest.mark.skipif(not HOME.is_dir(), reason="needs `make bindings`")

DUMP = """import json, tensorrt_bindings as trt
public = lambda thing: [name for name in dir(thing) if not name.startswith("_")]
print(json.dumps({"trt": dir(trt)} | {name: public(getattr(trt, name)) for name in public(trt)}))"""
# The class behind each variable of the code that drives TensorRT.
CLASSES = {
    "builder": "Builder", "config": "IBuilderConfig", "network": "INetworkDefinition",
    "parser": "OnnxParser", "layer": "ILayer", "tensor": "ITensor", "profile": "IOptimizationProfile",
    "error": "ParserError", "engine": "ICudaEngine", "_engine": "ICudaEngine", "_runtime": "Runtime",
    "inspector": "EngineInspector", "context": "IExecutionContext", "flags": "BuilderFlag",
}  # fmt: skip
FILES = ["targets/tensorrt/builder.py", "targets/tensorrt/runner.py", "targets/tensorrt/builder_flags.py", "targets/dla/building.py"]  # fmt: skip
ONLY_IN_RTX = {"trt.ComputeCapability", "ComputeCapability.CURRENT", "IBuilderConfig.num_compute_capabilities", "IBuilderConfig.set_compute_capability",
               "trt.DynamicShapesKernelSpecializationStrategy", "DynamicShapesKernelSpecializationStrategy.EAGER"}  # fmt: skip
# Members of Python's or GraphSurgeon's objects, in variables of the same names.
NOT_TENSORRTS = {"ICudaEngine.write_bytes", "ICudaEngine.read_bytes", "ILayer.get"}
# A DLA build is refused before 11.4.
ONLY_FOR_DLA = {"OnnxParser.set_builder_config"}


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    """By major version: each `Class.member`, and `trt.name` for the module's own."""
    stubs, found = tmp_path_factory.mktemp("stubs"), {}
    for major in (10, 11):
        for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
            stand_ins.compile_library(stand_ins.NVINFER, stubs / f"lib{library}.so.{major}")
        environment = {"PYTHONPATH": str(HOME / str(major)), "LD_LIBRARY_PATH": str(stubs)}
        table = json.loads(subprocess.check_output([sys.executable, "-c", DUMP], env=environment))
        found[major] = {f"{owner}.{name}" for owner, members in table.items() for name in members}
    return found


def used_names():
    def last(node):
        return getattr(node, "attr", None) or getattr(node, "id", None)

    for file in FILES:
        for node in ast.walk(ast.parse((Path(castguard.__file__).parent / file).read_text())):
            if not isinstance(node, ast.Attribute):
                continue
            if (owner := last(node.value)) == "trt" or last(
                getattr(node.value, "value", None)
            ) == "trt":
                yield f"{owner}.{node.attr}"
            elif owner in CLASSES:
                yield f"{CLASSES[owner]}.{node.attr}"


def test_each_name_that_castguard_uses_exists(names):
    used = set(used_names()) - NOT_TENSORRTS - ONLY_IN_RTX
    assert len(used) > 50
    assert used - names[11] == set() and used - names[10] == ONLY_FOR_DLA
    assert {f"OnnxParserFlag.{name}" for name in (*_TRTEXEC_FLAGS, "NATIVE_INSTANCENORM")} <= names[
        11
    ]


def test_each_name_that_migrate_writes_or_reads_exists(names):
    assert f"{ENUM}.{STRONG}" in names[10] & names[11]
    assert {f"LayerType.{name}" for name in _OPS} <= names[10]
    assert all({f"trt.{name}", f"DataType.{name}"} & names[10] for name in _DATA_TYPES)


def test_migrate_knows_what_11_removed_from_a_build_and_touches_nothing_else(names):
    head = """import tensorrt as trt
builder = trt.Builder(logger)
config = builder.create_builder_config()
def f(layer: trt.ILayer, tensor: trt.ITensor):
    """
    spellings = {
        "BuilderFlag": "config.set_flag(trt.BuilderFlag.{})",
        "IBuilderConfig": "print(config.{})",
        "Builder": "print(builder.{})",
        "ILayer": "print(layer.{})",
        "ITensor": "print(tensor.{})",
    }
    found, removed = set(), set()
    for owner, spelling in spellings.items():
        # Stored to call later, its flags are out of sight.
        for name in (
            n for n in names[10] - {"Builder.create_network"} if n.startswith(f"{owner}.")
        ):
            text = head + spelling.format(name.partition(".")[2])
            findings = MIGRATIONS["python"](text, goal=Goal((11, 4, 1)))
            found |= {name} if findings.edits or findings.notes else set()
            removed |= {name} - names[11]
    assert len(removed) > 25 and found == removed
