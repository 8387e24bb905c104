"""AutoCast's command line after `castguard run`."""

from pathlib import Path

import onnx
import pytest

from castguard import load_report
from castguard.commands.cli.main import build_parser, main


@pytest.fixture
def autocast(workspace, capsys):
    def run(flags):
        line = f"run --onnx_path model.onnx -d calib.npz {flags} --converter builtin --backend simulate"
        return main([*line.split(), "--no-probes"]), "".join(capsys.readouterr())

    return run


def test_short_flags_a_model_file_and_notes(autocast):
    status, text = autocast(
        "--output_path new/half.onnx -ne first absent -ope Resize -opi Relu -ni second -t fp16 "
        "--tf32 --providers cuda:0 cpu --max_depth_of_reduction 64 --calibrate_per_node --log_level CRITICAL -v"
    )
    assert status == 0
    assert onnx.load("new/half.onnx") == onnx.load("new/half.castguard/model.onnx")
    options = load_report("new/half.castguard/report.json").options
    assert [options[name] for name in ("exclude", "exclude_op", "include", "include_op")] == [
        ["first"], [], ["second"], ["Relu"]
    ]  # fmt: skip
    notes = [line for line in text.splitlines() if line.startswith("Note")]
    subjects = ["--providers", "--max_depth", "--calibrate_per", "'absent'", "'Resize'", "keep their types"]  # fmt: skip
    assert all(subject in note for subject, note in zip(subjects, notes, strict=True))


@pytest.mark.parametrize("flags", ["", "--output_path model.fp16.onnx"])
def test_the_model_file_is_written_and_another_that_was_there_is_kept(autocast, flags):
    for _ in range(2):
        status, text = autocast(f"--keep_io_types {flags}")
        assert status == 0 and "Note" not in text and "Kept" not in text
    converted = onnx.load("model.fp16.onnx")
    for name in ("model.fp16.onnx", "model.fp16.onnx.data"):
        Path(name).write_text("mine")
    status, text = autocast(flags)
    assert status == 0 and onnx.load("model.fp16.onnx") == converted
    kept = Path("model.fp16.onnx.earlier/1")
    assert str(kept) in text and [path.read_text() for path in kept.iterdir()] == ["mine"] * 2


def test_a_failing_run_writes_no_model_file_and_says_that_one_is_stale(autocast):
    Path("half.onnx").write_text("earlier")
    status, text = autocast("--output_path half.onnx -ni .* --max-error 1e-9")
    assert status == 1 and "half.onnx is from an earlier run" in text
    assert Path("half.onnx").read_text() == "earlier"


def test_the_input_is_never_the_output(autocast):
    status, text = autocast("--output_path ./model.onnx")
    assert status == 2 and "would replace the input" in text


@pytest.mark.needs("modelopt")
def test_every_flag_of_the_installed_autocast_is_taken():
    from modelopt.onnx.autocast.__main__ import get_parser

    (commands,) = build_parser()._subparsers._group_actions
    ours = commands.choices["run"]._option_string_actions
    assert set(get_parser()._option_string_actions) - set(ours) == set()
