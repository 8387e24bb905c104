"""`castguard migrate` on files and folders."""

import codecs
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from castguard.commands.cli.main import main

WEAK = "import tensorrt as trt\n# 速度\nconfig.set_flag(trt.BuilderFlag.FP16)\nx = 'é'  "
STRONG = "import tensorrt as trt\n# 速度\nx = 'é'  "
COMMAND = "#!/bin/sh\ntrtexec --onnx=model.onnx --fp16\n"
BUILD_SCRIPT = """\
import tensorrt_rtx as trt

logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
flags = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
network = builder.create_network(flags)
assert trt.OnnxParser(network, logger).parse_from_file("model.onnx")
config = builder.create_builder_config()
profile, x = builder.create_optimization_profile(), network.get_input(0)
profile.set_shape(x.name, *[[max(size, 1) for size in x.shape]] * 3)
config.add_optimization_profile(profile)
if builder.platform_has_fast_fp16:
    config.set_flag(trt.BuilderFlag.FP16)
    config.flags |= 1 << int(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
for layer in network:
    if layer.type == trt.LayerType.MATRIX_MULTIPLY:
        layer.precision = trt.float32
        layer.set_output_type(0, trt.float32)
open("model.engine", "wb").write(builder.build_serialized_network(network, config))
"""


@pytest.fixture
def migrate(workspace, capfdbinary):
    def run(*arguments):
        status = main(["migrate", *arguments])
        out, errors = capfdbinary.readouterr()
        return status, out, errors.decode()

    return run


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def test_only_write_changes_files_and_check_fails_until_then(migrate):
    path = write("src/build.py", WEAK)
    assert (migrate(".")[0], migrate(".", "--check")[0]) == (0, 1)
    assert path.read_bytes() == WEAK.encode()
    assert migrate(".", "--write")[0] == 0
    assert path.read_bytes() == STRONG.encode()
    status, out, _ = migrate(".", "--check")
    assert status == 0 and b"nothing to migrate" in out


SPELLINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed": lambda text: text.replace("\n", "\r\n", 1).encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "declared": lambda text: f"# coding: gbk\n{text}".encode("gbk"),
    "undeclared": lambda text: text.encode("gbk"),
}


@pytest.mark.parametrize("spell", [*SPELLINGS.values(), lambda text: text.encode("utf-16")])
def test_other_bytes_stay(migrate, spell):
    path = write("build.py", spell(WEAK))
    migrate("build.py", "--write")
    assert path.read_bytes() == spell(STRONG)


@pytest.mark.parametrize("tool", [["git", "apply"], ["patch", "-p1", "--binary"]])
def test_the_output_applies_as_a_patch(migrate, tool):
    if not shutil.which(tool[0]):
        pytest.skip(f"needs {tool[0]}")
    paths = {write(f'a dir/{name} "é".py', spell(WEAK)): spell for name, spell in SPELLINGS.items()}
    paths[write("b c.py", WEAK)] = str.encode
    subprocess.run(tool, input=migrate(".")[1], check=True, capture_output=True)
    assert {path: path.read_bytes() for path in paths} == {p: s(STRONG) for p, s in paths.items()}


def test_a_file_that_does_not_parse_is_reported_and_the_others_are_done(migrate):
    broken = {
        "a.py": f"{WEAK}\ndef f(:\n",
        "b.cpp": "void f( { config->setFlag(BuilderFlag::kFP16);\n",
        "c.yml": "run: [trtexec --fp16\n",
    }
    for name, text in broken.items():
        write(name, text)
    good = write("d.py", WEAK)
    status, out, _ = migrate(".", "--write")
    assert status == 1 and good.read_bytes() == STRONG.encode()
    assert b"a.py:5: it does not parse" in out and b"a.py:3: `BuilderFlag.FP16`" in out
    assert out.count(b"so it is left alone") == len(broken)
    assert {name: Path(name).read_text("utf-8") for name in broken} == broken


