"""The command, its output folder and its reports."""

import errno
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from castguard import load_report
from castguard.base.formats.plan import load_plan
from castguard.commands import output
from castguard.commands.cli.main import build_parser, main
from castguard.report.html import render_html
from graphs import BF16, FP32, LINEAR, model_of, node_types, rows

RESULTS = ["model.onnx", "plan.json", "report.html", "report.json"]
IMPOSSIBLE = ("--max-error", "1e-7", "--search-time", "0")
HERE = Path(__file__).parents[1]


def contents(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes()
        for p in Path(folder).rglob("*")
        if p.is_file()
    }


def test_a_run_from_the_shell(workspace):
    before = contents(workspace)
    command = [
        sys.executable,
        "-m",
        "castguard",
        "run",
        "model.onnx",
        "--calib",
        "calib.npz",
        "--json",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads(Path("model.castguard/report.json").read_text())
    assert sorted(contents("model.castguard")) == RESULTS
    assert all(Path(name).read_bytes() == content for name, content in before.items())


def test_a_miss_replaces_an_earlier_model_but_nobody_elses_files(cli):
    cli("--keep-passes")
    Path("out/notes.txt").write_text("mine")
    status, out, _ = cli(*IMPOSSIBLE)
    assert status == 1 and out.startswith("FAILED")
    assert sorted(name for name in contents("out") if not name.startswith("earlier/")) == [
        "notes.txt",
        "plan.json",
        "rejected.onnx",
        "report.html",
        "report.json",
    ]


def test_files_that_castguard_did_not_write_are_never_replaced(cli, workspace):
    Path("out").mkdir()
    Path("out/report.json").write_text("{}")
    before = contents(workspace)
    assert cli()[0] == 2 and cli("-o", ".")[0] == 2 and cli("-o", "calib.npz")[0] == 2
    assert contents(workspace) == before


def test_its_own_output_is_safe_as_an_input(cli):
    cli()
    status, _, err = cli(model="out/model.onnx")
    assert status == 2 and "would replace the input" in err


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        (KeyboardInterrupt(), 130),
        (OSError(errno.ENOSPC, "No space left on device"), 2),
        (RuntimeError("bug"), 1),
    ],
)
def test_a_fault_while_writing_leaves_all_as_it_was(cli, workspace, monkeypatch, fault, status):
    def fail(report):
        raise fault

    cli()
    before = contents(workspace), sorted(workspace.rglob("*"))
    monkeypatch.setattr(output, "render_html", fail)
    for folder in ("out", "new/deeper"):
        result, _, err = cli("--precision", "bf16", "-o", folder)
        assert result == status and "Traceback" not in err
        assert (contents(workspace), sorted(workspace.rglob("*"))) == before


def test_autocasts_spellings(workspace):
    flags = "--onnx_path model.onnx --calibration_data calib.npz --output_path out --low_precision_type bf16 --keep_io_types"
    more = (
        "--nodes_to_exclude first second --op_types_to_include Relu --data_max 512 --init_max 1e4"
    )
    assert (
        main(
            [
                "run",
                *flags.split(),
                *more.split(),
                "--converter",
                "builtin",
                "--backend",
                "simulate",
            ]
        )
        == 0
    )
    types = node_types(onnx.load("out/model.onnx"))
    assert [types[name] for name in ("first", "act", "second")] == [FP32, BF16, FP32]


def test_criteria_flags(cli):
    Path("checks.py").write_text(
        "def never(reference, candidate):\n    return bool((reference == candidate).all())\n"
    )
    assert (
        cli("--rtol", "y=0.01", "--atol", "0.01", "--min-cosine", "0.999", "--top-k", "1:0.5")[0]
        == 0
    )
    detail = load_report("out/report.json").stages[-1].checks[0].detail
    assert all(part in detail for part in ("rtol 0.01, atol 0.01", "cosine", "top-1"))
    status, out, _ = cli("--criterion", "checks.py:never", "--search-time", "0")
    assert status == 1 and "never said no" in out


@pytest.mark.parametrize(
    "flags",
    [
        "--max-error abc",
        "--max-error -1",
        "--top-k 0",
        "--state y",
        "--criterion absent.py:f",
        "--io-type x=int8",
        "-o out.onnx",
        "--plan calib.npz",
    ],
)
def test_bad_flag_values(cli, flags):
    status, _, err = cli(*flags.split())
    assert status == 2 and len(err.strip().splitlines()) == 1


def test_print_exclusions_is_safe_for_a_shell(cli):
    model = model_of(LINEAR)
    model.graph.node[0].name = "a b;$(c)'"
    onnx.save(model, "model.onnx")
    _, out, _ = cli("--exclude", "a b", "--print-exclusions")
    assert shlex.split(out)[-2:] == ["--nodes_to_exclude", r"^a\ b;\$\(c\)'$"]


def test_names_stay_text(cli):
    model = model_of(LINEAR)
    model.graph.node[0].name = name = "</script><b>[/red]\x1b[2Jé"
    onnx.save(model, "model.onnx")
    _, out, _ = cli("--exclude", name, "--verbose")
    page = Path("out/report.html").read_text("utf-8")
    assert "&lt;/script&gt;&lt;b&gt;" in page and "</script><b>" not in page
    assert "</script><b>[/red]" in out and "\x1b" not in out


def test_a_mismatch_is_valid_json_and_opens_again(cli):
    onnx.save(model_of(LINEAR.replace("Relu(h)", "Exp(h)")), "model.onnx")
    np.savez("calib.npz", x=rows(scale=10))
    assert cli("--include", ".")[0] == 1
    json.loads(Path("out/report.json").read_text(), parse_constant=pytest.fail)
    assert load_report("out/report.json").error == np.inf


def test_stored_files_of_format_1_open_whole():
    for name, load in (("report", load_report), ("plan", load_plan)):
        path = HERE / f"formats/{name}-1.json"
        assert json.loads(load(path).model_dump_json(exclude_unset=True)) == json.loads(
            path.read_text()
        )
    assert "Passed" in render_html(load_report(HERE / "formats/report-1.json"))


def test_help_and_import_load_nothing_heavy_and_leave_logging_alone():
    code = (
        "import logging, sys, castguard.commands.cli.main as cli; cli.build_parser()\n"
        "assert not {'numpy', 'onnx', 'regex', 'rich'} & sys.modules.keys()\n"
        "from castguard import run\n"
        "assert not logging.getLogger().handlers and not {'torch', 'polygraphy'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_pair_that_cannot_be_read_gets_one_line(cli):
    status, _, err = cli("--state", "y")
    assert status == 2 and err.startswith("castguard: error: --state cannot be 'y'. Write it like")


def test_the_docs_list_every_flag():
    (commands,) = build_parser()._subparsers._group_actions
    flags = {
        f for parser in commands.choices.values() for a in parser._actions for f in a.option_strings
    }
    docs = "".join(page.read_text() for page in (HERE.parent / "docs").glob("*.md"))
    assert {flag for flag in flags - {"-h", "--help"} if f"`{flag}" not in docs} == set()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--calib", ""], "is empty"),
        (["--validation", ""], "is empty"),
        (["--junit", "new", "-o", "new/a"], "another argument"),
        (["--plan", "p" * 5000], "name too long"),
    ],
)
def test_a_path_that_cannot_be_meant_is_refused_before_the_work(cli, arguments, cause):
    status, _, err = cli(*arguments)
    assert status == 2 and cause in err and "unexpected" not in err
