import dataclasses
from pathlib import Path

import pytest

from castguard import Cosine, InputError, TopK
from castguard.base.options import Options
from castguard.commands.cli.main import main
from castguard.commands.nightly.config import SETTING_TYPES, RegressionLimits, load_config
from models.zoo import ZOO

HERE = Path(__file__).parents[1]
MODEL = '[models.a]\nmodel = "model.onnx"\n'


def config_of(folder, text):
    (folder / "c.toml").write_text(text, "utf-8")
    return load_config(folder / "c.toml")


def test_the_stored_config_of_format_1_opens():
    home = HERE / "formats"
    config = load_config(home / "config-1.toml")
    encoder, decoder = config.entries.values()
    assert (config.output, config.keep_runs) == (home / "results", 10)
    assert (encoder.timeout, encoder.gpu, decoder.gpu) == (600, False, True)
    assert decoder.tolerances == RegressionLimits(error=0.5, share=0.05, latency=0.3)
    assert decoder.arguments() == {
        "model": home / "decoder.onnx",
        "calib": home / "data/calib.npz",
        "converter": "builtin",
        "precision": "bf16",
        "backends": ["tensorrt"],
        "state": {"present.*": "past.*"},
        "criteria": [TopK(5, 0.99, output="logits")],
    }


def test_the_zoo_s_config_lists_the_zoo():
    assert list(load_config(HERE.parent / "nightly.toml").entries) == list(ZOO)


def test_every_option_of_run_is_a_key():
    assert {field.name for field in dataclasses.fields(Options)} <= SETTING_TYPES.keys()


def test_paths_start_at_the_config_and_one_item_stands_for_a_list(tmp_path):
    text = 'plugins = "p.so"\nplan = "/plan.json"\nsave_outputs = "o"\nexclude = "x"\ncriteria = {kind = "Cosine", minimum = 0.9}'
    entry = config_of(tmp_path, f"\ufeff{MODEL}{text}").entries["a"]
    arguments = entry.arguments()
    assert (arguments["plugins"], arguments["plan"]) == ([tmp_path / "p.so"], Path("/plan.json"))
    assert (arguments["exclude"], arguments["criteria"]) == (["x"], [Cosine(0.9)])
    assert arguments["save_outputs"] == tmp_path / "o"
    assert entry.inputs().keys() == {"model", "plugins", "plan"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            MODEL + "max_eror = 0.1",
            "model 'a': there is no key 'max_eror'. Did you mean 'max_error'",
        ),
        (
            MODEL + "regression = {eror = 1}",
            "regression: there is no key 'eror'. Did you mean 'error'",
        ),
        (
            "[defaults]\ntimeot = 1\n" + MODEL,
            "[defaults]: there is no key 'timeot'. Did you mean 'timeout'",
        ),
        ("outptu = 'o'\n" + MODEL, "Did you mean 'output'"),
        ("timeout = 5\n" + MODEL, "Put it under [defaults]"),
        (MODEL + "max_error = '0.1'", "max_error cannot be '0.1'. It must be a number"),
        (MODEL + "max_error = -1", "must be above 0"),
        (MODEL + "build = true", "keeps only reports"),
        ("output = ''\n" + MODEL, "output cannot be ''"),
        (MODEL + "timeout = 0", "greater than 0"),
        (MODEL + "timeout = nan", "greater than 0"),
        (MODEL + "regression = {error = -1}", "greater than or equal to 0"),
        (MODEL + "probes = 'no'", "It must be a boolean"),
        (MODEL + "exclude = 3", "It must be a string"),
        (MODEL + "precision = 'fp8'", "'fp16' or 'bf16'"),
        (MODEL + "backends = 'simulat'", "Did you mean 'simulate'"),
        (MODEL + "criteria = [{kind = 'cosine'}]", "Did you mean 'Cosine'"),
        (MODEL + "criteria = [{kind = 'Cosine'}]", "has no minimum"),
        (MODEL + "criteria = [{kind = 'Custom', function = 'f'}]", "checks.py:is_close"),
        ("[models.a]\ncalib = 'c.npz'", "names no model"),
        ("[models.llama-3.2]\nmodel = 'm.onnx'", "Put the name in quotes"),
        ("[[models]]\nmodel = 'm.onnx'", "[models.NAME]"),
        ("[[model]]\nmodel = 'm.onnx'", "[models.NAME]"),
        ("# nothing", "lists no models"),
        ("[models.a]\nmodel = m.onnx", "line 2"),
        ("format_version = 2\nnovelty = 1", "Upgrade castguard"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, text, expected):
    with pytest.raises(InputError) as refusal:
        config_of(tmp_path, text)
    assert expected in str(refusal.value) and "c.toml" in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "model 'a' has no data"),
        (["--only", "aa"], "Did you mean 'a'"),
        (["--jobs", "0"], "1 or more"),
        (["--wait", "0"], "above 0"),
        (["--accept"], "no history"),
        (["-o", "model.onnx"], "is a file"),
        (["--junit", "c.toml"], "a file of its own"),
    ],
)
def test_bad_flags_write_nothing(workspace, capsys, flags, expected):
    config_of(workspace, MODEL + ('calib = "calib.npz"' if flags else ""))
    before = set(workspace.iterdir())
    assert main(["nightly", "c.toml", *flags]) == 2
    assert expected in capsys.readouterr().err and set(workspace.iterdir()) == before


def test_a_top_level_key_at_the_end_is_sent_to_the_top(tmp_path):
    with pytest.raises(InputError, match="'keep_runs' is a top-level key"):
        config_of(tmp_path, f"{MODEL}keep_runs = 3\n")