def test_modes_and_links_survive(migrate):
    script = write("real/build", COMMAND)
    script.chmod(0o750)
    Path("link").symlink_to(script)
    migrate("link", "--write")
    assert Path("link").is_symlink() and "--stronglyTyped" in script.read_text()
    assert script.stat().st_mode & 0o777 == 0o750 and list(script.parent.iterdir()) == [script]


def test_a_failed_write_loses_nothing(migrate, monkeypatch):
    def full_disk(handle):
        raise OSError(28, "No space left on device")

    path = write("src/build.sh", COMMAND)
    monkeypatch.setattr(os, "fsync", full_disk)
    status, out, _ = migrate("src", "--write")
    assert status == 1 and b"No space left" in out
    assert path.read_text() == COMMAND and list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_walk_leaves_out_what_is_not_the_project_s(migrate):
    for folder in ("repo/env", "repo/out", "repo/vendor", "repo/src", "elsewhere"):
        write(f"{folder}/build.sh", COMMAND)
    write("repo/env/pyvenv.cfg", "")
    write("repo/.gitignore", "out/\n")
    Path("repo/link.sh").symlink_to("../elsewhere/build.sh")
    subprocess.run(["git", "init", "-q", "repo"], check=True)
    report = json.loads(migrate("repo", "--skip", "vendor", "--json")[1])
    assert [file["path"] for file in report["files"]] == ["repo/src/build.sh"]


def test_lines_are_those_of_the_file_as_it_now_is(migrate):
    write(
        "build.py",
        f"{WEAK}\nconfig.int8_calibrator = c\nconfig.int8_calibrator = d  # castguard: ignore\n",
    )
    for flags, line in (([], 5), (["--write"], 4), ([], 4)):
        status, out, _ = migrate("build.py", "--json", "--check", *flags)
        report = json.loads(out)
        assert (status, report["format"], report["format_version"]) == (1, "castguard-migration", 1)
        assert [item["line"] for item in report["files"][0]["left"]] == [line]


def test_a_name_cannot_reach_the_terminal(migrate):
    write("a\x1b[31m.sh", "trtexec --onnx='\x1b[2J.onnx' --useDLACore=0\n")
    out = migrate(".")[1]
    assert b"\x1b" not in out and rb"a\x1b[31m.sh:1" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([".", "--trt-version", "10.9"], "10.12 or later"),
        ([".", "--trt-version", "latest"], "Write it like"),
        ([".", "biuld.sh"], "Did you mean 'build.sh'"),
    ],
)
def test_bad_input_changes_nothing(migrate, arguments, message):
    path = write("build.sh", COMMAND)
    status, _, errors = migrate(*arguments, "--write")
    assert status == 2 and message in errors and path.read_text() == COMMAND


@pytest.mark.parametrize(
    ("version", "changes"), [("10.12", False), ("11.4", False), ("11.4.1", True)]
)
def test_the_version_decides_on_dla(migrate, version, changes):
    write("build.sh", "trtexec --onnx=m.onnx --useDLACore=0 --fp16\n")
    assert (b"+trtexec" in migrate(".", "--trt-version", version)[1]) == changes


def test_the_printed_line_converts_the_model(migrate):
    write("build.py", BUILD_SCRIPT)
    (line,) = json.loads(migrate("build.py", "--json")[1])["files"][0]["builds"][0]["run"]
    assert main([*shlex.split(line)[1:], "--converter", "builtin", "--backend", "simulate"]) == 0
    plan = json.loads(Path("model.castguard/plan.json").read_text())
    assert {node["type"] for node in plan["nodes"].values() if node["op"] == "MatMul"} == {"fp32"}


@pytest.mark.needs("tensorrt_rtx")
def test_a_weakly_typed_script_builds_an_engine_after_migration(migrate):
    write("build.py", BUILD_SCRIPT)
    before = subprocess.run([sys.executable, "build.py"], capture_output=True, text=True)
    assert "AttributeError" in before.stderr
    assert migrate("build.py", "--write", "--check")[0] == 0
    subprocess.run([sys.executable, "build.py"], check=True)
    assert Path("model.engine").stat().st_size > 0
